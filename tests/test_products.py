"""Products that are large enough for a library. Whole numbers make every order of summation exact, and TF32 too."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import calls, check, normal, on_frit, python, whole_numbers

import frit

ON_CPU = os.environ["FRIT_DEVICE"] == "cpu"
# The simulator takes long over the kernels round a call, and runs the call itself as the CPU does.
with_kernels = pytest.mark.devices("cpu", "gpu")
# The least that a GPU gives to its library is 2**26 multiplications.
M, N, K = 264, 136, 1920


def operands(dtype, *shapes):
    return [whole_numbers(dtype, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def assert_one_call(function, *args):
    plan = frit.explain(function, *args)
    assert (plan.launches, len(calls(plan))) == (1, 1), plan


def einsum(spec):
    return lambda a, b: jnp.einsum(spec, a, b)


FOLDED = {
    "plain": (lambda a, b: a @ b, (M, K), (K, N)),
    "left transposed": (lambda a, b: a.T @ b, (K, M), (K, N)),
    "right transposed": (lambda a, b: a @ b.T, (M, K), (N, K)),
    "result transposed": (lambda a, b: (a.T @ b.T).T, (K, M), (N, K)),
    "odd sizes": (lambda a, b: a @ b, (M + 1, K + 3), (K + 3, N + 5)),
    "slices": (lambda a, b: a[8:, 16:] @ b[::2, :N], (M + 8, K + 16), (2 * K, 3 * N)),
    "merged dimensions": (einsum("abij,ijcd->abcd"), (8, M // 8, 4, K // 4), (4, K // 4, 2, N // 2)),
    "terms in another order": (lambda a, b: jnp.tensordot(a, b, ((2, 1), (1, 0))), (M, 4, K // 4), (4, K // 4, N)),
    "batch": (einsum("xyij,xykj->xyik"), (2, 3, M, K // 4), (2, 3, N, K // 4)),
    "batch inside the rows": (einsum("ihk,jhk->hij"), (M, 4, K // 4), (N, 4, K // 4)),
    "shared factor": (lambda a, b: a @ jnp.broadcast_to(b, (2, K, N)), (2, M, K), (K, N)),
    "bias": (lambda a, b, c: a @ b + c, (2, M, K), (K, N), (N,)),
    "bias of a batch": (lambda a, b, c: a @ b + c, (2, M, K), (2, K, N), (N,)),
    "bias of a transpose": (lambda a, b, c: (a @ b).T + c, (M, K), (K, N), (M,)),
    "addend": (lambda a, b, c: c + a @ b, (M, K), (K, N), (M, N)),
    "bias and addend": (lambda a, b, c, d: d + (a @ b + c), (M, K), (K, N), (N,), (M, N)),
    "pointwise convolution": (
        lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")),
        (2, 12, 11, K),
        (1, 1, K, N),
    ),
}


@pytest.mark.parametrize("name", FOLDED)
def test_views_and_sums_fold_into_the_call(name):
    function, *shapes = FOLDED[name]
    args = operands("float32", *shapes)
    assert_one_call(function, *args)
    check(function, *args)


UNFOLDED = {
    "terms in two orders": (einsum("mij,jin->mn"), (M, 4, K // 4), (K // 4, 4, N)),
    "batch innermost": (einsum("ikb,kjb->ijb"), (M, K, 2), (K, N, 2)),
    "interleaved result": (einsum("abk,kcd->acbd"), (8, M // 8, K), (K, 2, N // 2)),
    "misaligned slice": (lambda a, b: a[:, 1:] @ b[::-1], (M, K + 1), (K, N)),
    "bias of the rows": (lambda a, b, c: a @ b + c, (M, K), (K, N), (M, 1)),
    "part of a longer bias": (lambda a, b, c: a @ b + c[4:], (M, K), (K, N), (N + 4,)),
    "transposed addend": (lambda a, b, c: a @ b + c.T, (M, K), (K, N), (N, M)),
    "used twice": (lambda a, b, c: (a @ b, a @ b + c), (M, K), (K, N), (N,)),
    "added to itself": (lambda a, b: a @ b + a @ b, (M, K), (K, N)),
    "added in a branch": (
        lambda a, b, c: (lambda x: lax.cond(c[0] < 9, lambda: x + c, lambda: jnp.ones_like(x)))(a @ b),
        *((M, K), (K, N), (N,)),
    ),
    "sum of two": (lambda a, b, c, d: a @ b + c @ d, (M, K), (K, N), (M, K), (K, N)),
}


@with_kernels
@pytest.mark.parametrize("name", UNFOLDED)
def test_what_does_not_fold_is_left_to_kernels(name):
    function, *shapes = UNFOLDED[name]
    args = operands("float32", *shapes)
    assert calls(frit.explain(function, *args))
    check(function, *args)


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("float16", "float32"),
        ("bfloat16", "float32"),
        ("float64",) * 2,
    ],
)
def test_sums_are_wide_and_rounded_once(dtype, result, x64):
    def function(a, b, c):
        return jnp.dot(a, b.T, preferred_element_type=result) + c

    a, b = (abs(x) for x in operands(dtype, (M, K), (N, K)))
    c = whole_numbers(result, M, N)
    assert_one_call(function, a, b, c)
    exact = a.astype("float64") @ b.astype("float64").T + c.astype("float64")
    np.testing.assert_array_equal(on_frit(function, a, b, c), exact.astype(jnp.dtype(result)), strict=True)


def test_a_wide_result_is_narrowed_by_the_call():
    def function(a, b):
        return jnp.dot(a, b, preferred_element_type="float32").astype("bfloat16")

    args = [abs(x) for x in operands("bfloat16", (M, K), (K, N))]
    assert_one_call(function, *args)
    check(function, *args)


def test_highest_precision_is_not_tf32():
    a, b = normal(M, K), normal(K, N)
    got = on_frit(lambda a, b: jnp.dot(a, b, precision="highest"), a, b)
    np.testing.assert_allclose(got, a.astype("float64") @ b, rtol=0, atol=1e-5 * K**0.5)


GELUS = {
    "jax": jax.nn.gelu,
    "factored": lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
    "logistic": lambda x: x * jax.nn.sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
    "widened": lambda x: jax.nn.gelu(x.astype("float32")).astype(x.dtype),
}
NOT_GELUS = {
    "exact": lambda x: (lambda x: x * (1 + lax.erf(x / 2**0.5)) / 2)(x.astype("float32")).astype(x.dtype),
    "quick": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "another cubic": lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.05 * x**3))),
    "with its argument": lambda x: (jax.nn.gelu(x), x),
    "with its gate": lambda x: (lambda gate: (x * gate, gate))(0.5 + jnp.tanh(0.79788 * (x + 0.044715 * x**3)) / 2),
}


@pytest.mark.devices("sim", "gpu")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gelu_is_recognised_by_its_values(dtype):
    args = operands(dtype, (M, K), (K, N))
    for name, activation in (GELUS | NOT_GELUS).items():
        plan = frit.explain(lambda a, b, f=activation: f(a @ b), *args)
        assert (plan.launches == 1) == (name in GELUS), name
    assert frit.explain(lambda a, b: jax.nn.gelu(a @ b), *operands("float32", (M, K), (K, N))).kernels


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_epilogue_keeps_nan_and_infinities(dtype):
    a, b, bias = normal(M, K, dtype=dtype), (normal(K, N) * 2 / K**0.5).astype(dtype), normal(N, dtype=dtype)
    addend = normal(M, N, dtype=dtype)
    a[0, 0], a[1, 0], bias[:3], addend[2, 3:6] = np.nan, np.inf, *[[np.nan, np.inf, -np.inf]] * 2
    got = on_frit(lambda a, b, c, d: jax.nn.gelu(a @ b + c + d), a, b, bias, addend).astype("float64")
    with np.errstate(invalid="ignore"):
        x = a.astype("float64") @ b.astype("float64") + bias.astype("float64") + addend.astype("float64")
        want = x * (0.5 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)) / 2)
    epsilon = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(got, want, rtol=4 * epsilon, atol=4 * epsilon)


def test_small_and_skinny_products_are_kernels():
    for shapes in [((24, 24), (24, 24)), ((8192, 8192), (8192, 1)), ((1 << 16, 6, 6), (1 << 16, 6, 6))]:
        assert not calls(frit.explain(jnp.matmul, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)))
    skinny = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((8192, 8192), (8192, 4))]
    assert not calls(frit.explain(lambda a, b: jnp.exp(a) @ b, *skinny))
    # The CPU's library takes more: a skinny product of what is in memory anyway, and `int32`.
    for args in (skinny, operands("int32", (M, K), (K, N))):
        assert bool(calls(frit.explain(jnp.matmul, *args))) == (jax.devices()[0].device_kind == "cpu")
    off = jax.jit(jnp.matmul, compiler_options={"frit_libraries": "off"})
    assert not calls(frit.explain(off, *operands("float32", (M, K), (K, N))))


def test_a_loop_keeps_all_but_the_largest_products():
    def is_called(function, order):
        return bool(calls(frit.explain(function, *[jax.ShapeDtypeStruct((order, order), "float32")] * 2)))

    def power(a, x):
        return lax.fori_loop(0, 100, lambda _, x: jnp.tanh(a @ x), x)

    medium = 128 if ON_CPU else 512
    assert is_called(jnp.matmul, medium) and not is_called(power, medium) and is_called(power, 2 * medium)


@pytest.mark.devices("gpu")
def test_a_long_sum_has_the_same_bits_on_every_run():
    function, args = jax.jit(lambda a, b: a.T @ b), jax.device_put([normal(1 << 17, 64), normal(1 << 17, 48)])
    assert calls(frit.explain(function, *args))
    assert len({np.asarray(function(*args)).tobytes() for _ in range(20)}) == 1


@pytest.mark.devices("cpu")
def test_results_do_not_depend_on_the_number_of_threads():
    program = """
import hashlib, os, sys
if sys.argv[1] == "one":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np
from jax import lax
shapes = (900, 900), (9, 16, 20, 20), (24, 16, 3, 3)
a, x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
gradients = jax.grad(lambda x, w: (lax.conv(x, w, (2, 1), "SAME") ** 2).sum(), (0, 1))
results = jax.jit(lambda a, x, w: (a @ a, *gradients(x, w)))(a, x, w)
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).hexdigest())
"""
    one, every = (python("-c", program, threads) for threads in ("one", "all"))
    assert one.stdout and one.stdout == every.stdout, one.stderr + every.stderr


def test_a_gradient_keeps_only_the_argument_of_an_activation():
    def loss(weights, x):
        for w in weights:
            x = jax.nn.silu(x @ w)
        return x.sum()

    def kept(layers):
        weights, x = (
            [jax.ShapeDtypeStruct((64, 64), "float32")] * layers,
            jax.ShapeDtypeStruct((1 << 15, 64), "float32"),
        )
        return jax.jit(jax.grad(loss)).lower(weights, x).compile().memory_analysis().temp_size_in_bytes / (4 * x.size)

    # A layer keeps its product and its activation, and not the logistic function between them.
    assert round(kept(6) - kept(5)) == 2
    if os.environ["FRIT_DEVICE"] != "sim":
        with jax.default_matmul_precision("highest"):
            weights = [normal(64, 64, seed=seed) / 8 for seed in range(3)]
            check(jax.grad(loss, 1), weights, normal(1 << 15, 64), atol=1e-4)
