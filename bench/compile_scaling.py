#!/usr/bin/env python3
"""Time the compilation of programs of several shapes, at one size and at ten times as many ops.

    FRIT_DEVICE=gpu compile_scaling.py --ops 500

On the simulator, the time includes that of `ptxas`, as on a GPU. Each time is the median of three.
"""

import argparse
import functools
import operator
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from frit import _native

LIMIT = 13


def chain(ops: int, x: jax.Array) -> jax.Array:
    for k in range(ops // 4):
        x = lax.max(lax.mul(x, x), lax.sub(x, lax.full_like(x, k)))
    return x


def layers(ops: int, x: jax.Array) -> jax.Array:
    weights = x.T @ x
    for k in range(ops // 10):
        x = lax.tanh(x @ weights + k)
        x = x - x.max(1, keepdims=True)
    return x


def wide(ops: int, x: jax.Array) -> jax.Array:
    return functools.reduce(operator.add, [lax.mul(x, lax.full_like(x, k)).max(k % 2)[:8] for k in range(ops // 6)])


def branches(ops: int, x: jax.Array) -> jax.Array:
    for k in range(ops // 10):
        x = lax.cond(x[k % 256, 0] > 0, functools.partial(jnp.add, k), jnp.negative, x)
    return x


def carries(ops: int, x: jax.Array) -> list[jax.Array]:
    def step(_: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
        return [row * 0.5 + neighbour for row, neighbour in zip(rows, rows[1:] + rows[:1], strict=True)]

    rows: list[jax.Array] = lax.fori_loop(0, 100, step, [x[k % 256] + k for k in range(ops // 4)])
    return rows


def seconds(shape: Callable[[int, jax.Array], Any], ops: int) -> float:
    lowered = jax.jit(functools.partial(shape, ops)).lower(jax.ShapeDtypeStruct((256, 64), jnp.float32))

    def once(attempt: int) -> float:
        start = time.perf_counter()
        # JAX would answer a repeated request from its own memory.
        compiled: Any = lowered.compile({"attempt": attempt})
        if os.environ.get("FRIT_DEVICE") == "sim":
            _native.inspect("report", compiled.runtime_executable().fingerprint)
        return time.perf_counter() - start

    return statistics.median(map(once, range(3)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ops", type=int, default=500)
    ops = parser.parse_args().ops
    os.environ["FRIT_CACHE"] = "off"
    jax.config.update("jax_platforms", "frit")
    seconds(chain, 8)
    worst = 0.0
    for shape in chain, layers, wide, branches, carries:
        small, large = seconds(shape, ops), seconds(shape, 10 * ops)
        print(f"{shape.__name__:9}{small:8.2f} s{large:8.2f} s{large / small:6.1f}x", flush=True)
        worst = max(worst, large / small)
    return 0 if worst < LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
