"""The shapes of plans, which catch a lost optimisation without a clock or a GPU."""

import inspect
import re

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import ROOT, check, load, python

import frit

on_a_gpu = pytest.mark.devices("sim", "gpu")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def scopes(function, *args):
    plan = frit.explain(function, *args)
    assert plan.launches == len(plan.kernels), plan
    return [kernel.scope for kernel in plan.kernels]


@pytest.mark.both_versions
def test_an_elementwise_chain_is_one_kernel():
    assert scopes(lambda x, y: jnp.tanh(x * y + 1) / jnp.exp(y), f32(1000, 64), f32(64)) == ["thread"]


def test_moves_fuse_into_their_reader():
    def stencil(u):
        padded = jnp.pad(u, 1)
        return (padded[2:, 1:-1] + padded[1:-1, :-2] - u[::-1]).reshape(-1)

    # The CPU's lanes may run along a row, so the scope is open. What matters is that nothing is stored on the way.
    plan = frit.explain(stencil, f32(300, 200))
    (kernel,) = plan.kernels
    assert (plan.launches, kernel.shared_bytes, kernel.local_bytes) == (1, 0, 0), plan


def test_several_outputs_share_a_kernel():
    assert scopes(lambda x: (jnp.sin(x), jnp.cos(x), x > 0), f32(100_000)) == ["thread"]


@pytest.mark.both_versions
def test_a_batched_counted_loop_is_one_thread_scope_kernel():
    solve = load(ROOT / "examples/lorenz.py").solve
    assert scopes(jax.vmap(solve), f32(65536)) == ["thread"]


@on_a_gpu
def test_softmax_is_one_block_scope_kernel():
    assert scopes(jax.nn.softmax, f32(16384, 4096)) == ["block"]


@on_a_gpu
def test_accesses_are_16_bytes_wide():
    (kernel,) = frit.explain(lambda x: x + 1, f32(1 << 22)).kernels
    accesses = [line for line in kernel.code.splitlines() if "ld.global" in line or "st.global" in line]
    assert accesses
    assert all(".v4." in line for line in accesses), kernel.code


@pytest.mark.both_versions
def test_no_fusion_crosses_a_barrier():
    def chain(fence):
        return lambda x: jnp.cos(fence(jnp.sin(x)))

    assert len(scopes(chain(lambda x: x), f32(4096))) == 1
    assert len(scopes(chain(lax.optimization_barrier), f32(4096))) == 2


def test_checkpoint_is_a_barrier():
    def gradient(wrap):
        return jax.grad(lambda x: jnp.exp(wrap(jnp.sin)(x * x)).sum())

    assert len(scopes(gradient(lambda f: f), f32(4096))) == 1
    assert len(scopes(gradient(jax.checkpoint), f32(4096))) > 1


def test_launches_are_unknown_where_data_ends_a_host_loop():
    def loop(x):
        return lax.while_loop(lambda x: x.sum() < 9, lambda x: jax.pure_callback(abs, x, x) + 1, x)

    assert frit.explain(loop, f32(8)).launches is None


@pytest.mark.both_versions
def test_a_kernel_names_its_source_lines():
    def leaky(x):
        return jnp.where(x > 0, x, 0.1 * x)

    (kernel,) = frit.explain(leaky, f32(100)).kernels
    assert f"{__file__}:{inspect.getsourcelines(leaky)[1] + 1}" in kernel.source


@pytest.mark.devices("sim")
@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_120"])
def test_other_gpus_can_be_planned_for(target):
    program = """
import frit, jax
(kernel,) = frit.explain(jax.nn.softmax, jax.ShapeDtypeStruct((512, 1000), "bfloat16")).kernels
assert kernel.registers
print(kernel.code)
"""
    done = python("-c", program, FRIT_TARGET=target)
    assert f".target {target}" in done.stdout, done.stderr


@on_a_gpu
def test_rows_and_columns_are_reduced_in_one_pass():
    def gradients(x, gain, dy):
        return jax.vjp(lambda x, gain: jax.nn.standardize(x) * gain, x, gain)[1](dy)

    args = f32(16384, 512), f32(512), f32(16384, 512)
    assert frit.explain(gradients, *args).launches <= 3
    assert jax.jit(gradients).lower(*args).compile().memory_analysis().temp_size_in_bytes < 16384 * 512


@on_a_gpu
def test_an_eager_op_has_the_same_code_at_other_shapes():
    def code(op, *shapes):
        (kernel,) = frit.explain(op, *(f32(*shape) for shape in shapes)).kernels
        return kernel.code

    assert len({code(jnp.exp, shape) for shape in [(50,), (7, 9), (256,), (3, 5, 71)]}) == 1
    assert len({code(jnp.subtract, (rows, 12), (12,)) for rows in [17, 100, 333]}) == 1


@on_a_gpu
@pytest.mark.parametrize("op", [jnp.mean, jnp.std, jnp.argmax, jnp.cumsum, jnp.sort])
def test_an_eager_reduction_or_sort_has_the_same_code_at_other_lengths(op):
    def code(rows):
        return tuple(
            kernel.code for kernel in frit.explain(jax.jit(op, static_argnames="axis"), f32(rows, 6), axis=0).kernels
        )

    assert code(17) == code(100) == code(333)


@pytest.mark.parametrize("length", [9, 100, 512, 513])
def test_the_padding_of_an_eager_op_changes_no_result(length):
    x = np.random.default_rng(length).integers(-9, 9, (length, 3)).astype(np.float32)
    for name in ("sum", "max", "argmin", "cumsum", "sort", "any"):
        np.testing.assert_array_equal(getattr(jnp, name)(x, axis=0), getattr(np, name)(x, axis=0))
    np.testing.assert_allclose(jnp.std(x, 0), x.std(0), rtol=1e-5)
    np.testing.assert_array_equal(jnp.matmul(x.T, x), x.T @ x)
    np.testing.assert_array_equal(jax.lax.cummax(x, 0, reverse=True), np.maximum.accumulate(x[::-1])[::-1])
    x[::4], x[1::4], x[2, 0] = np.nan, np.inf, -np.inf
    for keys in (x, x > 0, np.int8(127) * (x > 0).astype(np.int8), np.uint8(255) * (x > 0).astype(np.uint8)):
        np.testing.assert_array_equal(jnp.argsort(keys, axis=0), np.argsort(keys, axis=0, stable=True))
    keys = x[:, 0]
    for got, want in zip(
        jax.lax.top_k(keys, length), jax.jit(lambda keys: jax.lax.top_k(keys, length))(keys), strict=True
    ):
        np.testing.assert_array_equal(got, want)


def test_code_that_is_shared_between_shapes_gets_each_its_own_sizes():
    for rows, columns in [(17, 12), (100, 12), (17, 20), (333, 7), (17, 12)]:
        x = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)
        np.testing.assert_array_equal(jnp.subtract(x, x[1]).T, (x - x[1]).T)


def saved_solves(stiffness):
    term = diffrax.ODETerm(lambda t, y, k: jnp.stack([y[1], k * (1 - y[0] ** 2) * y[1] - y[0]]))
    options = {
        "saveat": diffrax.SaveAt(ts=jnp.linspace(0, 2, 5)),
        "stepsize_controller": diffrax.PIDController(rtol=1e-7, atol=1e-7),
    }
    return jax.vmap(lambda k: diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.1, jnp.ones(2), k, **options).ys)(
        stiffness
    )


def test_solves_that_save_at_given_times_are_independent_with_wide_indices(x64):
    check(saved_solves, np.linspace(0.1, 3, 9), rtol=1e-6)
    plan = frit.explain(saved_solves, jax.ShapeDtypeStruct((8192,), float))
    # Only the first step, which asks whether any instance has jumped, is taken together.
    (note,) = plan.notes
    assert re.match(rf"The loop at {__file__}:\d+ via diffrax/\S+ via equinox/\S+ runs at", note)
    assert [kernel.scope for kernel in plan.kernels if "while" in kernel.name][-1] == "thread"


@pytest.mark.parametrize("index", [3, -2, -9, 8, 2**32 + 1, 2**32 - 2, -(2**32) - 1])
def test_a_masked_write_back_is_skipped_at_any_wide_index(x64, index):
    def edit(x, i, mask):
        old = lax.dynamic_index_in_dim(x, i.astype("int32"), keepdims=False)
        return x.at[i].set(jnp.where(mask, -1.0, old))

    check(jax.vmap(edit), np.arange(16.0).reshape(2, 8), np.full(2, index), np.array([True, False]))


@on_a_gpu
def test_a_note_names_the_sort_that_divides_a_loop_into_phases():
    def step(_, x):
        return lax.cond(x[0] > 0, jnp.sort, jnp.sin, x)

    notes = frit.explain(lambda x: lax.fori_loop(0, 1000, step, x), f32(20000)).notes
    assert "one kernel of phases, because it holds a kernel of a long sort" in notes[0]
