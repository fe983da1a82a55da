"""Generators that have no key: ``lax.rng_uniform`` and cuDNN's dropout. The host's count of draws is the key."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback, core, dispatch, effects
from jax._src.interpreters import batching, mlir
from jax._src.lax import lax
from jax._src.lib.mlir import ir

from frit._jax import PLATFORM

_KEY = core.ShapedArray((2,), np.dtype(np.uint32))
_draws = itertools.count()


class _Draw(effects.Effect):
    """JAX saves the result of what has an effect. A gradient that drew again would be that of another mask."""


_draw, _DRAWS = core.Primitive("draw"), frozenset([_Draw()])


def fresh_key(seed: int, data: jax.Array) -> jax.Array:
    """A new key each time that it runs, and for each instance of a ``vmap`` of the data."""
    words = _draw.bind(jax.lax.stop_gradient(data).ravel()[:0], instances=())
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), seed)


def _batch(args: Any, dims: Any, *, instances: tuple[int, ...]) -> tuple[jax.Array, int]:
    return _draw.bind(*args, instances=(args[0].shape[dims[0]], *instances)), 0


def _lower_draw(ctx: mlir.LoweringRuleContext, _: ir.Value, *, instances: tuple[int, ...]) -> Any:
    def next_keys() -> list[np.ndarray]:
        return [np.array([_next_key() for _ in np.ndindex(instances)], np.uint32).reshape(*instances, 2)]

    avals: Any = ctx.avals_out
    return callback.emit_python_callback(ctx, next_keys, None, [], [], avals, has_side_effect=True)[0]


def install() -> None:
    for allowed in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.remat_allowed_effects,
        effects.custom_derivatives_allowed_effects,
    ):
        allowed.add_type(_Draw)
    _draw.def_impl(functools.partial(dispatch.apply_primitive, _draw))
    _draw.def_effectful_abstract_eval(lambda _, instances: (_KEY.update(shape=(*instances, 2)), _DRAWS))
    batching.primitive_batchers[_draw] = _batch
    mlir.register_lowering(_draw, _lower_draw, platform=PLATFORM, cacheable=False)
    mlir.register_lowering(lax.rng_uniform_p, _lower, platform=PLATFORM, cacheable=False)


def _lower(ctx: mlir.LoweringRuleContext, low: ir.Value, high: ir.Value, *, shape: Any) -> Any:
    (key,), *_ = callback.emit_python_callback(ctx, _next_key, None, [], [], [_KEY], has_side_effect=True)
    rule = mlir.lower_fun(_uniform, multiple_results=False)
    return rule(ctx.replace(avals_in=[_KEY, *ctx.avals_in]), key, low, high, shape=shape)


def _next_key() -> list[np.ndarray]:
    return [np.array(divmod(next(_draws), 1 << 32), np.uint32)]


def _uniform(words: jax.Array, low: jax.Array, high: jax.Array, *, shape: Any) -> jax.Array:
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    if jnp.issubdtype(low.dtype, jnp.integer):
        return jax.random.randint(key, shape, low, high, low.dtype)
    # Rounding could otherwise reach the upper bound.
    return jnp.minimum(jax.random.uniform(key, shape, low.dtype, low, high), jnp.nextafter(high, low))
