"""Lowering rules for primitives whose modules are slow to import. Each is registered when it is first looked up."""

import sys
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir

from frit._jax import PLATFORM


def install() -> None:
    mlir._platform_specific_lowerings[PLATFORM] = _Rules(mlir._platform_specific_lowerings[PLATFORM])


class _Rules(dict[Any, Any]):
    def get(self, primitive: Any, default: Any = None) -> Any:
        if primitive.name in _DEFERRED and not super().__contains__(primitive):
            module, rule = _DEFERRED[primitive.name]
            # Another library may have a primitive of the same name.
            if primitive is getattr(sys.modules.get(module), f"{primitive.name}_p", None):
                mlir.register_lowering(cast(Any, primitive), rule, platform=PLATFORM)
        return super().get(primitive, default)

    def __contains__(self, primitive: Any) -> bool:
        return self.get(primitive) is not None


def _check(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    from jax._src import checkify

    return checkify.check_lowering_rule(ctx, *args, **params)


def _sparse_solve(data: jax.Array, columns: jax.Array, starts: jax.Array, b: jax.Array, **_: Any) -> jax.Array:
    """Frit has no sparse factorisation, so the matrix is made dense. Entries past the last row's end are dropped."""
    rows = jnp.searchsorted(starts, jnp.arange(data.size, dtype=starts.dtype), side="right") - 1
    dense = jnp.zeros((b.size, b.size), data.dtype).at[rows, columns].add(data, mode="drop")
    return jnp.asarray(jnp.linalg.solve(dense, b))


def _pallas_call(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    from frit._jax import pallas

    return pallas.lower(ctx, *args, **params)


# For each primitive's name: the module that defines it, and its rule.
_DEFERRED: dict[str, tuple[str, Any]] = {
    "check": ("jax._src.checkify", _check),
    "spsolve": ("jax.experimental.sparse.linalg", mlir.lower_fun(_sparse_solve, multiple_results=False)),
    "pallas_call": ("jax._src.pallas.pallas_call", _pallas_call),
}
