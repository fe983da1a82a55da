#!/usr/bin/env python3
"""Print what each workload of a suite is compiled to, on the device that FRIT_DEVICE names. Nothing is run.

    plans.py bench/models.py --full

tests/plans holds this output for the suites. Equal neighbouring kernels share a line.
"""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Iterator

import jax

import bench
import frit

INSTRUCTION = re.compile(r"^\t[^.]", re.MULTILINE)


def describe(name: str, full: bool) -> Iterator[str]:
    workload = bench.WORKLOADS[name]
    with jax.enable_x64(workload.x64):
        case = workload.build(full)
        plan = frit.explain(case.fn, *jax.eval_shape(lambda args: args, case.args))
    calls = sum(" is a call to " in note for note in plan.notes)
    yield f"{name}: {plan.launches or 'unknown'} launches, {len(plan.kernels)} kernels, {calls} kinds of library call"
    lines = []
    for kernel in plan.kernels:
        line = f"  {kernel.name.partition('-')[2]}: {kernel.scope}, {kernel.blocks} x {kernel.block_threads}"
        # A CPU's code depends on its instruction set.
        instructions = len(INSTRUCTION.findall(kernel.code)) if ".entry" in kernel.code else 0
        lines.append(line + (f", {instructions} instructions" if instructions else ""))
    for line, equal in itertools.groupby(lines):
        count = len(list(equal))
        yield line + (f" ({count} such)" if count > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite")
    parser.add_argument("--full", action="store_true", help="sizes for a data-centre GPU")
    options = parser.parse_args()
    bench.load(options.suite)
    for name in bench.WORKLOADS:
        print(*describe(name, options.full), sep="\n")


if __name__ == "__main__":
    main()
