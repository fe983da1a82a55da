"""Matmuls of 8 bits, and decoding with weights of 4, 8 and 16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import calls, check, normal, on_frit, whole_numbers

import frit

on_a_gpu = pytest.mark.devices("sim", "gpu")
E4M3, E5M2, BF16 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16


@on_a_gpu
@pytest.mark.parametrize("formats", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)])
@pytest.mark.parametrize("spec", ["mk,nk->mn", "km,kn->mn", "bmk,bkn->bmn"])
@pytest.mark.parametrize("scales", [(), (0.25, 8.0)])
def test_fp8_factors_go_to_the_library_as_they_are(formats, spec, scales):
    def multiply(left, right, scales):
        factors = [x.astype(BF16) * scale.astype(BF16) for x, scale in zip((left, right), scales, strict=False)]
        left, right = factors or (left.astype(BF16), right.astype(BF16))
        return jnp.einsum(spec, left, right, preferred_element_type="float32")

    sizes = {"b": 2, "m": 300, "n": 400, "k": 608}
    shapes = [[sizes[letter] for letter in letters] for letters in spec.split("->")[0].split(",")]
    args = *(whole_numbers(dtype, *shape) for dtype, shape in zip(formats, shapes, strict=True)), np.float32(scales)
    assert "cuBLASLt" in calls(frit.explain(multiply, *args))[0]
    assert jax.jit(multiply).lower(*args).compile().memory_analysis().temp_size_in_bytes < 4 * args[1].size
    check(multiply, *args)


@on_a_gpu
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_code_keeps_its_value(dtype):
    codes = np.zeros((512, 512), "uint8")
    codes[:256, 0] = np.arange(256)
    ones = np.ones((512, 512), E4M3)
    got = on_frit(lambda a, b: jnp.matmul(a.astype("f"), b.astype("f")), codes.view(dtype), ones)
    np.testing.assert_array_equal(got[:, 7], codes[:, 0].view(dtype).astype("f"))


@on_a_gpu
@pytest.mark.parametrize(("terms", "is_taken"), [(608, True), (601, False)])
def test_int8_products_are_exact(terms, is_taken):
    def multiply(left, right):
        return jnp.matmul(left, right, preferred_element_type="int32")

    rng = np.random.default_rng(0)
    args = [rng.integers(-128, 128, shape, "int8") for shape in ((300, terms), (terms, 400))]
    assert bool(calls(frit.explain(multiply, *args))) == is_taken
    if is_taken:
        check(multiply, *args)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("rows", "terms", "columns"), [(1, 1024, 512), (1, 1100, 2048), (3, 777, 1000), (2, 2048, 264)]
)
def test_a_few_rows_times_two_matrices(dtype, rows, terms, columns):
    def gate(x, first, second):
        both = [jnp.matmul(x, weights, preferred_element_type="float32") for weights in (first, second)]
        return both[0] * both[1], first.max(0)

    args = [whole_numbers(dtype, *shape, seed=k) for k, shape in enumerate([(rows, terms), *[(terms, columns)] * 2])]
    check(gate, *args)
    for group in 128, 1024:
        jax.tree.map(np.testing.assert_array_equal, on_frit(gate, *args, frit__group=group), on_frit(gate, *args))


def decode(weights, x, steps=4):
    def step(_, x):
        for packed, scale in weights:
            nibbles = jnp.stack([packed & 15, packed >> 4], 1).reshape(len(scale), 64, -1)
            x = jnp.tanh(x @ ((nibbles.astype(x.dtype) - 8) * scale).reshape(x.size, -1))
        return x

    return lax.fori_loop(0, steps, step, x)


def test_packed_weights_are_decoded_as_they_are_read():
    def arguments(size):
        packed = np.random.default_rng(0).integers(0, 256, (size // 2, size), "uint8")
        return [(packed, normal(size // 64, 1, size) / 200)] * 2, normal(1, size)

    memory = jax.jit(lambda *args: decode(*args, 64)).lower(*arguments(4096)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 8
    check(decode, *arguments(1024), atol=1e-4)


@on_a_gpu
def test_layers_that_stream_their_weights_share_their_kernels():
    def generate(layers, x):
        def step(_, x):
            for up, down in layers:
                x += jax.nn.silu(x * lax.rsqrt(jnp.square(x).mean()) @ up) @ down
            return x

        return lax.fori_loop(0, 64, step, x)

    layer, x = (
        [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes]
        for shapes in ([(2048, 8192), (8192, 2048)], [(1, 2048)])
    )
    plan = frit.explain(generate, [layer] * 32, *x)
    assert len(plan.kernels) < 8 and plan.launches <= 64 * (2 * 32 + 2)


@pytest.mark.parametrize(("dtype", "bits"), [("int4", 4), ("uint4", 4), ("int2", 2), ("float4_e2m1fn", 4)])
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 5), (6, 8), (2, 3, 1)])
def test_elements_of_few_bits_share_bytes(dtype, bits, shape):
    x = (np.arange(np.prod(shape), dtype="f") * 7 % 3 // 2).reshape(shape).astype(jnp.dtype(dtype))
    held = jax.device_put(x.T)
    assert held.on_device_size_in_bytes() == -(-x.size * bits // 8)
    np.testing.assert_array_equal(np.asarray(held), x.T)
    turned, wide = jax.jit(lambda x: (x.T, x.astype("f")), donate_argnums=0)(held)
    np.testing.assert_array_equal(np.asarray(turned), x)
    np.testing.assert_array_equal(wide, x.T.astype("f"))


@pytest.mark.parametrize("dtype", ["int4", "int8", "float8_e4m3fn"])
def test_weights_that_are_decoded_before_a_loop_are_read_as_they_are_stored(dtype):
    def decode(codes, scale, x):
        weights = codes.astype("f") * scale
        return lax.fori_loop(0, 3, lambda _, x: (x @ weights) % 3, x)

    size = 1024
    args = whole_numbers("float32", size, size).astype(jnp.dtype(dtype)), *whole_numbers("float32", 2, size)
    assert jax.jit(decode).lower(*args).compile().memory_analysis().temp_size_in_bytes < size**2 / 2
    check(decode, *args)
