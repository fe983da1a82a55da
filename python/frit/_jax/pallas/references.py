"""Reading and changing what a kernel's references refer to."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import core
from jax._src.pallas import primitives

from frit._jax.pallas import places
from frit._jax.pallas.bounds import Doubts
from frit._jax.pallas.places import Coordinate

_COMBINERS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
    "swap": lambda _, new: new,
}


@dataclass(frozen=True)
class Block:
    """A program's part of one dimension of an array. Without a size it is one element, hidden from the kernel. It
    `strays` if its index map named a block that the array lacks, and this is the nearest."""

    index: Any
    scale: int
    size: int | None
    overhangs: bool = False
    strays: Any = None


@dataclass(frozen=True)
class Reference:
    """A block of an array in memory that all programs share, or else an array that is the program's own."""

    slot: Hashable
    block: list[Block] | None = None
    in_memory: bool = False


@dataclass(frozen=True)
class _Place:
    """Where the elements of an access lie in the array, and which are inside the reference, unless all are."""

    coordinates: list[Coordinate]
    inside: jax.Array | None


class Access:
    """Some elements of a reference. See `bounds` for those outside it, and for `pads`."""

    def __init__(
        self,
        contents: dict[Any, Any],
        reference: Reference,
        transforms: Sequence[Any] = (),
        doubts: Doubts | None = None,
        mask: Any = None,
        pads: bool = False,
    ) -> None:
        self.contents, self.slot, self.in_memory = contents, reference.slot, reference.in_memory
        array = contents[self.slot]
        self.block = reference.block or [Block(0, 1, size) for size in array.shape]
        view: Any = core.ShapedArray(tuple(dim.size for dim in self.block if dim.size is not None), array.dtype)
        self.shape = functools.reduce(lambda view, transform: transform.transform_type(view), transforms, view).shape
        self.is_masked, self.mask = mask is not None, jnp.broadcast_to(True if mask is None else mask, self.shape)
        self._locate = functools.partial(
            places.Elements, view, transforms, doubts or {}, mask=self.mask, pads=pads, report=self._report
        )

    def load(self, fill: Any = None) -> jax.Array:
        array, place = self.contents[self.slot], self._place(reads=True)
        if self._holds_keys() and not self.is_masked:
            return jnp.broadcast_to(array[tuple(x.spelt_out(self.shape) for x in place.coordinates)], self.shape)
        fill = self._elements(0 if fill is None else fill)
        if window := self._window(place):
            return lax.dynamic_slice(array, *window).reshape(self.shape)
        if place.inside is not None and not jnp.iscomplexobj(array):
            fill = jnp.where(self.mask & ~place.inside, primitives.uninitialized_value((), array.dtype), fill)
        return jnp.asarray(places.access("load", [array, self._active(place), fill], place.coordinates)[0])

    def store(self, data: Any) -> None:
        array, data, place = self.contents[self.slot], self._elements(data), self._place(reads=False)
        if self.in_memory:
            (array,) = places.access("store", [array, self._active(place), data], place.coordinates)
        elif window := self._window(place):
            array = lax.dynamic_update_slice(array, data.reshape(window[1]), window[0])
        else:
            array = array.at[self._indices(place)].set(data, mode="drop")
        self.contents[self.slot] = array

    def change(self, change: str, data: Any, expected: Any = None) -> jax.Array:
        """An atomic. Gives what was there before."""
        array, data, place = self.contents[self.slot], self._elements(data), self._place(reads=False)
        if self.in_memory:
            operands, last = [array, self._active(place), data], [] if expected is None else [self._elements(expected)]
            self.contents[self.slot], before = places.access("atomic", operands, place.coordinates, change, last)
            return jnp.asarray(before)
        before = self.load()
        if change in ("add", "maximum", "minimum") and array.ndim:
            self.contents[self.slot] = getattr(array.at[self._indices(place)], change[:3])(data, mode="drop")
        elif expected is None:
            self.store(_COMBINERS[change](before, data))
        else:
            self.store(jnp.where(before == expected, data, before))
        return before

    def _place(self, reads: bool) -> _Place:
        elements = self._locate(reads=reads)
        within = iter(elements.coordinates)

        def in_array(dim: Block) -> Coordinate:
            index = dim.index if dim.strays is None or self.is_masked else self._report(dim.index, dim.strays)
            found = (Coordinate(0) if dim.size is None else next(within)).moved(index * dim.scale)
            return replace(found, overhangs=dim.overhangs)

        return _Place(list(map(in_array, self.block)), elements.inside)

    def _active(self, place: _Place) -> jax.Array:
        return self.mask if place.inside is None else self._report(self.mask & place.inside, self.mask & ~place.inside)

    def _report(self, value: jax.Array, strays: Any) -> jax.Array:
        return places.reported(value, strays) if self.in_memory else value

    def _holds_keys(self) -> bool:
        return bool(jnp.issubdtype(self.contents[self.slot].dtype, jax.dtypes.prng_key))

    def _elements(self, value: Any) -> jax.Array:
        if self._holds_keys():
            raise NotImplementedError("a store or a masked load of random keys")
        return jnp.broadcast_to(jnp.asarray(value, self.contents[self.slot].dtype), self.shape)

    def _indices(self, place: _Place) -> tuple[jax.Array, ...]:
        """Past the end for what is not accessed, or before the start."""
        indices = zip((x.spelt_out(self.shape) for x in place.coordinates), self.contents[self.slot].shape, strict=True)
        return tuple(jnp.where(self._active(place) & (index >= 0), index, size) for index, size in indices)

    def _window(self, place: _Place) -> tuple[list[Any], list[int]] | None:
        """The starts and sizes of a plain slice of a program's own array, which Frit can keep in registers."""
        along = place.coordinates
        is_plain = all(x.step in (0, 1) and not x.overhangs and not jnp.ndim(x.index) for x in along)
        is_in_order = [x.along for x in along if x.step] == list(range(len(self.shape)))
        if self.in_memory or self.is_masked or place.inside is not None or not is_plain or not is_in_order:
            return None
        return [jnp.int32(x.index) for x in along], [self.shape[x.along] if x.step else 1 for x in along]
