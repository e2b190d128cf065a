"""Predictions as tables. In a CSV, text stays text."""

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
from fastdist._model.scores import Evaluation
from fastdist._util.files import needed

Columns: TypeAlias = list[tuple[str, Iterable[Any]]]

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
# Numbers, and signs that nothing follows, start like a formula but are none.
_HARMLESS = re.compile(r"[-+][\d.]+(e[-+]?\d+)?|[-+]+")


def write_predictions(
    path: Path, suffix: str, targets: Targets, results: NDArray[Any], identifiers: dict[str, Iterable[str]]
) -> None:
    """Write values, classes' numbers or rows of probabilities, after the columns that identify them."""
    is_text = suffix != ".parquet"
    columns: Columns = [
        (name, map(_as_text, cells) if is_text else cells) for name, cells in identifiers.items()
    ]
    if isinstance(targets, Classes):
        numbers = results if results.ndim == 1 else results.argmax(axis=1)
        columns.append((targets.name, _labels(targets, numbers) if is_text else targets.decode(numbers)))
        if results.ndim > 1:
            columns += zip((f"p({name})" for name in targets.texts()), results.T, strict=True)
    else:
        values = results.reshape(len(results), math.prod(results.shape[1:])).T
        columns += zip(targets.names or [f"prediction{n}" for n in range(len(values))], values, strict=True)
    if is_text:
        _write(path, columns, "\t" if suffix == ".tsv" else ",")
    else:
        _write_parquet(path, columns)


def _write_parquet(path: Path, columns: Columns) -> None:
    pa = needed("pyarrow", "pyarrow", "Writing Parquet")
    from pyarrow import parquet

    table = pa.table([pa.array(cells) for _, cells in columns], [name for name, _ in columns])
    with path.open("wb") as file:
        parquet.write_table(table, file)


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
    """Return the classes' labels as text. An example that overflowed has the number -1, and no label."""
    return np.array([*map(_as_text, classes.texts()), ""], object)[numbers]


def _write(path: Path, columns: Columns, separator: str = ",") -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(_as_text(name) for name, _ in columns)
        writer.writerows(zip(*(cells for _, cells in columns), strict=True))


def _as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    if not cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")) or _HARMLESS.fullmatch(cell):
        return cell
    return f"'{cell}"
