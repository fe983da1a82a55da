"""Frit's own tiled products: exact at any size, and on the tensor cores of each target."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import ROOT, python

import frit

SWEEP = ROOT / "conformance/products.py"


@pytest.mark.devices("cpu", "gpu")
def test_a_sample_of_the_sweep():
    done = python(SWEEP, "--count", "16", FRIT_LIBRARIES="off")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.devices("sim")
@pytest.mark.parametrize(
    ("target", "first", "used", "absent"),
    [
        ("sm_90", 0, ["wgmma.mma_async", "mma.sync", "ldmatrix", "cp.async"], []),
        ("sm_86", 100, ["mma.sync", "ldmatrix"], ["wgmma"]),
        ("sm_75", 200, [], ["wgmma", "cp.async"]),
    ],
)
def test_the_sweep_uses_what_a_target_has(target, first, used, absent):
    done = python(SWEEP, "--first", str(first), "--count", "16", FRIT_LIBRARIES="off", FRIT_TARGET=target)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(name in done.stdout for name in used) and not any(name in done.stdout for name in absent), done.stdout


@pytest.mark.devices("sim", "gpu")
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_a_recurrent_layer_uses_matrix_units_where_its_precision_allows(precision):
    def layer(state, weights):
        return lax.fori_loop(0, 100, lambda _, h: jnp.tanh(jnp.dot(h, weights, precision=precision)), state)

    plan = frit.explain(layer, *(jax.ShapeDtypeStruct((rows, 64), jnp.float32) for rows in (32768, 64)))
    assert plan.launches == 1 and ("mma" in plan.kernels[0].code) == (precision == "default"), plan
