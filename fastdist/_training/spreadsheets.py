"""Predictions as CSV files, in which text stays text."""

import csv
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._data.dataset import Split
from fastdist._data.targets import Classes, Targets
from fastdist._training.scores import Evaluation

Columns: TypeAlias = list[tuple[str, Iterable[Any]]]


def write_predictions(
    path: Path, targets: Targets, results: NDArray[Any], identifiers: dict[str, Iterable[str]]
) -> None:
    """Write values, classes' numbers or rows of probabilities, after the columns that identify them."""
    columns: Columns = [(name, map(_as_text, cells)) for name, cells in identifiers.items()]
    if not isinstance(targets, Classes):
        values = results.reshape(len(results), math.prod(results.shape[1:])).T
        columns += zip(targets.names or [f"prediction{n}" for n in range(len(values))], values, strict=True)
    elif results.ndim == 1:
        columns.append((targets.name, _labels(targets, results)))
    else:
        columns.append((targets.name, _labels(targets, results.argmax(axis=1))))
        columns += zip((f"p({name})" for name in targets.texts()), results.T, strict=True)
    _write(path, columns)


def write_test_rows(path: Path, targets: Targets, test: Split, found: Evaluation) -> None:
    """Write each test row's number in its table, its truth and its prediction."""
    assert test.examples.rows is not None
    columns: Columns = [("row", test.examples.rows + 1)]
    if isinstance(targets, Classes):
        columns += [(targets.name, _labels(targets, test.targets))]
        columns += [(f"predicted {targets.name}", _labels(targets, found.predictions))]
        if found.margins is not None:
            columns.append((f"p({targets.texts()[1]})", (0.5 + 0.5 * np.tanh(found.margins / 2)).round(7)))
    else:
        pairs = zip(targets.in_units(test.targets).T, targets.in_units(found.predictions).T, strict=True)
        for name, mean, (truth, predicted) in zip(targets.names, targets.means or (), pairs, strict=True):
            # Undoing the standardisation leaves an error in the last bits.
            digits = 14 - math.ceil(math.log10(max(abs(mean), np.abs(truth).max()) or 1))
            columns += [(name, [round(value, digits) + 0.0 for value in truth.tolist()])]
            columns += [(f"predicted {name}", predicted)]
    _write(path, columns)


def _labels(classes: Classes, numbers: NDArray[np.int64]) -> NDArray[np.object_]:
    """An example that overflowed has the number -1, and no label."""
    return np.array([*map(_as_text, classes.texts()), ""], object)[numbers]


def _write(path: Path, columns: Columns) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_as_text(name) for name, _ in columns)
        writer.writerows(zip(*(cells for _, cells in columns), strict=True))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    if not cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")) or re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", cell):
        return cell
    return f"'{cell}"
