"""The targets in a table's columns: labels as they were written, or values."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _migrations
from fastdist._data.errors import DataError
from fastdist._data.tables.columns import Columns
from fastdist._data.tables.encoding import places_among
from fastdist._data.tables.numbers import NO_NUMBER, meaning, read_numbers
from fastdist._data.tables.table import MISSING, Cells, Column, Table
from fastdist._data.targets import Classes, Targets, look_like_measurements
from fastdist._wording import counted, setting

_LONGEST_LABEL = 1000
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,]0*)?")


def read_targets(columns: Columns, wanted: list[Column]) -> tuple[NDArray[Any], NDArray[np.bool_], bool]:
    """Return each row's label or values, whether it has them, and whether they are labels."""
    table, reading, task = columns.table, columns.reading, columns.reading.task
    if len(wanted) > 1 and task == "classification":
        raise DataError(
            f"{setting('target')} names {len(wanted)} columns, but classification has one. Name one."
        )
    fix = setting("task", "classification")
    if len(wanted) > 1 or task == "regression":
        found = [columns.checked(read_numbers(table, column, reading.missing), fix) for column in wanted]
        return *_stacked(found), False
    (column,) = wanted
    content: NDArray[np.float64] | Cells
    if task == "classification" and column.kind != "number":
        content = column.cells()
        if (numbers := read_numbers(table, column, reading.missing)).strays is None:
            content = numbers.values
    else:
        content = columns.content(column, fix)
    if isinstance(content, Cells):
        return *_texts(columns, column, content), True
    known = np.isfinite(content)
    values = content[known]
    is_whole = not np.mod(values, 1).any() and np.abs(values).max(initial=0) <= 2**53
    is_measured = not is_whole or look_like_measurements(np.unique(values), len(values))
    if task is None and is_measured and not _holds_codes(columns, column, values):
        return content, known, False
    labels = np.where(known, content, 0).astype(np.int64) if is_whole else content
    if column.kind == "number" or reading.former_rules:
        return labels, known, True
    cells = column.cells()
    written = [cells.texts[code] for code in np.unique(cells.codes[known])]
    if table.bare_missing:  # otherwise the file itself says that they are text
        if all(repr(meaning(text)) == text for text in written):
            return content, known, True
        if all(map(_WHOLE.fullmatch, written)) and is_whole:
            return labels, known, True
    return cells.by_row(), known, True


def _holds_codes(columns: Columns, column: Column, values: NDArray[np.float64]) -> bool:
    """Whether a few numbers, such as the versions 4.1 and 4.10, are stored as text where they need not be."""
    is_text = column.kind == "text" and not columns.table.bare_missing and not columns.reading.former_rules
    return is_text and columns.named.get(column) != "numbers" and len(np.unique(values)) <= 20


def _texts(columns: Columns, column: Column, cells: Cells) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    table, reading = columns.table, columns.reading
    if (longest := max(map(len, cells.texts), default=0)) > _LONGEST_LABEL:
        raise DataError(
            f"the column {column.name!r} has a text of {longest:,} characters, and the most for a label is "
            f"{_LONGEST_LABEL:,}. Check {setting('target')}."
        )
    if reading.former_rules:
        labels = cells.respelled(_migrations.former_label).by_row()
        return labels, ~np.isin(labels, _migrations.FORMER_MISSING)
    labels = columns.without_missing(cells, ()).by_row()
    known = labels != ""
    if column.kind == "boolean":
        return np.isin(labels, ["True", "true"]), known
    words = np.array([text in MISSING[1:] for text in cells.texts], bool)
    if table.bare_missing and not reading.missing and words.any():
        bare = words[cells.codes] & table.bare_missing(column)
        if bare.any():
            columns.log.warnings.append(
                f"{labels[bare][0]!r} in the column {column.name!r} is taken as no label, which leaves out "
                f"{counted(int(bare.sum()), 'row')}. If it is a class, put it in quotes, or pass "
                f"{setting('missing', [''])}."
            )
        known &= ~bare
    return labels, known


def _stacked(columns: list[NDArray[np.float64]]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    values = np.stack(columns, axis=1)
    return values if len(columns) > 1 else columns[0], np.isfinite(values.sum(axis=1))


def encode_targets(
    table: Table, targets: Targets, missing: Collection[str]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return the rows that have a target, and their targets as a trained model's loss takes them."""
    names = [targets.name] if isinstance(targets, Classes) else targets.names
    columns = [table.column(name, "with the targets") for name in names]
    if isinstance(targets, Classes):
        y = class_numbers(table, columns[0], targets, missing)
        known = y >= 0
    else:
        values, known = _stacked([read_numbers(table, column, missing).checked() for column in columns])
        y = targets.standardised(values)
    if not known.any():
        raise DataError(f"{table.name} has no row with a target in {names[0]!r}.")
    return np.flatnonzero(known), y[known]


def class_numbers(
    table: Table, column: Column, classes: Classes, missing: Collection[str]
) -> NDArray[np.int64]:
    """Return each row's class, or -1 where it has no label."""
    cells = column.cells()
    if classes.labels.dtype.kind in "if" and column.kind == "text":
        if (numbers := read_numbers(table, column, missing)).strays is None:
            cells = Cells.of(numbers.checked().tolist())
        missing = [*missing, *NO_NUMBER]
    places = places_among(["", *classes.texts()], cells, missing)[cells.codes]
    if (unknown := np.flatnonzero(places < 0)).size:
        where = f"row {unknown[0] + 1} of the column {column.name!r} of {table.name}"
        raise classes.unknown_label(where, cells.texts[cells.codes[unknown[0]]])
    return places - 1
