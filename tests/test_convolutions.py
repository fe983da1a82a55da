"""Convolutions that are large enough for a library, on whole numbers. The small ones are in ``test_windows.py``."""

import os

import jax
import numpy as np
import pytest
from jax import lax
from support import calls, check, normal, on_frit, on_xla, whole_numbers

import frit

# The simulator takes long over the kernels round a call, and runs the call itself as the CPU does.
with_kernels = pytest.mark.devices("cpu", "gpu")
# A GPU keeps much more for its own kernels than the CPU does.
B = 3 if os.environ["FRIT_DEVICE"] == "cpu" else 512
LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")

CONVOLUTIONS = {
    "channels last": ((B, 14, 11, 24), (3, 3, 24, 32), LAST, {}),
    "channels first": ((B, 24, 14, 11), (32, 24, 3, 2), FIRST, {}),
    "strided, padded on one side": (
        (B, 20, 18, 24),
        (3, 3, 24, 32),
        LAST,
        {"window_strides": (2, 2), "padding": "SAME"},
    ),
    "inputs left over": ((B, 24, 24, 24), (3, 2, 24, 32), LAST, {"window_strides": (2, 3), "padding": "VALID"}),
    "padding beyond the filter": ((B, 9, 9, 24), (3, 3, 24, 32), LAST, {"padding": ((4, 4), (0, 5))}),
    "odd layouts, cropped": ((14, B, 24, 12), (2, 32, 3, 24), ("HNCW", "WOHI", "CWNH"), {"padding": ((2, 0), (-1, 3))}),
    "dilated": ((B, 16, 15, 24), (3, 3, 24, 32), LAST, {"rhs_dilation": (2, 3)}),
    "strided and dilated": ((B, 24, 15, 24), (3, 3, 24, 32), LAST, {"rhs_dilation": (2, 2), "window_strides": (2, 1)}),
    "transposed": ((B, 10, 9, 24), (4, 3, 24, 32), LAST, {"lhs_dilation": (2, 3), "padding": ((2, 2), (0, 3))}),
    "spread and strided": ((B, 12, 11, 24), (3, 3, 24, 32), LAST, {"lhs_dilation": (2, 1), "window_strides": (3, 1)}),
    "patches": ((B, 32, 32, 8), (4, 4, 8, 32), LAST, {"window_strides": (4, 4), "padding": "VALID"}),
    "one strided tap": ((B, 20, 20, 64), (1, 1, 64, 48), LAST, {"window_strides": (2, 2), "padding": "VALID"}),
    "feature groups": ((B, 12, 11, 48), (3, 3, 16, 72), LAST, {"feature_group_count": 3}),
    "batch groups": ((2 * B, 24, 12, 11), (48, 24, 3, 3), FIRST, {"batch_group_count": 2}),
    "one image": ((1, 6 * B, 24, 24), (3, 3, 24, 32), LAST, {}),
    "more channels than a block": ((B, 4, 5, 600), (3, 3, 600, 16), LAST, {}),
    "one dimension": ((B, 200, 24), (5, 24, 32), ("NWC", "WIO", "NWC"), {"window_strides": (2,)}),
    "three dimensions": ((B, 6, 7, 5, 16), (3, 2, 3, 16, 24), ("NDHWC", "DHWIO", "NDHWC"), {}),
}


def with_gradients(name, **more):
    """The function, and the shapes of the input, the filter and the output's gradient."""
    x, w, numbers, options = CONVOLUTIONS[name]
    space = len(x) - 2
    options = {"window_strides": (1,) * space, "padding": ((1, 1),) * space, "dimension_numbers": numbers} | options

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, **options, **more)

    def all_three(x, w, dy):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(dy)

    return all_three, (x, w, jax.eval_shape(convolve, *(jax.ShapeDtypeStruct(s, "float32") for s in (x, w))).shape)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_are_calls(name):
    function, shapes = with_gradients(name)
    text = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)).compile().as_text()
    assert (text.count(" = call("), text.count(" = dot(")) == (3, 0), text


@with_kernels
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_values(name):
    function, shapes = with_gradients(name)
    check(function, *(whole_numbers("float32", *shape) for shape in shapes))


@with_kernels
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_sums_are_wide_and_rounded_once(dtype, x64):
    function, shapes = with_gradients("strided, padded on one side")
    args = [whole_numbers(dtype, *shape) for shape in shapes]
    exact = on_xla(function, *(x.astype("float32") for x in args))
    for got, want in zip(on_frit(function, *args), exact, strict=True):
        np.testing.assert_array_equal(got, want.astype(got.dtype))


@with_kernels
def test_highest_precision_is_not_tf32(x64):
    function, shapes = with_gradients("channels last", precision="highest")
    args = [normal(*shape) for shape in shapes]
    for got, want in zip(on_frit(function, *args), on_xla(function, *(x.astype("d") for x in args)), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


@with_kernels
def test_a_nan_reaches_only_its_own_windows():
    function, shapes = with_gradients("channels last")
    x, w, dy = (whole_numbers("float32", *shape) for shape in shapes)
    x[1, 5, 5, 0], dy[2, 7, 3, 1] = np.nan, np.nan
    check(function, x, w, dy)


@pytest.mark.devices("gpu")
def test_gradients_have_the_same_bits_on_every_run():
    function, shapes = with_gradients("strided, padded on one side")
    function, args = jax.jit(function), jax.device_put([normal(*shape) for shape in shapes])
    assert len({b"".join(np.asarray(x).tobytes() for x in function(*args)) for _ in range(10)}) == 1


def test_only_the_filter_is_copied():
    function, shapes = with_gradients("channels last")
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    assert jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes < 4 * 4 * np.prod(shapes[1])


def test_a_depthwise_convolution_is_a_kernel():
    def depthwise(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAST, feature_group_count=256)

    shapes = (64, 56, 56, 256), (3, 3, 1, 256)
    assert not calls(frit.explain(depthwise, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)))
