"""Which loops are one kernel and which are cut, on the shapes of scientific libraries, and that their values hold."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import check, normal, on_frit, on_xla

import frit

on_a_gpu = pytest.mark.devices("sim", "gpu")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def descend(w, x, y, steps=1000):
    def loss(w):
        return (jax.nn.softplus(x @ w) - y * (x @ w)).sum()

    def step(_, carry):
        value, slope = jax.value_and_grad(loss)(carry[0])
        return carry[0] - 1e-3 * slope, value

    return lax.fori_loop(0, steps, step, (w, 0.0))


@on_a_gpu
@pytest.mark.parametrize(("chains", "rows", "features"), [(1024, 500, 8), (128, 512, 16), (1024, 500, 16)])
def test_chains_of_a_regression_are_one_kernel_although_they_look_like_attention(chains, rows, features):
    plan = frit.explain(jax.vmap(descend, (0, None, None)), f32(chains, features), f32(rows, features), f32(rows))
    assert [kernel.scope for kernel in plan.kernels] == ["block"], plan


def test_chains_of_a_regression_descend_alike():
    args = normal(128, 16) / 10, normal(512, 16), (normal(512) > 0).astype("f")
    with jax.default_matmul_precision("highest"):
        check(jax.vmap(lambda *args: descend(*args, steps=5), (0, None, None)), *args, rtol=1e-4, atol=1e-5)


@on_a_gpu
def test_long_attention_in_a_loop_is_still_streamed():
    def layers(x):
        return lax.fori_loop(0, 10, lambda _, x: jax.nn.dot_product_attention(x, x, x), x)

    plan = frit.explain(layers, jax.ShapeDtypeStruct((4, 4096, 8, 64), jnp.bfloat16))
    assert any("flash attention" in note for note in plan.notes), plan


def sinkhorn(x, y):
    def cost():
        return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T

    def step(k, carry):
        f, g, error = carry
        g = -jax.nn.logsumexp((f[:, None] - cost()) / 0.7, 0) * 0.7
        f = -jax.nn.logsumexp((g - cost()) / 0.7, 1) * 0.7
        return f, g, lax.cond(k % 3 == 2, lambda: jnp.exp((f[:, None] + g - cost()) / 0.7).sum(), lambda: error)

    return lax.fori_loop(0, 6, step, (x[:, 0], y[:, 0], 0.0))


@pytest.mark.devices("sim")  # Where memory is much faster, as on an H200, it pays to store them.
def test_distances_between_many_points_are_never_stored(tmp_path):
    frit.explain(jax.jit(sinkhorn, compiler_options={"frit_dump": str(tmp_path)}), f32(4096, 3), f32(4096, 3))
    (schedule,) = tmp_path.glob("*/schedule.txt")
    assert not re.search(r"4096,4096|16777216", schedule.read_text())


@pytest.mark.parametrize("points", [(96, 80), pytest.param((4096, 4160), marks=pytest.mark.devices("cpu", "gpu"))])
def test_sinkhorn_agrees(points):
    with jax.default_matmul_precision("highest"):
        check(sinkhorn, normal(points[0], 3), normal(points[1], 3), rtol=1e-4, atol=1e-4)


def shuffled(x):
    """Many arrays that pass between threads one after another, and some that last."""

    def step(_, x):
        first = x[::-1]
        for k in range(1, 13):
            x = jnp.sin(jnp.concatenate([x[k:], x[:k]])[: x.size - 8 * (k % 2)].cumsum() / 64)
            x = jnp.pad(x, (first.size - x.size, 0))
        return x + first / 2

    return lax.fori_loop(0, 3, step, x)


@on_a_gpu
@pytest.mark.parametrize("group", [8, 32, 128])
def test_arrays_that_do_not_meet_share_memory(group):
    options = {"frit__group": group, "frit__budgets": "shared=16384,processors=1"}
    plan = frit.explain(jax.jit(jax.vmap(shuffled), compiler_options=options), f32(64, 256))
    (kernel,) = plan.kernels
    assert 0 < kernel.shared_bytes <= 5 * 1024 * kernel.block_threads // group, plan
    x = normal(64, 256)
    np.testing.assert_allclose(on_frit(jax.vmap(shuffled), x, **options), on_xla(jax.vmap(shuffled), x), atol=1e-4)


def collatz(n):
    def step(carry):
        n, seen = carry
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), jnp.roll(seen, 1).at[0].add(n % 7) + seen.max() % 3

    return lax.while_loop(lambda carry: carry[0] > 1, step, (n, jnp.zeros(24, jnp.int32)))[1]


@pytest.mark.parametrize("group", [4, 8, 16, 32])
@pytest.mark.parametrize("instances", [64, 67])
def test_instances_that_share_a_warp_end_at_their_own_iterations(instances, group):
    n = np.arange(instances, dtype=np.int32)
    want = on_xla(jax.vmap(collatz), n)
    np.testing.assert_array_equal(on_frit(jax.vmap(collatz), n, frit__group=group), want)


@on_a_gpu
def test_a_warp_of_several_instances_never_diverges():
    function = jax.jit(jax.vmap(collatz), compiler_options={"frit__group": 8})
    (kernel,) = frit.explain(function, jax.ShapeDtypeStruct((64,), jnp.int32)).kernels
    assert set(re.findall(r"shfl.*, (\S+);", kernel.code)) == {"-1"}


@pytest.mark.parametrize("spare", [0, 49_999])
@pytest.mark.parametrize("share", [0.02, 0.5, 1.0])
def test_the_last_of_many_updates_to_one_spare_place_wins(share, spare):
    random = np.random.default_rng(0)
    places = np.where(random.random(100_000) < share, random.integers(0, 50_000, 100_000), spare).astype(np.int32)
    want = np.full(50_000, -1, np.int32)
    want[places] = np.arange(100_000)
    got = on_frit(lambda places: jnp.full(50_000, -1).at[places].set(jnp.arange(100_000)), places)
    np.testing.assert_array_equal(got, want)


def spectral_step(u):
    spectrum, k = jnp.fft.rfft2(u), jnp.arange(u.shape[-1] // 2 + 1) * 1j / u.shape[-1]
    fields = [jnp.fft.irfft2(spectrum * (k + shift) * (k - 1j)) for shift in (0.5, 1, 2)]
    # The last spectrum is needed after its own transform.
    return fields[0] * fields[1] + fields[2] + jnp.fft.irfft2(spectrum), spectrum


def test_independent_ffts_agree_and_leave_their_operands():
    got, spectrum = on_frit(spectral_step, u := normal(2, 96, 80))
    np.testing.assert_allclose(spectrum, np.fft.rfft2(u), atol=1e-3)
    np.testing.assert_allclose(got, on_xla(spectral_step, u)[0], atol=1e-4)


@on_a_gpu
def test_the_atomics_of_a_row_are_in_neighbouring_lanes():
    rows = jax.ShapeDtypeStruct((65536,), jnp.int32)
    plan = frit.explain(lambda table, rows, x: table.at[rows].add(x), f32(32768, 256), rows, f32(65536, 256))
    scatters = [kernel for kernel in plan.kernels if "scatter" in kernel.name and kernel.blocks > 1000]
    assert scatters and not any("ld.global.nc.v4.f32" in kernel.code for kernel in scatters), plan


TABLES = {
    "permutation": (np.array([[0, 1, 2], [2, 0, 1]]), np.array([[1, 0, 1], [0, 0, 1]])),
    "repeated and outside": (np.array([2, 0, 2, 7, 1, 0, 1, 0, 2]), np.array([1, 0, 1, 0, 1, 1, -5, 0, 0])),
}


@pytest.mark.parametrize("how", ["add", "multiply", "max", "set"])
@pytest.mark.parametrize("table", TABLES)
def test_a_scatter_by_a_constant_table_needs_no_atomics(table, how):
    rows, columns = TABLES[table]

    def scatter(array, updates):
        return getattr(array.at[rows, :, columns], how)(updates, mode="drop")

    args = normal(3, 50, 2), normal(*rows.shape, 50)
    check(scatter, *args, rtol=1e-6)
    assert not any("scatter" in kernel.name for kernel in frit.explain(scatter, *args).kernels)


ROWS = {
    "jax": jnp.arange,
    "numpy": np.arange,
    "unsigned": lambda count: jnp.arange(count, dtype="uint32"),
    "remainder": lambda count: jnp.arange(count) % count,
    "from the end": lambda count: jnp.arange(count) - count,
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("spelling", ROWS)
def test_rows_are_independent_however_they_are_counted(spelling, x64):
    def tally(x):
        def step(_, carry):
            x, bins = carry
            at = ROWS[spelling](x.size), x.astype(int) % 8
            return (x + bins[at] + 3) % 29, bins.at[at].add(x % 3)

        return lax.fori_loop(0, 30, step, (x, jnp.zeros((x.size, 8), x.dtype)))

    with jax.enable_x64(x64):
        assert not any("independent" in note for note in frit.explain(tally, f32(1 << 16)).notes)
        check(tally, np.arange(100, dtype="f"))


@on_a_gpu
def test_instances_that_save_at_a_wide_index_leave_on_their_own():
    def decay(x):
        def step(carry):
            steps, x, saved, count = carry
            active = x > 1
            is_due = active & (x % 3 < 1)
            saved = jax.vmap(lambda row, k, x, due: row.at[k].set(jnp.where(due, x, row[k])))(saved, count, x, is_due)
            return steps + 1, jnp.where(active, x // 2, x), saved, jnp.where(is_due, count + 1, count)

        start = 0, x, jnp.zeros((x.size, 5), x.dtype), jnp.zeros(x.size, int)
        return lax.while_loop(lambda carry: (carry[1] > 1).any() & (carry[0] < 99), step, start)[1:]

    with jax.enable_x64():
        assert {kernel.scope for kernel in frit.explain(decay, f32(1 << 16)).kernels} == {"thread"}
        check(decay, np.arange(300, dtype="f") * 77)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
@pytest.mark.parametrize(("outer", "inner"), [(3, 4), (10, 12), (20, 13)])
def test_a_carry_that_moves_by_bounded_steps_may_still_wrap_around(dtype, outer, inner):
    def walk(x):
        def move(carry):
            return carry[0] + 1, jnp.where(x > carry[0] % 5, carry[1] + 1, carry[1] - 2)

        def step(carry):
            count, at, signs = carry
            at = lax.while_loop(lambda c: (c[0] < inner) & (x.sum() > 0), move, (0, at))[1]
            return count + 1, at, signs + (at < 0) + 2 * (at > 100) + 4 * (at < -20)

        start = 0, jnp.zeros(x.size, dtype), jnp.zeros(x.size, int)
        return lax.while_loop(lambda c: (c[0] < outer) & (x.max() > 0), step, start)

    check(walk, np.arange(7))


@on_a_gpu
def test_a_rare_sort_does_not_keep_its_loop_on_the_host():
    def drift(x, steps):
        def step(_, carry):
            x, reference, order = carry
            x = x + x[order] % 3
            is_stale = (x - reference).max() > 15
            return x, *lax.cond(is_stale, lambda: (x, jnp.argsort(x)), lambda: (reference, order))

        return lax.fori_loop(0, steps, step, (x, x, jnp.arange(x.size)))

    x, short = np.round(normal(9000) * 1000), partial(drift, steps=20)
    assert frit.explain(partial(drift, steps=1000), x).launches < 5
    jax.tree.map(np.testing.assert_array_equal, on_frit(short, x, frit__phased=True), on_xla(short, x))


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 25])
def test_a_loop_on_the_host_keeps_nothing_of_an_iteration_that_it_guessed(steps):
    def iterate(x, steps):
        def step(carry):
            count, x, history = carry
            x = lax.while_loop(lambda x: x.max() < 50, lambda x: 2 * x + 1, jnp.roll(x, 1) % 23)
            return count + 1, x, history.at[count].set(x.sum())

        simple = lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, (c[1][::-1] + c[0]) % 7), (0, x))
        return simple, lax.while_loop(lambda carry: carry[0] < steps, step, (0, x, jnp.zeros(30)))

    x = np.arange(64, dtype="f")
    jax.tree.map(
        np.testing.assert_array_equal, on_frit(iterate, x, steps, frit__unfused=True), on_xla(iterate, x, steps)
    )
