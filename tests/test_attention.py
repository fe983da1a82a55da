"""Attention, however it is spelt, forward and backward: the right numbers, and no matrix of scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import normal, on_frit, on_xla

import frit

on_a_gpu = pytest.mark.devices("sim", "gpu")
TOLERANCES = {"float32": 3e-3, "float16": 3e-3, "bfloat16": 2e-2}


def scores(q, k):
    return jnp.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5


def mix(weights, v):
    return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def offsets(q, k):
    return jnp.arange(k.shape[1]) - jnp.arange(q.shape[1])[:, None]


def by_hand(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(-1, x.shape[1], x.shape[3]) for x in (q, k, v))
    s = q @ k.mT * 0.125
    e = jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True)))
    return (e @ v) / e.sum(-1, keepdims=True)


def by_logarithms(q, k, v):
    s = jnp.where(offsets(q, k) <= 0, scores(q, k), -jnp.inf)
    return mix(jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)), v)


def transposed(q, k, v):
    return jnp.einsum("bhst,bshd->bthd", jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", k, q) / 8, -2), v)


def with_dropout(q, k, v):
    weights = jax.nn.softmax(scores(q, k))
    return mix(jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, weights.shape), weights / 0.8, 0), v)


def padded_on_the_left(q, k, v):
    """Its first rows see no key, and so weigh all of them equally."""
    is_real = lax.optimization_barrier(jnp.arange(k.shape[1]) >= 70)
    return mix(jax.nn.softmax(jnp.where((offsets(q, k) <= 0) & is_real, scores(q, k), -1e30)), v)


def padded_by_a_bias(q, k, v):
    bias = lax.optimization_barrier(jnp.where(jnp.arange(k.shape[1]) >= 70, 0, -1e30))
    return mix(jax.nn.softmax(jnp.where(offsets(q, k) <= 0, scores(q, k) + bias, -1e30)), v)


def projected(q, k, v):
    """The products that make its queries and keys are as narrow as that of the scores."""
    weights = normal(q.shape[-1], 256).astype(q.dtype) / 8
    return jax.nn.dot_product_attention(q @ weights, k @ weights, v @ weights, scale=0.02)


def one_maximum(q, k, v):
    s = scores(q, k)
    e = jnp.exp(s - s.max())
    return mix(e / e.sum(-1, keepdims=True), v)


SPELLINGS = {
    "plain": lambda q, k, v: jax.nn.dot_product_attention(q, k, v),
    "causal": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "window": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, local_window_size=(70, 5)),
    "grouped": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True),
    "lengths": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=jnp.array([90, 200])),
    "bias": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, bias=normal(1, 2, q.shape[1], k.shape[1])),
    "added mask": lambda q, k, v: mix(jax.nn.softmax(scores(q, k) + jnp.where(offsets(q, k) > 3, -1e9, 0)), v),
    "where": lambda q, k, v: mix(jax.nn.softmax(scores(q, k), where=offsets(q, k) < 0), v),
    "capped": lambda q, k, v: mix(jax.nn.softmax(3 * jnp.tanh(scores(q, k) / 3)), v),
    "mapped": jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T / 8) @ v, 1, 1)),
    "by hand": by_hand,
    "logarithms": by_logarithms,
    "transposed": transposed,
    "dropout": with_dropout,
    "padded": padded_on_the_left,
    "padded by a bias": padded_by_a_bias,
    "one maximum": one_maximum,
}


def with_gradient(attention):
    def both(q, k, v):
        result, pullback = jax.vjp(attention, q, k, v)
        return result, pullback(jnp.sin(result * 3 + 1))

    return both


def check(function, dtype, queries, keys, width, tolerance=None):
    args = [normal(2, length, 2, width, dtype=dtype, seed=k) for k, length in enumerate((queries, keys, keys))]
    want = on_xla(function, *(x.astype(np.float32) for x in args))
    for a, b in zip(jax.tree.leaves(on_frit(function, *args)), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(a.astype(np.float32) - b) <= (tolerance or TOLERANCES[dtype]) * np.linalg.norm(b)


def stores_scores(function, length=4096):
    args = [jax.ShapeDtypeStruct((2, length, 2, 16), jnp.bfloat16)] * 3
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes >= 4 * length**2


@on_a_gpu
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    check(with_gradient(SPELLINGS[name]), "bfloat16", 192, 192, 32)


@pytest.mark.parametrize("name", sorted(set(SPELLINGS) - {"bias"}))
def test_the_scores_are_never_stored(name):
    assert not stores_scores(with_gradient(SPELLINGS[name]))


@on_a_gpu
@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "width"),
    [("float16", 129, 250, 64), ("float32", 200, 131, 40), ("bfloat16", 300, 64, 128), ("bfloat16", 64, 333, 20)],
)
@pytest.mark.parametrize("name", ["plain", "causal"])
def test_any_sizes(name, dtype, queries, keys, width):
    check(with_gradient(SPELLINGS[name]), dtype, queries, keys, width)


@on_a_gpu
def test_the_highest_precision_is_kept():
    with jax.default_matmul_precision("highest"):
        check(with_gradient(by_logarithms), "float32", 150, 150, 16, tolerance=1e-5)


@pytest.mark.devices("cpu")
def test_long_sequences_on_the_cpu():
    check(with_gradient(SPELLINGS["causal"]), "float32", 2050, 2050, 8, tolerance=1e-5)


@on_a_gpu
def test_weights_that_are_wanted_are_stored():
    def both(q, k, v):
        return mix(weights := jax.nn.softmax(scores(q, k)), v), weights

    check(both, "float32", 160, 160, 16)


@on_a_gpu
def test_projections_do_not_hide_the_scores():
    check(with_gradient(projected), "bfloat16", 130, 130, 16)
    assert not stores_scores(with_gradient(projected), length=16384)


@on_a_gpu
def test_layers_in_a_loop():
    def layers(q, k, v):
        return lax.scan(lambda x, _: (x + SPELLINGS["causal"](x, k, v), None), q, length=2)[0]

    check(layers, "bfloat16", 128, 128, 32)
    assert not stores_scores(layers)


@on_a_gpu
def test_one_pass_forward_and_two_backward():
    args = [jax.ShapeDtypeStruct((8, 1024, 12, 64), jnp.bfloat16)] * 3
    kernels = frit.explain(with_gradient(SPELLINGS["causal"]), *args).kernels
    passes = [kernel for kernel in kernels if "mma" in kernel.code]
    assert len(passes) == 3 and all("cp.async" in kernel.code and not kernel.local_bytes for kernel in passes), kernels


@pytest.mark.devices("sim", "gpu")
@pytest.mark.parametrize(
    ("name", "heads", "queries", "keys", "width"),
    [("causal", 44, 384, 384, 128), ("plain", 67, 200, 330, 96), ("causal", 3, 200, 200, 256)],
)
def test_tiles_that_two_warpgroups_share(name, heads, queries, keys, width):
    """Enough programs for tiles of 128 rows. One head is checked against XLA, and the others are its copies."""
    function = with_gradient(SPELLINGS[name])
    args = [normal(1, length, 1, width, dtype="bfloat16", seed=k) for k, length in enumerate((queries, keys, keys))]
    want = on_xla(function, *(x.astype(np.float32) for x in args))
    args = [np.repeat(x, heads, axis=2) for x in args]
    code = "".join(kernel.code for kernel in frit.explain(function, *args).kernels)
    assert ("cp.async.bulk" in code) == (jax.devices()[0].compute_capability == "9.0")
    got = on_frit(function, *args)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a == a[:, :, :1]).all()
        assert np.linalg.norm(a[:, :, :1].astype(np.float32) - b) <= TOLERANCES["bfloat16"] * np.linalg.norm(b)
