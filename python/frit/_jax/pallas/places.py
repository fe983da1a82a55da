"""Where the elements of an access lie, and the primitives that access them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.state import indexing, types

from frit._jax import PLATFORM, custom_call


@dataclass(frozen=True)
class Coordinate:
    """`index` plus `step` times an element's own coordinate in dimension `along`. The index is a scalar, or has the
    shape of the elements."""

    index: Any
    along: int = 0
    step: int = 0
    overhangs: bool = False

    def moved(self, start: Any, stride: int = 1) -> "Coordinate":
        return replace(self, index=integer(start) + self.index * stride, step=self.step * stride)

    def spelt_out(self, shape: Sequence[int]) -> jax.Array:
        steps = lax.broadcasted_iota(jnp.int32, shape, self.along) * self.step if self.step else 0
        return jnp.broadcast_to(self.index + steps, shape)


def integer(index: Any) -> jax.Array:
    index = jnp.asarray(index)
    return jnp.asarray(index, jnp.int64 if index.dtype.itemsize == 8 else jnp.int32)


def locate(view: Any, transforms: Sequence[Any], wrapped: float) -> tuple[tuple[int, ...], list[Coordinate]]:
    """The shape of the elements that the transforms pick from a view, and their coordinates in it. A computed index
    that is negative counts from the end if its rank is less than `wrapped`."""
    views = [view]
    for transform in transforms:
        views.append(transform.transform_type(views[-1]))
    shape = views[-1].shape
    coordinates = [Coordinate(jnp.int32(0), dim, 1) for dim in range(len(shape))]
    for transform, before in reversed(list(zip(transforms, views, strict=False))):
        match transform:
            case indexing.NDIndexer():
                coordinates = _indexed(transform, coordinates, shape, wrapped, is_last=transform is transforms[-1])
            case types.TransposeTransform(permutation=permutation):
                coordinates = [coordinates[dim] for dim in np.argsort(permutation)]
            case types.ReshapeTransform(shape=after):
                position = sum(x.spelt_out(shape) * math.prod(after[dim + 1 :]) for dim, x in enumerate(coordinates))
                coordinates = [Coordinate(x) for x in jnp.unravel_index(position, before.shape)]
            case _:
                raise NotImplementedError(f"a reference that is viewed through `{type(transform).__name__}`")
    return shape, coordinates


def _indexed(
    indexer: Any, picked: list[Coordinate], shape: tuple[int, ...], wrapped: float, is_last: bool
) -> list[Coordinate]:
    """As in NumPy, the dimensions of the index arrays take the place of the first, unless slices lie between them."""
    if indexer.is_dynamic_size:
        raise NotImplementedError("a slice whose size is computed")
    arrays = [dim for dim, index in enumerate(indexer.indices) if not isinstance(index, indexing.Slice)]
    first = arrays[0] if arrays and arrays[-1] - arrays[0] < len(arrays) else 0
    dims = range(first, first + len(indexer.int_indexer_shape))
    sliced = iter(x for dim, x in enumerate(picked) if dim not in dims)

    def coordinate(index: Any, length: int) -> Coordinate:
        if isinstance(index, indexing.Slice):
            return next(sliced).moved(index.start, index.stride)
        if not isinstance(index, core.Tracer):
            index = np.where(np.asarray(index) < 0, np.asarray(index) + length, index)
        elif np.ndim(index) < wrapped:
            index = jnp.where(integer(index) < 0, integer(index) + length, integer(index))
        if not np.ndim(index):
            return Coordinate(integer(index))
        index = jnp.broadcast_to(integer(index), indexer.int_indexer_shape)
        if is_last:
            return Coordinate(lax.broadcast_in_dim(index, shape, dims))
        return Coordinate(index[tuple(picked[dim].spelt_out(shape) for dim in dims)])

    return [coordinate(index, length) for index, length in zip(indexer.indices, indexer.shape, strict=True)]


def access(name: str, operands: Sequence[Any], place: list[Coordinate], change: str = "", expected: Any = ()) -> Any:
    """One of Frit's loads, stores and atomics. The operands are the array, the mask, and the fill or the data."""
    words = [change, *(f"{x.along}:{x.step}{':overhang' * x.overhangs}" for x in place)]
    return _primitive(name).bind(*operands, *(x.index for x in place), *expected, config=" ".join(words))


@functools.cache
def _primitive(name: str) -> core.Primitive:
    def results(array: Any, _mask: Any, elements: Any, *_: Any, config: str) -> list[Any]:
        avals = {"load": [elements], "store": [array], "atomic": [array, elements]}[name]
        return [core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, config: str) -> Any:
        return custom_call(ctx, name, operands, config)

    primitive = core.Primitive(f"frit_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(results)
    mlir.register_lowering(primitive, rule, platform=PLATFORM)
    return primitive
