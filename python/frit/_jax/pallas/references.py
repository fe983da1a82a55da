"""Reading and changing what a kernel's references refer to."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import core

from frit._jax.pallas import places
from frit._jax.pallas.places import Coordinate
from frit._jax.pallas.survey import Doubts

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
    """A program's part of one dimension of an array. Without a size it is one element, hidden from the kernel."""

    start: Any
    size: int | None
    overhangs: bool


@dataclass(frozen=True)
class Reference:
    """A block of an array in memory that all programs share, or else an array that is the program's own."""

    slot: Hashable
    block: list[Block] | None = None
    in_memory: bool = False


class Access:
    """Some elements of a reference."""

    def __init__(
        self,
        contents: dict[Any, Any],
        reference: Reference,
        transforms: Sequence[Any],
        doubts: Doubts,
        mask: Any = None,
    ) -> None:
        self.contents, self.slot, self.in_memory = contents, reference.slot, reference.in_memory
        array = contents[self.slot]
        block = reference.block or [Block(0, size, overhangs=False) for size in array.shape]
        view = core.ShapedArray(tuple(dim.size for dim in block if dim.size is not None), array.dtype)
        # A masked index array is left as it is: its negative elements are those that the mask is there to exclude.
        wrapped = 0 if not doubts.is_negative else math.inf if mask is None else 1
        self.shape, coordinates = places.locate(view, transforms, wrapped)
        seen = [(dim.size, size) for dim, size in zip(block, array.shape, strict=True) if dim.size is not None]
        self.fences = [
            (x, size) for x, (size, whole) in zip(coordinates, seen, strict=True) if doubts.strays and size < whole
        ]
        inside = iter(coordinates)
        self.place = [
            replace((Coordinate(0) if dim.size is None else next(inside)).moved(dim.start), overhangs=dim.overhangs)
            for dim in block
        ]
        self.is_masked, self.mask = mask is not None, jnp.broadcast_to(True if mask is None else mask, self.shape)

    def load(self, fill: Any = None) -> jax.Array:
        if self._holds_keys() and not self.is_masked:
            keys = self.contents[self.slot][tuple(x.spelt_out(self.shape) for x in self.place)]
            return jnp.broadcast_to(keys, self.shape)
        array, fill = self.contents[self.slot], self._elements(0 if fill is None else fill)
        if window := self._window():
            return lax.dynamic_slice(array, *window).reshape(self.shape)
        return jnp.asarray(places.access("load", [array, self.mask, fill], self.place)[0])

    def store(self, data: Any) -> None:
        array, data = self.contents[self.slot], self._elements(data)
        if self.in_memory and self.fences and not self.is_masked:
            # What is outside the block goes outside the array, where it is skipped or reported.
            inside = self.mask
            for x, size in self.fences:
                inside &= (x.spelt_out(self.shape) >= 0) & (x.spelt_out(self.shape) < size)
            (array,) = places.access("store", [array, inside, data], self.place)
            beyond = [Coordinate(jnp.int32(size)) for size in array.shape]
            (array,) = places.access("store", [array, ~inside, data], beyond)
        elif self.in_memory:
            (array,) = places.access("store", [array, self.mask, data], self.place)
        elif window := self._window():
            array = lax.dynamic_update_slice(array, data.reshape(window[1]), window[0])
        else:
            array = array.at[self._indices()].set(data, mode="drop")
        self.contents[self.slot] = array

    def change(self, change: str, data: Any, expected: Any = None) -> jax.Array:
        """An atomic. Gives what was there before."""
        array, data = self.contents[self.slot], self._elements(data)
        if self.in_memory:
            operands, last = [array, self.mask, data], [] if expected is None else [self._elements(expected)]
            self.contents[self.slot], before = places.access("atomic", operands, self.place, change, last)
            return jnp.asarray(before)
        before = self.load()
        if change in ("add", "maximum", "minimum") and array.ndim:
            self.contents[self.slot] = getattr(array.at[self._indices()], change[:3])(data, mode="drop")
        elif expected is None:
            self.store(_COMBINERS[change](before, data))
        else:
            self.store(jnp.where(before == expected, data, before))
        return before

    def _holds_keys(self) -> bool:
        return bool(jnp.issubdtype(self.contents[self.slot].dtype, jax.dtypes.prng_key))

    def _elements(self, value: Any) -> jax.Array:
        if self._holds_keys():
            raise NotImplementedError("a store or a masked load of random keys")
        return jnp.broadcast_to(jnp.asarray(value, self.contents[self.slot].dtype), self.shape)

    def _indices(self) -> tuple[jax.Array, ...]:
        """Past the end for what is masked off, or before the start."""
        indices = zip((x.spelt_out(self.shape) for x in self.place), self.contents[self.slot].shape, strict=True)
        return tuple(jnp.where(self.mask & (index >= 0), index, size) for index, size in indices)

    def _window(self) -> tuple[list[Any], list[int]] | None:
        """The starts and sizes of a plain slice of a program's own array, which Frit can keep in registers."""
        is_plain = all(x.step in (0, 1) and not x.overhangs and not jnp.ndim(x.index) for x in self.place)
        is_in_order = [x.along for x in self.place if x.step] == list(range(len(self.shape)))
        if self.in_memory or self.is_masked or not is_plain or not is_in_order:
            return None
        return [jnp.int32(x.index) for x in self.place], [self.shape[x.along] if x.step else 1 for x in self.place]
