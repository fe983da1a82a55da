"""Loops under `vmap` that read or write a value at each step, which JAX wants with the instances in front.

bench.py cuda frit --suite bench/trajectories.py --full
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench import WORKLOADS, Case, Workload


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def relax(state: jax.Array) -> jax.Array:
    return state + 0.01 * (jnp.roll(state, 1) / (1 + state * state) - state + 0.5)


def orbits(instances: int, steps: int, size: int) -> Case:
    def solve(start: jax.Array) -> jax.Array:
        return lax.scan(lambda state, _: (relax(state), state), start, length=steps)[1]

    return Case(jax.vmap(solve), (normal(instances, size),))


def filled(instances: int, steps: int, size: int) -> Case:
    def step(trip: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        state, path = carry
        return relax(state), path.at[trip].set(state)

    def solve(start: jax.Array) -> jax.Array:
        return lax.fori_loop(0, steps, step, (start, jnp.zeros((steps, size), start.dtype)))[1]

    return Case(jax.vmap(solve), (normal(instances, size),))


def filters(instances: int, steps: int, size: int) -> Case:
    def step(state: jax.Array, sample: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = 0.9 * state + 0.1 * sample
        return state, state

    def smooth(signal: jax.Array) -> jax.Array:
        return lax.scan(step, jnp.zeros(size, signal.dtype), signal)[1]

    return Case(jax.vmap(smooth), (normal(instances, steps, size),))


def controls(instances: int, steps: int, size: int) -> Case:
    def cost(forces: jax.Array) -> jax.Array:
        start = jnp.ones(size, forces.dtype)
        return lax.scan(lambda state, force: (relax(state) + 0.01 * force, state @ state), start, forces)[1].sum()

    return Case(jax.vmap(jax.grad(cost)), (normal(instances, steps, size),))


def sequences(instances: int, steps: int, size: int) -> Case:
    def run(weights: jax.Array, inputs: jax.Array) -> jax.Array:
        start = jnp.zeros(size, inputs.dtype)
        return lax.scan(lambda state, x: (jnp.tanh(state @ weights + x),) * 2, start, inputs)[1]

    return Case(
        jax.vmap(run, (None, 0)), (normal(size, size, scale=0.5 / size**0.5), normal(instances, steps, size)), 1e-2
    )


def coupled(instances: int, steps: int, size: int) -> Case:
    def solve(start: jax.Array) -> jax.Array:
        return lax.scan(lambda state, _: (relax(state), state), start, length=steps)[1].swapaxes(0, 1)

    return Case(solve, (normal(instances, size),))


def sized(loop: Callable[[int, int, int], Case], instances: int, steps: int, size: int, full: bool) -> Case:
    return loop(instances if full else max(instances // 16, 1), steps, size)


for kind, instances, steps, size in [
    (orbits, 512, 10_000, 3),
    (orbits, 16_384, 1000, 3),
    (orbits, 65_536, 1001, 1),
    (orbits, 1_000_000, 20, 2),
    (orbits, 8192, 500, 12),
    (orbits, 256, 2000, 64),
    (filled, 16_384, 1000, 3),
    (filters, 256, 20_000, 1),
    (filters, 32_768, 1000, 1),
    (filters, 8192, 999, 5),
    (controls, 8192, 500, 2),
    (sequences, 512, 500, 64),
    (coupled, 131_072, 300, 1),
]:
    build = partial(sized, kind, instances, steps, size)
    WORKLOADS[f"{kind.__name__}_{instances}_{steps}_{size}"] = Workload("paths", False, build)
