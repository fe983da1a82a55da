"""Reductions, scans and scatters at the sizes where they are cut in two passes or share a kernel."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import frit


def whole_numbers(*shape, seed=0):
    """Sums of these are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float32)


def by_rows_and_columns(x, y):
    scaled = (x - x.max(-1, keepdims=True)) * y
    leading = tuple(range(x.ndim - 1))
    return scaled + scaled.sum(-1, keepdims=True), scaled.sum(leading), y.min(leading), (scaled > 0).sum()


@pytest.mark.parametrize("shape", [(2048, 256), (3, 1400, 130), (4099, 128)])
def test_rows_and_columns_of_one_array(shape):
    x, y = whole_numbers(*shape), whole_numbers(*shape, seed=1)
    for actual, expected in zip(jax.jit(by_rows_and_columns)(x, y), by_rows_and_columns(x, y), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("shape", "axes"), [((5, 7, 300, 16), (0, 1, 2)), ((3, 50, 2000), (0, 2)), ((9, 9, 999), None)]
)
def test_a_sum_over_several_short_dimensions(shape, axes):
    x = whole_numbers(*shape)
    np.testing.assert_array_equal(jnp.sum(x, axes), x.sum(axes))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(1024, 64), (2, 1501, 33)])
def test_prefix_sums_down_long_columns(shape, reverse):
    x, axis = whole_numbers(*shape), len(shape) - 2
    turn = (lambda a: np.flip(a, axis)) if reverse else (lambda a: a)
    np.testing.assert_array_equal(jax.lax.cumsum(x, axis, reverse), turn(np.cumsum(turn(x), axis)))


def test_rows_stay_together_through_reshapes():
    def f(x):
        heads = (x - x.max(1, keepdims=True)).reshape(64, 8, 4, 32)
        return (heads * heads.sum((1, 3), keepdims=True)).reshape(512, 128) + x.min(1, keepdims=True)

    x = whole_numbers(512, 128)
    np.testing.assert_array_equal(jax.jit(f)(x), f(x))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("count", "table"), [(100003, (7,)), (20000, (30, 5)), (300, (4,))])
def test_many_sums_into_few_places(count, table, deterministic):
    ids = np.random.default_rng(0).integers(0, table[0] + 2, count)
    start, updates = whole_numbers(*table), whole_numbers(count, *table[1:])
    add = jax.jit(lambda a, i, u: a.at[i].add(u), compiler_options={"frit_deterministic": deterministic})
    expected = start.copy()
    np.add.at(expected, ids[ids < table[0]], updates[ids < table[0]])
    np.testing.assert_array_equal(add(start, ids, updates), expected)


@pytest.mark.parametrize("columns", [1, 2])
def test_deterministic_sums_have_no_atomics_and_the_same_bits(columns):
    rng = np.random.default_rng(0)
    ids, updates = rng.integers(0, 5, (columns, 5000)), rng.standard_normal(5000, np.float32)
    add = jax.jit(
        lambda i, u: jnp.zeros((5,) * columns).at[tuple(i)].add(u), compiler_options={"frit_deterministic": True}
    )
    assert len({np.asarray(add(ids, updates)).tobytes() for _ in range(5)}) == 1
    code = "".join(kernel.code for kernel in frit.explain(add, ids, updates).kernels)
    assert not re.search(r"\b(red|atom)\.|atomic_(rmw|cas)", code)
