"""The values that a kernel's integers may have, for all programs at once."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax._src import core


class Range(NamedTuple):
    """Bounds on every element of a value, both included. They are arrays that broadcast to the grid."""

    low: Any
    high: Any


_MONOTONIC: dict[str, Callable[..., Any]] = {"add": operator.add, "max": np.maximum, "min": np.minimum}
_REARRANGING = {
    "broadcast_in_dim",
    "broadcast_to",
    "reshape",
    "squeeze",
    "transpose",
    "slice",
    "multiple_of",
    "max_contiguous",
}
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "sign": np.sign,
}


def constant(value: Any) -> Range | None:
    if isinstance(value, core.Tracer) or np.dtype(getattr(value, "dtype", type(value))).kind not in "biu":
        return None
    array = np.asarray(value).astype(np.int64)
    return Range(array.min(), array.max()) if array.size else None


def result(equation: core.JaxprEqn, operands: list[Any]) -> Range | None:
    """Nothing is known of what may overflow."""
    aval: Any = equation.outvars[0].aval
    kind = getattr(getattr(aval, "dtype", None), "kind", None)
    if kind not in ("b", "i", "u") or not all(isinstance(operand, Range) for operand in operands):
        return None
    found = _result(equation.primitive.name, operands, equation.params, kind == "b")
    least, most = (0, 1) if kind == "b" else (np.iinfo(aval.dtype).min, min(np.iinfo(aval.dtype).max, 2**31 - 1))
    if found is None or np.min(found.low) < max(least, -(2**31)) or np.max(found.high) > most:
        return None
    return Range(*(np.asarray(bound, np.int64) for bound in found))


def _result(name: str, operands: list[Range], params: dict[str, Any], is_boolean: bool) -> Range | None:
    match name, operands:
        case "iota", []:
            return Range(0, max(params["shape"][params["dimension"]] - 1, 0))
        case _, [x] if name in _REARRANGING or name == "convert_element_type":
            return x
        case _, [x, y] if name in _MONOTONIC:
            return Range(_MONOTONIC[name](x.low, y.low), _MONOTONIC[name](x.high, y.high))
        case "sub", [x, y]:
            return Range(x.low - y.high, x.high - y.low)
        case "mul", [x, y]:
            return _hull([a * b for a in x for b in y])
        case "div", [x, y] if np.min(x.low) >= 0 and np.min(y.low) > 0:
            return Range(x.low // y.high, x.high // y.low)
        case "rem", [x, y] if np.min(x.low) >= 0 and np.min(y.low) > 0:
            exact = (x.low == x.high) & (y.low == y.high)
            return Range(np.where(exact, x.low % y.low, 0), np.where(exact, x.low % y.low, y.high - 1))
        case "not", [x] if is_boolean:
            return Range(1 - x.high, 1 - x.low)
        case "select_n", [which, x, y]:
            return _hull([np.where(side, *pair) for side in which for pair in zip(y, x, strict=True)])
        case _ if name in _EXACT and all(np.all(x.low == x.high) for x in operands):
            return _hull([_EXACT[name](*(x.low for x in operands))])
    return None


def _hull(bounds: list[Any]) -> Range:
    return Range(functools.reduce(np.minimum, bounds), functools.reduce(np.maximum, bounds))


def hull(ranges: list[Range]) -> Range:
    return _hull([bound for bounds in ranges for bound in bounds])
