"""From the command's files to a data set, and to examples for a trained model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data import tabular
from fastdist._data.columns import TableInputs
from fastdist._data.dataset import COMPARED_VALUES, Dataset, Inputs, Split, enough, surveyed
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, held_out_rows
from fastdist._data.inputs import ArrayInputs
from fastdist._data.sharing import host_reading
from fastdist._data.sources import Wanted, read_arrays
from fastdist._data.tables import is_table, read_table
from fastdist._data.targets import (
    Classes,
    Targets,
    Values,
    are_measurements,
    as_labels,
    as_values,
    classes_of,
    doubt_about,
    targets_from_json,
)

DIGITS = Path(__file__).with_name("digits.npz")


@dataclass(frozen=True)
class Reading:
    """The flags that say how to read the data."""

    form: str | None = None  # insists on "images" or "signals"
    dtype: str = "float32"
    task: str | None = None
    test_data: Path | None = None
    target: Sequence[str] = ()
    ignore: Sequence[str] = ()
    image_size: int | None = None


def load_dataset(path: Path | None, group: Group, **flags: Any) -> Dataset:
    """A collective. `path=None` gives the built-in digits, and the flags are those of `Reading`."""
    reading, name = Reading(**flags), str(path or "the built-in digits")
    path = path or DIGITS
    with failing_together(group, DataError):
        _check_flags(path, reading)
    data, doubts = (_from_table if is_table(path) else _from_arrays)(path, reading, group)
    for doubt in doubts if group.rank == 0 else ():
        warnings.warn(doubt, stacklevel=1)
    assert data.test is not None
    task = "classification into" if isinstance(data.targets, Classes) else "regression on"
    notes = [
        f"Data: {name}, {len(data.train):,} training and {len(data.test):,} test examples of shape "
        f"{data.inputs.shape}, for {task} {data.targets.summary}"
    ]
    if data.test.examples.stored is data.train.examples.stored:
        notes.append("The data has no test split, so a fixed random 20% of it is held out as one")
    return replace(data, notes=(*notes, *data.notes))


def load_examples(path: Path, inputs: Inputs, group: Group) -> tuple[Examples, list[str] | None]:
    """To predict for, and their files if they are pictures. A collective."""
    if isinstance(inputs, TableInputs):

        def read() -> tuple[dict[str, NDArray[Any]], None]:
            with read_table(_table(path)) as table:
                return {"x": inputs.encode(table)}, None

        with host_reading(path, group) as host:
            return Examples.as_given(host.once(read)[0]["x"], str(path)), None
    found = read_arrays(_no_table(path), group, Wanted("predict", inputs.shape))
    (x,) = found.arrays.values()
    return inputs.examples(x, str(path)), found.files


def load_split(path: Path, inputs: Inputs, targets: Targets, group: Group) -> Split:
    """To score on: the test split if there is one, and otherwise everything. A collective."""
    if isinstance(inputs, TableInputs):
        with host_reading(path, group) as host:
            arrays, _ = host.once(lambda: (tabular.read_scored(_table(path), inputs, targets), None))
        return Split(replace(Examples.as_given(arrays["x"], str(path)), rows=arrays["rows"]), arrays["y"])
    (x_name, x), (y_name, y) = read_arrays(
        _no_table(path), group, Wanted("score", inputs.shape)
    ).arrays.items()
    examples = inputs.examples(x, x_name)
    return Split(examples, targets.encode(y, y_name, examples))


def _check_flags(path: Path, reading: Reading) -> None:
    table = is_table(path)
    wrong = (
        {"image-size": reading.image_size} if table else {"target": reading.target, "ignore": reading.ignore}
    )
    if flag := next((flag for flag, value in wrong.items() if value), None):
        kind = "a folder of pictures" if table else "a table (.csv, .tsv or .parquet)"
        raise DataError(f"--{flag} is for {kind}, which {path} is not. Leave it out.")
    if table and reading.form:
        raise DataError(f"{path} is a table, but this --model takes {reading.form}. Use --model mlp.")
    if reading.test_data and is_table(reading.test_data) != table:
        raise DataError(f"--test-data {reading.test_data} and --data must both be tables, or neither.")


def _table(path: Path) -> Path:
    if not is_table(path):
        raise DataError(
            f"the model was trained on a table, which {path} is not. Pass a .csv, .tsv or .parquet."
        )
    return path


def _no_table(path: Path) -> Path:
    if is_table(path):
        raise DataError(f"{path} is a table, but the model was trained on arrays. Pass an .npy or an .npz.")
    return path


def _from_table(path: Path, reading: Reading, group: Group) -> tuple[Dataset, list[str]]:
    flags = reading.test_data, reading.target, reading.ignore, reading.task, reading.dtype
    with host_reading(path, group) as host:
        arrays, facts = host.once(lambda: tabular.read_for_training(path, *flags))
    splits = []
    for split, source in (("train", path), ("test", reading.test_data or path)):
        examples = Examples.as_given(arrays.get(f"x_{split}", arrays["x_train"]), str(source))
        splits.append(Split(replace(examples, rows=arrays[f"rows_{split}"]), arrays[f"y_{split}"]))
    targets = targets_from_json(facts["targets"])
    fingerprint, _ = surveyed(str(path), splits, targets, group, COMPARED_VALUES)
    inputs = TableInputs.from_json(facts["inputs"])
    return Dataset(splits[0], splits[1], inputs, targets, fingerprint, tuple(facts["notes"])), facts["doubts"]


def _from_arrays(path: Path, reading: Reading, group: Group) -> tuple[Dataset, list[str]]:
    signals = reading.form == "signals"
    arrays, notes, _ = read_arrays(path, group, Wanted("train", reading.image_size))
    with failing_together(group, DataError):
        examples = enough(Examples.of(arrays["x_train"], "x_train", signals=signals))
        examples = examples.as_images() if reading.form == "images" else examples
    if reading.test_data:
        others = read_arrays(reading.test_data, group, Wanted("score", examples.shape)).arrays
        arrays["x_test"], arrays["y_test"] = others.values()
    with failing_together(group, DataError):
        held_out = not any(arrays[key].size for key in ("x_test", "y_test") if key in arrays)
        kept, held = held_out_rows(len(examples)) if held_out else (np.arange(len(examples)), None)
        targets = _targets_of(arrays["y_train"], examples, kept, reading.task)
        train = Split(examples, targets.encode(arrays["y_train"], "y_train", examples))
        if held is not None:
            train, test = train.only(kept), train.only(held)
        else:
            tested = Examples.of(arrays["x_test"], "x_test", signals=signals).shaped_as(
                examples.shape, "x_train has"
            )
            test = Split(tested, targets.encode(arrays["y_test"], "y_test", tested))
    fingerprint, survey = surveyed(str(path), [train, test], targets, group, COMPARED_VALUES)
    inputs = ArrayInputs.learned(train.examples, survey, reading.dtype)
    notes += ["Its columns differ in their units, so each is standardised"] * bool(inputs.scaling.means)
    doubt = (
        reading.task is None
        and isinstance(targets, Classes)
        and doubt_about(targets.labels, len(examples), "y_train")
    )
    return Dataset(train, test, inputs, targets, fingerprint, tuple(notes)), [doubt] if doubt else []


def _targets_of(y: NDArray[Any], examples: Examples, kept: NDArray[np.int64], task: str | None) -> Targets:
    if task == "classification" or (task is None and not are_measurements(y)):
        return Classes(classes_of(as_labels(y, "y_train", examples, fractions=task is not None), "y_train"))
    values = as_values(y, "y_train", examples)
    if values.ndim > 2:
        raise DataError(f"y_train has shape {values.shape}; give one value, or one row of them, per example.")
    count = values[0].size
    return Values.learned(values[kept], [f"prediction{i if count > 1 else ''}" for i in range(count)])
