"""Convolutions, pooling and their gradients, on whole numbers, so that every order of summation is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import check, whole_numbers

LAST = ("NHWC", "HWIO", "NHWC")
CONVOLUTIONS = {
    "channels last": ((2, 9, 7, 3), (3, 2, 3, 5), ("NHWC", "HWIO", "NHWC"), {}),
    "channels first, strided": ((2, 3, 9, 8), (4, 3, 3, 3), ("NCHW", "OIHW", "NCHW"), {"window_strides": (2, 3)}),
    "odd layouts": ((6, 2, 3, 5), (2, 4, 3, 3), ("HNCW", "WOHI", "CWNH"), {"padding": ((2, 0), (-1, 3))}),
    "dilated": ((1, 11, 2), (3, 2, 4), ("NWC", "WIO", "NWC"), {"lhs_dilation": (3,), "rhs_dilation": (2,)}),
    "feature groups": ((2, 8, 6), (3, 2, 9), ("NWC", "WIO", "NCW"), {"feature_group_count": 3}),
    "depthwise": ((2, 6, 6, 4), (3, 3, 1, 4), ("NHWC", "HWIO", "NHWC"), {"feature_group_count": 4}),
    "batch groups": ((4, 3, 7), (6, 3, 2), ("NCW", "OIW", "NCW"), {"batch_group_count": 2}),
    "three dimensions": ((1, 4, 5, 3, 2), (2, 2, 2, 2, 3), ("NDHWC", "DHWIO", "NDHWC"), {}),
    "no dimensions": ((5, 3), (3, 4), ("NC", "IO", "NC"), {}),
    "kernel longer than the input": ((2, 2, 3), (5, 3, 2), ("NWC", "WIO", "NWC"), {"padding": ((0, 0),)}),
    "stride beyond the filter": ((2, 14, 11, 3), (2, 1, 3, 4), LAST, {"window_strides": (4, 3)}),
    "strided and cropped": (
        (2, 15, 12, 2),
        (5, 4, 2, 3),
        LAST,
        {"window_strides": (3, 2), "padding": ((-2, 4), (5, -1))},
    ),
    "strided groups": ((2, 11, 9, 6), (3, 4, 2, 9), LAST, {"window_strides": (2, 3), "feature_group_count": 3}),
    "strided depthwise": ((2, 9, 8, 5), (3, 3, 1, 5), LAST, {"window_strides": (2, 2), "feature_group_count": 5}),
    "transposed": ((2, 5, 4, 3), (4, 5, 3, 2), LAST, {"lhs_dilation": (2, 3), "padding": ((2, 1), (6, -1))}),
    "transposed far": ((2, 4, 3), (16, 3, 2), ("NWC", "WIO", "NWC"), {"lhs_dilation": (8,), "padding": ((11, 11),)}),
}


@pytest.mark.both_versions
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_gradients(name):
    x, w, numbers, options = CONVOLUTIONS[name]
    space = len(x) - 2
    options = {"window_strides": (1,) * space, "padding": ((1, 1),) * space, "dimension_numbers": numbers} | options

    def both(x, w):
        y, pull_back = jax.vjp(lambda x, w: lax.conv_general_dilated(x, w, **options), x, w)
        return y, pull_back(y % 3)

    check(both, whole_numbers("float32", *x), whole_numbers("float32", *w))


def test_a_nan_in_a_strided_gradient_reaches_only_its_own_window():
    def gradient(dy, w):
        convolve = lambda x: lax.conv_general_dilated(x, w, (2, 3), "VALID", dimension_numbers=LAST)  # noqa: E731
        return jax.vjp(convolve, jnp.zeros((2, 11, 13, 3)))[1](dy)

    dy = whole_numbers("float32", 2, 5, 4, 2)
    dy[1, 2, 1, 0] = np.nan
    check(gradient, dy, whole_numbers("float32", 3, 4, 3, 2))


@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), ("bfloat16", "float32"), ("uint8", "uint8")])
def test_convolution_accumulates_in_the_result_type(dtype, result):
    x, w = (whole_numbers(dtype, *shape) * 20 for shape in [(2, 5, 12), (3, 5, 4)])
    check(lambda x, w: lax.conv(x, w, (1,), "SAME", preferred_element_type=result), x, w)


def test_convolution_in_a_loop():
    step = lambda x, w: (jnp.convolve(x, w, mode="same") % 5, None)  # noqa: E731
    run = jax.vmap(lambda x, ws: lax.scan(step, x, ws)[0], in_axes=(0, None))
    check(run, whole_numbers("float32", 33, 20), whole_numbers("float32", 9, 3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_gradient_of_pooling_by_sums(dtype, padding):
    def gradient(x):
        y, pull_back = jax.vjp(lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 3), (1, 2, 3), padding), x)
        return pull_back(y)

    check(gradient, whole_numbers(dtype, 3, 7, 10))


@pytest.mark.parametrize("extreme", [(lax.max, -np.inf), (lax.min, np.inf)], ids=["max", "min"])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 2, 2), (1, 2, 2), "VALID"),
        ((1, 3, 3), (1, 2, 1), "SAME"),
        ((2, 2, 5), (1, 3, 2), ((0, 1), (1, 0), (4, 3))),
        ((3, 7, 10), (1, 1, 1), "VALID"),
    ],
)
def test_pooling_gradient_goes_to_the_first_of_equals(extreme, window, strides, padding):
    def gradient(x):
        y, pull_back = jax.vjp(lambda x: lax.reduce_window(x, extreme[1], extreme[0], window, strides, padding), x)
        return pull_back(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape))

    check(gradient, whole_numbers("float32", 3, 7, 10))
