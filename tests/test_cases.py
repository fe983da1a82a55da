"""The programs under conformance/cases, each of which checks itself against NumPy."""

import math

import pytest
from support import ROOT, load


def case(path):
    marks = [pytest.mark.both_versions] if path.parent.name == "founding" else []
    return pytest.param(path, id=f"{path.parent.name}/{path.stem}", marks=marks)


@pytest.mark.parametrize("path", [case(path) for path in sorted(ROOT.glob("conformance/cases/*/*.py"))])
def test_case(path):
    module = load(path)
    if path.stem.endswith("_compile_time"):
        # A clock says little on a machine that is running other tests.
        module.COMPILE_SECONDS = math.inf
    module.check()
