"""From a file, or what Python holds, to examples for a trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._data.columns.base import DataShift
from fastdist._data.columns.encoding import TableInputs
from fastdist._data.columns.notation import Notation
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.dataset import Inputs, Split
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, require_unmasked
from fastdist._data.from_table import read_for_scoring, remarks_on
from fastdist._data.inputs import ArrayInputs
from fastdist._data.loading import read_once
from fastdist._data.readers import pictures
from fastdist._data.readers.arrays import read_arrays
from fastdist._data.readers.frames import table_of
from fastdist._data.readers.request import ReadRequest
from fastdist._data.readers.tables import is_table, read_table
from fastdist._data.reading import ReadingLog, ReadOptions, is_path, name_of
from fastdist._data.sharing import Arrays
from fastdist._data.table_targets import class_numbers
from fastdist._data.targets import Classes, Targets
from fastdist._util.wording import setting, warn

_MOST_SHIFTS = 5  # that get a warning


class UnlabelledExamples(NamedTuple):
    examples: Examples
    identifiers: dict[str, Any]  # columns that tell the examples apart; only rank 0 is sure to have them
    notes: list[str]


def read_examples(
    x: Any, inputs: Inputs, reading: ReadOptions, group: Group, keep: Sequence[str] = ()
) -> UnlabelledExamples:
    """Read examples to predict for, and the columns of a table to `keep`. A collective."""
    name = _checked_name(x, inputs, reading, group)
    if isinstance(inputs, TableInputs):
        return _read_rows(x, name, inputs, reading, group, keep)
    if keep:
        raise DataError(f"{setting('keep')} is for a table, which {name} is not. Leave it out.")
    wanted = pictures.Format(inputs.shape, inputs.depth)
    identifiers, notes = {}, []
    if is_path(x):
        found = read_arrays(Path(x), group, ReadRequest("predict", wanted))
        (x,), notes = found.arrays.values(), found.notes
        identifiers = {"file": found.files} if found.files else {}
    elif len(inputs.shape) == 3 and inputs.shape[2] in (1, 3):
        items = [x] if pictures.is_picture(x) else x
        if isinstance(items, list | tuple) and all(is_path(i) or pictures.is_picture(i) for i in items):
            pending = pictures.read_pictures(name, items, wanted)
            x = np.empty(pending.shape, pending.dtype)
            pending.fill(x, 0, 1)
    examples = inputs.examples(x, name)
    _require_training_units(inputs, examples, reading, group)
    return UnlabelledExamples(examples, identifiers, notes)


def _read_rows(
    x: Any, name: str, inputs: TableInputs, reading: ReadOptions, group: Group, keep: Sequence[str]
) -> UnlabelledExamples:
    kept = {}

    def read(log: ReadingLog) -> tuple[Arrays, None]:
        table = read_table(x, name, reading)
        log.notes += table.notes
        for column in (table.column(each, f"to {setting('keep')}") for each in keep):
            kept[column.name] = column.cells().by_row()
        matrix, shifts = inputs.encode(NumberParser(table, inputs.missing, reading.decimal))
        _report(shifts, reading, log)
        return {"x": matrix}, None

    arrays, _, notes = read_once(x, group, read)
    return UnlabelledExamples(Examples.as_given(arrays["x"], name), kept, notes)


def read_split(
    path: Path, inputs: Inputs, targets: Targets, reading: ReadOptions, group: Group
) -> tuple[Split, list[str]]:
    """Read the test split if there is one, and otherwise everything; with the log's notes. A collective."""
    name = _checked_name(path, inputs, reading, group)
    if isinstance(inputs, TableInputs):

        def read(log: ReadingLog) -> tuple[Arrays, None]:
            arrays, table, shifts = read_for_scoring(path, name, inputs, targets, reading)
            log.notes += remarks_on(table, len(arrays["rows"]))
            _report(shifts, reading, log)
            return arrays, None

        arrays, _, notes = read_once(path, group, read)
        return Split(Examples.as_given(arrays["x"], name).only(arrays["rows"]), arrays["y"]), notes
    wanted = ReadRequest("score", pictures.Format(inputs.shape, inputs.depth), reading.ignore)
    found = read_arrays(path, group, wanted)
    (x_name, x), (y_name, y) = found.arrays.items()
    examples = inputs.examples(x, x_name)
    _require_training_units(inputs, examples, reading, group)
    return Split(examples, targets.encode(y, y_name, examples)), found.notes


def encode_given(y: Any, examples: Examples, inputs: Inputs, targets: Targets) -> NDArray[Any]:
    """Encode targets from Python. A table's labels may be spelled as pandas has read them: 01 as 1."""
    if isinstance(inputs, TableInputs) and isinstance(targets, Classes):
        require_unmasked(y, "y")
        labels = np.asarray(y, object if isinstance(y, list | tuple) else None)
        if labels.shape == (len(examples),):
            table = table_of("y", [targets.name], [labels])
            numbers = class_numbers(
                NumberParser(table, inputs.missing), table.columns[0], targets, Notation()
            )
            absent = np.flatnonzero(numbers < 0)
            if absent.size:
                raise DataError(f"y[{absent[0]}] is missing. Give it a label, or remove the example.")
            return numbers
    return targets.encode(y, "y", examples)


def _checked_name(x: Any, inputs: Inputs, reading: ReadOptions, group: Group) -> str:
    """Refuse a source of another kind than the model's, and return what messages call it. A collective."""
    name, holds_table = name_of(x, "x"), is_table(x, group)
    if isinstance(inputs, TableInputs):
        if is_path(x) and not holds_table:
            raise DataError(
                f"the model was trained on a table, which {name} is not. Pass a .csv, .xlsx or .parquet."
            )
    elif is_path(x) and holds_table:
        raise DataError(f"{name} is a table, but the model was trained on arrays. Pass an .npy or an .npz.")
    else:
        reading.require_no_table_flags(name, "ignore")
    return name


def _report(shifts: list[DataShift], reading: ReadOptions, log: ReadingLog) -> None:
    for shift in shifts:
        if shift.grave and not reading.as_is:
            raise _unlike_training(shift.description)
    log.warnings += [f"{shift.description}." for shift in shifts if not shift.grave][:_MOST_SHIFTS]


def _require_training_units(
    inputs: ArrayInputs, examples: Examples, reading: ReadOptions, group: Group
) -> None:
    """Refuse examples in other units than training's, and those with NaN or infinity. A collective."""
    survey = examples.survey(group)
    difference = inputs.units_warning(examples, survey)
    if difference is None or reading.as_is:
        return
    if inputs.is_rescaled(examples, survey):
        raise _unlike_training(difference.removesuffix("."))
    if group.rank == 0:
        warn(difference, stacklevel=5)


def _unlike_training(description: str) -> DataError:
    return DataError(f"{description}. If the data is right, pass {setting('as_is', True)}.")
