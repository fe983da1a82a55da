#!/usr/bin/env python3
"""Draw Frit's gains over XLA, in run time and compile time, as an SVG chart with a logarithmic scale.

    chart.py extract TIMES.csv GPU XLA.json FRIT.json    put two runs of `bench.py` in a table, as the panel GPU
    chart.py draw TIMES.csv CHART.svg                    draw a panel for each name in the table

`bench.py XLA frit --save-base XLA.json --save FRIT.json` records the two runs. Extracting replaces the panel of that
name and keeps the others. A workload that failed or disagreed is listed with no times, and is in no mean.
"""

from __future__ import annotations

import argparse
import csv
import json
import math
import statistics
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

Row = dict[str, str]
TIMES = ["xla_run_s", "frit_run_s", "xla_compile_s", "frit_compile_s"]
COLUMNS = ["panel", "device", "family", "workload", *TIMES]
MEASURES = {"run": "Run time", "compile": "Compile time"}

NAMES_WIDTH, PLOT_WIDTH, ROW_HEIGHT, TOP = 170, 190, 17, 96
LABEL_WIDTH = 42
# The chart brings its own background, so it is readable even where the page's scheme is not the reader's.
RULES = """
text {{ font-family: system-ui, sans-serif; font-size: 11px; fill: {ink} }}
.page {{ fill: {page} }} .faint {{ fill: {faint} }} .win {{ fill: {win} }} .loss {{ fill: {loss} }}
.grid {{ stroke: {line} }} .even {{ stroke: {faint} }} .strong {{ font-weight: bold }} .title {{ font-size: 13px }}
"""
LIGHT = dict(page="#fff", ink="#1f2328", faint="#59636e", line="#d1d9e0", win="#0969da", loss="#d4570f")
DARK = dict(page="#0d1117", ink="#f0f6fc", faint="#9198a1", line="#3d444d", win="#4493f8", loss="#f0883e")


def read(table: Path) -> list[Row]:
    with table.open(newline="") as file:
        reader = csv.DictReader(file)
        if reader.fieldnames != COLUMNS:
            sys.exit(f"{table} should have the columns {', '.join(COLUMNS)}")
        return list(reader)


def extract(table: Path, panel: str, xla_run: Path, frit_run: Path) -> None:
    import bench  # It needs NumPy, which drawing does not.

    xla, frit = (json.loads(path.read_text()) for path in (xla_run, frit_run))
    if xla["full"] != frit["full"]:
        sys.exit(f"only one of {xla_run} and {frit_run} was recorded with --full")
    rows = [row for row in read(table) if row["panel"] != panel] if table.exists() else []
    for name, b in frit["results"].items():
        a = xla["results"].get(name, {"failed": "not recorded"})
        row = {"panel": panel, "device": b.get("device", ""), "family": b.get("family", ""), "workload": name}
        if "failed" not in a | b and bench.error(b["outputs"], a["outputs"]) <= min(a["tol"], b["tol"]):
            times = (side[f"{measure}_s"] for measure in MEASURES for side in (a, b))
            row |= {column: f"{time:.4g}" for column, time in zip(TIMES, times, strict=True)}
        rows.append(row)
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def gain(row: Row, measure: str) -> float | None:
    return float(row[f"xla_{measure}_s"]) / float(row[f"frit_{measure}_s"]) if row[f"xla_{measure}_s"] else None


def text(x: float, y: float, words: str, anchor: str = "start", classes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}" class="{classes}">{escape(words)}</text>'


@dataclass
class Scale:
    """Places gains from `least` to `most` in a plot that starts at `left`, with room for a label on the right."""

    left: float
    least: float
    most: float

    def __call__(self, gain: float) -> float:
        share = math.log(gain / self.least) / math.log(self.most / self.least)
        return self.left + share * (PLOT_WIDTH - LABEL_WIDTH)

    def grid(self, bottom: float) -> list[str]:
        parts = []
        for power in range(math.ceil(math.log10(self.least)), math.floor(math.log10(self.most)) + 1):
            x, kind = self(10**power), "grid" if power else "even"
            parts.append(f'<path d="M{x:.1f} {TOP - 12}V{bottom:.1f}" class="{kind}"/>')
            parts.append(text(x, TOP - 21, f"{10**power:g}x", "middle", "faint"))
        return parts

    def bar(self, y: float, gain: float, classes: str = "") -> list[str]:
        start, end = sorted((self(1), self(gain)))
        size = f'width="{max(end - start, 1):.1f}" height="10"'
        decimals = 2 if gain < 1.095 else 1 if gain < 9.95 else 0
        label = f"{gain:.2g}x" if gain < 0.1 else f"{gain:.{decimals}f}x"
        bar = f'<rect x="{start:.1f}" y="{y - 5:.1f}" {size} class="{"win" if gain >= 1 else "loss"}"/>'
        return [bar, text(end + 4, y, label, classes=classes)]


def plot(rows: list[Row], measure: str, scale: Scale, heights: dict[str, float], mean_height: float) -> list[str]:
    parts = [text(scale.left, TOP - 38, MEASURES[measure], classes="strong"), *scale.grid(mean_height + 10)]
    for row in rows:
        y, value = heights[row["workload"]], gain(row, measure)
        parts += scale.bar(y, value) if value else [text(scale(1) + 4, y, "failed", classes="loss")]
    if gains := [value for row in rows if (value := gain(row, measure))]:
        parts += scale.bar(mean_height, statistics.geometric_mean(gains), "strong")
    return parts


def draw(rows: list[Row]) -> str:
    """Every plot has the same scale, so that bars can be compared across them."""
    panels = list(dict.fromkeys(row["panel"] for row in rows))
    width = NAMES_WIDTH + len(panels) * len(MEASURES) * PLOT_WIDTH
    parts = [text(12, 16, "XLA's time divided by Frit's: a bar to the right is a gain, and one to the left a loss")]
    heights: dict[str, float] = {}
    y: float = TOP
    for family in dict.fromkeys(row["family"] for row in rows):
        if family:
            parts.append(text(12, y, family, classes="faint strong"))
            y += ROW_HEIGHT
        for name in dict.fromkeys(row["workload"] for row in rows if row["family"] == family):
            if heights.setdefault(name, y) == y:
                parts.append(text(20, y, name))
                y += ROW_HEIGHT
        y += ROW_HEIGHT / 3
    parts.append(text(12, y, "Geometric mean", classes="strong"))
    gains = [value for row in rows for measure in MEASURES if (value := gain(row, measure))]
    left = NAMES_WIDTH
    for panel in panels:
        own = [row for row in rows if row["panel"] == panel]
        devices = sorted({row["device"] for row in own} - {"", "cpu"})
        parts.append(text(left, TOP - 56, ", ".join([panel, *devices]), classes="strong title"))
        for measure in MEASURES:
            parts += plot(own, measure, Scale(left, min([0.5, *gains]), max([10, *gains])), heights, y)
            left += PLOT_WIDTH
    height = math.ceil(y + ROW_HEIGHT)
    style = f"{RULES.format(**LIGHT)}@media (prefers-color-scheme: dark) {{{RULES.format(**DARK)}}}"
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        "<title>Frit's gains over XLA in run time and compile time</title>",
        f"<style>{style}</style>",
        f'<rect width="{width}" height="{height}" rx="6" class="page"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, names in ("extract", ["table", "panel", "xla", "frit"]), ("draw", ["table", "chart"]):
        subparser = commands.add_parser(command)
        for name in names:
            subparser.add_argument(name, type=str if name == "panel" else Path)
    options = parser.parse_args()
    if options.command == "extract":
        extract(options.table, options.panel, options.xla, options.frit)
    else:
        options.chart.write_text(draw(read(options.table)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
