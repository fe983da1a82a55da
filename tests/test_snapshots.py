"""The plans of the benchmark's workloads, for the CPU at the small sizes and for sm_90 at the full ones.

As for the Rust tests, INSTA_UPDATE=always refreshes them.
"""

import os

import pytest
from support import ROOT, python

DEVICE = os.environ.get("FRIT_DEVICE")


@pytest.mark.devices("cpu", "sim")
@pytest.mark.parametrize("suite", ["workloads", "loops", "programs", "trajectories", "models", "operations"])
def test_plans_are_as_recorded(suite):
    sizes = ["--full"] if DEVICE == "sim" else []
    # Without an assembler, no release of it can have a kernel planned again.
    variables = {"FRIT_ASSEMBLER": "driver", "FRIT_TARGET": "sm_90", "FRIT_LIBRARIES": None}
    done = python(ROOT / "bench/plans.py", ROOT / f"bench/{suite}.py", *sizes, timeout=600, **variables)
    assert done.returncode == 0, done.stderr
    recorded = ROOT / f"tests/plans/{suite}-{DEVICE}.txt"
    if os.environ.get("INSTA_UPDATE") == "always":
        recorded.write_text(done.stdout)
    assert done.stdout.splitlines() == recorded.read_text().splitlines()
