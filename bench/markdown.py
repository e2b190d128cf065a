"""Tables as Markdown that also lines up in a terminal."""

from collections.abc import Sequence

from bench.tables import AT_LEAST, Measurement, Table, Target, Verdict

RATIO_HEADINGS = {
    "speedup": "Speedup",
    "cost": "Times as long",
    "share": "Share",
    "overhead": "Added",
    "lead": "Lead",
}


def quantity(value: float, unit: str) -> str:
    if unit == "s":
        for scale, name in ((1e-6, "µs"), (1e-3, "ms")):
            if abs(value) < 999.5 * scale:
                return f"{value / scale:.3g} {name}"
        return f"{value:.3g} s"
    if unit == "score":
        return f"{value:.4f}"
    if unit == "bytes":
        return f"{value / 1e6:,.0f} MB"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def ratio(value: float, table: Table) -> str:
    if table.comparison in ("overhead", "lead"):
        return quantity(value, table.unit)
    return f"{value:.0%}" if table.comparison == "share" else f"{value:.2f}×"


def against(table: Table, target: Target) -> str:
    names = [target.rival] if target.rival else table.against
    return ("the best of " if len(names) > 1 else "") + ", ".join(names)


def grid(headings: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Lay out a table. The first `left` columns are aligned left, and the others right."""
    lines = [[cell.replace("|", "\\|") for cell in line] for line in (headings, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if i < left else ":") for i, width in enumerate(widths)])
    padded = (
        (cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line))
        for line in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _cell(value: Measurement | None, unit: str) -> str:
    if value is None:
        return ""
    return f"{quantity(value.median, unit)} ±{(value.high - value.low) / 2 / value.median:.0%}"


def _verdict_cells(verdict: Verdict, table: Table) -> tuple[str, ...]:
    target = verdict.target
    over = "worst row" if target.over == "every row" else target.over
    return (
        against(table, target),
        f"{over} without {target.without}" if target.without in table.rows else over,
        ratio(verdict.measured, table),
        f"{'≥' if table.comparison in AT_LEAST else '≤'} {ratio(target.bound, table)}",
        "met" if verdict.met else "MISSED",
    )


def render(table: Table) -> str:
    ratios = table.ratios()
    headings = ["", *table.columns] + [RATIO_HEADINGS[table.comparison]] * bool(ratios)
    rows = [
        [label, *(_cell(row.get(name), table.unit) for name in table.columns)]
        + [ratio(ratios[label], table) if label in ratios else ""] * bool(ratios)
        for label, row in table.rows.items()
    ]
    results = [
        "- Against {}, {}: {} (target {}: {})".format(*_verdict_cells(v, table)) for v in table.verdicts()
    ]
    unit = f" ({table.unit})" if table.unit.endswith("/s") else ""
    heading = f"### {table.title}, {table.setting}{unit}"
    return "\n\n".join(filter(None, [heading, table.note, grid(headings, rows), "\n".join(results)]))


def render_targets(tables: Sequence[Table]) -> str:
    """Every target beside its measured ratio, with each work's settings together."""
    titles = [table.title for table in tables]
    rows = [
        [table.title, table.setting, *_verdict_cells(verdict, table)]
        for table in sorted(tables, key=lambda table: titles.index(table.title))
        for verdict in table.verdicts()
    ]
    if not rows:
        return "No target was measured."
    return grid(["Work", "On", "Against", "Over", "Measured", "Target", ""], rows, left=4)
