"""Which axes of a grid must be gone through in order, and which arrays may be changed in place."""

from typing import Any

import numpy as np

from frit._jax.pallas import ranges
from frit._jax.pallas.survey import Survey, Use


def sequential(survey: Survey, slots: list[int], semantics: Any) -> list[int]:
    """Programs run at once, as under Triton. But an axis is a loop if its size is computed, if the kernel asks for
    that, if along it a program may read what another has left in an array or in scratch memory, or if a store is
    shifted to where another program's may be."""
    mapping = survey.mapping
    found = {axis for axis, size in enumerate(mapping.grid) if not isinstance(size, int)}
    asked = zip(survey.visible, semantics or (), strict=False)
    found.update(axis for axis, word in asked if getattr(word, "value", word) == "arbitrary")
    for scratch in {use.reference for use in survey.uses if use.reference >= len(slots)}:
        found |= _carrying(survey, scratch)
    for slot in set(slots):
        uses = [use for use in survey.uses if use.reference < len(slots) and slots[use.reference] == slot]
        shifts = any(np.any(survey.in_array(use).shifted) for use in uses if use.kind == "store")
        if shifts or len({use.kind for use in uses}) > 1:
            found |= _overlapping(survey, uses)
    return sorted(found)


def reads_after_writing(survey: Survey, operand: int, output: int) -> bool:
    """Whether a program may read an input that it never writes, after it has written the output."""
    uses = [use for use in survey.uses if use.reference == operand or (use.reference == output and use.kind != "load")]
    inputs = [use for use in uses if use.reference == operand]
    return all(use.kind == "load" for use in inputs) and any(use.reference == output for use in uses[: len(inputs)])


def keep_apart(survey: Survey, *references: int) -> bool:
    """Whether no two programs touch the same element, if these references are to one array."""
    is_static = all(isinstance(size, int) for size in survey.mapping.grid)
    return is_static and not _overlapping(survey, [use for use in survey.uses if use.reference in references])


def _carrying(survey: Survey, scratch: int) -> set[int]:
    """A program that fills the scratch memory before it reads any starts a chain, which the next ones continue."""
    if not np.any(survey.inherits[scratch]):
        return set()
    starts = np.broadcast_to(survey.filled[scratch] & ~survey.inherits[scratch], survey.shape)
    return _varying(survey, [np.cumsum(starts)])


def _overlapping(survey: Survey, uses: list[Use]) -> set[int]:
    """The axes along which programs may touch the same element."""
    labels = []
    for dim in zip(*(survey.in_array(use).box for use in uses), strict=True):
        low, high = (np.broadcast_to(bound, survey.shape).ravel() for bound in ranges.hull(list(dim)))
        order = np.argsort(low)
        label = np.zeros(len(order), np.int64)
        label[order[1:]] = np.cumsum(low[order[1:]] > np.maximum.accumulate(high[order])[:-1])
        labels.append(label)
    return _varying(survey, labels)


def _varying(survey: Survey, labels: list[Any]) -> set[int]:
    """The axes along which programs differ that have all their labels in common."""
    if not survey.is_exact or not labels:
        return {axis for axis, size in enumerate(survey.mapping.grid) if not isinstance(size, int) or size > 1}
    if not survey.shape:
        return set()
    order = np.lexsort(labels)
    together = np.all([np.diff(label[order]) == 0 for label in labels], axis=0)
    return {axis for axis, ids in enumerate(np.unravel_index(order, survey.shape)) if np.diff(ids)[together].any()}
