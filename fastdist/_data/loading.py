"""From a file, a folder or a DataFrame to a data set to train on."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import COMPARED_VALUES, Dataset, Split, enough, surveyed
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, held_out_rows
from fastdist._data.images import Format
from fastdist._data.inputs import ArrayInputs
from fastdist._data.reading import Log, Reading, is_path, name_of
from fastdist._data.sharing import READ_ERRORS, Arrays, host_reading
from fastdist._data.sources import Wanted, read_arrays
from fastdist._data.tables.encoding import TableInputs
from fastdist._data.tables.files import is_table
from fastdist._data.tables.splits import read_for_training
from fastdist._data.targets import (
    Classes,
    Values,
    are_measurements,
    as_labels,
    as_values,
    classes_of,
    targets_from_json,
    task_warning,
)
from fastdist._wording import setting, warn

DIGITS = Path(__file__).with_name("digits.npz")


def load_dataset(source: Any, group: Group, *, form: str | None = None, **options: Any) -> Dataset:
    """Read with the options of `Reading`, for a network that takes `form`. A collective."""
    name = "the built-in digits" if source is None else name_of(source, "source")
    source = DIGITS if source is None else source
    with failing_together(group, DataError, ValueError, TypeError):
        reading = Reading(**options)
        _check(source, name, reading)
    data, log = (_from_table if is_table(source) else _from_arrays)(source, name, reading, group)
    for warning in log.warnings if group.rank == 0 else ():
        warn(warning, stacklevel=3)
    data = replace(data, source=name, notes=tuple(log.notes), former_rules=reading.former_rules)
    data = replace(data, trained_on=_whole(data).identity())
    if data.train.weights is None:
        data = data.weighted(reading.weights)
    return data.presented_as(form)


def _whole(data: Dataset) -> Examples:
    """Return the training examples, with the test ones if those were held out from them."""
    train, test = data.train.examples, (data.test or data.train).examples
    if test.stored is not train.stored or train.rows is None or test.rows is None:
        return train
    return replace(train, rows=np.sort(np.concatenate([train.rows, test.rows])))


def read_once(
    source: Any, group: Group, read: Callable[[Log], tuple[Arrays, Any]]
) -> tuple[Arrays, Any, Log]:
    """Let one rank of each host read a table, and give all its arrays, its JSON and its log. A collective."""
    log = Log()

    def read_with_log() -> tuple[Arrays, Any]:
        arrays, facts = read(log)
        return arrays, (facts, asdict(log))

    if not is_path(source):  # each rank holds its own
        with failing_together(group, *READ_ERRORS):
            return *read(log), log
    with host_reading(Path(source), group) as host:
        arrays, (facts, lines) = host.once(read_with_log)
    return arrays, facts, Log(**lines)


def _check(source: Any, name: str, reading: Reading) -> None:
    for argument, value in {"source": source, "test": reading.test}.items():
        if not (value is None or is_path(value) or is_table(value)):
            raise TypeError(
                f"{argument} is a {type(value).__name__}, but must be a path, or a table such as a "
                "DataFrame. Give arrays to fd.fit as (x, y)."
            )
    if not is_table(source):
        reading.require_no_table_flags(name)
    elif reading.image_size:
        raise DataError(
            f"{setting('image_size')} is for a folder of pictures, which {name} is not. Leave it out."
        )
    if reading.test is not None and is_table(reading.test) != is_table(source):
        raise DataError(f"{name_of(reading.test, 'test')} and {name} must both be tables, or neither.")


def _from_table(source: Any, name: str, reading: Reading, group: Group) -> tuple[Dataset, Log]:
    def read(log: Log) -> tuple[Arrays, Any]:
        arrays, inputs, targets = read_for_training(source, name, reading, log)
        return arrays, (inputs.as_json(), targets.as_json())

    arrays, (inputs, targets), log = read_once(source, group, read)
    names = {"train": name, "test": name if reading.test is None else name_of(reading.test, "test")}

    def split(key: str, weights: NDArray[np.float64] | None = None) -> Split:
        examples = Examples.as_given(arrays.get(f"x_{key}", arrays["x_train"]), names[key])
        return Split(examples.only(arrays[f"rows_{key}"]), arrays[f"y_{key}"], weights)

    train, test = split("train", arrays.get("weights")), split("test")
    inputs, targets = TableInputs.from_json(inputs), targets_from_json(targets)
    checksums, _ = surveyed(name, [train, test], targets, group, COMPARED_VALUES)
    return Dataset(train, test, inputs, targets, checksums, features=reading.features), log


def _from_arrays(source: Any, name: str, reading: Reading, group: Group) -> tuple[Dataset, Log]:
    wanted = Wanted("train", reading.image_size, reading.former_rules)
    arrays, notes, _, pictures = read_arrays(Path(source), group, wanted)
    log, depth = Log(notes), pictures and pictures.depth
    with failing_together(group, DataError):
        examples = enough(Examples.of(arrays["x_train"], "x_train", pictures and pictures.shape))
    if reading.test is not None:
        side = math.isqrt(examples.shape[0])  # flat images may be tested on pictures
        shape = (side, side, 1) if examples.shape == (side * side,) else examples.shape
        wanted = Wanted("score", Format(shape, depth), reading.former_rules)
        arrays["x_test"], arrays["y_test"] = read_arrays(Path(reading.test), group, wanted).arrays.values()
    with failing_together(group, DataError):
        has_test = any(arrays[key].size for key in ("x_test", "y_test") if key in arrays)
        targets, train, held = _labelled(examples, arrays["y_train"], not has_test, reading)
        if held is None:
            tested = Examples.of(arrays["x_test"], "x_test", examples.known_shape)
            tested = tested.shaped_as(examples.shape, "x_train has")
            held = Split(tested, targets.encode(arrays["y_test"], "y_test", tested))
    checksums, survey = surveyed(name, [train, held], targets, group, COMPARED_VALUES)
    inputs = replace(ArrayInputs.learned(train.examples, survey, reading.dtype), depth=depth)
    if reading.task is None and isinstance(targets, Classes):
        log.warnings += task_warning(targets.labels, len(examples), "y_train", many_are_usual=True)
    return Dataset(train, held, inputs, targets, checksums), log


def _labelled(
    examples: Examples, y: NDArray[Any], hold_out: bool, reading: Reading
) -> tuple[Classes | Values, Split, Split | None]:
    """Return the targets' encoding, the examples to train on, and those that are held out."""
    targets: Classes | Values
    kept, held = held_out_rows(len(examples)) if hold_out else (np.arange(len(examples)), None)
    if reading.task == "classification" or (reading.task is None and not are_measurements(y)):
        labels = as_labels(y, "y_train", examples, fractions=reading.task is not None)
        targets = Classes(classes_of(labels, "y_train", limited=True))
        whole = Split(examples, targets.numbers(labels, "y_train"))
        if hold_out and not reading.former_rules:
            kept, held = held_out_rows(len(examples), whole.targets)
    else:
        if (values := as_values(y, "y_train", examples)).ndim > 2:
            raise DataError(
                f"y_train has shape {values.shape}; give one value, or one row of them, per example."
            )
        names = [f"prediction{i if values[0].size > 1 else ''}" for i in range(values[0].size)]
        targets = Values.learned(values[kept], names, reading.former_rules)
        whole = Split(examples, targets.standardised(values))
    return (targets, whole, None) if held is None else (targets, whole.only(kept), whole.only(held))
