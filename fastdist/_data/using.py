"""From a file, or what Python holds, to examples for a trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._data import images
from fastdist._data.dataset import Inputs, Split
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples
from fastdist._data.loading import read_once
from fastdist._data.reading import Log, Reading, is_path, name_of
from fastdist._data.sharing import Arrays
from fastdist._data.sources import Wanted, read_arrays
from fastdist._data.tables.encoding import TableInputs
from fastdist._data.tables.files import is_table, open_table
from fastdist._data.tables.labels import class_numbers
from fastdist._data.tables.splits import read_for_scoring
from fastdist._data.tables.table import table_of
from fastdist._data.targets import Classes, Targets
from fastdist._wording import setting, warn


class Unlabelled(NamedTuple):
    examples: Examples
    identifiers: dict[str, Any]  # columns that tell the examples apart; only rank 0 is sure to have them
    notes: list[str]


def read_examples(
    x: Any, inputs: Inputs, reading: Reading, group: Group, keep: Sequence[str] = ()
) -> Unlabelled:
    """Read examples to predict for, and the columns of a table to `keep`. A collective."""
    name = _check(x, inputs, reading)
    if isinstance(inputs, TableInputs):
        kept = {}

        def read(log: Log) -> tuple[Arrays, None]:
            with open_table(x, name, reading, log.warnings) as table:
                log.notes += table.notes
                for column in (table.column(each, f"to {setting('keep')}") for each in keep):
                    kept[column.name] = column.cells().by_row()
                return {"x": inputs.encode(table, log.warnings)}, None

        arrays, _, log = read_once(x, group, read)
        return Unlabelled(Examples.as_given(arrays["x"], name), kept, _told(log, group))
    if keep:
        raise DataError(f"{setting('keep')} is for a table, which {name} is not. Leave it out.")
    wanted = images.Format(inputs.shape, inputs.depth)
    if is_path(x):
        arrays, notes, files, _ = read_arrays(Path(x), group, Wanted("predict", wanted))
        (x,) = arrays.values()
        return Unlabelled(inputs.examples(x, name), {"file": files} if files else {}, notes)
    items = [x] if images.is_picture(x) else x
    takes_pictures = len(inputs.shape) == 3 and inputs.shape[2] in (1, 3)
    if (
        takes_pictures
        and isinstance(items, list | tuple)
        and all(is_path(i) or images.is_picture(i) for i in items)
    ):
        pending = images.read_pictures(name, items, wanted)
        pending.fill(x := np.empty(pending.shape, pending.dtype), 0, 1)
    return Unlabelled(inputs.examples(x, name), {}, [])


def read_split(
    path: Path, inputs: Inputs, targets: Targets, reading: Reading, group: Group
) -> tuple[Split, list[str]]:
    """Read the test split if there is one, and otherwise everything; with the log's notes. A collective."""
    name = _check(path, inputs, reading)
    if isinstance(inputs, TableInputs):
        arrays, _, log = read_once(
            path, group, lambda log: (read_for_scoring(path, name, inputs, targets, reading, log), None)
        )
        examples = Examples.as_given(arrays["x"], name).only(arrays["rows"])
        return Split(examples, arrays["y"]), _told(log, group)
    found = read_arrays(path, group, Wanted("score", images.Format(inputs.shape, inputs.depth)))
    (x_name, x), (y_name, y) = found.arrays.items()
    examples = inputs.examples(x, x_name)
    return Split(examples, targets.encode(y, y_name, examples)), found.notes


def encode_given(y: Any, examples: Examples, inputs: Inputs, targets: Targets) -> NDArray[Any]:
    """Encode targets from Python. A table's labels may be spelled as pandas has read them: 01 as 1."""
    if isinstance(inputs, TableInputs) and isinstance(targets, Classes):
        labels = np.asarray(y, object if isinstance(y, list | tuple) else None)
        if labels.shape == (len(examples),):
            table = table_of("y", [targets.name], [labels])
            numbers = class_numbers(table, table.columns[0], targets, inputs.missing)
            if (absent := np.flatnonzero(numbers < 0)).size:
                raise DataError(f"y[{absent[0]}] is missing. Give it a label, or remove the example.")
            return numbers
    return targets.encode(y, "y", examples)


def _check(x: Any, inputs: Inputs, reading: Reading) -> str:
    name = name_of(x, "x")
    if isinstance(inputs, TableInputs):
        if is_path(x) and not is_table(x):
            raise DataError(
                f"the model was trained on a table, which {name} is not. Pass a .csv, .xlsx or .parquet."
            )
    elif is_path(x) and is_table(x):
        raise DataError(f"{name} is a table, but the model was trained on arrays. Pass an .npy or an .npz.")
    else:
        reading.require_no_table_flags(name)
    return name


def _told(log: Log, group: Group) -> list[str]:
    for warning in log.warnings if group.rank == 0 else ():
        warn(warning, stacklevel=5)
    return log.notes
