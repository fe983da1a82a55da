"""The benchmark's workloads: their values at the small sizes, and their plans at the full ones."""

import jax
import pytest
from jax.experimental import pallas as pl
from support import ROOT, load, on_frit, on_xla

import frit

bench = load(ROOT / "bench/bench.py")
for suite in "workloads", "loops":
    bench.load(str(ROOT / f"bench/{suite}.py"))

LOOPS = [name for name, workload in bench.WORKLOADS.items() if workload.family in ("loops", "more")]
NAMES = LOOPS + [name for name, workload in bench.WORKLOADS.items() if workload.family == "fusion"]
MAX_LOOP_LAUNCHES = 20
# On the second version of JAX, these three bring ops of their own or call into libraries.
BOTH_VERSIONS = {"asian_option", "diffrax_adaptive", "numpyro_nuts"}
# The simulator takes too long over large matrix products.
DENSE = ["convnet_gradient", "gp_likelihood", "gpt_gradient", "matmul_gelu", "mlp_gradient"]
PALLAS = [name for name, workload in bench.WORKLOADS.items() if workload.family == "pallas"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.both_versions] if name in BOTH_VERSIONS else []) for name in NAMES]
    + [pytest.param(name, marks=pytest.mark.devices("cpu", "gpu")) for name in DENSE + PALLAS],
)
def test_small_size_agrees_with_xla(name, monkeypatch):
    workload = bench.WORKLOADS[name]

    def results(run):
        with jax.enable_x64(workload.x64):
            case = workload.build(False)
            return [bench.sketch(x) for x in jax.tree.leaves(case.view(run(case.fn, *case.args)))], case.tol

    got, tolerance = results(on_frit)
    # XLA's CPU back end can only interpret a Pallas kernel.
    call = pl.pallas_call
    monkeypatch.setattr(pl, "pallas_call", lambda kernel, **spec: call(kernel, **spec | {"interpret": True}))
    want, _ = results(on_xla)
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
