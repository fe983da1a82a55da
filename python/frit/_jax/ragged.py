"""Lowers ``lax.ragged_dot_general`` to a grouped matmul, where JAX would multiply every row by every group."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lax import lax

from frit._jax import PLATFORM, custom_call

_grouped = core.Primitive("frit_ragged_dot")


def install() -> None:
    _grouped.def_abstract_eval(_grouped_type)
    mlir.register_lowering(_grouped, _lower_grouped, platform=PLATFORM)
    mlir.register_lowering(lax.ragged_dot_general_p, _lower, platform=PLATFORM)


def _grouped_type(left: Any, right: Any, ends: Any, *, sums_rows: bool, dtype: Any, **_: Any) -> core.ShapedArray:
    rows = (*ends.shape, left.shape[1]) if sums_rows else left.shape[:1]
    return core.ShapedArray((*rows, right.shape[-1]), dtype)


def _lower_grouped(ctx: mlir.LoweringRuleContext, *operands: Any, sums_rows: bool, highest: bool, **_: Any) -> Any:
    return custom_call(ctx, "ragged_dot", operands, " ".join(["sums_rows"] * sums_rows + ["highest"] * highest))


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    """JAX's dense form serves for ragged batches, which it does not multiply out, and for the rarest spellings."""
    avals: Any = ctx.avals_in
    out: Any = ctx.avals_out[0]
    numbers, precision = params["ragged_dot_dimension_numbers"], params["precision"]
    (terms, _), (batch, _) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    peers = list(terms) if ragged in terms else _others(avals[0].ndim, terms, batch)
    is_plain = precision is None or isinstance(precision, tuple)
    is_static = all(core.is_constant_shape(aval.shape) for aval in avals)
    if not (is_plain and is_static and peers == [ragged] and params.get("group_offset") is None):
        return mlir.lower_fun(lax._ragged_dot_general_impl, multiple_results=False)(ctx, *operands, **params)
    highest = precision is not None and any(side != lax.Precision.DEFAULT for side in precision)

    def grouped(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        return _multiply(left, right, sizes, numbers, highest=highest, dtype=out.dtype).reshape(out.shape)

    return mlir.lower_fun(grouped, multiple_results=False)(ctx, *operands)


def _others(rank: int, *taken: Any) -> list[int]:
    return [dim for dim in range(rank) if not any(dim in dims for dims in taken)]


def _joined(array: jax.Array, *parts: Any) -> jax.Array:
    """The array with one dimension for each list of its own."""
    shape = [math.prod(array.shape[dim] for dim in dims) for dims in parts]
    return array.transpose([dim for dims in parts for dim in dims]).reshape(shape)


def _multiply(left: jax.Array, right: jax.Array, sizes: jax.Array, numbers: Any, **params: Any) -> jax.Array:
    (terms, right_terms), (batch, right_batch) = numbers.dot_dimension_numbers
    (ragged,), group = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    sums_rows, rows = ragged in terms, left.shape[ragged]
    if left.dtype != right.dtype:
        left, right = left.astype(params["dtype"]), right.astype(params["dtype"])
    columns = _others(right.ndim, right_terms, right_batch, group)
    right = _joined(right, right_batch, *([] if sums_rows else [group]), right_terms, columns)
    sizes = jnp.broadcast_to(sizes, (*(left.shape[dim] for dim in batch), sizes.shape[-1]))
    left = _joined(left, batch, [ragged], _others(left.ndim, batch, [ragged]) if sums_rows else terms)
    sizes = jnp.clip(sizes.reshape(len(left), sizes.shape[-1]).astype(jnp.int32), 0, rows)
    ends = jnp.minimum(jnp.cumsum(sizes, 1, dtype=jnp.int32), rows)

    def member(operands: Any) -> jax.Array:
        product: jax.Array = _grouped.bind(*operands, sums_rows=sums_rows, **params)
        return product

    if not batch:
        return member((left[0], right[0], ends[0]))
    products = jax.lax.map(member, (left, right, ends))
    return jnp.swapaxes(products, 0, 1) if sums_rows else products
