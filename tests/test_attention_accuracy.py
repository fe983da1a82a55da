"""Flash attention is as accurate as the program that was written, whatever its fills, masks, casts and sizes."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from support import ROOT, load, normal, on_xla

import frit

tester = load(ROOT / "conformance/attention.py")

LENGTH = 200
Q, K, V, G = normal(4, LENGTH, 16)
POSITIONS = np.arange(LENGTH)
LOWEST = float(np.finfo(np.float32).min)


def streamed(function, *args):
    compiled = jax.jit(function).lower(*args).compile(tester.OPTIONS)
    assert tester.is_streamed(compiled)
    return jax.tree.map(np.asarray, compiled(*args))


def scores(q, k):
    return jnp.matmul(q, k.T, precision="highest", preferred_element_type=jnp.float32)


def mix(weights, v):
    return jnp.matmul(weights.astype(v.dtype), v, precision="highest")


def causal(xp=jnp):
    return xp.tril(xp.ones((LENGTH, LENGTH), bool))


def softmax64(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def exact_scores(q=Q, k=K):
    return q.astype(np.float64) @ k.astype(np.float64).T


def assert_close(got, want, tolerance=1e-4):
    assert np.abs(got.astype(np.float64) - want).max() <= tolerance * np.abs(want).max()


def with_gradients(attention):
    def both(q, k, v, g, *rest):
        out, pull = jax.vjp(lambda q, k, v: attention(q, k, v, *rest), q, k, v)
        return out, *pull(g)

    return both


def check_weights(weigh, want, *rest, q=Q, k=K, v=V, tolerance=1e-4):
    """Checks the result and the gradient by the values, of attention whose weights should be ``want``."""
    g = G.astype(v.dtype)
    out, dq, dk, dv = streamed(
        with_gradients(lambda q, k, v, *rest: mix(weigh(scores(q, k), *rest), v)), q, k, v, g, *rest
    )
    assert_close(out, want @ v.astype(np.float64), tolerance)
    assert_close(dv, want.T @ g.astype(np.float64), tolerance)
    assert np.isfinite(dq).all() and np.isfinite(dk).all()


@pytest.mark.parametrize("seed", range(40))
def test_random_spellings(seed):
    outcome = tester.run(seed)
    assert outcome.is_streamed and not outcome.faults, outcome


@pytest.mark.devices("sim", "gpu")
def test_queries_stay_intact_across_the_divisions_of_a_capped_softmax():
    """`ptxas` up to 13.0 overwrote this program's queries in the first iteration, unless `wgmma` read copies."""
    outcome = tester.run(165)
    assert "cap 30" in outcome.description and outcome.is_streamed and not outcome.faults, outcome


@pytest.mark.parametrize("fill", [-1e9, -1e20])
@pytest.mark.parametrize("softmax", ["softmax", "log_softmax", "differentiated maximum"])
def test_a_temperature_after_the_mask_of_a_padded_batch(softmax, fill):
    real = POSITIONS < LENGTH - 20
    mask = real[:, None] & real
    want = softmax64(np.where(mask, exact_scores() / 4, fill) / 0.7)
    check_weights(lambda s, mask: tester.SOFTMAXES[softmax](jnp.where(mask, s / 4, fill) / 0.7), want, mask)


MASKS_THAT_RIVAL_THE_FILL = {
    "a fill that is an argument": lambda xp, s, real, fill: xp.where(causal(xp), xp.where(real, s, fill), -1e9),
    "a minimum": lambda xp, s, real, _: xp.where(causal(xp), xp.minimum(s, xp.where(real, np.inf, -1e9)), -1e9),
    "huge scores": lambda xp, s, *_: s * 2.0**30 + xp.where(causal(xp), 0, -1e9),
    "scores below the fill": lambda xp, s, *_: xp.where(causal(xp), s * 2.0**10 - 1e4, -1e4),
    "a window": lambda xp, s, real, _: xp.where(causal(xp) & xp.triu(causal(xp), -9) & real[::-1], s, -1e9),
}


@pytest.mark.parametrize("name", MASKS_THAT_RIVAL_THE_FILL)
def test_tiles_beyond_the_mask_count_where_the_rest_is_as_low(name):
    form, rest = MASKS_THAT_RIVAL_THE_FILL[name], (POSITIONS >= 70, np.float32(-1e9))
    # Whole numbers make the products exact, so that rounding does not choose among keys.
    q, k = np.round(Q * 3), np.round(K * 3)
    want = softmax64(form(np, exact_scores(q, k), *rest).astype(np.float32).astype(np.float64))
    check_weights(lambda s, *rest: jax.nn.softmax(form(jnp, s, *rest)), want, *rest, q=q, k=k)


@pytest.mark.devices("cpu", "sim")
def test_tiles_beyond_the_mask_are_skipped_for_ordinary_data():
    def attend(q, k, v):
        ahead = jnp.arange(len(k)) - jnp.arange(len(q))[:, None]
        return mix(jax.nn.softmax(scores(q, k) + jnp.where((ahead <= 0) & (ahead > -8), 0, -1e9)), v)

    def seconds(size):
        args = jax.device_put([q * size, k, v, g])
        start = time.process_time()
        jax.block_until_ready(compiled(*args))
        return time.process_time() - start

    q, k, v, g = normal(4, 4096 if jax.devices()[0].device_kind == "cpu" else 1536, 16)
    compiled = jax.jit(with_gradients(attend)).lower(q, k, v, g).compile()
    # Scores as large as the fill need every tile, which is at least eight times the work.
    assert 3 * min(seconds(1), seconds(1)) < seconds(1e9)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("width", [8, 24, 128])
@pytest.mark.parametrize("kind", ["first keys masked", "all very negative", "1e7", "1e11"])
def test_extreme_scores(kind, width, dtype, tolerance):
    q, k = normal(2, LENGTH, width)
    bias = np.where((POSITIONS < 150) & (kind == "first keys masked"), -np.inf, 0).astype(np.float32)
    if kind == "all very negative":
        q, k = np.abs(q) * 1e4, -np.abs(k) * 1e4
    elif kind != "first keys masked":
        q, k = q * float(kind) ** 0.5, k * float(kind) ** 0.5
    q, k, v = (x.astype(jnp.dtype(dtype)) for x in (q, k, V))
    want = softmax64(exact_scores(q, k) * width**-0.5 + bias)
    check_weights(lambda s: jax.nn.softmax(s * width**-0.5 + bias), want, q=q, k=k, v=v, tolerance=tolerance)


@pytest.mark.parametrize(("per_key", "per_query"), [(1e5, 1.0), (1e-8, 1e8)])
def test_weights_are_cast_to_f16_after_all_their_factors(per_key, per_query):
    def attend(q, k, v, per_key, per_query):
        return mix(jax.nn.softmax(scores(q, k) / 16) * per_key * per_query, v)

    v, factors = (V / 100).astype(np.float16), (np.full(LENGTH, per_key, "f"), np.full((LENGTH, 1), per_query, "f"))
    want = softmax64(exact_scores() / 16) * per_key * per_query
    assert_close(streamed(attend, Q, K, v, *factors), want @ v, 3e-3)


def test_weights_are_cast_to_f16_after_they_are_renormalised():
    def attend(q, k, v, real):
        e = jnp.where(real, jnp.exp(tester.shifted(scores(q, k) / 4 + jnp.where(real, 0, 25))), 0)
        return mix(tester.normalised(e), v)

    v, real = V.astype(np.float16), POSITIONS >= 70
    assert_close(streamed(attend, Q, K, v, real), softmax64(np.where(real, exact_scores() / 4, -np.inf)) @ v, 3e-3)


def test_sums_overflow_only_if_their_terms_do():
    """Until the first real key, the padding has all the weight."""

    def attend(q, k, v, real):
        weights = jax.nn.softmax(s := jnp.where(real, scores(q, k), LOWEST))
        return mix(weights, v), (weights * s).sum(-1)

    real = POSITIONS >= 150
    want = softmax64(np.where(real, exact_scores(), -np.inf))
    out, mean = streamed(attend, Q, K, np.where(real[:, None], V, np.float32(LOWEST)), real)
    assert_close(out, want @ V)
    assert_close(mean, (want * exact_scores()).sum(-1))


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize(("operand", "row"), [(0, 3), (1, -3), (2, -3), (3, 3)], ids="qkvg")
def test_a_special_value_reaches_across_the_mask(operand, row, special):
    args = [x.copy() for x in (Q, K, V, G)]
    args[operand][row, 5] = special
    function = with_gradients(lambda q, k, v: mix(jax.nn.softmax(jnp.where(causal(), scores(q, k), -1e9)), v))
    for got, want in zip(streamed(function, *args), on_xla(function, *args), strict=True):
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))


WAYS_TO_LEAVE_A_ROW_EMPTY = {
    "plain": lambda s, _: jax.nn.softmax(s),
    "unnormalised": lambda s, _: jnp.exp(tester.shifted(s)),
    "dropout": lambda s, kept: jnp.where(kept, jax.nn.softmax(s) / 0.5, 0),
    "multiplied dropout": lambda s, kept: jax.nn.softmax(s) * jnp.float32(kept),
    "where": lambda s, kept: jax.nn.softmax(s, where=kept),
    "renormalised": lambda s, kept: tester.normalised(jnp.where(kept, jnp.exp(tester.shifted(s)), 0)),
}


@pytest.mark.parametrize("name", WAYS_TO_LEAVE_A_ROW_EMPTY)
def test_an_empty_row_is_nan_unless_a_select_hides_it(name):
    def attend(q, k, v, real, kept):
        return mix(WAYS_TO_LEAVE_A_ROW_EMPTY[name](jnp.where(causal() & real, scores(q, k) / 4, -jnp.inf), kept), v)

    kept = normal(LENGTH, LENGTH) > 0
    # Rows that keep nothing, and rows that keep only what the causal mask excludes.
    kept[[1, 100]], kept[[2, 101], :150] = False, False
    args = Q, K, V, POSITIONS >= 5, kept
    # One operation at a time, because XLA turns a product with a mask into a select.
    with jax.default_device(jax.devices("cpu")[0]):
        want = attend(*args)
    np.testing.assert_allclose(streamed(attend, *args), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("in_loop", [False, True])
def test_logits_that_are_computed_again_cancel_against_their_saved_maximum(dtype, in_loop):
    """Nothing is streamed here: the copies differ only in how often their values are used."""

    def weigh(x, v):
        logits = (x * 1.3 - 3e8) * 0.7
        peak = checkpoint_name(lax.stop_gradient(logits.max(-1, keepdims=True)), "peak")
        return (tester.normalised(jnp.exp(logits - peak)) * v).sum()

    def loss(v, x):
        step = jax.checkpoint(weigh, policy=jax.checkpoint_policies.save_only_these_names("peak"))
        return lax.map(lambda x: step(x, v), x[:, None]).sum() if in_loop else step(x, v)

    x = (-1e9 * (1 + np.abs(normal(40, 1))) * np.ones(16)).astype(jnp.dtype(dtype))
    assert_close(np.asarray(jax.jit(jax.grad(loss))(np.ones(16, x.dtype), x)), np.full(16, 40 / 16), 1e-2)


WEIGHTS_FROM_A_SAVED_EXTREME = {
    "subtracted": lambda s, saved: jnp.exp(s - saved(s.max(-1, keepdims=True))),
    "negated and added": lambda s, saved: jnp.exp(-saved(s.max(-1, keepdims=True)) + s),
    "with a temperature": lambda s, saved: jnp.exp((s - saved(s.max(-1, keepdims=True))) / 0.3),
    "minimum": lambda s, saved: jnp.exp(saved((-s).min(-1, keepdims=True)) + s),
    "made finite": lambda s, saved: jnp.exp(s - jnp.nan_to_num(saved(s.max(-1, keepdims=True)))),
    "logsumexp": lambda s, saved: jnp.exp(s - saved(jax.nn.logsumexp(s, -1, keepdims=True))),
    "equal": lambda s, saved: (s == saved(s.max(-1, keepdims=True))).astype(s.dtype),
    "not less": lambda s, saved: (s >= saved(s.max(-1, keepdims=True))).astype(s.dtype),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("loop", [None, "forward", "reversed"])
@pytest.mark.parametrize("name", WEIGHTS_FROM_A_SAVED_EXTREME)
def test_scores_that_are_computed_again_agree_with_their_saved_extreme(name, loop, dtype):
    """The two copies of the matmul are in different kernels, which may sum in different orders."""

    def attend(q, k, v, real):
        s = (q @ k.T + jnp.where(real, 0, -1e15).astype(dtype)) * 0.37
        weights = WEIGHTS_FROM_A_SAVED_EXTREME[name](s, lambda m: checkpoint_name(lax.stop_gradient(m), "extreme"))
        return tester.normalised(weights) @ v

    def loss(v, q, k, real):
        step = jax.checkpoint(attend, policy=jax.checkpoint_policies.save_only_these_names("extreme"))
        if loop is None:
            return step(q[0], k, v, real).astype("f").sum()
        # The keys are carried, so the backward loop gets them from a scan output.
        _, mixed = lax.scan(lambda k, q: (k[::-1], step(q, k, v, real)), k, q, reverse=loop == "reversed")
        return mixed.astype("f").sum() / len(q)

    rows = (normal(18, 64, 16) * 1e5).astype(jnp.dtype(dtype))
    v, k, q = rows[0] / 1e5, rows[1], rows[2:]
    real = np.outer(np.arange(64) < 55, np.arange(64) < 55)
    # Each row's weights add up to one.
    total = np.asarray(jax.jit(jax.value_and_grad(loss))(v.astype(q.dtype), q, k, real)[1], "f").sum(0)
    assert_close(total, np.full(16, 64.0), 1e-2)


def summed(layer, w, x, **options):
    return lax.scan(lambda total, x: (total + layer(w, x), None), 0.0, x, **options)[0]


LOOPS_OF_LAYERS = {
    "none": lambda layer, w, x: layer(w, x.reshape(-1, 300)),
    "unrolled": lambda layer, w, x: summed(layer, w, x, unroll=2),
    "unrolled with a rest": lambda layer, w, x: summed(layer, w, x, unroll=4, reverse=True),
    "nested": lambda layer, w, x: summed(partial(summed, layer), w, x.reshape(5, 2, 4, 300)),
    "nested and unrolled": lambda layer, w, x: summed(partial(summed, layer, unroll=2), w, x.reshape(2, 5, 4, 300)),
}


@pytest.mark.parametrize("loop", LOOPS_OF_LAYERS)
def test_the_gradient_of_logsumexp_with_a_saved_maximum_picks_the_largest(loop):
    layer = jax.checkpoint(
        lambda w, x: jax.nn.logsumexp(jnp.dot(x, w, precision="highest"), -1).sum(),
        policy=lambda primitive, *_, **__: primitive.name == "reduce_max",
    )
    x, w = normal(10, 4, 300), normal(300, 5) * 1e9
    rows = x.reshape(-1, 300).astype("d")
    want = rows.T @ np.eye(5)[(rows @ w).argmax(-1)]
    got = jax.jit(jax.grad(partial(LOOPS_OF_LAYERS[loop], layer)))(w, x)
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"frit__unfused": True}, {"frit__group": 128}])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(4, 3, 5), (1, 5000, 3), (32, 40, 64), (16, 1100, 8)])
def test_a_second_loop_finds_the_maximum_of_the_first(rows, terms, columns, dtype, options):
    def hits(x, w):
        peak = lax.scan(lambda peak, w: (jnp.maximum(peak, (x @ w).max(-1)), None), jnp.full(rows, -jnp.inf, dtype), w)[
            0
        ]
        return lax.map(lambda w: (x @ w == peak[:, None]).any(-1), w[::-1]).any(0)

    x, w = normal(rows, terms, dtype=dtype), normal(9, terms, columns, dtype=dtype)
    assert jax.jit(hits, compiler_options=options)(x, w).all()


@pytest.mark.devices("sim", "gpu")
def test_the_check_for_skipping_leaves_the_loop_pipelined_and_converged():
    x = jax.ShapeDtypeStruct((8, 1024, 12, 64), jnp.bfloat16)
    plan = frit.explain(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True), x, x, x)
    (code,) = (kernel.code for kernel in plan.kernels if "grid" in kernel.name)
    shuffles = [line for line in code.splitlines() if "shfl.sync" in line]
    assert "cp.async" in code and shuffles and all(line.endswith(", -1;") for line in shuffles)
