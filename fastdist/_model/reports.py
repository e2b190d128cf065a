"""A model's scores as text for a terminal."""

from typing import Any

from fastdist._data.examples import Examples
from fastdist._data.targets import Classes, Targets, Values
from fastdist._model import scores
from fastdist._util.wording import escaped

MOST_CLASSES_SHOWN = 30  # in the confusion matrix
_WIDEST_CELL = 100


def report_of(found: dict[str, Any], examples: Examples, targets: Targets, notes: list[str]) -> str:
    """Return a line of scores, followed by a table with a row for each class or each of several targets."""
    score = f"{scores.summary(found)}, loss {found['loss']:.4f}"
    score += f" on the {len(examples):,} examples of {examples.name}"
    lines = [escaped("; ".join([score, *scores.remarks(found), *notes]))]
    if isinstance(targets, Classes):
        lines += _aligned(_class_columns(found, targets))
    elif "r2_by_target" in found:
        lines += _aligned(_target_columns(found, targets))
    return "\n".join(lines)


def _class_columns(found: dict[str, Any], classes: Classes) -> list[list[str]]:
    names = classes.texts()
    columns = [["class", *names]]
    for heading in ("precision", "recall"):
        columns.append([heading, *(f"{share:.2%}" for share in found[heading])])
    if "confusion_matrix" in found:
        for name, counts in zip(names, found["confusion_matrix"].T, strict=True):
            columns.append([f"as {name}", *map(str, counts)])
    return columns


def _target_columns(found: dict[str, Any], targets: Values) -> list[list[str]]:
    names = targets.names or [str(place) for place in range(len(found["r2_by_target"]))]
    return [
        ["target", *names],
        ["RMSE", *(f"{rmse:.4g}" for rmse in found["rmse_by_target"])],
        ["R²", *(f"{r2:.4f}" for r2 in found["r2_by_target"])],
    ]


def _aligned(columns: list[list[str]]) -> list[str]:
    """Return a table's lines. The first column is aligned to the left, and the others to the right."""
    padded = []
    for place, column in enumerate(columns):
        cells = [_printable(cell) for cell in column]
        width = max(map(len, cells))
        pad = str.ljust if place == 0 else str.rjust
        padded.append([pad(cell, width) for cell in cells])
    return ["  ".join(row) for row in zip(*padded, strict=True)]


def _printable(cell: str) -> str:
    text = cell if cell.isprintable() else repr(cell)
    return text[:_WIDEST_CELL]
