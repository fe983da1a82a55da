"""The CPU's own libraries, at sizes on both sides of where they change their methods, against NumPy in `f64`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.usefixtures("x64")]

INEXACT = ["float32", "float64", "complex64"]


def normal(shape, dtype):
    real, imaginary = np.random.default_rng(sum(shape)).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def small_integers(shape, dtype):
    """Their sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 4, shape).astype(jnp.dtype(dtype))


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def assert_near(found, wanted, dtype, roundings=30):
    error = np.linalg.norm(wide(found) - wanted) / np.linalg.norm(np.broadcast_to(wanted, found.shape))
    assert error <= roundings * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "float8_e4m3fn", "int8", "int32"])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 531, 1030), (1, 700, 131, 3), (1, 300, 5, 257), (37, 13, 29, 33), (1, 9, 9001, 17)]
)
@pytest.mark.parametrize("layouts", ["mk,kn", "mk,nk", "km,kn"])
def test_matmuls_are_exact(dtype, sizes, layouts):
    size, (left, right) = dict(zip("bmkn", sizes, strict=True)), layouts.split(",")
    a, b = (small_integers([size[letter] for letter in "b" + letters], dtype) for letters in (left, right))
    formula, result = f"b{left},b{right}->bmn", {"float64": "float64", "int8": "int32", "int32": "int32"}
    found = jax.jit(lambda a, b: jnp.einsum(formula, a, b, preferred_element_type=result.get(dtype, "float32")))(a, b)
    np.testing.assert_array_equal(found, np.einsum(formula, wide(a), wide(b), optimize=True))


@pytest.mark.parametrize("names", [("NHWC", "HWIO", "NHWC"), ("NHWC", "OHWI", "NHWC"), ("NCHW", "OIHW", "NCHW")])
@pytest.mark.parametrize(("groups", "inputs", "outputs", "stride"), [(1, 20, 3, 1), (3, 5, 17, 2), (1, 1, 40, 1)])
def test_convolutions_and_their_gradients_are_exact(names, groups, inputs, outputs, stride):
    def arranged(x, usual, name):
        return x.transpose([usual.index(letter) for letter in name])

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (stride, stride), "VALID", None, None, names, groups)

    x, w = (
        small_integers((3, 29, 31, groups, inputs), "float32"),
        small_integers((3, 4, inputs, groups, outputs), "float32"),
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 4), (1, 2))[:, ::stride, ::stride]
    y = np.einsum("nhwgiuv,uvigo->nhwgo", windows, w)
    dy, dx = small_integers(y.shape, "float32"), np.zeros_like(x)
    dw = np.einsum("nhwgiuv,nhwgo->uvigo", windows, dy)
    for u, v in np.ndindex(3, 4):
        dx[:, u::stride, v::stride][:, : y.shape[1], : y.shape[2]] += np.einsum("nhwgo,igo->nhwgi", dy, w[u, v])
    x, y, dy, dx = (arranged(a.reshape(*a.shape[:3], -1), "NHWC", names[0]) for a in (x, y, dy, dx))
    w, dw = (arranged(a.reshape(*a.shape[:3], -1), "HWIO", names[1]) for a in (w, dw))
    found = jax.jit(lambda x, w, dy: (convolve(x, w), *jax.vjp(convolve, x, w)[1](dy)))(x, w, dy)
    for one, wanted in zip(found, (y, dx, dw), strict=True):
        np.testing.assert_array_equal(one, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "shape",
    [(37, 9), (33, 64), (50, 118), (45, 105), (10, 250, 14), (17, 1023), (23, 433), (3, 4100, 10), (2, 77)],
    ids=str,
)
def test_transforms(shape, dtype):
    x, z = normal(shape, dtype), normal(shape, {"float32": "complex64", "float64": "complex128"}[dtype])

    def transforms(fft, x, z):
        # The halves are no spectra of real signals, so some imaginary parts have to be ignored.
        half, axes = z[..., : shape[-1] // 2 + 1], range(len(shape))
        return (
            fft.rfft(x),
            fft.irfft(half, shape[-1]),
            fft.rfftn(x),
            fft.irfftn(half, shape, axes),
            fft.fftn(z),
            fft.ifftn(z),
        )

    found = jax.jit(lambda x, z: transforms(jnp.fft, x, z))(x, z)
    for one, wanted in zip(found, transforms(np.fft, wide(x), wide(z)), strict=True):
        assert_near(one, wanted, dtype, 10)


@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize(("members", "order"), [(37, 9), (19, 33), (9, 64), (2, 23), (2, 127), (1, 300)])
def test_cholesky_and_solves(members, order, dtype):
    a, b = normal((members, order, 2 * order), dtype), normal((members, order, 3), dtype)
    a = a @ adjoint(a)
    factor = np.asarray(jnp.linalg.cholesky(a))
    assert_near(factor, np.linalg.cholesky(wide(a)), dtype)
    for left, lower, transpose in itertools.product((False, True), repeat=3):
        triangle, sides = factor if lower else adjoint(factor), b if left else adjoint(b)
        unread = np.where(triangle == 0, np.nan, triangle)
        x = wide(lax.linalg.triangular_solve(unread, sides, left_side=left, lower=lower, transpose_a=transpose))
        triangle = triangle.swapaxes(1, 2) if transpose else triangle
        assert_near(triangle @ x if left else x @ triangle, sides, dtype)


@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize(
    "shape", [(37, 9, 9), (19, 40, 11), (19, 11, 40), (2, 13, 70), (2, 127, 100), (1, 300, 270)], ids=str
)
def test_lu_pivots_on_the_largest(shape, dtype):
    a, steps = normal(shape, dtype), min(shape[1:])
    a[0, :, 4] = 0
    both, _, rows = (np.asarray(part) for part in lax.linalg.lu(a))
    lower, upper = np.tril(wide(both), -1)[..., :steps] + np.eye(shape[1], steps), np.triu(both)[:, :steps]
    assert_near(lower @ upper, np.take_along_axis(a, rows[..., None], 1), dtype)
    assert np.abs(lower).max() <= (np.sqrt(2) if "complex" in dtype else 1)


def test_a_bad_member_leaves_its_neighbours_alone():
    a = normal((21, 12, 30), "float32")
    good = a @ adjoint(a)
    bad, others = good.copy(), np.delete(np.arange(21), [3, 17])
    bad[3, 5, 5], bad[17, 2, 2] = -1, np.nan
    for routine in (jnp.linalg.cholesky, jnp.linalg.inv, jnp.fft.rfft):
        found = np.asarray(routine(bad))
        np.testing.assert_array_equal(found[others], np.asarray(routine(good))[others])
        assert np.isnan(found[17]).any()
    assert np.isnan(jnp.linalg.cholesky(bad)[3, -1, -1])


@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize("shape", [(3, 17, 17), (2, 33, 70), (1, 9001, 19), (1, 500, 130), (1, 330, 330)], ids=str)
def test_orthogonal_factorisations(shape, dtype):
    a, identity = normal(shape, dtype), np.eye(min(shape[1:]))
    q, r = map(wide, jnp.linalg.qr(a))
    u, s, vh = map(wide, jnp.linalg.svd(a, full_matrices=False))
    assert_near(q @ r, a, dtype)
    assert_near(u * s[:, None] @ vh, a, dtype)
    assert_near(jnp.linalg.svdvals(a), np.linalg.svdvals(wide(a)), dtype)
    hermitian = r @ adjoint(r)
    w, v = map(wide, jnp.linalg.eigh(hermitian.astype(dtype)))
    assert_near(v * w[:, None] @ adjoint(v), hermitian, dtype)
    assert (np.diff(w) >= 0).all()
    for unitary in (q, u, adjoint(vh), v):
        assert_near(adjoint(unitary) @ unitary, identity, dtype)


@pytest.mark.parametrize("least", [1e-100, 1e-200, 0])
def test_small_singular_values_are_accurate_beside_themselves(least):
    values = np.append(np.logspace(0, -60, 39), least)
    np.testing.assert_allclose(jnp.linalg.svdvals(np.diag(values[::-1])), values, rtol=1e-15)
