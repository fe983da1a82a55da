"""Grouped matmuls: ``ragged_dot`` and its general form, with their gradients."""

import jax
import numpy as np
import pytest
from jax import lax
from support import check, normal, on_frit, whole_numbers

import frit

SIZES = {
    "even": [40, 40, 40, 40],
    "some empty": [0, 150, 0, 10],
    "rows left over": [1, 17, 33, 0],
    "more than there are": [100, 50, 70, 5],
    "none": [0, 0, 0, 0],
}


def with_gradients(left, right, sizes, cotangent):
    product, pull = jax.vjp(lambda left, right: lax.ragged_dot(left, right, sizes), left, right)
    return product, pull(cotangent)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("terms", "columns"), [(64, 144), (7, 5)])
def test_products_and_gradients_agree_for_any_groups(dtype, terms, columns):
    shapes = (160, terms), (4, terms, columns), (160, columns)
    left, right, cotangent = (whole_numbers(dtype, *shape) for shape in shapes)
    for sizes in SIZES.values():
        check(with_gradients, left, right, np.array(sizes, "int32"), cotangent)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int8", "complex64", "float8_e4m3fn"])
def test_every_kind_of_number(dtype):
    def multiply(left, right, sizes):
        return lax.ragged_dot(left.astype(dtype), right.astype(dtype), sizes)

    with jax.enable_x64():
        check(multiply, whole_numbers("f", 37, 3), whole_numbers("f", 3, 3, 20), np.array([5, 0, 30]))


def test_batches_and_other_orders_of_dimensions():
    def batched(left, right, sizes):
        numbers = lax.RaggedDotDimensionNumbers((([1], [3]), ([2], [1])), [0], [2])
        product = lax.ragged_dot_general(left, right, sizes[0], numbers)
        return product, jax.vmap(with_gradients)(left.T.mT, right.transpose(1, 2, 3, 0), sizes, product)

    check(batched, whole_numbers("f", 30, 6, 2), whole_numbers("f", 5, 2, 3, 6), np.array([[10, 5, 15], [0, 9, 2]]))


def test_a_group_sees_nothing_of_the_others():
    left, right, sizes = normal(64, 32), normal(3, 32, 32), np.array([20, 0, 30])
    left[20:], right[1:] = np.nan, np.inf
    product, (_, slope) = on_frit(with_gradients, left, right, sizes, np.ones((64, 32), "f"))
    assert np.isfinite(product[:20]).all() and not product[50:].any()
    assert np.isfinite(slope[0]).all() and not slope[1].any()


def test_rows_are_not_multiplied_by_other_groups():
    shapes = ((65536, 2048), "bfloat16"), ((128, 2048, 768), "bfloat16"), ((128,), "int32")
    args = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    compiled = jax.jit(lax.ragged_dot).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20
    assert compiled.cost_analysis()["flops"] < 1.3 * 2 * 65536 * 2048 * 768
    assert frit.explain(lax.ragged_dot, *args).launches < 5
