"""Assemblers that are missing, old, stuck or broken, each played by a script. The simulator assembles for `explain`."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import python

pytestmark = pytest.mark.devices("sim", "gpu")

IS_REAL = os.environ["FRIT_DEVICE"] == "gpu"
WHEELS = [path for root in sys.path for path in Path(root).glob("nvidia/cu13/bin/ptxas")]
PTXAS = os.environ.get("FRIT_PTXAS") or next(iter(WHEELS), shutil.which("ptxas"))

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, frit
def f(x): return x - x.max(1, keepdims=True)
def g(x): return jax.lax.optimization_barrier(f(x)).cumsum(1)
x = np.arange(4096 * 300, dtype="i").reshape(4096, 300)[:{rows}] % 7
for function in {functions}:
    plan = frit.explain(function, x)
    print(len(plan.kernels), plan.kernels[0].registers is not None)
    np.testing.assert_array_equal(jax.jit(function)(x)[:, 0], -6 + x[:, 0])
"""


@pytest.fixture
def run(tmp_path):
    """Runs the program with a ptxas that does `script` first, if it is not just asked for its version."""

    def run(script="", version=None, functions="[f]", **variables):
        stand_in = tmp_path / "ptxas"
        answer = f"echo 'Cuda compilation tools, release {version}'; exit" if version else ":"
        text = (
            f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nif [ "$1" = --version ]; then {answer}; else :; {script}\nfi\n'
        )
        if not stand_in.exists():
            stand_in.write_text(f'{text}exec {PTXAS} "$@"\n')
            stand_in.chmod(0o755)
        variables = {"FRIT_PTXAS": str(stand_in), "FRIT_STRICT": "0"} | variables
        return python("-c", PROGRAM.format(rows=64, functions=functions), **variables)

    return run


REFUSALS = [
    "echo \"ptxas fatal : Value 'sm_90' is not defined for option 'gpu-name'\"; exit 255",
    "echo \"ptxas fatal : Unsupported .version 7.8; current version is '7.0'\"; exit 255",
]


@pytest.mark.parametrize("script", REFUSALS)
def test_an_old_ptxas_is_replaced_with_one_notice_or_strictly_is_an_error(run, script):
    done = run(script, version="11.0, V11.0.221", functions="[f, g]")
    assert done.returncode == 0, done.stderr
    if IS_REAL:
        (notice,) = [line for line in done.stderr.splitlines() if line.startswith("frit:")]
        assert all(words in notice for words in ("driver (CUDA", "ptxas 11.0", "nvidia-cuda-nvcc")), notice
    strict = run(FRIT_STRICT="1")
    assert strict.returncode == 1 and "ptxas 11.0" in strict.stderr and "does not know" in strict.stderr


@pytest.mark.devices("gpu")
def test_machine_code_that_the_driver_refuses_is_compiled_by_the_driver(run):
    spoil = 'while [ "$1" != --output-file ]; do shift; done; head -c 4000 /dev/zero > "$2"; exit'
    done = run(f'{PTXAS} "$@"; {spoil}')
    assert done.returncode == 0 and "compiling with the driver" in done.stderr, done.stderr


def test_the_driver_needs_no_ptxas(run, tmp_path):
    assert run("exit 1", FRIT_ASSEMBLER="driver", FRIT_STRICT="1").returncode == 0
    assert not (tmp_path / "calls").exists()


def test_any_other_failure_carries_the_output(run):
    done = run("echo 'ptxas fatal : the moon is full'; exit 3")
    assert done.returncode == 1 and "the moon is full" in done.stderr


def test_a_stuck_ptxas_is_timed_out(run):
    done = run("exec sleep 60", _FRIT_PATIENCE="2")
    assert done.returncode == 1 and "timed out after 2 s" in done.stderr
    assert not IS_REAL or "still compiling jit_f after 1 s, now assembling" in done.stderr


@pytest.mark.devices("sim")
@pytest.mark.parametrize(
    ("version", "target", "is_used"),
    [("12.6, V12.6.77", "sm_90", False), ("12.6, V12.6.77", "sm_80", True), ("12.6, V12.6.85", "sm_90", True)],
)
def test_a_release_that_miscompiles_for_the_card_is_never_used(run, tmp_path, version, target, is_used):
    done = run(version=version, FRIT_TARGET=target)
    assert (done.returncode, "--gpu-name" in (tmp_path / "calls").read_text()) == (0, is_used), done.stderr
    strict = run(FRIT_TARGET=target, FRIT_STRICT="1")
    assert (strict.returncode == 0, "miscompiles some clamps" in strict.stderr) == (is_used, not is_used)


@pytest.mark.devices("gpu")
def test_a_kernel_that_is_over_a_limit_is_planned_again(run):
    find = 'for file; do :; done; name=$(grep -o "entry [a-z0-9_]*" "$file" | cut -c7- | grep reduce_subtract)'
    done = run(f"{find} && echo \"ptxas error : Entry function '$name' uses too much shared data\" && exit 255")
    assert done.stdout == "2 True\n", done.stderr


def test_a_warm_cache_needs_no_assembler_and_shares_kernels_between_programs(run, tmp_path):
    def assembled(functions):
        (tmp_path / "calls").unlink(missing_ok=True)
        done = run(f'for file; do :; done; grep entry "$file" >> {tmp_path}/calls', functions=functions, **cache)
        assert done.returncode == 0, done.stderr
        return (tmp_path / "calls").read_text() if (tmp_path / "calls").exists() else ""

    cache = {"FRIT_CACHE": str(tmp_path / "cache")}
    assert "entry reduce_subtract" in assembled("[f]")
    assert assembled("[f]") == ""
    other = assembled("[g]")
    assert "entry scan" in other and "entry reduce_subtract" not in other
