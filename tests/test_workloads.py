"""The benchmark's workloads: their values at the small sizes, and their plans at the full ones."""

import functools

import jax
import pytest
from jax.experimental import pallas as pl
from support import ROOT, load, on_frit, on_xla

import frit

bench = load(ROOT / "bench/bench.py")


def suite(name):
    """Loads a suite, and gives the family of each of its workloads."""
    known = set(bench.WORKLOADS)
    bench.load(str(ROOT / f"bench/{name}.py"))
    return {name: workload.family for name, workload in bench.WORKLOADS.items() if name not in known}


FAMILIES, MODELS, OPERATIONS = suite("workloads") | suite("loops"), list(suite("models")), list(suite("operations"))
LOOPS = [name for name, family in FAMILIES.items() if family in ("loops", "more")]
NAMES = LOOPS + [name for name, family in FAMILIES.items() if family == "fusion"]
MAX_LOOP_LAUNCHES = 20
# On the second version of JAX, these three bring ops of their own or call into libraries.
BOTH_VERSIONS = {"asian_option", "diffrax_adaptive", "numpyro_nuts"}
# The simulator takes too long over large matmuls.
DENSE = ["convnet_gradient", "gp_likelihood", "gpt_gradient", "matmul_gelu", "mlp_gradient"]
PALLAS = [name for name, family in FAMILIES.items() if family == "pallas"]


def results(name, run, full=False):
    workload = bench.WORKLOADS[name]
    with jax.enable_x64(workload.x64):
        case = workload.build(full)
        return [bench.sketch(x) for x in jax.tree.leaves(case.view(run(case.fn, *case.args)))], case.tol


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.both_versions] if name in BOTH_VERSIONS else []) for name in NAMES]
    + [pytest.param(name, marks=pytest.mark.devices("cpu", "gpu")) for name in DENSE + PALLAS + MODELS + OPERATIONS],
)
def test_small_size_agrees_with_xla(name, monkeypatch):
    got, tolerance = results(name, on_frit)
    # XLA's CPU back end can only interpret a Pallas kernel.
    call = pl.pallas_call
    monkeypatch.setattr(pl, "pallas_call", lambda kernel, **spec: call(kernel, **spec | {"interpret": True}))
    want, _ = results(name, on_xla)
    assert bench.error(got, want) <= tolerance


@pytest.mark.devices("sim", "gpu")
@pytest.mark.parametrize("name", ["llama_decode_b1", "llama_decode_int4"])
def test_a_decoder_agrees_with_xla_when_a_grid_spills(name):
    options = {"frit__group": 512, "frit__budgets": "shared=1024,threads=128,processors=4"}
    got, tolerance = results(name, functools.partial(on_frit, **options))
    assert bench.error(got, results(name, on_xla)[0]) <= tolerance


@pytest.mark.devices("gpu")
def test_a_decoder_agrees_with_xla_at_full_size():
    (got, tolerance), (want, _) = (results("llama_decode_int4", run, full=True) for run in (on_frit, on_xla))
    assert bench.error(got, want) <= tolerance


@pytest.mark.devices("sim", "gpu")
@pytest.mark.parametrize("name", NAMES + PALLAS)
def test_full_size_is_planned_and_assembled(name):
    workload = bench.WORKLOADS[name]
    with jax.enable_x64(workload.x64):
        case = workload.build(True)
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), case.args)
        plan = frit.explain(case.fn, *shapes)
    assert plan.kernels
    if name in LOOPS:
        assert plan.launches is not None and plan.launches <= MAX_LOOP_LAUNCHES, plan
    for kernel in plan.kernels:
        # Only an assembler knows the number of registers.
        assert kernel.registers is not None, plan
        assert kernel.block_threads <= kernel.max_threads, plan
