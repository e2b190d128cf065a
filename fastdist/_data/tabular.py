"""From a table to examples and targets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns import TableInputs, content_of, learn_inputs, lookalikes, numbers_in
from fastdist._data.errors import DataError
from fastdist._data.examples import held_out_rows
from fastdist._data.sharing import Arrays
from fastdist._data.tables import Cells, Column, Table, read_table
from fastdist._data.targets import Classes, Targets, Values, classes_of, doubt_about, look_like_measurements

MOST_CLASSES = 100_000


def read_for_training(
    path: Path,
    test_path: Path | None,
    target: Sequence[str],
    ignore: Sequence[str],
    task: str | None,
    dtype: str,
) -> tuple[Arrays, dict[str, Any]]:
    """For each split its matrix, its targets and its rows; and the encodings, notes and warnings, as JSON."""
    with read_table(path) as table:
        if not target:
            raise DataError(f"name the column of {path} to predict, with --target. {table.contents()}")
        wanted = [table.column(name, "for --target") for name in target]
        unused = [*wanted, *(table.column(name, "to --ignore") for name in ignore)]
        if table.rows < 3:
            raise DataError(f"{path} has {table.rows} rows below its header; training needs at least three.")
        doubts: list[str] = []
        y, known = _raw_targets(table, wanted, task, doubts)
        rows = np.flatnonzero(known)
        if len(rows) < 3:
            raise DataError(f"{path} has a target in only {len(rows)} rows; training needs at least three.")
        kept, held = held_out_rows(len(rows)) if test_path is None else (np.arange(len(rows)), None)
        targets = _learned_targets(y[rows], kept, [column.name for column in wanted], task, doubts)
        doubts += _odd_targets(y[rows], targets, wanted[0].name)
        others = [column for column in table.columns if column not in unused]
        inputs, matrix, notes, more = learn_inputs(table, others, rows[kept], dtype)
    encoded = _encoded(targets, y[rows], wanted[0].name)
    arrays = {"x_train": matrix, "rows_train": rows[kept], "y_train": encoded[kept]}
    if test_path is None:
        arrays |= {"rows_test": rows[held], "y_test": encoded[held]}
    else:
        arrays |= {f"{key}_test": array for key, array in read_scored(test_path, inputs, targets).items()}
    if dropped := table.rows - len(rows):
        notes.append(f"Left out: {dropped:,} row{'s' * (dropped > 1)} without a target")
    return arrays, {
        "inputs": inputs.as_json(),
        "targets": targets.as_json(),
        "notes": notes,
        "doubts": doubts + more,
    }


def read_scored(path: Path, inputs: TableInputs, targets: Targets) -> Arrays:
    """The matrix, and the rows that have a target with their encoded targets."""
    with read_table(path) as table:
        names = [targets.name] if isinstance(targets, Classes) else targets.names
        columns = [table.column(name, "with the targets") for name in names]
        y: NDArray[Any]
        if isinstance(targets, Classes) and targets.labels.dtype.kind == "U":
            y, known = _texts(columns[0].cells())
        else:
            y, known = _values([numbers_in(column, table) for column in columns])
        if not known.any():
            raise DataError(f"{path} has no row with a target in {names[0]!r}.")
        encoded = _encoded(targets, y[known], f"the column {names[0]!r} of {path}")
        return {"x": inputs.encode(table), "rows": np.flatnonzero(known), "y": encoded}


def _raw_targets(
    table: Table, columns: list[Column], task: str | None, doubts: list[str]
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Each row's text or numbers, and whether it has them."""
    if len(columns) > 1 and task == "classification":
        raise DataError(f"--target names {len(columns)} columns, but classification has one. Name one.")
    if len(columns) > 1 or task == "regression":
        return _values([numbers_in(column, table) for column in columns])
    (column,) = columns
    if task == "classification" and column.plain_numbers() is None:
        return _texts(column.cells())
    content = content_of(column, table, doubts, "Correct it, or pass --task classification")
    return _values([content]) if isinstance(content, np.ndarray) else _texts(column.cells())


def _texts(cells: Cells) -> tuple[NDArray[np.str_], NDArray[np.bool_]]:
    if len(cells.texts) > MOST_CLASSES or max(map(len, cells.texts), default=0) > 1000:
        raise DataError(
            f"the target has {len(cells.texts):,} different texts, but there may be {MOST_CLASSES:,} "
            "classes, of 1,000 characters each. Check --target."
        )
    labels = np.array(cells.texts, str)[cells.codes]
    return labels, labels != ""


def _values(columns: list[NDArray[np.float64]]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    values = np.stack(columns, axis=1)
    return values if len(columns) > 1 else columns[0], np.isfinite(values.sum(axis=1))


def _learned_targets(
    y: NDArray[Any], kept: NDArray[np.int64], names: list[str], task: str | None, doubts: list[str]
) -> Targets:
    if y.dtype.kind == "f":
        whole = not np.mod(y, 1).any() and np.abs(y).max() <= 2**53
        measured = not whole or look_like_measurements(np.unique(y), len(y))
        if task == "regression" or y.ndim > 1 or (task is None and measured):
            return Values.learned(y[kept], names)
        y = y.astype(np.int64) if whole else y
    classes = classes_of(y, f"the column {names[0]!r}")
    if len(classes) > MOST_CLASSES:
        raise DataError(
            f"the target has {len(classes):,} classes, and the most is {MOST_CLASSES:,}. Check --task."
        )
    if task is None and (doubt := doubt_about(classes, len(y), f"the column {names[0]!r}")):
        doubts.append(doubt)
    return Classes(classes, names[0])


def _odd_targets(y: NDArray[Any], targets: Targets, name: str) -> list[str]:
    """Warnings for a slip of the hand, or a row of totals."""
    if isinstance(targets, Values):
        total = len(y) > 10 and (y >= 0).all() and np.allclose(y[-1], y[:-1].sum(axis=0), 1e-3, 0)
        return [f"the last value of {name!r} is the sum of the others. Remove a row of totals."] * bool(total)
    labels, counts = np.unique(y, return_counts=True)
    if counts.min() == 1 and np.median(counts) >= 5:
        return [f"the column {name!r} has {labels[counts.argmin()].item()!r} only once. Is that a class?"]
    return lookalikes(name, targets.texts())


def _encoded(targets: Targets, y: NDArray[Any], name: str) -> NDArray[Any]:
    return targets.numbers(y, name) if isinstance(targets, Classes) else targets.standardised(y)
