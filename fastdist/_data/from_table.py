"""From a table to the examples and the targets of its splits."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._data import header_and_totals, splits, weights
from fastdist._data.columns.base import DataShift
from fastdist._data.columns.encoding import TableInputs, side_by_side
from fastdist._data.columns.identifiers import codes_of
from fastdist._data.columns.learning import ColumnLearner
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.dataset import StoredReading
from fastdist._data.errors import DataError
from fastdist._data.readers.table import Cells, Column, Table
from fastdist._data.readers.tables import read_table
from fastdist._data.reading import ReadingLog, ReadOptions, name_of
from fastdist._data.sharing import Arrays
from fastdist._data.table_targets import TargetCells, encode_targets, read_targets, target_names
from fastdist._data.targets import Classes, Targets, Values, classes_of
from fastdist._data.task import require_repeats
from fastdist._util.wording import counted, listed, setting

_LARGEST_GROUP = 0.8  # of the rows; with more, too few are left to hold out


class EncodedTable(NamedTuple):
    """A table, ready to train on."""

    arrays: Arrays  # each split's x, rows and y; and any weights, groups and unused rows
    inputs: TableInputs
    targets: Targets
    layouts: dict[str, Any]


def read_for_training(
    source: Any, name: str, reading: ReadOptions, log: ReadingLog, stored: StoredReading | None
) -> EncodedTable:
    """Decide how to read the table, or else go by what a run has `stored`."""
    if stored is None:
        encoded = _learn(source, name, reading, log)
    else:
        encoded = _read_as_stored(source, name, reading, log, stored)
    if reading.test is None:
        return encoded
    return _with_test_table(encoded, reading, log, stored)


def _with_test_table(
    encoded: EncodedTable, reading: ReadOptions, log: ReadingLog, stored: StoredReading | None
) -> EncodedTable:
    """Add the user's test table, and log the share of its rows that training has too."""
    arrays, inputs, targets, layouts = encoded
    # The test table may lack totals even if the user has said that the source has them.
    layout: dict[str, Any] = {"totals": None} if reading.totals else {}
    if stored:
        layout = stored.decisions.layouts.get("test", {})
    tested = read_for_scoring(
        reading.test, name_of(reading.test, "test"), inputs, targets, replace(reading, **layout)
    )
    log.notes.insert(1, _what_was_read(tested.table, len(tested.arrays["rows"])))
    log.warnings += [f"{shift.description}." for shift in tested.shifts]
    trained = splits.digests_of_rows(arrays["x_train"])[arrays["rows_train"]]
    are_known = np.isin(splits.digests_of_rows(tested.arrays["x"])[tested.arrays["rows"]], trained)
    if are_known.any():
        log.notes.append(f"Test rows whose inputs training has too: {100 * are_known.mean():.3g}%")
    arrays |= {f"{key}_test": array for key, array in tested.arrays.items()}
    return EncodedTable(arrays, inputs, targets, layouts | {"test": tested.table.layout})


class ScoringTable(NamedTuple):
    """A table that has been encoded for a trained model to score."""

    arrays: Arrays  # x, and the rows that have a target with their y
    table: Table
    shifts: list[DataShift]


def read_for_scoring(
    source: Any, name: str, inputs: TableInputs, targets: Targets, reading: ReadOptions
) -> ScoringTable:
    """Read a later table as training read its own."""
    table = read_table(source, name, reading)
    parser = NumberParser(table, inputs.missing, reading.decimal)
    columns = [table.column(each, "with the targets") for each in target_names(targets)]
    header_and_totals.leave_out_totals(parser, columns, reading.totals)
    rows, y = encode_targets(parser, targets, inputs.target_notations)
    x, shifts = inputs.encode(parser)
    return ScoringTable({"x": x, "rows": rows, "y": y}, table, shifts)


def _read_as_stored(
    source: Any, name: str, reading: ReadOptions, log: ReadingLog, stored: StoredReading
) -> EncodedTable:
    """Read the table with the encodings and the splits of a resumed run."""
    inputs, targets, decisions = stored
    if not isinstance(inputs, TableInputs):
        raise DataError(f"{name} is a table, but the resumed run was trained on none. Repeat its options.")
    found, table, _ = read_for_scoring(
        source, name, inputs, targets, replace(reading, **decisions.layouts["source"])
    )
    rows, y = found["rows"], found["y"]
    kept, held = decisions.split(rows)
    if len(kept) < 2 or (held is not None and len(held) == 0):
        raise DataError(f"{name} lacks the rows that the resumed run was trained on. Repeat its options.")
    arrays = _arrays(rows, y, kept, held) | {"x_train": found["x"]}
    if reading.weights not in (None, weights.BALANCED):
        arrays["weights"] = _weights(
            NumberParser(table, inputs.missing, reading.decimal), reading, rows, kept
        )
    log.notes.append(_what_was_read(table, len(rows) - len(arrays["unused_rows"])))
    log.notes.append("The columns keep the encoding that the run began with, and the rows their splits")
    return EncodedTable(arrays, inputs, targets, {"source": table.layout})


def _learn(source: Any, name: str, reading: ReadOptions, log: ReadingLog) -> EncodedTable:
    """Read the table, decide what its columns are, split its rows and learn the encodings."""
    table = read_table(source, name, reading)
    header_and_totals.require_header(
        table, [column for each in reading.target for column in table.find(each)]
    )
    wanted = _target_columns(table, reading)
    parser = NumberParser(table, tuple(reading.missing), reading.decimal)
    header_and_totals.leave_out_totals(parser, wanted, reading.totals)
    learner = ColumnLearner(parser, reading, log)
    if table.rows < 3:
        raise DataError(f"{name} has {table.rows} rows below its header; training needs at least three.")

    cells = read_targets([learner.candidate(column) for column in wanted])
    rows = np.flatnonzero(cells.known)
    if len(rows) < 3:
        raise DataError(f"{name} has a target in only {len(rows)} rows; training needs at least three.")
    log.notes.append(_what_was_read(table, len(rows)))
    if cells.are_labels:
        classes, y = _classes(cells, wanted[0], reading, log)
    else:
        classes, y = None, cells.y[rows]
    class_numbers = y if classes else None

    for column in _input_columns(table, wanted, learner, reading):
        learner.recognise(column, class_numbers)
    row_groups = _row_groups(learner, parser, reading, rows, log)
    kept = np.arange(len(rows))
    held = None
    if reading.test is None:
        kept, held = splits.held_out_rows(len(rows), class_numbers, row_groups=row_groups)
    targets = classes or Values.learned(y[kept], [column.name for column in wanted])
    if isinstance(targets, Values):
        y = targets.standardised(y)

    arrays = _arrays(rows, y, kept, held)
    if row_groups is not None:
        arrays["row_groups"] = row_groups[kept]
    if reading.weights not in (None, weights.BALANCED):
        arrays["weights"] = _weights(parser, reading, rows, kept)
    table.close()
    encodings, stored = learner.learn(rows[kept], y[kept])
    log.notes += learner.notes()
    arrays["x_train"] = side_by_side(stored)
    inputs = TableInputs(encodings, reading.dtype, parser.missing, cells.notations)
    return EncodedTable(arrays, inputs, targets, {"source": table.layout})


def _target_columns(table: Table, reading: ReadOptions) -> list[Column]:
    """Return the columns to predict. Refuse a target whose header another column has too."""
    if not reading.target:
        raise DataError(
            f"name the column of {table.name} to predict, with {setting('target')}. {table.contents()}"
        )
    wanted = [table.column(name, f"for {setting('target')}") for name in reading.target]
    for column in wanted:
        header = table.headers[column.place]
        twins = [c.name for c in table.columns if table.headers[c.place] == header and c is not column]
        twins = [twin for twin in twins if twin not in reading.ignore]
        if header and twins:
            raise DataError(
                f"{table.name} has several columns {header!r}, so the target would be among the inputs. "
                f"Rename one, or pass {setting('ignore', twins)}."
            )
    return wanted


def _input_columns(
    table: Table, targets: list[Column], learner: ColumnLearner, reading: ReadOptions
) -> list[Column]:
    """Return the columns that are not targets, weights, groups or ignored."""
    ignored = {column for column, option in learner.named.items() if option == "ignore"}
    unused = set(targets) | ignored
    if reading.weights not in (None, weights.BALANCED):
        unused.add(table.column(str(reading.weights), f"for {setting('weights')}"))
    if reading.groups is not None:
        column = table.column(reading.groups, f"for {setting('groups')}")
        if learner.named.get(column, "ignore") != "ignore":
            raise DataError(
                f"{setting('groups')} and {setting(learner.named[column])} both name {column.name!r}, but a "
                "group's column is no input. Choose one."
            )
        unused.add(column)
    return [column for column in table.columns if column not in unused]


def _classes(
    cells: TargetCells, column: Column, reading: ReadOptions, log: ReadingLog
) -> tuple[Classes, NDArray[Any]]:
    """Return the classes, and the class number of each row that has a label."""
    subject, labels = f"the column {column.name!r}", cells.y[cells.known]
    classes = Classes(classes_of(labels, subject, limited=True), column.name)
    if reading.task is None:
        require_repeats(classes, len(labels), subject)
    numbers = classes.numbers(labels, subject)
    counts = np.bincount(numbers)
    if counts.min() == 1 and np.median(counts) >= 5:
        log.warnings.append(
            f"{subject} has {classes.labels.tolist()[counts.argmin()]!r} only once. Is that a class?"
        )
    return classes, numbers


def _row_groups(
    learner: ColumnLearner, parser: NumberParser, reading: ReadOptions, rows: splits.Rows, log: ReadingLog
) -> splits.RowGroups | None:
    """Return the group of each of the rows. Copies, and rows with the same key, are in one group."""
    table, keys = parser.table, learner.keys
    if reading.groups is not None:
        column = table.column(reading.groups, f"for {setting('groups')}")
        keys = {column.name: codes_of(column.cells(), parser.missing)}
        log.notes.append(f"The rows of each {column.name} stay on one side of every split")
    elif keys:
        log.notes.append(
            f"Keys, whose rows stay on one side of every split (or pass {setting('groups')} or "
            f"{setting('categories')}): {listed(keys)}"
        )
    columns = [content.codes if isinstance(content, Cells) else content for _, content in learner.recognised]
    digests = splits.digests_of_columns(columns, table.rows)[rows]
    copies = splits.copies_among(digests, columns)
    log.notes += splits.copies_note(copies)
    row_groups = splits.merged_groups(copies, *(codes[rows] for codes in keys.values()))
    if row_groups is not None and keys and np.bincount(row_groups).max() > _LARGEST_GROUP * len(rows):
        raise DataError(
            f"{table.name} cannot be split: most of its rows are tied together by {listed(map(repr, keys))}. "
            f"Name one column with many values in {setting('groups')}, or make keys inputs with "
            f"{setting('categories')}."
        )
    return row_groups


def _arrays(rows: splits.Rows, y: NDArray[Any], kept: splits.Rows, held: splits.Rows | None) -> Arrays:
    """Return the rows and the targets of each split. Only a resumed run may leave rows unused."""
    arrays = {"rows_train": rows[kept], "y_train": y[kept]}
    used = kept
    if held is not None:
        arrays |= {"rows_test": rows[held], "y_test": y[held]}
        used = np.concatenate([kept, held])
    return arrays | {"unused_rows": np.delete(rows, used)}


def _weights(
    parser: NumberParser, reading: ReadOptions, rows: splits.Rows, kept: splits.Rows
) -> NDArray[np.float64]:
    """Return the training rows' weights. A bad one is refused wherever the split has put it."""
    column = parser.table.column(str(reading.weights), f"for {setting('weights')}")
    given = parser.numbers(column).checked()
    subject = f"the column {column.name!r}"
    weights.normalised(given[rows], subject, rows)  # only for its checks
    return weights.normalised(given[rows[kept]], subject)


def remarks_on(table: Table, used: int) -> list[str]:
    """Return the log's remarks on a table, of whose rows `used` have a target."""
    unused = table.rows - used
    remarks = [f"{counted(unused, 'row')} without a target left out"] if unused > 0 else []
    return remarks + table.notes


def _what_was_read(table: Table, used: int) -> str:
    return "; ".join([f"Read {counted(table.rows, 'row')} of {table.name}", *remarks_on(table, used)])
