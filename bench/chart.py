"""The picture of a report: batch norm beside every peer, and the other speedups."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from bench.markdown import against
from bench.report import Report
from bench.tables import OURS, Table

BLUE, PALE_BLUE = "#0072b2", "#8fc4e3"
# Okabe and Ito's colours, each with a shape of its own, so that the chart also reads in grey.
MARKERS = {
    "torch": ("#d55e00", "o"),
    "tensorflow": ("#e69f00", "s"),
    "jax": ("#009e73", "^"),
    "numpy": ("#888888", "D"),
}
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.hashsalt": "fastdist",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "ytick.left": False,
    "grid.color": "#e6e6e6",
}


def _ratio_scale(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.dataLim.intervalx
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _draw_peers(axes: Axes, table: Table) -> None:
    for name in table.against:
        color, marker = MARKERS.get(name, ("black", "x"))
        ratios = list(table.ratios(name).values())
        axes.plot(ratios, range(len(ratios)), marker, color=color, label=name, markersize=5, alpha=0.9)
    axes.axvline(1, color=BLUE, linewidth=2, label=OURS)
    axes.set_yticks(range(len(table.rows)), list(table.rows))
    axes.set(ylim=(len(table.rows) - 0.5, -0.5), title=f"Batch norm, {table.title}, {table.setting}")
    axes.set_xlabel("Time, as a multiple of fastdist's")
    _ratio_scale(axes)
    axes.grid()


def _speedups(tables: Sequence[Table]) -> dict[str, dict[str, float]]:
    """By work, and then by setting. A table's first mean stands for its rows."""
    groups: dict[str, dict[str, float]] = {}
    for table in tables:
        verdicts = [v for v in table.verdicts() if table.comparison == "speedup" and not v.target.rival]
        for verdict in [v for v in verdicts if v.target.over != "every row"] or verdicts:
            target = verdict.target
            row = f", {target.over}" if target.over in table.rows else ""
            label = f"{table.title}{row}\nagainst {against(table, target)}"
            groups.setdefault(label, {}).setdefault(table.setting, verdict.measured)
    return groups


def _draw_speedups(axes: Axes, groups: dict[str, dict[str, float]]) -> None:
    for index, bars in enumerate(groups.values()):
        height = 0.8 / max(2, len(bars))
        for place, (setting, speedup) in enumerate(bars.items()):
            y = index + (place - (len(bars) - 1) / 2) * height
            color = BLUE if place == len(bars) - 1 else PALE_BLUE
            axes.barh(y, speedup - 1, 0.9 * height, left=1, color=color)
            text, end = f"{speedup:.2f}×  {setting}", (max(speedup, 1), y)
            axes.annotate(text, end, (4, 0), textcoords="offset points", va="center", fontsize=8)
    values = [speedup for bars in groups.values() for speedup in bars.values()]
    axes.axvline(1, color="#888888", linewidth=0.8)
    axes.set_yticks(range(len(groups)), list(groups), fontsize=8)
    axes.set(xlim=(0.9 * min(1, *values), 2.5 * max(1, *values)), ylim=(len(groups) - 0.5, -0.5))
    axes.set(title="fastdist's speedup", xlabel="Times as fast as the peer")
    _ratio_scale(axes)
    axes.grid(axis="x")


def draw(report: Report, path: Path) -> bool:
    """Draw the report's speedups, and return whether it had any."""
    # The last table of each title has the most threads.
    peers = {
        t.title: t for t in report.tables if t.title in ("float32 forward", "float32 backward") and t.against
    }
    groups = _speedups([table for table in report.tables if table.title not in peers])
    heights = [1.4 + 0.2 * max(len(table.rows) for table in peers.values())] if peers else []
    heights += [1 + 0.36 * len(groups)] if groups else []
    if not heights:
        return False
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, sum(heights) + 0.4), layout="constrained")
        top, bottom = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[[0, -1], 0]
        if peers:
            panels = top.subplots(1, len(peers), sharex=True, sharey=True, squeeze=False)[0]
            for axes, table in zip(panels, peers.values(), strict=True):
                _draw_peers(axes, table)
            top.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
        if groups:
            _draw_speedups(bottom.subplots(), groups)
        caption = textwrap.fill(" ".join([f"{report.machine}.", *report.caveats()]), 150)
        figure.supxlabel(caption, fontsize=8, color="#555555")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=140)
    return True
