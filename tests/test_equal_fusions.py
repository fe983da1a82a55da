"""Fusions that differ only in their arrays are lowered once, and those that differ in anything else are not."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import check, normal, python

X = normal(16, 40)
WEIGHTS = list(normal(6, 40, 40, seed=1) / 8)

LAYERS = """
import jax, jax.numpy as jnp
def f(x):
    for _ in range({}):
        x = jax.lax.optimization_barrier(jax.nn.softmax(x))
    return x
jax.jit(f)(jax.device_put(jax.numpy.ones((64, 100))))
"""


def test_more_equal_layers_lower_no_more_kernels():
    def lowered(layers):
        done = python("-c", LAYERS.format(layers), FRIT_LOG="frit_codegen=debug", FRIT_CACHE="off")
        assert done.returncode == 0, done.stderr
        return done.stderr.count(" stages, axes ")

    assert 0 < lowered(30) == lowered(3)


REPLANNED = """
import jax, jax.numpy as jnp
def f(x):
    x = jax.lax.optimization_barrier(jnp.cumsum(x, 1))
    for _ in range(12):
        x = jnp.sin(x) - x.max(1, keepdims=True)
    return x
jax.jit(f, compiler_options={"frit__budgets": "values=400"}).lower(jax.ShapeDtypeStruct((64, 32), "f")).compile()
"""


@pytest.mark.devices("sim", "gpu")
def test_planning_again_lowers_only_what_has_changed():
    done = python("-c", REPLANNED, FRIT_LOG="info,frit_codegen=debug", FRIT_CACHE="off")
    assert done.returncode == 0 and "planning a region again" in done.stderr, done.stderr
    assert sum("scan" in line and " stages, axes " in line for line in done.stderr.splitlines()) == 1


ODD_LAYERS = {
    "constant": lambda x, w, is_odd: jnp.tanh(x @ w) * (0.75 if is_odd else 0.5),
    "order of operands": lambda x, w, is_odd: x - w[:16] if is_odd else w[:16] - x,
    "repeated operand": lambda x, w, is_odd: (x + w[:16]) * (x if is_odd else w[:16]),
    "view": lambda x, w, is_odd: x + (w[1:17] if is_odd else w[:16]),
    "table": lambda x, w, is_odd: x * np.linspace(0.5, 1 + is_odd, 40, dtype="f"),
    "large table": lambda x, w, is_odd: x @ (w * np.linspace(0.5, 1 + is_odd, 1600, dtype="f").reshape(40, 40)),
    "combiner": lambda x, w, is_odd: x - (x.min(1) if is_odd else x.max(1))[:, None],
    "loop": lambda x, w, is_odd: lax.fori_loop(0, 20, lambda i, y: y * 0.9 + w[i + is_odd], x),
}


@pytest.mark.parametrize("difference", ODD_LAYERS)
def test_a_layer_that_differs_gets_its_own_kernel(difference):
    def model(x, weights):
        for number, w in enumerate(weights):
            x = lax.optimization_barrier(ODD_LAYERS[difference](x, w, number == 3))
        return x

    check(model, X, WEIGHTS, rtol=1e-4, atol=1e-4)
