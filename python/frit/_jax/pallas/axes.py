"""Which axes of a grid must be gone through in order."""

from typing import Any

from jax._src import core, state


def references(jaxpr: core.Jaxpr, *kinds: Any) -> set[int]:
    """The positions of the kernel's references that have effects of these kinds."""
    named = [effect.input for effect in jaxpr.effects if isinstance(effect, kinds)]
    return {k for k, variable in enumerate(jaxpr.invars) if variable in named}


def sequential(jaxpr: core.Jaxpr, mapping: Any) -> list[int]:
    """Programs run at once, as under Triton. But an axis is a loop if its size is computed, or if the kernel *accumulates*
    along it: it singles out a step with ``pl.when(pl.program_id(axis) == ...)``, has an output whose block stays the same,
    and reads that block or has scratch memory."""
    first = mapping.num_index_operands + mapping.num_inputs
    read = references(jaxpr, state.ReadEffect, state.AccumEffect)
    kept = [block for k, block in enumerate(mapping.block_mappings_output, first) if k in read or mapping.scratch_avals]
    visible = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]

    def accumulates(axis: int) -> bool:
        stays = any(not _moves(block.index_map_jaxpr, axis) for block in kept)
        return stays and axis in visible and _singles_out(jaxpr, visible.index(axis))

    return [axis for axis, size in enumerate(mapping.grid) if not isinstance(size, int) or accumulates(axis)]


def _dependants(jaxpr: core.Jaxpr, sources: list[Any]) -> set[int]:
    found = {id(variable) for variable in sources}
    for equation in jaxpr.eqns:
        if any(id(operand) in found for operand in equation.invars):
            found.update(map(id, equation.outvars))
    return found


def _moves(index_map: core.Jaxpr, axis: int) -> bool:
    return not _dependants(index_map, [index_map.invars[axis]]).isdisjoint(map(id, index_map.outvars))


def _singles_out(jaxpr: core.Jaxpr, axis: int) -> bool:
    def named(name: str) -> list[core.JaxprEqn]:
        return [equation for equation in jaxpr.eqns if equation.primitive.name == name]

    ids = _dependants(jaxpr, [read.outvars[0] for read in named("program_id") if read.params["axis"] == axis])
    tests = _dependants(jaxpr, [test.outvars[0] for test in named("eq") if not ids.isdisjoint(map(id, test.invars))])
    return any(id(branch.invars[0]) in tests for branch in named("cond"))
