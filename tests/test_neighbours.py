"""The kinds of fault in conformance/cases/reports, at other widths, signs, sizes and patterns of aliasing.

XLA has several of these faults, so NumPy says what is right.
"""

import itertools
import operator

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view
from support import ALL_TYPES, FLOATS, INTEGERS, normal, on_frit, whole_numbers

import frit

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def assert_same(got, want):
    """The signs of zeros count, and those of NaNs do not."""
    assert got.dtype == want.dtype
    got, want = (np.where(np.isnan(x), np.nan, x.astype(np.float64)) for x in (got, want))
    np.testing.assert_array_equal(got.view(np.int64), want.view(np.int64))


@pytest.mark.parametrize("reduce", ["sum", "max", "argmax", "cumsum"])
def test_a_captured_array_is_not_computed_with_while_compiling(reduce):
    table = whole_numbers("int32", 700, 33)

    def score(gain, xp=jnp):
        return getattr(xp, reduce)(table if xp is np else jnp.asarray(table), axis=1) * gain

    np.testing.assert_array_equal(on_frit(score, 3), score(3, np))
    assert any(name in kernel.name for kernel in frit.explain(score, 3).kernels for name in ("reduce", "scan"))


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty_arrays_of_every_kind(dtype, shape):
    def program(xp, x):
        grown = xp.concatenate([x, xp.ones((2, shape[1]), x.dtype)])
        return x.T, x[::-1], grown, xp.where(x == x, x, x), xp.any(x != 0, 0), xp.tile(x, 2), xp.roll(x, 1, 0)

    x = np.zeros(shape, jnp.dtype(dtype))
    for got, want in zip(on_frit(lambda x: program(jnp, x), x), program(np, x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("shape", [(1, 70), (33, 257), (1100, 5), (5, 1100)])
@pytest.mark.parametrize("axis", [0, 1])
def test_one_reduction_of_many_widths(shape, axis):
    tables = [abs(whole_numbers(dtype, *shape, seed=seed)) for seed in range(3) for dtype in ALL_TYPES]

    def maxima(tables):
        floors = tuple(jnp.zeros((), table.dtype) for table in tables)
        return lax.reduce(tuple(tables), floors, lambda a, b: tuple(map(jnp.maximum, a, b)), (axis,))

    for got, table in zip(on_frit(maxima, tables), tables, strict=True):
        np.testing.assert_array_equal(got, table.max(axis), strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_with_a_mask_or_a_zero_is_not_a_selection(dtype):
    def program(xp, x, keep):
        mask, zero = keep.astype(x.dtype), xp.zeros_like(x)
        return x * mask, mask * x, mask / x, x + mask, mask - x, x * zero, x + zero, zero - x, x - x, x / x

    x = np.array([np.nan, np.inf, -np.inf, -2, 4, -0.0, 0] * 2, jnp.dtype(dtype))
    keep = np.repeat([False, True], 7)
    for got, want in zip(on_frit(lambda *args: program(jnp, *args), x, keep), program(np, x, keep), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ("float64", "float32"),
        ("float64", "float16"),
        ("float32", "float8_e4m3fn"),
        ("float32", "float8_e5m2"),
        ("float16", "bfloat16"),
        ("bfloat16", "float16"),
        ("float32", "int16"),
        ("float32", "bool"),
        ("int64", "int8"),
        ("int32", "uint8"),
        ("uint32", "int16"),
        ("int32", "bfloat16"),
    ],
)
def test_a_cast_there_and_back_loses_what_it_should(wide, narrow):
    wide, narrow = (np.dtype(getattr(ml_dtypes, name, name)) for name in (wide, narrow))
    x = normal(300, dtype="float64") * (100 if jnp.issubdtype(wide, jnp.floating) else 1e5)
    x = (abs(x) if wide.kind == "u" else x).astype(wide)

    def lost(x):
        return x - x.astype(narrow).astype(wide)

    assert_same(on_frit(lost, x), lost(x))
    assert_same(on_frit(lambda x: lax.map(lost, x), x), lost(x))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_nested_windows_clamp_starts_of_every_type(dtype):
    info, book = np.iinfo(dtype), np.arange(300 * 7, dtype=np.int32).reshape(300, 7)
    starts = np.array([info.min, info.max, 0, 3, 100, 127], dtype)
    pages, lines = (grid.ravel() for grid in np.meshgrid(starts, starts))

    def read_and_write(book, page_at, line_at):
        options = {"allow_negative_indices": False}
        page = lax.dynamic_slice_in_dim(book, page_at, 12, **options)
        line = lax.dynamic_slice_in_dim(page, line_at, 5, **options)
        page = lax.dynamic_update_slice_in_dim(page, -line, line_at, 0, **options)
        return line, lax.dynamic_update_slice_in_dim(book, page, page_at, 0, **options)

    def mapped(book, *starts):
        return lax.map(lambda starts: read_and_write(book, *starts), starts)

    for function in mapped, jax.vmap(read_and_write, (None, 0, 0)):
        for line, written, page_at, line_at in zip(*on_frit(function, book, pages, lines), pages, lines, strict=True):
            at = min(max(int(page_at), 0), 288) + min(max(int(line_at), 0), 7)
            want = book.copy()
            want[at : at + 5] *= -1
            np.testing.assert_array_equal(line, book[at : at + 5])
            np.testing.assert_array_equal(written, want)


SELF_UPDATES = {
    "columns": (np.s_[:, 1:], lambda x: x[:, :-1]),
    "diagonally": (np.s_[:-2, 3:], lambda x: x[2:, :-3]),
    "reversed": (np.s_[1:], lambda x: x[:0:-1]),
    "strided": (np.s_[1::2], lambda x: x[: len(x) // 2]),
    "transposed": (np.s_[:5, :5], lambda x: x[:5, :5].T),
    "permuted": (np.array([3, 0, 2, 1]), lambda x: x[:4]),
    "broadcast": (np.s_[:4], lambda x: x[1] + 1),
}


@pytest.mark.parametrize("pattern", SELF_UPDATES)
@pytest.mark.parametrize(("dtype", "shape"), [("int8", (6, 5)), ("float64", (37, 64)), ("int32", (700, 33))])
def test_an_update_from_itself_reads_the_old_values(pattern, dtype, shape):
    where, source = SELF_UPDATES[pattern]
    start = np.random.default_rng(0).integers(-100, 100, shape).astype(dtype)

    def update(x):
        return x.at[where].set(source(x))

    wanted = [start]
    for _ in range(11):
        wanted.append(wanted[-1].copy())
        wanted[-1][where] = source(wanted[-2])
    for donated in (), (0,):
        once = jax.jit(update, donate_argnums=donated)
        often = jax.jit(lambda x: lax.fori_loop(0, 11, lambda _, x: update(x), x), donate_argnums=donated)
        np.testing.assert_array_equal(once(jnp.array(start)), wanted[1])
        np.testing.assert_array_equal(often(jnp.array(start)), wanted[11])


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
@pytest.mark.parametrize(("size", "stride", "dilation"), [(1, 1, 1), (1, 3, 1), (3, 2, 1), (2, 1, 3), (9, 1, 1)])
def test_negative_padding_crops_under_strides_and_dilations(dtype, size, stride, dilation):
    x, paddings = whole_numbers(dtype, 3, 20), [(-2, 0), (0, -5), (-4, 6), (3, -7), (-1, -1)]

    def pools(x):
        zero, shape = np.zeros((), dtype), {"window_dilation": (1, dilation)}
        return [lax.reduce_window(x, zero, lax.add, (1, size), (1, stride), [(0, 0), p], **shape) for p in paddings]

    for got, (low, high) in zip(on_frit(pools, x), paddings, strict=True):
        padded = np.pad(x, [(0, 0), (10, 10)])[:, 10 - low : 30 + high]
        windows = sliding_window_view(padded, (size - 1) * dilation + 1, 1)[:, ::stride, ::dilation]
        np.testing.assert_array_equal(got, windows.sum(-1, x.dtype), strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_counter_of_any_type_takes_the_right_iterations(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    loops = [(low, test, low + 40, step) for test in (operator.lt, operator.le) for step in (1, 7, 8, 41)]
    loops += [(high, test, high - 40, -step) for test in (operator.gt, operator.ge) for step in (1, 7, 8, 41)]
    loops += [
        (0, operator.ne, 36, 3),
        (5, operator.lt, 5, 1),
        (5, operator.eq, 5, 2),
        (high - 30, operator.lt, high, 6),
    ]
    # These end only by wrapping around.
    loops += [(high - 20, operator.gt, high - 50, 6), (low + 20, operator.lt, low + 50, -6)]

    def walk(while_loop, start, test, limit, step):
        start, limit, step = np.array(start, dtype), np.array(limit, dtype), np.array(step).astype(dtype)
        return while_loop(lambda s: test(s[0], limit), lambda s: (s[0] + step, s[1] + 1), (start, 0))

    def in_python(keep_going, advance, state):
        while keep_going(state):
            state = advance(state)
        return state

    assert on_frit(lambda: [walk(lax.while_loop, *loop) for loop in loops]) == [
        walk(in_python, *loop) for loop in loops
    ]


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "uint64"])
def test_top_k_orders_every_type_totally(dtype):
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    if jnp.issubdtype(dtype, jnp.floating):
        tiny = float(jnp.finfo(dtype).smallest_subnormal)
        ladder = np.array([-np.nan, -np.inf, -1, -tiny, -0.0, 0.0, tiny, 1, np.inf, np.nan]).astype(dtype)
    else:
        ladder = np.array([np.iinfo(dtype).min, 1, 2, np.iinfo(dtype).max - 1, np.iinfo(dtype).max], dtype)
    for length, k in itertools.product([5, 33, 300], [1, 5]):
        ranks = rng.integers(0, len(ladder), (2, length))
        values, places = on_frit(lambda x, k=k: lax.top_k(x, k), ladder[ranks])
        np.testing.assert_array_equal(places, np.argsort(-ranks, 1, kind="stable")[:, :k])
        assert_same(values, np.take_along_axis(ladder[ranks], places, 1))
