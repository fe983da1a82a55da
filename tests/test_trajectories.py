"""Stacks that a loop fills with the instances in front: their values, and that they are held once."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import ROOT, load

import frit

load(ROOT / "conformance/generator.py")
tester = load(ROOT / "conformance/random_programs.py")


def advance(state):
    return 3 * jnp.roll(state, 1) + 1


def orbit(steps, reverse=False, keep=lambda state: state):
    return lambda start: lax.scan(lambda x, _: (advance(x), keep(x)), start, length=steps, reverse=reverse)[1]


def distinct(*shape):
    return np.random.default_rng(shape).integers(-(2**31), 2**31, shape, np.int32)


def check_plans(function, *args):
    plans = [{}, *({"frit__group": group} for group in (1, 4, 8, 64))]
    assert tester.compare(function, args, plans).failures == []


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("instances", "steps", "size"),
    [(64, 96, 1), (64, 101, 1), (33, 64, 3), (95, 75, 3), (31, 9, 2), (50, 70, 4), (40, 37, 7), (36, 30, 12)],
)
def test_rows_of_any_length_and_number(instances, steps, size, reverse):
    check_plans(jax.vmap(orbit(steps, reverse)), distinct(instances, size))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64"])
def test_rows_of_each_width(dtype):
    with jax.enable_x64(True):
        check_plans(jax.vmap(orbit(150, keep=lambda state: (state >> 3 & 5).astype(dtype))), distinct(70, 3))


def test_several_outputs_in_nested_maps():
    check_plans(jax.vmap(jax.vmap(orbit(67, keep=lambda x: (x, x.sum(), x[:2] > 0)))), distinct(5, 16, 3))


def test_a_loop_in_a_loop():
    def epochs(start):
        return lax.scan(lambda x, _: (x + 7, orbit(45)(x)), start, length=20)[1]

    check_plans(jax.vmap(epochs), distinct(35, 2))


def test_a_path_that_is_filled_in_part_and_read_afterwards():
    def fill(start):
        def step(trip, carry):
            return advance(carry[0]), carry[1].at[trip].set(carry[0])

        path = lax.fori_loop(3, 80, step, (start, jnp.full((90, 2), 5)))[1]
        return path, path[::7].sum()

    check_plans(jax.vmap(fill), distinct(45, 2))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [20, 203])
def test_a_filter_that_reads_rows_too(steps, reverse):
    def smooth(signal):
        return lax.scan(lambda x, sample: (3 * x + sample,) * 2, signal[0], signal, reverse=reverse)[1]

    check_plans(jax.vmap(smooth), distinct(41, steps))


def random_case(seed):
    rng = random.Random(seed)
    shape = rng.choice([(rng.randint(2, 300),), (32 * rng.randint(1, 5),), (rng.randint(2, 9), rng.randint(2, 20))])
    steps, size, reverse = rng.randint(2, 140), rng.choice([1, 1, 2, 3, 4, 5, 6, 8, 16, 21]), rng.random() < 0.5
    dtypes = [rng.choice(["int32", "int32", "float32", "int16", "uint8"]) for _ in range(rng.randint(1, 2))]
    is_driven = rng.random() < 0.4

    def step(state, force):
        return advance(state) + force * is_driven, [(state >> 9 & 127).astype(dtype) for dtype in dtypes]

    def solve(start, forces):
        return lax.scan(step, start, forces, reverse=reverse)[1]

    for _ in shape:
        solve = jax.vmap(solve)
    return solve, distinct(*shape, size), distinct(*shape, steps)


@pytest.mark.parametrize("seed", range(6))
def test_random_rows(seed):
    check_plans(*random_case(seed))


@pytest.mark.devices("cpu", "gpu")
@pytest.mark.parametrize(("steps", "reverse"), [(256, False), (263, True)])
def test_coupled_rows_are_written_in_chunks(steps, reverse):
    start = distinct(140_000)
    layers = [start]
    for _ in range(steps - 1):
        layers.append(3 * np.roll(layers[-1], 1) + 1)
    got = jax.jit(lambda x: orbit(steps, reverse)(x).T)(start)
    np.testing.assert_array_equal(got, np.stack(layers[::-1] if reverse else layers, 1))


@pytest.mark.devices("gpu")
def test_rows_beyond_32_bit_indices():
    start, steps = distinct(40_000, 3), 18_001
    got = jax.jit(jax.vmap(orbit(steps, keep=lambda state: state.astype(np.uint8))))(start)
    layers = [start[-50:]]
    for _ in range(steps - 1):
        layers.append(3 * np.roll(layers[-1], 1, 1) + 1)
    np.testing.assert_array_equal(got[-50:], np.stack(layers, 1).astype(np.uint8))


def ensemble(steps):
    return jax.vmap(orbit(steps)), [(3000, 3)]


def two_maps(steps):
    return jax.vmap(jax.vmap(orbit(steps, reverse=True))), [(30, 100, 3)]


def two_outputs(steps):
    def solve(start):
        path, energy = orbit(steps, keep=lambda x: (x, x @ x))(start)
        return path, energy, path[-1]

    return jax.vmap(solve), [(3000, 3)]


def flattened(steps):
    return jax.vmap(lambda start: orbit(steps)(start).ravel()), [(3000, 3)]


def coupled(steps):
    return lambda start: orbit(steps)(start).T, [(100_000,)]


def network(width):
    def build(steps):
        def run(weights, inputs):
            return lax.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, inputs[0], inputs)[1]

        return jax.vmap(run, (None, 0)), [(width, width), (256, steps, width)]

    return build


def printing(steps):
    def keep(state):
        jax.debug.print("{}", 0)
        return state

    return jax.vmap(orbit(steps, keep=keep)), [(3000, 3)]


@pytest.mark.parametrize(
    "build", [ensemble, two_maps, two_outputs, flattened, coupled, network(32), network(2048), printing]
)
def test_more_steps_need_no_more_scratch(build):
    def scratch(steps):
        function, shapes = build(steps)
        compiled = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)).compile()
        memory = compiled.memory_analysis()
        return memory.temp_size_in_bytes, memory.output_size_in_bytes

    (short, output), (long, _) = scratch(400), scratch(4000)
    # A chunk may be up to half as long as it could be, so that it divides the steps.
    assert long <= 2 * short and short < output / 4


@pytest.mark.devices("sim", "gpu")
def test_a_warp_collects_short_runs_in_shared_memory():
    def shared_bytes(function):
        (kernel,) = frit.explain(function, jax.ShapeDtypeStruct((20_000, 3), "float32")).kernels
        return kernel.shared_bytes

    assert shared_bytes(jax.vmap(orbit(1000))) > 0
    assert shared_bytes(jax.vmap(orbit(1000), out_axes=1)) == 0
