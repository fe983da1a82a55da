"""Loops that run as one kernel of phases, each with a layout of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from support import normal

import frit

pytestmark = [pytest.mark.devices("sim", "gpu"), pytest.mark.filterwarnings("ignore:Some donated buffers")]

# Few processors make each block take many turns, and small budgets take the fallbacks.
PLANS = [
    {"frit__phased": True},
    {"frit__phased": True, "frit__unfused": True},
    {"frit__phased": True, "frit__budgets": "processors=3,index=0,params=4"},
    {"frit__phased": True, "frit__group": 128, "frit__budgets": "processors=5,shared=16384"},
]


def on_xla(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*args)


def integers(*shape):
    """Sums of them are exact in any order."""
    return np.round(normal(*shape) * 2).astype("f")


def doubled(x, interpret=False):
    def kernel(x, out):
        out[...] = 2 * x[...] + pl.program_id(0)

    block = pl.BlockSpec((x.size // 8,), lambda i: i)
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, shape, grid=(8,), in_specs=[block], out_specs=block, interpret=interpret)(x)


def mixed(x):
    return (jnp.roll(x, 7) + x.sum()) % 11


def three_terms(x, y):
    return lax.fori_loop(0, 11, lambda _, c: (c[1], (mixed(c[1]) - c[0]) % 13), (x, y))


def swapped(x, y):
    return lax.fori_loop(0, 9, lambda _, c: (c[1], c[0], mixed(c[2] + c[0])), (x, y, x))


def twice(x, y):
    return lax.fori_loop(0, 10, lambda _, c: (mixed(c[0] - c[1][::-1] + y),) * 2, (x, y))


def reset(x, y):
    return lax.fori_loop(0, 10, lambda _, c: (mixed(c[0] + c[1]), y), (x, x))


def stacked(x, y):
    return lax.scan(lambda x, k: (mixed(x + k), x * y), x, jnp.arange(12.0))


def updated_and_read(x, y):
    def step(i, x):
        new = x.at[i * 5].set(x.max() + y[i])
        return (new + x[::-1]) % 17

    return lax.fori_loop(0, 10, step, x), x


def until_data_says(x, y):
    return lax.while_loop(lambda c: c[0].sum() + 2000 * c[1] < 30_000, lambda c: (mixed(c[0] + y), c[1] + 1), (x, 0))


def never_entered(x, y):
    return lax.while_loop(lambda x: x.max() > 100, lambda x: mixed(x + y), x)


def flag_as_carry(x, y):
    def step(carry):
        _, count, x = carry
        return count + x.min() < 9, count + 1, mixed(x + y)

    return lax.while_loop(lambda carry: carry[0], step, (True, 0, x))


def nested(x, y):
    def epoch(x, k):
        inner = lax.while_loop(lambda c: c[0] < k, lambda c: (c[0] + 1, mixed(c[1] + y)), (0, x))[1]
        last, rows = lax.scan(lambda x, _: (mixed(x), x[:3]), inner + x, length=9)
        return last, rows.sum(0)

    return lax.scan(epoch, x, jnp.arange(10) % 4)


def narrow(x, y):
    def step(_, carry):
        small, half, flags = carry
        return small[::-1] + flags.sum(dtype="int8"), jnp.roll(half, 1) + small[0], small > 0

    return lax.fori_loop(0, 9, step, (x[:7].astype("int8"), y[:5].astype("int16"), x[:7] > 0))


def rare_branch(x, y):
    def step(i, carry):
        x, kept, order = carry
        x = mixed(x[order] + kept)
        return x, *lax.cond(x[i] > 7, lambda: (x + y, order[::-1]), lambda: (kept, order))

    return lax.fori_loop(0, 12, step, (x, y, jnp.arange(x.size)))


def switched(x, y):
    branches = [
        lambda a, b: (b, a),
        lambda a, b: (a, b),
        lambda a, b: (mixed(a + b),) * 2,
        lambda a, b: (y, a.at[3].add(b.max())),
        lambda a, b: (lax.fori_loop(0, 9, lambda _, a: mixed(a + y), a), b),
        lambda a, b: lax.cond(a[0] > b[1], lambda: (a, mixed(b)), lambda: (mixed(b - y), a)),
    ]

    def step(carry, choice):
        a, b = lax.switch(choice, branches, *carry)
        return (a, b), (a[:4] + carry[1][:4], b.sum())

    return lax.scan(step, (x, y), jnp.arange(24) * 5 % 7)


def branch_updates_in_place(x, y):
    def step(i, carry):
        table, x = carry
        table = lax.cond(x[i] > 4, lambda: table.at[i].set(x.sum()), lambda: table)
        return table, mixed(x + table[::-1])

    return lax.fori_loop(0, 12, step, (y, x))


CARRIES = [three_terms, swapped, twice, reset, stacked, updated_and_read]
CARRIES += [until_data_says, never_entered, flag_as_carry, nested, narrow]
CARRIES += [rare_branch, switched, branch_updates_in_place]


@pytest.mark.parametrize("function", CARRIES)
def test_carries_keep_their_values_however_they_move(function):
    args = integers(2, 1500)
    want = on_xla(function, *args)
    for plan in PLANS:
        for donated in (), (0, 1):
            compiled = jax.jit(function, donate_argnums=donated, keep_unused=True, compiler_options=plan)
            assert any("while_phases" in kernel.name for kernel in frit.explain(compiled, *args).kernels)
            given = jax.device_put(tuple(args))
            jax.tree.map(np.testing.assert_array_equal, compiled(*given), want)
            assert donated or np.array_equal(given, args)


def test_a_loop_that_mixes_all_its_rows_multiplies_on_tensor_cores():
    def iterate(h, w):
        def step(_, h):
            h = jnp.tanh(h @ w)
            return h * lax.rsqrt(jnp.square(h.astype("f")).mean()).astype(h.dtype)

        return lax.fori_loop(0, steps, step, h)

    steps, h, w = 200, normal(128, 1024).astype(jnp.bfloat16), (normal(1024, 1024) / 64).astype(jnp.bfloat16)
    plan = frit.explain(jax.jit(iterate, compiler_options={"frit_libraries": "off"}), h, w)
    (kernel,) = plan.kernels
    assert kernel.scope == "grid" and "mma" in kernel.code and kernel.predicted_seconds > 0
    assert "one kernel of phases" in plan.notes[0]

    steps, h, w = 9, h[:64, :128], w[:128, :128] * 4
    for options in PLANS:
        got = jax.jit(lambda h, w: iterate(h, w), compiler_options=options)(h, w)
        np.testing.assert_allclose(
            np.asarray(got, "f"), np.asarray(on_xla(lambda h, w: iterate(h, w), h, w), "f"), atol=0.1
        )


def test_a_pallas_kernel_is_a_phase_of_its_loop():
    def iterate(x, interpret=False):
        return lax.fori_loop(0, 40, lambda _, x: doubled(x, interpret)[::-1] % 1009, x)

    x = np.abs(integers(4096))
    assert frit.explain(iterate, x).launches == 1
    np.testing.assert_array_equal(jax.jit(iterate)(x), on_xla(lambda x: iterate(x, interpret=True), x))


@pytest.mark.parametrize(("is_causal", "options"), [(False, {}), (True, PLANS[0])])
def test_attention_in_a_loop_that_tests_data_is_one_kernel(is_causal, options):
    def settle(x):
        def step(carry):
            return carry[0] + 1, 0.5 * jax.nn.dot_product_attention(*[carry[1]] * 3, is_causal=is_causal)

        with jax.default_matmul_precision("highest"):
            return lax.while_loop(lambda carry: jnp.abs(carry[1]).max() > 0.7, step, (0, x))

    x, compiled = normal(1, 256, 2, 32), jax.jit(settle, compiler_options=options)
    (kernel,) = frit.explain(compiled, x).kernels
    assert ("phases" in kernel.name or not options) and kernel.predicted_seconds is None
    (steps, got), (wanted_steps, want) = compiled(x), on_xla(settle, x)
    assert steps == wanted_steps > 1
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_long_sort_can_be_a_phase():
    def shuffle(x):
        return lax.fori_loop(0, 9, lambda _, x: jnp.sort(x * 31 % 10007), x)

    x, compiled = np.arange(9000), jax.jit(shuffle, compiler_options=PLANS[0])
    assert frit.explain(compiled, x).launches == 1
    np.testing.assert_array_equal(compiled(x), on_xla(shuffle, x))
