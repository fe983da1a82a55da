"""A kernel's integers as linear forms, and its masks as the inequalities that they imply.

A range alone cannot show that `start + arange(64)` is inside an array wherever `start + arange(64) < n` holds. The
difference of the two forms can, because their terms cancel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax._src import core

from frit._jax.pallas import ranges
from frit._jax.pallas.ranges import Range

_IDENTITIES = {"broadcast_to", "multiple_of", "max_contiguous", "convert_element_type"}
# The sign of `x - y` where a comparison holds, and the least magnitude of that difference.
_COMPARISONS = {"lt": (-1, 1), "le": (-1, 0), "gt": (1, 1), "ge": (1, 0)}
# Integers wrap around at 2^8 or at a multiple of it, so a factor of this survives an overflow.
_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class _Source:
    """A value that is no linear form of others."""

    range: Range | None


type _Atom = tuple[_Source, tuple[int, ...]]
"""A source, and the axes of the form along which its dimensions lie, counted from the last. Those of size 1 are left
out, so that broadcasting changes no atom."""


@dataclass(frozen=True)
class Form:
    """A sum of atoms with their coefficients, and an offset for each program."""

    terms: dict[_Atom, int] = field(default_factory=dict)
    offset: Any = 0

    def plus(self, other: "Form", factor: int = 1) -> "Form":
        atoms = self.terms | other.terms
        terms = {atom: self.terms.get(atom, 0) + factor * other.terms.get(atom, 0) for atom in atoms}
        return Form({atom: k for atom, k in terms.items() if k}, self.offset + factor * other.offset)

    def with_axes(self, new_axis: Callable[[int], int]) -> "Form":
        return Form({(x, tuple(map(new_axis, axes))): k for (x, axes), k in self.terms.items()}, self.offset)

    def least(self) -> Any:
        """For each program."""
        bounds = (k * x.range[k < 0] if x.range else -math.inf for (x, _), k in self.terms.items())
        return sum(bounds, self.offset)


@functools.cache
def _counting(size: int) -> _Source:
    return _Source(Range(0, size - 1))


def iota(size: int, axis: int) -> Form:
    return Form({(_counting(size), (axis,)): 1} if size > 1 else {})


@dataclass(frozen=True)
class Known:
    """What is known of a value. Every element is a multiple of `alignment`. Wherever a boolean is true, none of its
    `facts` is negative."""

    range: Range | None
    form: Form
    alignment: int = 1
    facts: tuple[Form, ...] = ()

    @staticmethod
    def within(bounds: Range | None, shape: Sequence[int] = ()) -> "Known":
        if bounds and np.all(bounds.low == bounds.high):
            offset = np.asarray(bounds.low, np.int64)
            return Known(bounds, Form(offset=offset), int(np.gcd.reduce(offset, None, initial=_ALIGNMENT)))
        axes = tuple(dim - len(shape) for dim, size in enumerate(shape) if size != 1)
        return Known(bounds, Form({(_Source(bounds), axes): 1}))

    @staticmethod
    def nothing(variable: Any) -> "Known":
        return Known.within(None, getattr(variable.aval, "shape", ()))

    @staticmethod
    def constant(value: Any) -> "Known":
        return Known.within(ranges.constant(value), np.shape(value))


def least(form: Form, facts: Sequence[Form]) -> Any:
    """A lower bound for each program, on the elements where the facts hold."""
    return functools.reduce(np.maximum, (form.plus(fact, -1).least() for fact in facts), form.least())


def result(equation: core.JaxprEqn, operands: list[Any]) -> Known:
    name, params = equation.primitive.name, equation.params
    if not all(isinstance(operand, Known) for operand in operands):
        return Known.nothing(equation.outvars[0])
    avals: list[Any] = [variable.aval for variable in (*equation.outvars, *equation.invars)]
    shape, kinds = getattr(avals[0], "shape", ()), {getattr(getattr(x, "dtype", None), "kind", "") for x in avals[1:]}
    found = Known.within(ranges.result(equation, [operand.range for operand in operands]), shape)
    match name, operands:
        case "iota", [] if found.range:
            return replace(found, form=iota(shape[params["dimension"]], params["dimension"] - len(shape)))
        case "broadcast_in_dim", [x]:
            dims = params["broadcast_dimensions"]
            form, *facts = (form.with_axes(lambda axis: dims[axis] - len(shape)) for form in (x.form, *x.facts))
            return replace(x, form=form, facts=tuple(facts))
        case _, [x] if name in _IDENTITIES and (found.range or avals[0].dtype == avals[1].dtype):
            return x
        case "and", [x, y] if kinds == {"b"}:
            return replace(found, facts=x.facts + y.facts)
        case _, [x, y] if name in _COMPARISONS and kinds <= {"i", "u"}:
            sign, margin = _COMPARISONS[name]
            return replace(found, facts=(Form(offset=-margin).plus(x.form, sign).plus(y.form, -sign),))
        case "add" | "sub", [x, y]:
            form = x.form.plus(y.form, 1 if name == "add" else -1)
            return Known(found.range, form if found.range else found.form, math.gcd(x.alignment, y.alignment))
        case "mul", [x, y]:
            form = _product(x.form, y.form) or _product(y.form, x.form) if found.range else None
            return Known(found.range, form or found.form, math.gcd(x.alignment * y.alignment, _ALIGNMENT))
    return found


def _product(form: Form, factor: Form) -> Form | None:
    return None if factor.terms or np.ndim(factor.offset) else Form().plus(form, int(factor.offset))
