#!/usr/bin/env python3
"""Run operations that are drawn by seed under XLA and under Frit, and list those where Frit does worst.

    FRIT_DEVICE=cpu sweep.py cpu 0:300
    FRIT_DEVICE=gpu sweep.py cuda 0:300 --full --kinds scatter,sort

Both run in one process and take turns, so that a noisy machine slows them alike. A time is the median of five batches
of calls. The exit status is 1 if a program fails under Frit alone, or if the results disagree.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

os.environ |= {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "FRIT_CACHE": "off"}

import draws
import jax
import numpy as np

# A shorter call times the dispatch, and counts in no summary.
SHORTEST_S = 20e-6
BATCH_S = 0.005
# Of results of 16 bits, whose sums the two compilers round at different places.
NARROW_TOLERANCE = 3e-2


@dataclass
class Pair:
    """One program, ready to be called under XLA and under Frit."""

    name: str
    calls: list[Callable[[], Any]]
    fault: str = ""


def disagreement(outputs: Any, references: Any, tolerance: float) -> str:
    for out, ref in zip(jax.tree.leaves(outputs), jax.tree.leaves(references), strict=True):
        out, ref = np.asarray(out), np.asarray(ref)
        if np.array_equal(out, ref):
            continue
        is_inexact = jax.dtypes.issubdtype(ref.dtype, np.inexact)
        bound = (NARROW_TOLERANCE if ref.itemsize == 2 else tolerance) if is_inexact else 0
        out, ref = (array.astype(np.complex128 if np.iscomplexobj(ref) else np.float64) for array in (out, ref))
        differs = (out != ref) & ~(np.isnan(out) & np.isnan(ref))
        error = np.linalg.norm(out[differs] - ref[differs]) / np.linalg.norm(ref[np.isfinite(ref)])
        if not error <= bound:
            return f"WRONG by {error:.0e}"
    return ""


def prepare(seed: int, base: str, full: bool) -> Pair:
    case = draws.draw(seed, draws.FULL if full else draws.SMALL)
    pair, outputs = Pair(f"{seed} {case.name}", []), []
    for platform in (base, "frit"):
        try:
            with jax.enable_x64(any(arg.dtype == np.float64 for arg in case.args)):
                args = jax.device_put(case.args, jax.devices(platform)[0])
                compiled = jax.jit(case.fn).lower(*args).compile()
                outputs.append(jax.block_until_ready(compiled(*args)))
        except Exception as failure:
            pair.fault = f"{'FAILED' if outputs else 'XLA failed'}: {failure}"[:200]
            return pair
        pair.calls.append(lambda compiled=compiled, args=args: compiled(*args))  # type: ignore[misc]
    pair.fault = disagreement(outputs[1], outputs[0], case.tolerance)
    return pair


def timed(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        outputs = call()
    jax.block_until_ready(outputs)
    return (time.perf_counter() - start) / repeats


def measure(pair: Pair) -> list[float]:
    repeats = [min(max(int(BATCH_S / timed(call, 1)), 1), 50) for call in pair.calls]
    rounds = [[timed(call, count) for call, count in zip(pair.calls, repeats, strict=True)] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def seeds(text: str) -> list[int]:
    parts = ([int(end) for end in part.split(":")] for part in text.split(","))
    return [seed for ends in parts for seed in (range(*ends) if len(ends) == 2 else ends)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", choices=("cpu", "cuda"), help="XLA's platform")
    parser.add_argument("seeds", type=seeds, help="seeds and ranges FIRST:END, separated by commas")
    parser.add_argument("--full", action="store_true", help="sizes for a data-centre GPU")
    parser.add_argument("--kinds", type=lambda text: text.split(","), help=f"only some of {', '.join(draws.KINDS)}")
    options = parser.parse_args()
    if unknown := set(options.kinds or ()) - set(draws.KINDS):
        parser.error(f"no such kind: {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", f"{options.base},frit")
    chosen = [seed for seed in options.seeds if draws.kind_of(seed) in (options.kinds or draws.KINDS)]

    rows: list[tuple[float, str]] = []
    faults, workers = [], len(os.sched_getaffinity(0))
    print(f"{'gain':>7}{'XLA, us':>10}{'Frit, us':>10}  seed and program")
    with ThreadPoolExecutor(workers) as threads:
        for batch in itertools.batched(chosen, 3 * workers):
            # Nothing is timed while anything compiles.
            for pair in list(threads.map(lambda seed: prepare(seed, options.base, options.full), batch)):
                if pair.fault:
                    faults += [] if pair.fault.startswith("XLA") else [pair]
                    print(f"{pair.name}: {pair.fault}", flush=True)
                    continue
                base_s, frit_s = measure(pair)
                line = f"{base_s / frit_s:7.2f}{base_s * 1e6:10.0f}{frit_s * 1e6:10.0f}  {pair.name}"
                rows += [(base_s / frit_s, line)] if max(base_s, frit_s) >= SHORTEST_S else []
                print(line, flush=True)

    gains = [gain for gain, _ in rows] or [float("nan")]
    print("\nThe worst:", *(line for gain, line in sorted(rows) if gain < 0.85), sep="\n")
    print(*(f"{pair.name}: {pair.fault}" for pair in faults), sep="\n")
    print(
        f"{len(rows)} of {len(chosen)} timed, {len(faults)} faults: geomean {statistics.geometric_mean(gains):.2f}x,",
        f"{sum(gain < 0.7 for gain in gains)} under 0.7x, worst {min(gains):.2f}x",
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
