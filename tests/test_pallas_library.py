"""The kernels that come with JAX 0.11, against their own references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal, on_frit, on_xla

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# The error of TF32, and that of a rounding to 16 bits.
TOLERANCES = {"float32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}


def kernels(name):
    return pytest.importorskip(f"jax.experimental.pallas.ops.gpu.{name}")


def with_gradient(function):
    def both(*args):
        result, pullback = jax.vjp(function, *args)
        return result, pullback(
            jnp.cos(jnp.arange(result.size, dtype=jnp.float32)).reshape(result.shape).astype(result.dtype)
        )

    return both


def agree(kernel, reference, *args, tolerance):
    wide = [x.astype(np.float32) for x in args]
    for got, want in zip(
        jax.tree.leaves(on_frit(kernel, *args)), jax.tree.leaves(on_xla(reference, *wide)), strict=True
    ):
        assert np.linalg.norm(got.astype(np.float32) - want) <= tolerance * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("dtype", "width", "causal", "segments"),
    [
        ("bfloat16", 64, True, False),
        ("float16", 32, False, True),
        ("float32", 64, True, True),
        ("float16", 72, False, False),
    ],
)
def test_attention(dtype, width, causal, segments):
    attention = kernels("attention")
    ids = (np.arange(256) // 100).astype(np.int32)[None] if segments else None
    options = {"segment_ids": ids, "sm_scale": width**-0.5, "causal": causal}
    kernel, reference = (functools.partial(f, **options) for f in (attention.mha, attention.mha_reference))
    args = [normal(1, 256, 2, width, dtype=dtype, seed=seed) for seed in range(3)]
    agree(with_gradient(kernel), with_gradient(reference), *args, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("width", [192, 1000])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms(name, width):
    kernel, reference = (getattr(kernels(name), name + suffix) for suffix in ("", "_reference"))
    args = normal(2, 24, width), normal(width), normal(width, seed=1)
    agree(with_gradient(kernel), with_gradient(reference), *args, tolerance=1e-5)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(1024,), (5, 1), (3, 7, 129), (16, 4000)])
def test_softmax(shape, dtype):
    tolerance = 1e-6 if dtype == "float32" else TOLERANCES[dtype]
    agree(kernels("softmax").softmax, jax.nn.softmax, normal(*shape, dtype=dtype), tolerance=tolerance)
