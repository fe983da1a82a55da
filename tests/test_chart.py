"""The chart of the benchmark's gains."""

import json
from xml.etree import ElementTree

import pytest
from support import ROOT, python

pytestmark = pytest.mark.devices("cpu")


def result(run_s, compile_s, value=1.0):
    outputs = [{"shape": [], "norm": value, "sample": [value], "ends": [value]}]
    return {"run_s": run_s, "compile_s": compile_s, "tol": 1e-4, "family": "loops", "outputs": outputs}


def test_wins_losses_and_failures_are_all_drawn(tmp_path):
    xla = dict.fromkeys(["quick", "slow", "wrong", "crashed"], result(1, 1))
    frit = {"quick": result(0.01, 0.5), "slow": result(4, 0.125), "wrong": result(1, 1, 2.0), "crashed": {"failed": ""}}
    runs, table, chart = [tmp_path / "xla.json", tmp_path / "frit.json"], tmp_path / "times.csv", tmp_path / "chart.svg"
    for path, results in zip(runs, (xla, frit), strict=True):
        path.write_text(json.dumps({"full": True, "results": results}))
    for command in *(["extract", table, panel, *runs] for panel in ("GPU", "CPU", "GPU")), ["draw", table, chart]:
        done = python(ROOT / "bench/chart.py", *command)
        assert done.returncode == 0, done.stderr
    svg = ElementTree.parse(chart)
    labels = [text.text for text in svg.iterfind("{*}text")]
    assert [labels.count(label) for label in ("0.25x", "5.0x", "4.0x", "failed", "slow")] == [2, 2, 2, 8, 1]
    win, loss = (svg.find(f"{{*}}rect[@class='{kind}']").attrib for kind in ("win", "loss"))
    assert float(loss["x"]) + float(loss["width"]) == pytest.approx(float(win["x"]), abs=0.11)
    assert float(win["width"]) / float(loss["width"]) == pytest.approx(3.32, abs=0.02)
