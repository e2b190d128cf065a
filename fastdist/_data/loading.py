"""From a file, a folder or a DataFrame to a data set to train on."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.columns.encoding import TableInputs
from fastdist._data.dataset import COMPARED_VALUES, Dataset, Split, StoredReading, surveyed
from fastdist._data.decisions import Decisions, Origin
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples
from fastdist._data.from_arrays import dataset_from_arrays
from fastdist._data.from_table import read_for_training
from fastdist._data.readers.tables import is_table
from fastdist._data.reading import ReadingLog, ReadOptions, is_path, name_of
from fastdist._data.sharing import READ_ERRORS, Arrays, host_reading
from fastdist._data.targets import targets_from_json
from fastdist._util.wording import setting, warn

DIGITS = Path(__file__).with_name("digits.npz")


def load_dataset(
    source: Any, group: Group, *, form: str | None = None, stored: StoredReading | None = None, **options: Any
) -> Dataset:
    """Read with the options of `ReadOptions`, for a network that takes `form`. A collective.

    What a run has `stored` takes the place of every guess.
    """
    origin = Origin(source, options, form)
    name = "the built-in digits" if source is None else name_of(source, "source")
    source = DIGITS if source is None else source
    are_tables = {"source": is_table(source, group), "test": is_table(options.get("test"), group)}
    with failing_together(group, DataError, ValueError, TypeError):
        reading = ReadOptions(**options)
        _check(source, name, reading, form, are_tables)
    if are_tables["source"]:
        data = _dataset_from_table(source, name, reading, group, stored)
    else:
        data = dataset_from_arrays(source, name, reading, group, form, stored)
    data = replace(data, origin=origin, trained_on=_whole(data).identity())
    return data.weighted(reading.weights) if data.train.weights is None else data


def _whole(data: Dataset) -> Examples:
    """Return the training examples, with the test ones if those were held out from them."""
    train = data.train.examples
    test = (data.test or data.train).examples
    whole = replace(train, shape=Examples.of(train.stored, "", train.known_shape).shape)
    if test.stored is not train.stored or train.rows is None or test.rows is None:
        return whole
    return replace(whole, rows=np.sort(np.concatenate([train.rows, test.rows])))


def read_once(
    source: Any, group: Group, read: Callable[[ReadingLog], tuple[Arrays, Any]]
) -> tuple[Arrays, Any, list[str]]:
    """Let one rank of each host read a table, and share its arrays, JSON and notes. A collective."""
    log = ReadingLog()

    def read_with_log() -> tuple[Arrays, Any]:
        arrays, fields = read(log)
        return arrays, (fields, asdict(log))

    if is_path(source):
        with host_reading(Path(source), group) as host:
            arrays, (fields, lines) = host.once(read_with_log)
        log = ReadingLog(**lines)
    else:  # each rank holds its own
        with failing_together(group, *READ_ERRORS):
            arrays, fields = read(log)
    if group.rank == 0:
        for warning in log.warnings:
            warn(warning, stacklevel=5)
    return arrays, fields, log.notes


def _check(
    source: Any, name: str, reading: ReadOptions, form: str | None, are_tables: dict[str, bool]
) -> None:
    """Refuse a source of the wrong type, and options that do not apply to it."""
    for argument, value in {"source": source, "test": reading.test}.items():
        if not (value is None or is_path(value) or are_tables[argument]):
            raise TypeError(
                f"{argument} is a {type(value).__name__}, but must be a path, or a table such as a "
                "DataFrame. Give arrays to fd.fit as (x, y)."
            )
    if not are_tables["source"]:
        allowed = ["ignore"] if os.path.isdir(source) else []  # it also names folders of pictures
        reading.require_no_table_flags(name, *allowed)
    elif reading.image_size:
        raise DataError(
            f"{setting('image_size')} is for a folder of pictures, which {name} is not. Leave it out."
        )
    elif form:
        raise DataError(
            f"{name} is a table, but this {setting('form')} takes {form}. Use {setting('form', 'any')}."
        )
    if reading.test is not None and are_tables["test"] != are_tables["source"]:
        raise DataError(f"{name_of(reading.test, 'test')} and {name} must both be tables, or neither.")


def _dataset_from_table(
    source: Any, name: str, reading: ReadOptions, group: Group, stored: StoredReading | None
) -> Dataset:
    def read(log: ReadingLog) -> tuple[Arrays, Any]:
        arrays, inputs, targets, layouts = read_for_training(source, name, reading, log, stored)
        return arrays, (inputs.as_json(), targets.as_json(), layouts)

    arrays, (inputs, targets, layouts), notes = read_once(source, group, read)
    inputs, targets = TableInputs.from_json(inputs), targets_from_json(targets)
    examples = others = Examples.as_given(arrays["x_train"], name)
    if reading.test is not None:
        others = Examples.as_given(arrays["x_test"], name_of(reading.test, "test"))
    train = Split(examples.only(arrays["rows_train"]), arrays["y_train"], arrays.get("weights"))
    test = Split(others.only(arrays["rows_test"]), arrays["y_test"])
    checksums, _ = surveyed(name, [train, test], targets, group, COMPARED_VALUES)
    test_rows = arrays["rows_test"] if reading.test is None else None
    decisions = Decisions(reading.state_dict(), layouts, arrays["unused_rows"], test_rows)
    data = Dataset(train, test, inputs, targets, checksums, name, tuple(notes))
    return replace(data, decisions=decisions, row_groups=arrays.get("row_groups"))
