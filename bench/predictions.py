#!/usr/bin/env python3
"""Compare each kernel's predicted time with its measured one, on the device that FRIT_DEVICE names.

    predictions.py --full                       all four suites, at the sizes for a data-centre GPU
    predictions.py bench/operations.py          one suite, at its small sizes
    predictions.py --full --save kernels.json   also keep every kernel's figures

A kernel's time is the median over three profiles of its mean launch. The kernels that are furthest off are listed, and
then those whose error costs most: the planner chose them, or their rivals, on a wrong figure.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import multiprocessing
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bench

SUITES = [str(Path(__file__).with_name(f"{name}.py")) for name in ("workloads", "libraries", "models", "operations")]
PROFILES = 3
# Under this, the time of a launch that is waited for is mostly that of the waiting.
LEAST_SECONDS = 20e-6
FACTOR = 2


@dataclasses.dataclass(frozen=True)
class Timed:
    workload: str
    kernel: str
    launch: str
    runs: int
    predicted: float | None
    measured: float

    @property
    def ratio(self) -> float:
        return self.measured / (self.predicted or math.nan)

    @property
    def error_seconds(self) -> float:
        return self.runs * abs(self.measured - (self.predicted or math.nan))


def measure(name: str, full: bool) -> list[Timed]:
    import jax

    import frit

    with jax.enable_x64(bench.WORKLOADS[name].x64):
        case = bench.WORKLOADS[name].build(full)
        function, args = jax.jit(case.fn), jax.device_put(case.args)
        profiles = [frit.profile(function, *args).kernels for _ in range(PROFILES)]
    found = []
    for kernel, *others in zip(*profiles, strict=True):
        if times := [each.seconds / each.runs for each in (kernel, *others) if each.runs and each.seconds]:
            launch = f"{kernel.scope}, {kernel.blocks} x {kernel.block_threads}"
            found.append(
                Timed(name, kernel.name, launch, kernel.runs or 0, kernel.predicted_seconds, statistics.median(times))
            )
    return found


def measure_suite(suite: str, only: Sequence[str], full: bool) -> list[Timed]:
    bench.load(suite)
    found = []
    for name, workload in bench.WORKLOADS.items():
        if not only or name in only or workload.family in only:
            try:
                found += measure(name, full)
            except Exception as failure:
                print(f"{name} FAILED: {failure!r}"[:300], flush=True)
    return found


def show(title: str, kernels: Sequence[Timed]) -> None:
    print(f"\n{title:72}{'runs':>7}{'predicted µs':>14}{'measured µs':>13}{'ratio':>8}")
    for kernel in kernels:
        print(
            f"{kernel.workload:26.25}{kernel.kernel:26.25}{kernel.launch:20}{kernel.runs:7}"
            f"{(kernel.predicted or math.nan) * 1e6:14.1f}{kernel.measured * 1e6:13.1f}{kernel.ratio:8.2f}"
        )


def report(kernels: Sequence[Timed], shown: int) -> None:
    long = [kernel for kernel in kernels if kernel.measured >= LEAST_SECONDS]
    known = [kernel for kernel in long if kernel.predicted is not None]
    show("Furthest off", sorted(known, key=lambda kernel: -abs(math.log(kernel.ratio)))[:shown])
    show("Most time unaccounted for", sorted(known, key=lambda kernel: -kernel.error_seconds)[:shown])
    print(f"\n{len(long)} kernels take {LEAST_SECONDS * 1e6:.0f} µs or more, and {len(known)} have a prediction")
    if known:
        close = sum(1 / FACTOR <= kernel.ratio <= FACTOR for kernel in known)
        middle = statistics.median(kernel.ratio for kernel in known)
        print(f"{close} of those ({close / len(known):.0%}) are within a factor of {FACTOR}")
        print(f"the median takes {middle:.2f} times as long as predicted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--full", action="store_true", help="sizes for a data-centre GPU")
    parser.add_argument("--only", default="", help="workloads or families, separated by commas")
    parser.add_argument("--show", type=int, default=20, help="the length of each list")
    parser.add_argument("--save", type=Path, help="write every kernel's figures here")
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "frit"
    only, kernels = [name for name in options.only.split(",") if name], []
    for suite in options.suites:
        # A suite may set up JAX as it is imported, so each has a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            kernels += worker.submit(measure_suite, suite, only, options.full).result()
        if options.save:
            options.save.write_text(json.dumps([dataclasses.asdict(kernel) for kernel in kernels]))
    report(kernels, options.show)


if __name__ == "__main__":
    main()
