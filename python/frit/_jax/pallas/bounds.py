"""What becomes of an index that is outside its reference, and which indices are proved to be inside.

The rules are those of `interpret=True`, and each view of a reference applies them on its own.

- A *window* has only scalars and slices without strides. It is *shifted* as by `lax.dynamic_slice`: a negative start
  counts from the end, and then the whole moves to fit.
- Otherwise each element's index counts from the end if it is negative. If it is still outside, a load takes the nearest
  element, and a store or an atomic is skipped.
- An access that takes a mask *pads* the reference instead of shifting: where a slice is outside, nothing is changed,
  and a load finds uninitialised memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax._src.state import indexing

from frit._jax.pallas import linear
from frit._jax.pallas.linear import Form, Known
from frit._jax.pallas.ranges import Range


@dataclass(frozen=True)
class Doubt:
    """What is not ruled out of an index, and a power of two that divides it or its slice's start."""

    is_negative: bool = True
    is_beyond: bool = True
    alignment: int = 1

    @property
    def is_outside(self) -> bool:
        return self.is_negative or self.is_beyond

    def joined(self, other: "Doubt") -> "Doubt":
        alignment = math.gcd(self.alignment, other.alignment)
        return Doubt(self.is_negative or other.is_negative, self.is_beyond or other.is_beyond, alignment)


type Doubts = dict[tuple[int, int], Doubt]
"""Those of an access, by the number of a transform and of a dimension."""


def pads(primitive: str, mask: Any) -> bool:
    return primitive.startswith("masked_") or mask is not None


def is_window(indexer: Any) -> bool:
    return all(x.stride == 1 if isinstance(x, indexing.Slice) else not _shape(x) for x in indexer.indices)


def array_dims(indexer: Any) -> range:
    """As in NumPy, the dimensions of the index arrays take the place of the first, unless slices lie between them."""
    arrays = [dim for dim, index in enumerate(indexer.indices) if not isinstance(index, indexing.Slice)]
    first = arrays[0] if arrays and arrays[-1] - arrays[0] < len(arrays) else 0
    return range(first, first + len(indexer.int_indexer_shape))


def doubts(transforms: Sequence[Any], read: Callable[[Any], Known], facts: Sequence[Form], reached: Any) -> Doubts:
    """The facts are the mask's, whose axes are those of the last transform's result."""
    found = {}
    for k, indexer in enumerate(transforms):
        if not isinstance(indexer, indexing.NDIndexer) or indexer.is_dynamic_size:
            continue
        own = facts if k == len(transforms) - 1 else ()
        for dim, (start, form) in enumerate(_forms(indexer, read)):
            margins = form, Form(offset=indexer.shape[dim] - 1).plus(form, -1)
            is_negative, is_beyond = (bool(np.any(reached & (linear.least(x, own) < 0))) for x in margins)
            found[k, dim] = Doubt(is_negative, is_beyond, start.alignment)
    return found


def _forms(indexer: Any, read: Callable[[Any], Known]) -> list[tuple[Known, Form]]:
    """For each dimension, the index or the slice's start, and the index of every element."""
    dims = array_dims(indexer)
    rank = len(dims) + sum(isinstance(index, indexing.Slice) for index in indexer.indices)
    axes = (dim - rank for dim in range(rank) if dim not in dims)

    def form(index: Any) -> tuple[Known, Form]:
        if isinstance(index, indexing.Slice):
            start = read(index.start)
            return start, start.form.plus(linear.iota(int(index.size), next(axes)), index.stride)
        return read(index), read(index).form.with_axes(lambda axis: axis + dims.stop - rank)

    return list(map(form, indexer.indices))


def box(indexer: Any, read: Callable[[Any], Known], pads: bool) -> tuple[list[Range], Any]:
    """Bounds on the elements that are accessed, and which programs are seen to shift them."""
    found, shifts, is_shifted = [], is_window(indexer) and not pads, np.False_
    for index, length in zip(indexer.indices, indexer.shape, strict=True):
        start, size, stride = (
            (index.start, index.size, index.stride) if isinstance(index, indexing.Slice) else (index, 1, 1)
        )
        if not isinstance(size, int) or not (starts := read(start).range):
            found.append(Range(0, length - 1))
            continue
        low, high = starts.low, starts.high + (size - 1) * stride
        is_shifted = is_shifted | (shifts & (high >= length))
        last_start = max(length - size, 0) if shifts else length - 1
        found.append(Range(np.clip(low, 0, last_start), np.where(low < 0, length - 1, np.minimum(high, length - 1))))
    return found, is_shifted


def shifted_range(index: Range, length: int) -> Range:
    """Bounds on a scalar index once it is shifted."""
    straddles, turn = (index.low < 0) & (index.high >= 0), np.where(index.high < 0, length, 0)
    low, high = (np.clip(bound + turn, 0, length - 1) for bound in index)
    return Range(low, np.where(straddles, length - 1, high))


def _shape(index: Any) -> tuple[int, ...]:
    """Of a value, or of a jaxpr's variable."""
    return tuple(np.shape(getattr(index, "aval", index)))
