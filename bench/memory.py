#!/usr/bin/env python3
"""Compare Frit's device memory with XLA's, with each workload in a process of its own.

    memory.py cuda frit --full --jobs 8            XLA:GPU against Frit
    memory.py cuda --full --jobs 8 --save FILE     record XLA's side
    memory.py FILE.json frit --full --jobs 8       against that record

Frit's peak may be 1.1 times XLA's `peak_bytes_in_use`, plus 128 MiB. Five seconds after its last array and call, with
the compiled program still loaded, it must hold under 64 MiB. XLA runs without preallocation.

Each of Frit's figures is taken twice, and the larger counts: `pool` is what Frit says that it holds, and `driver` is
what the card loses by the process, less what it loses by one that has run only a tiny program. So `driver` includes
rounding, code and local memory, and needs a card that nothing else is using. What NVIDIA's libraries keep for
themselves cannot be told apart, so a process that has loaded one is marked `*`: its idle `driver` figure does not
count, and its peak `driver` figure is the idle pool plus what a call then takes. The exit status is 1 if a workload
fails or is over a limit.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import json
import os
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

import bench
from bench import Result

MIB = 1 << 20
IDLE_SECONDS = 5
IDLE_LIMIT = 64 * MIB
LIBRARIES = ("libcublas", "libcudnn", "libcufft", "libcusolver")
BARE = "bare"
bare = bench.Workload("", False, lambda _: bench.Case(lambda x: x + 1, (np.ones(4, np.float32),)))


def serve(workload: bench.Workload, full: bool) -> None:
    """Carries out one order for each line of input, and answers it with a line."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import jax

    jax.config.update("jax_enable_x64", workload.x64)
    case = workload.build(full)
    case.args = jax.device_get(case.args)
    compiled = jax.jit(case.fn).lower(*case.args).compile()

    def call() -> None:
        args = jax.device_put(case.args)
        for _ in range(2):
            jax.block_until_ready(compiled(*args))

    def rest() -> None:
        gc.collect()
        time.sleep(IDLE_SECONDS)

    for order in sys.stdin:
        {"call": call, "rest": rest}[order.strip()]()
        device, maps = jax.devices()[0], Path("/proc/self/maps").read_text()
        facts = {"device": device.device_kind, "libraries": any(name in maps for name in LIBRARIES)}
        print(json.dumps((device.memory_stats() or {}) | facts), file=answers, flush=True)


class Worker:
    """A process that runs one workload. After a failure it takes no more orders."""

    def __init__(self, platform: str, name: str, options: argparse.Namespace) -> None:
        command = [sys.executable, __file__, platform, "--worker", name, "--suite", options.suite]
        env = bench.environment(platform) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self.timeout: int = options.timeout
        self.failure: Result = {}
        self.process = subprocess.Popen(
            command + ["--full"] * options.full, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def ask(self, order: str) -> Result:
        assert self.process.stdin and self.process.stdout
        if not self.failure and self.process.poll() is None:
            self.process.stdin.write(f"{order}\n".encode())
            if not select.select([self.process.stdout], [], [], self.timeout)[0]:
                self.failure = {"failed": f"no answer in {self.timeout} s"}
            elif answer := self.process.stdout.readline():
                return dict(json.loads(answer))
        self.end()
        self.failure = self.failure or {"failed": f"exit {self.process.returncode}"}
        return self.failure

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class Card:
    """The first GPU, as its driver sees it."""

    def __init__(self) -> None:
        self.driver, card, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(card), 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self.driver, name)(*args):
            raise OSError(f"{name} failed with CUDA error {status}")

    def free(self) -> int:
        """The free bytes, once they have stopped changing: the driver may take a moment over a process's end."""
        free, total, before = ctypes.c_size_t(), ctypes.c_size_t(), -1
        for _ in range(10):
            self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
            if before == (before := free.value):
                break
            time.sleep(0.1)
        return free.value


def peaks(platform: str, names: list[str], options: argparse.Namespace) -> dict[str, Result]:
    def peak(name: str) -> Result:
        worker = Worker(platform, name, options)
        result = worker.ask("call")
        worker.end()
        return result

    with ThreadPoolExecutor(options.jobs) as threads:
        return dict(zip(names, threads.map(peak, names), strict=True))


def call_and_rest(worker: Worker) -> Result:
    busy, idle = worker.ask("call"), worker.ask("rest")
    return worker.failure or busy | {"idle_pool_bytes": idle["pool_bytes"]}


def weigh(worker: Worker, card: Card) -> Result:
    """What the card loses by a worker that has rested, and what more by a call. All others must be at rest."""
    idle = card.free()
    worker.ask("call")
    busy = card.free()
    worker.end()
    return worker.failure or {"idle_bytes": card.free() - idle, "call_bytes": idle - busy}


def footprints(names: list[str], options: argparse.Namespace) -> dict[str, Result]:
    """Several workers at a time compile, call and rest side by side, and are then weighed in turn."""
    results: dict[str, Result] = {}
    card = None
    for some in batched([BARE, *names], options.jobs):
        workers = [Worker("frit", name, options) for name in some]
        with ThreadPoolExecutor(options.jobs) as threads:
            results.update(zip(some, threads.map(call_and_rest, workers), strict=True))
        if not card and results[BARE].get("device", "cpu").split()[0] not in ("cpu", "simulated"):
            card = Card()
        for name, worker in zip(some, workers, strict=True):
            results[name] |= weigh(worker, card) if card else {}
            worker.end()
    return results


def driver_figures(result: Result, least: Result) -> tuple[int | None, int | None]:
    """The peak and the idle bytes by which a process exceeds the bare one, whose own pool is added back."""
    if "idle_bytes" not in result or "idle_bytes" not in least:
        return None, None
    idle = result["idle_bytes"] - least["idle_bytes"] + least["idle_pool_bytes"]
    return (result["idle_pool_bytes"] if result["libraries"] else idle) + result["call_bytes"], idle


def report(base: dict[str, Result], frit: dict[str, Result]) -> bool:
    print(f"{'MiB':24}{'XLA':>9}{'':9}{'Frit at its peak':>27}{'Frit idle':>18}")
    print(f"{'':24}" + "".join(f"{c:>9}" for c in ("in use", "limit", "in use", "pool", "driver", "pool", "driver")))
    good = 0
    for name, xla in base.items():
        result = frit[name]
        if failure := xla.get("failed") or result.get("failed") or frit[BARE].get("failed"):
            print(f"{name:24} FAILED {'base: ' if 'failed' in xla else ''}{failure}")
            continue
        # XLA keeps no statistics on the CPU.
        limit = 1.1 * xla["peak_bytes_in_use"] + 128 * MIB if "peak_bytes_in_use" in xla else None
        peak, idle = driver_figures(result, frit[BARE])
        own = [result["peak_bytes_in_use"], result["peak_pool_bytes"], peak, result["idle_pool_bytes"], idle]
        figures = [xla.get("peak_bytes_in_use"), limit, *own]
        is_over = limit is not None and max(result["peak_pool_bytes"], peak or 0) > limit
        is_kept = max(result["idle_pool_bytes"], 0 if result["libraries"] else idle or 0) >= IDLE_LIMIT
        row = "".join(f"{'-':>9}" if figure is None else f"{figure / MIB:9.0f}" for figure in figures)
        print(f"{name:24}{row}{'*' * result['libraries']}{'  PEAK' * is_over}{'  IDLE' * is_kept}")
        good += not (is_over or is_kept)
    print(f"{good} of {len(base)} within the limits, on {frit[BARE].get('device', 'no device')}")
    if any("peak_bytes_in_use" not in xla and "failed" not in xla for xla in base.values()):
        print("Peaks were not judged, since the base platform keeps no statistics")
    return good == len(base)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", help="one of XLA's platforms, or a recorded run")
    parser.add_argument("other", nargs="?", choices=["frit"])
    parser.add_argument("--full", action="store_true", help="sizes for a data-centre GPU")
    parser.add_argument("--only", help="workloads or families, separated by commas")
    parser.add_argument("--suite", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    parser.add_argument("--save", type=Path, help="record the base platform's run")
    parser.add_argument("--timeout", type=int, default=240, help="seconds for one workload")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    bench.load(options.suite)
    if options.worker:
        serve(bare if options.worker == BARE else bench.WORKLOADS[options.worker], options.full)
        return 0
    names = bench.select(options.only.split(",") if options.only else bench.WORKLOADS, parser)
    is_recorded = options.base.endswith(".json")
    base = bench.recorded(options.base, names, options.full) if is_recorded else peaks(options.base, names, options)
    if options.save:
        bench.record(options.save, base, options.full)
    if options.other:
        return 0 if report(base, footprints(names, options)) else 1
    for name, result in base.items():
        peak = f"{result['peak_bytes_in_use'] / MIB:.0f} MiB" if "peak_bytes_in_use" in result else "no statistics"
        print(f"{name:24} {result.get('failed', peak)}")
    return 1 if any("failed" in result for result in base.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
