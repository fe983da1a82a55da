"""Where the elements of an access lie, and the primitives that access them."""

import functools
import math
from collections.abc import Callable, Sequence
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
from frit._jax.pallas import bounds
from frit._jax.pallas.bounds import Doubt, Doubts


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


def shifted(start: Any, size: int, length: int, alignment: int = 1) -> tuple[jax.Array, jax.Array]:
    """The start of a slice as `lax.dynamic_slice` takes it, and whether it had to move to fit. The alignment is a power
    of two that divides all three numbers. The result is in that unit, so that the compiler still sees the factor."""
    start, last = integer(start), (length - size) // alignment
    start = _wrapped(start >> (alignment.bit_length() - 1), length // alignment)
    return jnp.clip(start, 0, last), (start < 0) | (start > last)


def _wrapped(index: jax.Array, length: int) -> jax.Array:
    return jnp.where(index < 0, index + length, index)


def reported(value: jax.Array, strays: Any) -> jax.Array:
    """The value, as the fill of a load that is outside its array. So it costs a device nothing, and the simulator
    reports it where `strays` holds."""
    operands = [jnp.zeros(1, value.dtype), jnp.broadcast_to(strays, value.shape), value]
    return jnp.asarray(access("load", operands, [Coordinate(jnp.int32(1))])[0])


class Elements:
    """What some transforms pick from a view, by the rules in `bounds`: its shape, its coordinates in the view, and
    which elements are `inside`, unless all are. `report` is as `reported`."""

    def __init__(
        self,
        view: Any,
        transforms: Sequence[Any],
        doubts: Doubts,
        *,
        mask: Any,
        pads: bool,
        reads: bool,
        report: Callable[[jax.Array, Any], jax.Array],
    ) -> None:
        views = [view]
        for transform in transforms:
            views.append(transform.transform_type(views[-1]))
        self.shape = shape = views[-1].shape
        self.inside: jax.Array | None = None
        self._mask, self._pads, self._reads, self._report = mask, pads, reads, report
        coordinates = [Coordinate(jnp.int32(0), dim, 1) for dim in range(len(shape))]
        for k, transform in reversed(list(enumerate(transforms))):
            match transform:
                case indexing.NDIndexer():
                    own = [doubts.get((k, dim), Doubt()) for dim in range(len(transform.shape))]
                    coordinates = self._indexed(transform, own, coordinates, is_last=k == len(transforms) - 1)
                case types.TransposeTransform(permutation=permutation):
                    coordinates = [coordinates[dim] for dim in np.argsort(permutation)]
                case types.ReshapeTransform(shape=after):
                    position = sum(
                        x.spelt_out(shape) * math.prod(after[dim + 1 :]) for dim, x in enumerate(coordinates)
                    )
                    coordinates = [Coordinate(x) for x in jnp.unravel_index(position, views[k].shape)]
                case _:
                    raise NotImplementedError(f"a reference that is viewed through `{type(transform).__name__}`")
        self.coordinates = coordinates

    def _indexed(self, indexer: Any, doubts: list[Doubt], picked: list[Coordinate], is_last: bool) -> list[Coordinate]:
        if indexer.is_dynamic_size:
            raise NotImplementedError("a slice whose size is computed")
        dims, is_window = bounds.array_dims(indexer), bounds.is_window(indexer)
        sliced = iter(x for dim, x in enumerate(picked) if dim not in dims)

        def from_array(index: jax.Array) -> Coordinate:
            if not index.ndim:
                return Coordinate(index)
            index = jnp.broadcast_to(index, indexer.int_indexer_shape)
            if is_last:
                return Coordinate(lax.broadcast_in_dim(index, self.shape, dims))
            return Coordinate(index[tuple(picked[dim].spelt_out(self.shape) for dim in dims)])

        def coordinate(index: Any, length: int, doubt: Doubt) -> Coordinate:
            is_slice = isinstance(index, indexing.Slice)
            start, size = (index.start, index.size) if is_slice else (index, 1)
            if doubt.is_outside and is_window and not self._pads and size <= length:
                unit = math.gcd(doubt.alignment, size, length)
                start, doubt = self._report(*shifted(start, size, length, unit)) * unit, Doubt(False, False)
            found = next(sliced).moved(start, index.stride) if is_slice else from_array(integer(start))
            if not doubt.is_outside:
                return found
            if is_window and not is_slice:
                return self._fenced(Coordinate(_wrapped(found.index, length)), length)
            if is_slice and (self._pads or is_window):
                return self._fenced(found, length)
            each = found.spelt_out(self.shape)
            if doubt.is_negative:
                found = Coordinate(each := _wrapped(each, length))
            if not self._reads or not length:
                return self._fenced(found, length)
            return Coordinate(self._report(jnp.clip(each, 0, length - 1), self._mask & ((each < 0) | (each >= length))))

        return list(map(coordinate, indexer.indices, indexer.shape, doubts))

    def _fenced(self, coordinate: Coordinate, length: int) -> Coordinate:
        each = coordinate.spelt_out(self.shape)
        self.inside = (each >= 0) & (each < length) & (True if self.inside is None else self.inside)
        return coordinate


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
