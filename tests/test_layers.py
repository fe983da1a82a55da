"""The modules of the code generator and of the CUDA back end import each other in no circle."""

import graphlib
import re

import pytest
from support import ROOT

IMPORT = re.compile(r"^use crate::(?:\{(.*?)\}|(\w+))", re.MULTILINE | re.DOTALL)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("crate", ["frit-codegen", "frit-cuda"])
def test_modules_form_layers(crate):
    source, imports = ROOT / "crates" / crate / "src", {}
    for file in source.rglob("*.rs"):
        module = file.relative_to(source).parts[0].removesuffix(".rs")
        named = {name for match in IMPORT.findall(file.read_text()) for name in re.findall(r"\w+", " ".join(match))}
        imports.setdefault(module, set()).update(named - {module})
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 10
