"""The error of a reduction, scan or scatter-add does not depend on the scope, control flow or table that it sits in.

Equal terms are the worst case, since their roundings all lean one way.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from support import normal, on_frit, whole_numbers

IS_SIMULATED = os.environ["FRIT_DEVICE"] == "sim"
# One chain of so many tenths is off by 2e-4, and by 1e-2.
LONG = 30_011 if IS_SIMULATED else 1_000_003
TENTH = float(np.float32(0.1))


def tenths(*shape, dtype="float32"):
    return np.full(shape, 0.1, dtype)


def assert_close(got, want, rtol):
    np.testing.assert_allclose(np.asarray(got).astype(np.result_type(want, np.float64)), want, rtol)


def in_cond(f):
    return lambda x: lax.cond(x.ravel()[0].real > 0, f, lambda x: jnp.zeros_like(f(x)), x)


def in_while(f):
    def run(x):
        def step(carry):
            return carry[0] + 0.06, f(x + 0 * carry[0])

        return lax.while_loop(lambda carry: carry[0] < x.ravel()[0].real, step, (0.0, jnp.zeros_like(f(x))))[1]

    return run


def in_vmap_of_while(f):
    return lambda x: jax.vmap(in_while(f))(jnp.stack([x, x]))[1]


SURROUNDINGS = pytest.mark.parametrize("within", [lambda f: f, in_cond, in_while, in_vmap_of_while])


def pair_sum(x):
    zero = np.float32(0)
    return lax.reduce((x, 2 * x), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 1))[1] / 6


SUMS = {
    "all": lambda x: x.sum() / 3,
    "columns": lambda x: x.sum(0),
    "rows": lambda x: x.reshape(3, -1).sum(1),
    "dot": lambda x: jnp.vdot(x, x) / (3 * TENTH),
    "matvec": lambda x: jnp.dot(x[:, 0], x, precision="highest") / TENTH,
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (LONG, 1), (1, 1), "VALID"),
    "convolution": lambda x: lax.conv(x.T[:, None], x.T[:1, None], (1,), "VALID", precision="highest") / TENTH,
    "variadic": pair_sum,
    "complex": lambda x: lax.complex(x, x).sum(0).imag,
    "cumsum": lambda x: jnp.cumsum(x, 0)[-1],
}


@SURROUNDINGS
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_is_accurate_wherever_it_stands(name, within):
    assert_close(on_frit(within(SUMS[name]), tenths(LONG, 3)), LONG * TENTH, 2e-5)


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_is_accurate_with_few_threads(name, group):
    assert_close(on_frit(in_cond(SUMS[name]), tenths(LONG, 3), frit__group=group), LONG * TENTH, 2e-5)


@pytest.mark.devices("cpu", "gpu")
@SURROUNDINGS
def test_the_mean_of_a_hundred_million(within):
    assert_close(on_frit(lambda x: within(jnp.mean)(x + jnp.zeros(10**8)), np.float32(0.1)), TENTH, 2e-5)


@pytest.mark.devices("cpu", "gpu")
@pytest.mark.parametrize("within", [lambda f: f, in_cond])
def test_a_matmul_with_a_long_contraction(within):
    gram = within(lambda x: jnp.dot(x.T, x, precision="highest"))
    assert_close(on_frit(gram, tenths(1 << 22, 16)), (1 << 22) * TENTH**2, 3e-4)


def test_blocks_of_tiles_take_each_term_once():
    a, b = whole_numbers("float32", 16, 20_011), whole_numbers("float32", 20_011, 16)
    product = in_cond(lambda flag: jnp.dot(a * flag, b, precision="highest"))
    np.testing.assert_array_equal(on_frit(product, np.float32(1), frit__group=32), a @ b)


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize("length", [513, 4099, 16384, *([] if IS_SIMULATED else [300_007, 3_000_017])])
def test_blocks_take_each_term_once(length, group):
    x = whole_numbers("float32", length)
    run = in_cond(lambda flag: jnp.stack([jnp.cumsum(x * flag), lax.cumsum(x * flag, reverse=True) - (x * flag).sum()]))
    forwards, backwards = on_frit(run, np.float32(1), frit__group=group)
    np.testing.assert_array_equal(forwards, np.cumsum(x))
    np.testing.assert_array_equal(backwards, x - np.cumsum(x))


def test_a_long_sum_in_a_pallas_kernel():
    def kernel(x, total):
        total[...] = x[...].sum(keepdims=True)

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1,), "float32"))
    assert_close(on_frit(call, tenths(LONG)), LONG * TENTH, 2e-5)


@SURROUNDINGS
@pytest.mark.parametrize(
    ("dtype", "shape", "rtol"),
    [
        ("bfloat16", (512, 16), 2**-8),
        ("bfloat16", (LONG,), 2**-8),
        ("float16", (LONG,), 2**-11),
        ("float32", (LONG,), 2e-6),
    ],
)
def test_cumlogsumexp_does_not_drift(dtype, shape, rtol, within):
    got = on_frit(lambda x: within(lambda x: lax.cumlogsumexp((x - x).astype(dtype), 0))(x), tenths(*shape))
    assert_close(got.T, np.broadcast_to(np.log(np.arange(1, shape[0] + 1)), shape[::-1]), rtol)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: b + a,
        lambda a, b: a + abs(b),
        lambda a, b: (a.astype("float32") + b.astype("float32")).astype(a.dtype),
        lambda a, b: lax.cond(b < 0, lambda: a - b, lambda: a + b),
        lambda a, b: jnp.where(lax.bitcast_convert_type(b, f"int{8 * b.itemsize}") < 0, a - b, a + b),
    ],
)
def test_short_floats_are_carried_in_f32_by_any_combiner(combine, dtype):
    def run(x):
        zero = np.zeros((), x.dtype)
        return lax.reduce(x, zero, combine, (0,)), lax.reduce_window(x, zero, combine, (len(x), 1), (1, 1), "VALID")

    for total in on_frit(run, np.full((4096, 3), 1 / 16, jnp.dtype(dtype)), frit__group=1):
        assert_close(total, 256, 0)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda bias: jnp.ones((400, 8), bias.dtype) + bias, (8,)),
        (lambda table: table[jnp.zeros(400, int)], (50, 8)),
        (lambda table: table[jnp.zeros(400, int)], (220_000, 8)),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (400, 1), (1, 1), [(399, 399), (0, 0)]), (1, 8)),
        (lambda x: lax.reduce_window(x, -np.inf, lax.max, (400, 1), (1, 1), [(399, 399), (0, 0)]), (1, 8)),
    ],
)
def test_a_bf16_gradient_does_not_stall(f, shape, deterministic):
    def gradient(x, g):
        return jax.vjp(f, x)[1](g)[0].ravel()[:8]

    x, g = np.ones(shape, jnp.bfloat16), np.ones((400, 8), jnp.bfloat16)
    assert_close(on_frit(gradient, x, g, frit_deterministic=deterministic), 400, 0)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("rows", "count"), [(4, 4), (40, 3), (40, 12), (500, 30), (20_000, 17), (10_000, 300)])
@pytest.mark.parametrize("method", ["add", "subtract", "multiply"])
def test_a_bf16_scatter_rounds_once(method, rows, count, deterministic):
    random = np.random.default_rng(0)
    width = 128 if count == 300 else 4
    table = (256 + 2 * whole_numbers("float32", rows, width)).astype(jnp.bfloat16)
    ids = random.choice([0, 2, rows - 1, rows, rows + 5], count)
    updates = random.choice([1, 1 + 2**-7] if method == "multiply" else [0.25, 0.75], (count, width))
    want = table.astype(np.float64)
    getattr(np, method).at(want, ids[ids < rows], updates[ids < rows])

    def run(table, ids, updates):
        return getattr(table.at[ids], method)(updates)

    got = on_frit(run, table, ids, updates.astype(jnp.bfloat16), frit_deterministic=deterministic)
    np.testing.assert_array_equal(got, want.astype(jnp.bfloat16))


@pytest.mark.parametrize("side", [6, 200])
def test_a_bf16_scatter_with_several_indices_and_a_batch(side):
    rows, columns = np.random.default_rng(0).integers(0, 2, (2, 3, 2, 4))
    table, want = np.full((3, side, side), 256, jnp.bfloat16), np.full((3, side, side), 256.0)
    np.add.at(want, (np.arange(3)[:, None, None], rows, columns), 1)
    got = on_frit(jax.vmap(lambda table, i, j: table.at[i, j].add(1)), table, rows, columns)
    np.testing.assert_array_equal(got, want.astype(jnp.bfloat16))


UPDATES = 70_001 if IS_SIMULATED else 2_000_003


@pytest.mark.parametrize("within", [lambda f: f, in_cond])
@pytest.mark.parametrize("table", [(16,), (20_000,), (UPDATES + 9,), (4, 5), (5000, 5)])
def test_a_crowded_row_is_accurate_in_any_table(table, within):
    def run(updates, ids):
        return within(lambda updates: jax.ops.segment_sum(updates, ids, table[0]))(updates)[:4]

    got = on_frit(run, tenths(UPDATES, *table[1:]), np.full(UPDATES, 3))
    assert_close(got[3], UPDATES * TENTH, 1e-4)
    assert not got[:3].any()


@pytest.mark.devices("cpu", "gpu")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("side", [4, 2000])
def test_a_crowded_cell_among_others_under_vmap(side, deterministic):
    rows, columns = np.random.default_rng(0).integers(0, side, (2, 2, 1 << 20))
    # A sample with a fixed stride would miss these.
    rows[1, 1::4] = columns[1, 1::4] = 1
    want = np.zeros((2, side, side))
    np.add.at(want, (np.arange(2)[:, None], rows, columns), TENTH)
    run = jax.vmap(lambda i, j: jnp.zeros((side, side)).at[i, j].add(0.1))
    assert_close(on_frit(run, rows, columns, frit_deterministic=deterministic), want, 1e-4)


@pytest.mark.parametrize("rows", [7, 5000])
def test_a_long_scatter_takes_each_update_once(rows):
    table, x = whole_numbers("float32", rows, 5), whole_numbers("float32", 90, 5)
    ids, sources = np.random.default_rng(0).integers(0, [[rows + 2], [90]], (2, UPDATES))
    want = table.copy()
    np.add.at(want, ids[ids < rows], 2 * x[sources][ids < rows])

    def run(table, x, ids, sources):
        return table.at[ids].add(2 * x[sources])

    np.testing.assert_array_equal(on_frit(run, table, x, ids, sources), want)


def test_the_updates_of_a_long_scatter_are_not_stored():
    def run(x, sources, targets):
        return jax.ops.segment_sum(jnp.tanh(x[sources]), targets, len(x))

    x, edges = jax.ShapeDtypeStruct((10_000, 64), "float32"), jax.ShapeDtypeStruct((1_000_000,), "int32")
    assert jax.jit(run).lower(x, edges, edges).compile().memory_analysis().temp_size_in_bytes < 1_000_000 * 64


@pytest.mark.devices("cpu", "gpu")
@pytest.mark.parametrize("rows", [10, 1000, 100_000])
def test_a_gradient_that_a_loop_scatters_is_summed_by_iteration(rows):
    def loss(table, ids):
        return lax.scan(lambda total, ids: (total + (0.1 * table[ids]).sum(), None), 0.0, ids)[0]

    ids = np.random.default_rng(0).choice([1, 1, 1, 2], (2000, 256))
    got = on_frit(jax.grad(loss), np.ones((rows, 2), np.float32), ids)
    assert_close(got[:, 1], np.bincount(ids.ravel(), minlength=rows) * TENTH, 1e-4)


@pytest.mark.devices("cpu", "gpu")
def test_a_sum_that_leaves_its_loop_is_as_accurate_as_in_it():
    def run(x):
        return lax.fori_loop(0, 1000, lambda _, c: (jnp.minimum(c[0], 1), c[1] + c[0].sum()), (x, 0.0))[1]

    assert_close(on_frit(run, tenths(20_000)), 2e7 * TENTH, 2e-5)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(9001,), (2, 8200, 3), (700, 100)])
def test_a_long_scan_with_a_formula_for_its_combiner(shape, reverse):
    x, axis = normal(*shape), int(np.argmax(shape))
    turned = np.flip(x, axis) if reverse else x
    expected = np.logaddexp.accumulate(turned.astype(np.float64), axis)
    got = on_frit(lambda x: jax.lax.cumlogsumexp(x, axis, reverse), x)
    np.testing.assert_allclose(np.flip(got, axis) if reverse else got, expected, rtol=1e-5, atol=1e-5)
