"""A saved extreme meets logits that are computed again, where no proof shows them to be copies.

The logits are so large that a difference of one rounding between the copies would make a weight infinite or zero.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from support import normal

import frit

KEEP_EXTREME = jax.checkpoint_policies.save_only_these_names("extreme")
CHUNKS = 2


def queries(x, w):
    """Sums, a matmul and products that could be contracted, all of which a checkpoint computes again."""
    x = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    x = jax.nn.gelu(x @ w + x[:, :1])
    return (x * jnp.cos(x) + jnp.cumsum(x, -1) * 0.3) * 1e4


@jax.custom_vjp
def mixed(q, k, v):
    return mixed_forward(q, k, v)[0]


def mixed_forward(q, k, v):
    """Like flash attention, it goes through the keys in a loop, and keeps only each row's maximum."""
    start = jnp.full(len(q), -jnp.inf, q.dtype)
    peak = lax.scan(lambda peak, k: (jnp.maximum(peak, (q @ k.T).max(-1)), None), start, k)[0]
    peak = checkpoint_name(peak, "extreme")
    return peak.astype("f").sum() + v.astype("f").sum(), (q, k, peak)


def mixed_backward(saved, _):
    q, k, peak = saved
    weights = lax.map(lambda k: jnp.exp(q @ k.T - peak[:, None]), k)
    # The largest weight of each row, which is 1.
    return q, k, weights.max((0, 2))


mixed.defvjp(mixed_forward, mixed_backward)


def summed(layer, *xs, **options):
    return lax.scan(lambda total, x: (total + layer(*x), None), 0.0, xs, **options)[0]


LOOPS = {
    "none": lambda layer, x, v: sum(layer(*pair) for pair in zip(x, v, strict=True)),
    "scan": summed,
    "unrolled with a rest": partial(summed, unroll=2),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("rows", "width"), [(6, 40), (64, 96)])
def test_a_checkpoint_makes_the_operands_of_a_custom_gradient_again(rows, width, loop, dtype):
    def loss(x, v, w, k):
        layer = jax.checkpoint(lambda x, v: mixed(queries(x, w), k, v), policy=KEEP_EXTREME)
        return LOOPS[loop](layer, x, v)

    x, w = normal(5, rows, width, dtype=dtype), normal(width, width, dtype=dtype)
    k = (normal(CHUNKS, 48, width) * 1e5).astype(dtype)
    _, (_, largest) = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, np.zeros((5, rows), dtype), w, k)
    np.testing.assert_array_equal(np.asarray(largest, "f"), 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unrolled_scan_with_a_rest_makes_the_operands_again(dtype):
    def layer(w, k, x, v):
        logits = queries(x, w) @ k.T
        return (
            jnp.exp(logits - checkpoint_name(lax.stop_gradient(logits.max(-1, keepdims=True)), "extreme")) * v
        ).sum()

    def loss(x, v, w, k):
        step = jax.checkpoint(partial(layer, w, k), policy=KEEP_EXTREME)
        return summed(lambda x, v: step(x, v).astype("f"), x, v, unroll=3)

    x, w, k = normal(7, 6, 96, dtype=dtype), normal(96, 96, dtype=dtype), (normal(5, 96) * 1e5).astype(dtype)
    _, weights = jax.jit(jax.value_and_grad(loss, 1))(x, np.ones((7, 6, 5), dtype), w, k)
    np.testing.assert_array_equal(np.asarray(weights, "f").max(-1), 1)


@pytest.mark.parametrize(
    ("rows", "terms", "columns", "dtype"),
    [
        # Only the whole matmul is large enough for a library.
        (64, 600, 64, "float32"),
        pytest.param(512, 1100, 512, "float32", marks=pytest.mark.devices("cpu", "gpu")),
        (3, 40_000, 4, "float32"),
        (32, 700, 32, "float64"),
    ],
)
def test_logits_that_are_cut_into_other_pieces_meet_their_maximum(rows, terms, columns, dtype):
    def hits(x, w):
        peak = (x @ w.reshape(-1, terms).T).max(-1)
        return lax.map(lambda w: (x @ w.T == peak[:, None]).any(-1), w).any(0)

    with jax.enable_x64(dtype == "float64"):
        assert jax.jit(hits)(
            normal(rows, terms, dtype=dtype), normal(CHUNKS, columns // CHUNKS, terms, dtype=dtype)
        ).all()


def unit(x):
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True))


LOGITS = {
    "scaled and shifted": lambda x, w: (x @ w.T) * 0.37e7 + w[:, 0],
    "cosines": lambda x, w: unit(x) @ (unit(w) * 1e9).T,
    "distances": lambda x, w: -((x[:, None] - w) ** 2).sum(-1) * 1e6,
}
EXTREMES = {
    "max": lambda z: z.max(-1),
    "logsumexp": lambda z: jax.nn.logsumexp(z, -1),
    "top_k": lambda z: lax.top_k(z, 2)[0][:, 0],
    "argmax": lambda z: jnp.take_along_axis(z, z.argmax(-1)[:, None], -1)[:, 0],
    "segments": lambda z: jax.ops.segment_max(z.ravel(), jnp.arange(z.size) // z.shape[1], len(z)),
    "window": lambda z: lax.reduce_window(z, -jnp.inf, lax.max, (1, z.shape[1]), (1, 1), "VALID")[:, 0],
}


@pytest.mark.parametrize("shape", [(6, 40, 24), pytest.param((64, 600, 64), marks=pytest.mark.devices("cpu", "gpu"))])
@pytest.mark.parametrize("logits", LOGITS)
@pytest.mark.parametrize("extreme", EXTREMES)
def test_any_extreme_of_the_whole_cancels_against_rows_that_are_computed_again(extreme, logits, shape):
    def largest_weights(x, w):
        peaks = EXTREMES[extreme](LOGITS[logits](x, w))
        pairs = x.reshape(-1, 2, x.shape[1]), peaks.reshape(-1, 2, 1)
        return lax.map(lambda pair: jnp.exp(LOGITS[logits](pair[0], w) - pair[1]).max(-1), pairs)

    rows, terms, columns = shape
    np.testing.assert_allclose(jax.jit(largest_weights)(normal(rows, terms), normal(columns, terms)), 1, rtol=1e-6)


@pytest.mark.devices("sim", "gpu")
def test_what_only_follows_from_a_softmax_is_no_extreme():
    def after(xs, w):
        h = lax.scan(lambda h, x: (jax.nn.softmax(h @ w + x), None), xs[0], xs)[0]
        return jnp.exp(jnp.tanh(xs[0] @ w) @ w - h[:, :1])

    plan = frit.explain(after, *(jax.ShapeDtypeStruct(shape, "f") for shape in [(200, 1024, 128), (128, 128)]))
    assert all("mma" in kernel.code for kernel in plan.kernels if "dot" in kernel.name), plan


def test_a_softmax_over_segments_cancels_against_its_saved_maxima():
    segments = np.arange(144) // 24

    def weighted(v, x, w):
        logits = LOGITS["distances"](x, w).ravel()
        peaks = checkpoint_name(lax.stop_gradient(jax.ops.segment_max(logits, segments, 6)), "extreme")
        return (jnp.exp(logits - peaks[segments]) * v).sum()

    step = jax.jit(jax.value_and_grad(jax.checkpoint(weighted, policy=KEEP_EXTREME)))
    _, weights = step(np.ones(144, "f"), normal(6, 40), normal(24, 40))
    np.testing.assert_array_equal(weights.reshape(6, 24).max(-1), 1)
