"""The `accuracy` of `lax.exp` and its kin, which is met or refused.

Frit has one routine for each function and type. Where that is not enough, the function is computed in double precision
and rounded, which errs by half a unit in the last place (ulp) and a trace.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax._src import config
from jax._src.interpreters import mlir
from jax._src.lax import lax
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo

from frit._jax import PLATFORM

# The routines' errors in ulp on any device, for real and for complex numbers. The real ones are the bounds in
# frit-kernel/tests/element/accuracy.rs, and the complex ones twice what conformance/accuracy.py finds. The errors of a
# complex `exp2` and `logistic` have no bound: one grows with the angle, and the other near the poles.
_ERRORS = {
    "sqrt": (0.5, 4),
    "rsqrt": (1.5, 6),
    "cbrt": (1, math.inf),
    "exp": (2, 6),
    "exp2": (2, math.inf),
    "expm1": (1.5, 7),
    "log": (1.5, 4),
    "log2": (1.5, 5),
    "log1p": (1.5, 5),
    "logistic": (4.5, math.inf),
    "sin": (2, 5),
    "cos": (2, 5),
    "tan": (4, 8),
    "tanh": (2.5, 12),
}
_ROUNDING = 0.501
# An absolute tolerance can be met only by these, whose real values are at most 1.
_BOUNDED = {"logistic", "sin", "cos", "tanh"}


def install() -> None:
    """Wraps the rules that `elementary` has left."""
    for name in _ERRORS:
        primitive = getattr(lax, f"{name}_p")
        entry = mlir._platform_specific_lowerings[PLATFORM].get(primitive) or mlir._lowerings[primitive]
        mlir.register_lowering(primitive, functools.partial(_lower, name, entry.rule), platform=PLATFORM)


def _lower(name: str, rule: Any, ctx: mlir.LoweringRuleContext, x: ir.Value, *, accuracy: Any = None) -> Any:
    aval: Any = ctx.avals_out[0]
    if accuracy in (None, lax.AccuracyMode.DEFAULT) or not _needs_double(name, aval.dtype, accuracy):
        return rule(ctx, x, accuracy=None)
    wide = aval.update(dtype=np.dtype(np.complex128 if aval.dtype.kind == "c" else np.float64))
    narrow_type, wide_type = (mlir.aval_to_ir_type(ctx.module_context, each) for each in (aval, wide))
    with config.enable_x64(True):
        (result,) = rule(ctx.replace(avals_in=[wide], avals_out=[wide]), hlo.convert(wide_type, x), accuracy=None)
    return [hlo.convert(narrow_type, result)]


def _needs_double(name: str, dtype: np.dtype, accuracy: Any) -> bool:
    info, is_complex = jnp.finfo(dtype), dtype.kind == "c"
    # A narrower type is computed in `f32`. Both parts of a complex number are rounded.
    error = _ROUNDING if info.bits < 32 else _ERRORS[name][is_complex]
    least = min(error, _ROUNDING * 2**0.5 if is_complex else _ROUNDING) if info.bits < 64 else error
    if accuracy is lax.AccuracyMode.HIGHEST:
        return bool(least < error)
    if error == math.inf:
        least = error
    absolute = accuracy.atol if name in _BOUNDED and not is_complex else 0
    allowed = max(accuracy.ulps, accuracy.rtol / float(info.eps), absolute / float(info.eps))
    if least > allowed:
        best = "Its error has no bound" if least == math.inf else f"It can promise {least:.3g} ulp"
        raise NotImplementedError(
            f"Frit cannot meet `accuracy=Tolerance(atol={accuracy.atol}, rtol={accuracy.rtol}, ulps={accuracy.ulps})` "
            f"for `{name}` of {dtype}. {best}."
        )
    return bool(error > allowed)
