"""Chains of 16-bit arithmetic are carried in `f32`: where that shows, and where it must not."""

import jax.numpy as jnp
import numpy as np
from support import normal, on_frit

BF16 = jnp.bfloat16


def test_a_chain_is_rounded_once():
    a, b, c = (normal(500, dtype="bfloat16", seed=seed) for seed in range(3))
    want = (a.astype(np.float32) * b.astype(np.float32) + c.astype(np.float32)).astype(BF16)
    np.testing.assert_array_equal(on_frit(lambda a, b, c: a * b + c, a, b, c), want)


def test_a_value_that_is_computed_again_cancels_against_its_stored_maximum():
    x, scale = normal(40, 64, dtype="bfloat16"), BF16(10100)
    peak = on_frit(lambda x, scale: (x * scale).max(-1, keepdims=True), x, scale)
    weights = on_frit(lambda x, scale, peak: jnp.exp(x * scale - peak), x, scale, peak)
    np.testing.assert_array_equal(weights.astype(np.float32).max(-1), np.ones(40))
