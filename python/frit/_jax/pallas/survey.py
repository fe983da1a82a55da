"""What each program of a kernel may do to each of its references."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import tree_util
from jax._src import core
from jax._src.pallas import core as pallas_core
from jax._src.state import indexing

from frit._jax.pallas import ranges
from frit._jax.pallas.ranges import Range

CALLS = {"jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "eval_jaxpr"}
_MOST_PROGRAMS = 1 << 22
_KINDS = {
    "get": "load",
    "masked_load": "load",
    "swap": "store",
    "masked_swap": "store",
    "addupdate": "update",
    "atomic_rmw": "atomic",
    "atomic_cas": "atomic",
}


@dataclass(frozen=True)
class Use:
    """A load, a store or an atomic, within a box of its block. The body of a loop is listed twice."""

    reference: int
    kind: str
    box: list[Range]


@dataclass(frozen=True)
class Doubts:
    """What is not ruled out of an access: a negative index, and an index outside the block."""

    is_negative: bool = True
    strays: bool = True


class Survey:
    """Follows a kernel with references as their positions, and other values as a `Range` or None.

    `filled` tells which programs have certainly stored the whole of a reference, and `inherits` which may read it
    before they have."""

    def __init__(self, jaxpr: core.Jaxpr, mapping: Any) -> None:
        self.mapping = mapping
        sizes = [max(size, 1) if isinstance(size, int) else 1 for size in mapping.grid]
        self.is_exact = math.prod(sizes) <= _MOST_PROGRAMS
        self.shape = sizes if self.is_exact else [1] * len(sizes)
        self.sizes = [ranges.constant(size) if isinstance(size, int) else None for size in mapping.grid]
        self.ids = [
            known and (Range(index, index) if self.is_exact else Range(np.int64(0), known.high - 1))
            for known, index in zip(self.sizes, np.indices(self.shape, sparse=True), strict=True)
        ]
        self.visible = [axis for axis in range(len(sizes)) if axis not in mapping.vmapped_dims]
        self.uses: list[Use] = []
        self._used: set[int] = set()
        self.doubts: dict[core.JaxprEqn, Doubts] = {}
        self.filled: dict[int, Any] = defaultdict(lambda: np.False_)
        self.inherits: dict[int, Any] = defaultdict(lambda: np.False_)
        self._follow(jaxpr, range(len(jaxpr.invars)), np.True_)

    def in_array(self, use: Use) -> list[Range]:
        """The box of a use, in the coordinates of the whole array."""
        position = use.reference - self.mapping.num_index_operands
        if position < 0:
            return use.box
        block = self.mapping.block_mappings[position]
        indices = self._follow(block.index_map_jaxpr, [*self.ids, *[None] * self.mapping.num_index_operands], np.True_)
        inside, box = iter(use.box), []
        for dim, index, length in zip(block.block_shape, indices, block.array_aval.shape, strict=False):
            part = Range(0, 0) if isinstance(dim, pallas_core.Squeezed) else next(inside)
            scale = dim.block_size if isinstance(dim, pallas_core.Blocked) else 1
            before = dim.padding[0] if isinstance(dim, pallas_core.Element) else 0
            if index is None:
                box.append(Range(0, length - 1))
            else:
                box.append(Range(index.low * scale + part.low - before, index.high * scale + part.high - before))
        return box

    def _follow(self, jaxpr: Any, arguments: Sequence[Any], reached: Any) -> list[Any]:
        constants = [None] * (len(jaxpr.all_invars) - len(arguments))
        values = dict(zip(jaxpr.all_invars, [*constants, *arguments], strict=True))

        def read(operand: Any) -> Any:
            return ranges.constant(operand.val) if isinstance(operand, core.Literal) else values.get(operand)

        self._used.update(map(id, [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]))
        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(operand) for operand in equation.invars], reached)
            values.update(zip(equation.outvars, results, strict=False))
        return [read(result) for result in jaxpr.outvars]

    def _apply(self, equation: core.JaxprEqn, operands: list[Any], reached: Any) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _KINDS:
            self._access(equation, operands, reached)
        elif name in ("program_id", "num_programs"):
            return [(self.ids if name == "program_id" else self.sizes)[self.visible[params["axis"]]]]
        elif name in CALLS:
            return self._follow(params.get("jaxpr") or params["call_jaxpr"], operands, reached)
        elif name in ("run_scoped", "run_state"):
            given = [x if isinstance(x, int) or name == "run_scoped" else None for x in operands]
            self._follow(params["jaxpr"], given + [None] * (len(params["jaxpr"].all_invars) - len(given)), reached)
        elif name == "cond":
            self._branches(params["branches"], operands[0], operands[1:], reached)
        elif name == "scan":
            self._scan(operands, reached, **params)
        elif name == "while":
            self._while(operands, reached, **params)
        elif len(equation.outvars) == 1:
            return [ranges.result(equation, operands)]
        return []

    def _branches(self, branches: Sequence[Any], index: Range | None, operands: list[Any], reached: Any) -> None:
        before, after = self.filled, []
        for k, branch in enumerate(branches):
            taken = np.True_ if index is None else (index.low <= k) & (k <= index.high)
            self.filled = before.copy()
            self._follow(branch, operands, reached & taken)
            after.append((self.filled, taken))
        self.filled = before
        for reference in {reference for filled, _ in after for reference in filled}:
            before[reference] = np.True_
            for filled, taken in after:
                before[reference] = before[reference] & (filled[reference] | ~taken)

    def _scan(self, operands: list[Any], reached: Any, jaxpr: Any, ft_in: Any, length: int, **_: Any) -> None:
        constants, initial, stacks = map(list, ft_in.update(operands).unpack())
        sums = {step.outvars[0]: step.invars for step in jaxpr.eqns if step.primitive.name == "add"}

        def counter(start: Any, carry: Any, result: Any) -> Range | None:
            match isinstance(start, Range) and isinstance(result, core.Var) and sums.get(result):
                case [x, core.Literal(val=step)] if x is carry and np.ndim(step) == 0:
                    return ranges.hull([start, Range(*(bound + int(step) * (length - 1) for bound in start))])
            return None

        carries = map(counter, initial, jaxpr.invars[len(constants) :], jaxpr.outvars)
        first = len(self.uses)
        if length:
            self._follow(jaxpr, [*constants, *carries, *[None] * len(stacks)], reached)
        self.uses += self.uses[first:]

    def _while(
        self, operands: list[Any], reached: Any, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
    ) -> None:
        carries = [None] * (len(operands) - cond_nconsts - body_nconsts)
        first, before = len(self.uses), self.filled.copy()
        self._follow(cond_jaxpr, [*operands[:cond_nconsts], *carries], reached)
        self._follow(body_jaxpr, [*operands[cond_nconsts:][:body_nconsts], *carries], reached)
        self.uses += self.uses[first:]
        self.filled = before

    def _access(self, equation: core.JaxprEqn, operands: list[Any], reached: Any) -> None:
        name, params, reference = equation.primitive.name, equation.params, operands[0]
        known = {id(variable): value for variable, value in zip(equation.invars, operands, strict=True)}
        transforms: Sequence[Any] = ()
        mask = None
        if tree := params.get("tree"):
            transforms = tree_util.tree_unflatten(tree, equation.invars[1 if name == "get" else 2 :])
        elif tree := params.get("args_tree"):
            _, transforms, *rest = tree.unflatten(equation.invars)
            mask = rest[0 if name == "masked_load" else 1]
        indices = [known[id(leaf)] for leaf in tree_util.tree_leaves(transforms)]
        is_unsigned = all(index is not None and np.min(index.low) >= 0 for index in indices)
        indexers = [x for x in transforms if isinstance(x, indexing.NDIndexer)]
        is_inside = all(_is_inside(*dim, known) for x in indexers for dim in zip(x.indices, x.shape, strict=True))
        earlier = self.doubts.get(equation, Doubts(False, False))
        self.doubts[equation] = Doubts(earlier.is_negative or not is_unsigned, earlier.strays or not is_inside)
        if not isinstance(reference, int):
            return
        aval: Any = equation.invars[0].aval
        box = [Range(0, size - 1) for size in aval.shape]
        if transforms and isinstance(transforms[0], indexing.NDIndexer):
            box = [_extent(*dim, known) for dim in zip(transforms[0].indices, aval.shape, strict=True)]
        kind = _KINDS[name]
        gives_old = kind == "store" and id(equation.outvars[0]) in self._used
        for part in ["load", "store"] if kind == "update" or gives_old else [kind]:
            self.uses.append(Use(reference, part, box))
            if part != "store":
                self.inherits[reference] = self.inherits[reference] | (reached & ~self.filled[reference])
            elif mask is None and all(map(_is_whole, transforms)):
                self.filled[reference] = np.True_


def _span(index: Any, known: dict[int, Any]) -> Range | None:
    is_slice = isinstance(index, indexing.Slice)
    start = index.start if is_slice else index
    found = known[id(start)] if id(start) in known else ranges.constant(start)
    if found is None or (is_slice and not isinstance(index.size, int)):
        return None
    return Range(found.low, found.high + ((index.size - 1) * index.stride if is_slice else 0))


def _is_inside(index: Any, length: int, known: dict[int, Any]) -> bool:
    found = _span(index, known)
    return found is not None and np.min(found.low) >= 0 and np.max(found.high) < length


def _extent(index: Any, length: int, known: dict[int, Any]) -> Range:
    low, high = _span(index, known) or (0, length - 1)
    return Range(np.clip(low, 0, length - 1), np.where(low < 0, length - 1, np.minimum(high, length - 1)))


def _is_whole(transform: Any) -> bool:
    def covers(index: Any, length: int) -> bool:
        if isinstance(index, indexing.Slice):
            return isinstance(index.size, int) and index.size == length
        return length == 1 and math.prod(transform.int_indexer_shape) == 1

    return not isinstance(transform, indexing.NDIndexer) or all(map(covers, transform.indices, transform.shape))
