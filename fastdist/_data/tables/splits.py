"""From a table to the examples and the targets of its splits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data import weights
from fastdist._data.errors import DataError
from fastdist._data.examples import held_out_rows
from fastdist._data.reading import Log, Reading, name_of
from fastdist._data.sharing import Arrays
from fastdist._data.tables import mistakes
from fastdist._data.tables.columns import Columns
from fastdist._data.tables.encoding import TableInputs
from fastdist._data.tables.files import open_table
from fastdist._data.tables.labels import encode_targets, read_targets
from fastdist._data.tables.numbers import read_numbers
from fastdist._data.tables.table import Column, Table
from fastdist._data.targets import Classes, Targets, Values, classes_of, task_warning
from fastdist._wording import counted, setting


def read_for_training(
    source: Any, name: str, reading: Reading, log: Log
) -> tuple[Arrays, TableInputs, Targets]:
    """Return each split's matrix, rows and targets, and their encodings."""
    with open_table(source, name, reading, log.warnings) as table:
        wanted, columns = _target_columns(table, reading), Columns(table, reading, log)
        if table.rows < 3:
            raise DataError(f"{name} has {table.rows} rows below its header; training needs at least three.")
        y, known, are_labels = read_targets(columns, wanted)
        if len(rows := np.flatnonzero(known)) < 3:
            raise DataError(f"{name} has a target in only {len(rows)} rows; training needs at least three.")
        targets, y, kept, held = _learn_targets(y[rows], are_labels, wanted, reading, log)
        log.notes.append(_read(table.name, table.rows, _unused_rows(table, len(rows))))
        unused = {*wanted, *(column for column, kind in columns.named.items() if kind == "ignore")}
        arrays = {"rows_train": rows[kept], "y_train": y[kept]}
        if reading.weights not in (None, weights.BALANCED):
            unused.add(column := table.column(str(reading.weights), f"for {setting('weights')}"))
            given = read_numbers(table, column, reading.missing).checked()
            subject = f"the column {column.name!r}"
            weights.normalised(given[rows], subject, rows)  # a bad one is refused wherever the split puts it
            arrays["weights"] = weights.normalised(given[rows[kept]], subject)
        if reading.recorded and reading.recorded["kind"] == "table":
            inputs = TableInputs.from_json(reading.recorded)
            _require_used(table, inputs, unused)
            encoded = [inputs.encode(table, [])]
            log.notes.append("The columns keep the encoding that the run began with")
        else:
            others = [column for column in table.columns if column not in unused]
            inputs, encoded = columns.learn(others, rows[kept], y[kept])
            log.notes += columns.notes()
    arrays["x_train"] = np.column_stack(encoded)  # now that the cells are gone
    if held is not None:
        return arrays | {"rows_test": rows[held], "y_test": y[held]}, inputs, targets
    name, own = name_of(reading.test, "test"), Log([], log.warnings)
    tested = read_for_scoring(reading.test, name, inputs, targets, reading, own)
    log.notes.insert(1, _read(name, len(tested["x"]), own.notes))
    return arrays | {f"{key}_test": array for key, array in tested.items()}, inputs, targets


def read_for_scoring(
    source: Any, name: str, inputs: TableInputs, targets: Targets, reading: Reading, log: Log
) -> Arrays:
    """Return the matrix, and the rows that have a target with their encoded targets."""
    with open_table(source, name, reading, log.warnings) as table:
        rows, y = encode_targets(table, targets, inputs.missing)
        log.notes += _unused_rows(table, len(rows))
        return {"x": inputs.encode(table, log.warnings), "rows": rows, "y": y}


def _target_columns(table: Table, reading: Reading) -> list[Column]:
    if not reading.target:
        raise DataError(
            f"name the column of {table.name} to predict, with {setting('target')}. {table.contents()}"
        )
    wanted = [table.column(name, f"for {setting('target')}") for name in reading.target]
    for column in wanted if not reading.former_rules else ():
        header = table.headers[column.place]
        twins = [c.name for c in table.columns if table.headers[c.place] == header and c is not column]
        if header and (twins := [twin for twin in twins if twin not in reading.ignore]):
            raise DataError(
                f"{table.name} has several columns {header!r}, so the target would be among the inputs. "
                f"Rename one, or pass {setting('ignore', twins)}."
            )
    return wanted


def _learn_targets(
    y: NDArray[Any], are_labels: bool, columns: list[Column], reading: Reading, log: Log
) -> tuple[Targets, NDArray[Any], NDArray[np.int64], NDArray[np.int64] | None]:
    """Return the targets' encoding, the encoded targets, and those to train on and to hold out."""
    name, subject = columns[0].name, f"the column {columns[0].name!r}"
    targets: Targets
    if are_labels:
        targets = Classes(classes_of(y, subject, limited=True), name)
        y = targets.numbers(y, subject)
        log.warnings += task_warning(targets.labels, len(y), subject) if reading.task is None else []
    kept, held = np.arange(len(y)), None
    if reading.test is None:
        kept, held = held_out_rows(len(y), y if are_labels and not reading.former_rules else None)
    if not are_labels:
        targets = Values.learned(y[kept], [column.name for column in columns], reading.former_rules)
    log.warnings += mistakes.odd_targets(y, targets, name)
    return targets, y if isinstance(targets, Classes) else targets.standardised(y), kept, held


def _require_used(table: Table, inputs: TableInputs, unused: set[Column]) -> None:
    for feature in inputs.features:
        if table.column(feature.name, "for the resumed run") in unused:
            raise DataError(f"the resumed run learns from the column {feature.name!r}. Repeat its options.")


def _unused_rows(table: Table, used: int) -> list[str]:
    unused = table.rows - used
    return [f"{counted(unused, 'row')} without a target left out"] * (unused > 0) + table.notes


def _read(name: str, rows: int, notes: list[str]) -> str:
    return "; ".join([f"Read {counted(rows, 'row')} of {name}", *notes])
