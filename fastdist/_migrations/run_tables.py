"""How the releases before model format 4 found a table's targets. `run_data` uses these rules."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.base import ColumnEncoding
from fastdist._data.columns.categories import without_missing
from fastdist._data.columns.notation import Notation, meaning
from fastdist._data.columns.numbers import NumberEncoding
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.errors import DataError
from fastdist._data.readers import workbook
from fastdist._data.readers.delimited import opened_text
from fastdist._data.readers.table import MISSING, Column
from fastdist._data.readers.tables import read_table
from fastdist._data.reading import ReadOptions, is_path
from fastdist._util.files import needed

_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,]0*)?")
_POINT = Notation(".")  # what a number such as 1.340 had, unless other numbers showed a comma


def layouts(source: Any) -> Iterator[dict[str, Any]]:
    """Yield the options for each way in which the table may have been read."""
    if is_path(source) and Path(source).suffix.lower() in workbook.SUFFIXES and Path(source).is_file():
        calamine = needed("python_calamine", "python-calamine", f"Reading {source}")
        try:
            with Path(source).open("rb") as file:
                first = calamine.CalamineWorkbook.from_filelike(file).sheet_names[0]
        except (OSError, calamine.CalamineError):  # reading it afresh will give the cause
            return
        yield {"totals": False, "sheet": first, "as_shown": False}
        return
    for quoting in (None, "double", "backslash", "none"):
        yield {"totals": False, "quoting": quoting}


def with_decimal_point(column: ColumnEncoding) -> ColumnEncoding:
    return replace(column, notation=_POINT) if isinstance(column, NumberEncoding) else column


def targets_in(
    source: Any, name: str, reading: ReadOptions, former_rules: bool
) -> tuple[NDArray[Any], NDArray[np.bool_], str | list[str]]:
    """Return each row's targets, whether it has them, and the name of labels or the names of values."""
    table = read_table(source, name, reading)
    parser = NumberParser(table, tuple(reading.missing), reading.decimal)
    columns = [table.column(each, "with the targets") for each in reading.target]
    if not columns:
        raise DataError("the run had a target.")
    names = [column.name for column in columns]
    found = [parser.numbers(column, _POINT) for column in columns]
    if len(columns) > 1:
        values = np.stack([numbers.values for numbers in found], axis=1)
        return values, np.isfinite(values.sum(axis=1)), names
    (column,) = columns
    values = found[0].values
    known = np.isfinite(values)
    is_named = any(column in table.find(each) for each in reading.categories)
    if reading.task == "regression":
        return values, known, names
    is_forced = reading.task == "classification" and column.kind != "number"
    if found[0].strays().any() or column.kind == "boolean" or (is_named and not is_forced):
        texts, has_text = _text_labels(source, parser, column, reading, former_rules)
        return texts, has_text, column.name

    distinct = np.unique(values[known])
    is_whole = not np.mod(distinct, 1).any() and np.abs(distinct).max(initial=0) <= 2**53
    is_stored_as_text = column.kind == "text" and not table.separator
    is_named_numbers = any(column in table.find(each) for each in reading.numbers)
    holds_codes = is_stored_as_text and not former_rules and len(distinct) <= 20 and not is_named_numbers
    if reading.task is None and not holds_codes and (not is_whole or _were_measured(distinct, known.sum())):
        return values, known, names
    labels: NDArray[Any] = np.where(known, values, 0).astype(np.int64) if is_whole else values
    if column.kind == "number" or former_rules:
        return labels, known, column.name
    cells = column.cells()
    written = [cells.texts[code] for code in np.unique(cells.codes[known])]
    if table.separator and all(repr(meaning(text)) == text for text in written):
        return values, known, column.name
    are_plain = table.separator and is_whole and all(map(_WHOLE.fullmatch, written))
    if not are_plain:
        labels = cells.by_row()
    return labels, known, column.name


def _were_measured(distinct: NDArray[np.float64], rows: int) -> bool:
    """Return whether the old rules took these whole numbers for values, and not for classes."""
    count = len(distinct)
    return count > 20 and bool(rows < 10 * count or distinct[0] not in (0, 1) or distinct[-1] > 1.1 * count)


def _text_labels(
    source: Any, parser: NumberParser, column: Column, reading: ReadOptions, former_rules: bool
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return each row's label as the old rules read it, and whether the row has one."""
    cells = column.cells()
    if former_rules:
        labels = cells.respelled(lambda t: t.lower() if t.lower() in ("true", "false") else t).by_row()
        return labels, ~np.isin(labels, MISSING)
    labels = without_missing(cells, parser.missing).by_row()
    known = labels != ""
    if column.kind == "boolean":
        return np.isin(labels, ["True", "true"]), known
    if parser.table.separator and not parser.missing and not set(MISSING[1:]).isdisjoint(cells.texts):
        known &= ~_bare_words(Path(source), column, reading)
    return labels, known


def _bare_words(path: Path, column: Column, reading: ReadOptions) -> NDArray[np.bool_]:
    """Return which rows have a word such as NA without quotes, which was a missing label.

    `csv` does not say which cells were quoted, so this reads a copy in which the quoted words are replaced.
    """
    quoted = re.compile(f"([\"'])({'|'.join(map(re.escape, MISSING[1:]))})\\1")
    with opened_text(path, reading.encoding) as file, tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "table.csv")
        with copy.open("w", encoding=reading.encoding, newline="") as marked:
            marked.writelines(quoted.sub(r"\1label\1", line) for line in file)
        cells = read_table(copy, str(path), reading).columns[column.place].cells()
    return np.array([text in MISSING for text in cells.texts])[cells.codes]
