"""Loops and branches, alone, batched and differentiated, against XLA:CPU."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from support import check, normal, whole_numbers


def collatz(n):
    def step(state):
        n, steps = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


@pytest.mark.both_versions
def test_a_loop_that_data_ends():
    check(collatz, np.int32(27))
    check(jax.vmap(collatz), np.arange(1, 70, dtype=np.int32))


@pytest.mark.parametrize("iterations", [0, 1, 2, 5])
def test_carries_that_change_places(iterations):
    def rotate(a, b, c):
        return lax.fori_loop(0, iterations, lambda i, s: (s[1], s[2].T, s[0] + i), (a, b, c))

    check(rotate, *(whole_numbers("int32", 40, 40, seed=seed) for seed in range(3)))


def test_a_carry_that_is_read_shifted():
    check(lambda x: lax.fori_loop(0, 7, lambda _, u: jnp.roll(u, 1) + u[::-1], x), whole_numbers("int32", 3000))


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 7])
def test_a_switch_clamps_its_index(index):
    branches = [lambda x: x, lambda x: x.T, lambda x: x + x.sum(0)]
    check(lambda i, x: lax.switch(i, branches, x), np.int32(index), whole_numbers("float32", 6, 6))


@pytest.mark.both_versions
@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_of_nested_scans(reverse):
    def loss(w, xs):
        def step(h, x):
            h = lax.fori_loop(0, 3, lambda _, h: jnp.tanh(w * h + x), h)
            return h, h.sum()

        return lax.scan(step, jnp.zeros(4), xs, reverse=reverse)[1].sum()

    check(jax.vmap(jax.value_and_grad(loss, (0, 1))), normal(5, 4) / 2, normal(5, 9, 4), rtol=1e-4, atol=1e-5)


@pytest.mark.both_versions
def test_the_gradient_of_an_adaptive_solve():
    def end(rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y + jnp.sin(t))
        controller = diffrax.PIDController(rtol=1e-5, atol=1e-6)
        solution = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 2.0, 0.1, jnp.ones(2), stepsize_controller=controller
        )
        return solution.ys.sum()

    check(jax.value_and_grad(end), np.float32([0.5, 1.5]), rtol=1e-3)


@pytest.mark.both_versions
def test_collectives_over_one_device():
    mesh, split = Mesh(np.array(jax.devices()), ("devices",)), PartitionSpec("devices")

    def share(x):
        return lax.psum(x, "devices") + lax.all_gather(x, "devices", tiled=True) + lax.axis_index("devices")

    x = whole_numbers("int32", 6)
    np.testing.assert_array_equal(jax.jit(jax.shard_map(share, mesh=mesh, in_specs=split, out_specs=split))(x), 2 * x)
