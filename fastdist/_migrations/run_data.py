"""Recovering an older run's targets and splits from the data itself, at the run's first resume.

Before model format 4, a checkpoint held only the encoding of the inputs and a fingerprint. The rules of its
release give the targets and the splits again, and the fingerprint shows that they are right. A run that was
begun before format 3 is marked `former_rules`.

Unlike the other migrations, this module and `run_tables` import `_data`.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.columns.encoding import TableInputs
from fastdist._data.columns.notation import Notation
from fastdist._data.dataset import Dataset, StoredReading, inputs_from_json
from fastdist._data.decisions import Decisions, Origin
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Scaling
from fastdist._data.from_arrays import prediction_names
from fastdist._data.inputs import ArrayInputs
from fastdist._data.loading import DIGITS, load_dataset, read_once
from fastdist._data.readers.arrays import read_arrays
from fastdist._data.readers.pictures import Format
from fastdist._data.readers.request import ReadRequest
from fastdist._data.readers.tables import is_table
from fastdist._data.reading import ReadingLog, ReadOptions, name_of
from fastdist._data.splits import held_out_rows
from fastdist._data.targets import (
    Classes,
    Targets,
    Values,
    as_labels,
    as_values,
    classes_of,
    targets_from_json,
)
from fastdist._migrations import run_tables
from fastdist._migrations.models import input_fields

State = dict[str, Any]

_PICTURES = [".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"]


def state_of_arrays(state: State, data: Dataset) -> State:
    """Upgrade the state of data that was given to `fit` as arrays, or as a module's examples."""
    return state if "decisions" in state else _completed(state, data)


def state_of_source(state: State, origin: Origin, group: Group) -> State:
    """Upgrade the state of data that was loaded. A collective.

    If the data is not the run's, the state gets no decisions, and its fingerprint will refuse the data.
    """
    if "decisions" in state:
        return state
    with failing_together(group, DataError, ValueError, TypeError):
        reading = ReadOptions(**origin.options)
    source = DIGITS if origin.source is None else origin.source
    was_table = bool(state["inputs"]) and state["inputs"]["kind"] == "table"
    if is_table(source, group) == was_table and _options_fit(state, reading):
        layouts = run_tables.layouts(source) if was_table else _array_layouts(state)
        upgrade = _of_table if was_table else _of_arrays
        for layout in layouts:
            with contextlib.suppress(DataError):
                data = upgrade(state, origin._replace(source=source), reading, layout, group)
                if data is not None:
                    return _completed(state, data) | {"fingerprint": data.fingerprint}
    inputs = state["inputs"] and input_fields(state["inputs"])
    return state | {"inputs": inputs, "decisions": None, "held_out_rows": None}


def _options_fit(state: State, reading: ReadOptions) -> bool:
    """Return whether the options that the fingerprint cannot show are those of the run."""
    inputs = state["inputs"] or {"kind": "array"}
    if inputs["kind"] == "table":
        used = {feature["name"].casefold() for feature in inputs["features"]}
        return reading.features == state["features"] and used.isdisjoint(map(str.casefold, reading.ignore))
    return not reading.image_size or list(inputs.get("stored_shape", ())[:2]) == [reading.image_size] * 2


def _array_layouts(state: State) -> Iterator[State]:
    """Yield each way in which the run's release may have found the splits."""
    layout: State = {"suffixes": list(_PICTURES) if state["former_rules"] else [*_PICTURES, ".avif"]}
    yield layout
    if state["former_rules"]:  # which followed no link in an HDF5 file, and knew no folder such as seg_train
        yield layout | {"splits": ["train"]}
        yield layout | {"folders": {"train": "."}}


def _completed(state: State, data: Dataset) -> State:
    """Return today's state of the run's data, with the run's own encoding and held-out rows."""
    inputs = data.inputs
    if state["inputs"] is None:  # format 1 had one scale for all
        assert isinstance(inputs, ArrayInputs)
        inputs = replace(inputs, scaling=Scaling(inputs.scaling.low, inputs.scaling.high))
    held = None
    if state["is_auto"] and len(data.train) >= 3:
        classes = np.asarray(data.train.targets) if isinstance(data.targets, Classes) else None
        held = held_out_rows(len(data.train), classes, parts=10)[1]
    fields = inputs.as_json() if state["inputs"] is None or data.is_table else input_fields(state["inputs"])
    return data.state_dict() | {"fingerprint": state["fingerprint"], "inputs": fields, "held_out_rows": held}


def _load(origin: Origin, stored: StoredReading, group: Group) -> Dataset:
    return load_dataset(origin.source, group, form=origin.form, stored=stored, **origin.options)


def _of_table(
    state: State, origin: Origin, reading: ReadOptions, layout: State, group: Group
) -> Dataset | None:
    """Load a table by the old rules. Return None unless that gives the run's fingerprint."""
    former = state["former_rules"]

    def read(log: ReadingLog) -> tuple[dict[str, NDArray[Any]], State]:
        name = name_of(origin.source, "source")
        y, known, names = run_tables.targets_in(origin.source, name, replace(reading, **layout), former)
        rows = np.flatnonzero(known)
        targets, held = _targets_and_split(y[rows], names, reading.test is None, former)
        return {"unused": np.flatnonzero(~known), "held": rows[held]}, targets.as_json()

    rows, fields, _ = read_once(origin.source, group, read)
    layouts = {"source": layout, "test": {"totals": False, "as_shown": False}}
    decisions = Decisions({}, layouts, rows["unused"], rows["held"] if reading.test is None else None)
    targets = targets_from_json(fields)

    def load(inputs: State) -> Dataset:
        encoding = TableInputs.from_json(input_fields(inputs))
        columns = [run_tables.with_decimal_point(column) for column in encoding.columns]
        notations = [Notation(".")] * (len(targets.names) if isinstance(targets, Values) else 1)
        encoding = replace(encoding, columns=columns, target_notations=notations)
        return _load(origin, StoredReading(encoding, targets, decisions), group)

    # The fingerprint told the rare categories apart, which are now all stored alike.
    features = state["inputs"]["features"]
    with_rare = [f | {"categories": f["categories"] + f["rare"]} if "rare" in f else f for f in features]
    data = load(state["inputs"] | {"features": with_rare})
    if data.fingerprint != state["fingerprint"]:
        return None
    return data if with_rare == features else load(state["inputs"])


def _of_arrays(
    state: State, origin: Origin, reading: ReadOptions, layout: State, group: Group
) -> Dataset | None:
    """Load arrays or pictures by the old rules. Return None unless that gives the run's fingerprint."""
    inputs = inputs_from_json(input_fields(state["inputs"])) if state["inputs"] else None
    picture = Format(inputs.stored_shape, inputs.depth) if isinstance(inputs, ArrayInputs) else None
    found = read_arrays(Path(origin.source), group, ReadRequest("train", picture, (), layout))
    arrays = found.arrays
    has_test = reading.test is not None or any(arrays[k].size for k in ("x_test", "y_test") if k in arrays)
    with failing_together(group, DataError):
        y, examples = arrays["y_train"], Examples.as_given(arrays["x_train"], "x_train")
        names: str | list[str] = "label"
        if reading.task == "regression" or (reading.task is None and _were_measurements(y)):
            y = as_values(y, "y_train", examples)
            names = prediction_names(y[0].size)
        else:
            y = as_labels(y, "y_train", examples, fractions=True)
        targets, held = _targets_and_split(y, names, not has_test, state["former_rules"])
    layouts = {"source": found.layout, "test": {"suffixes": layout["suffixes"]}}
    del found, arrays, examples
    decisions = Decisions({}, layouts, None, None if has_test else held)
    data = _load(origin, StoredReading(inputs, targets, decisions), group)
    return data if data.fingerprint == state["fingerprint"] else None


def _were_measurements(y: NDArray[Any]) -> bool:
    """Return whether the old rules took these targets for values, as they did only with fractions."""
    return y.dtype.kind == "f" and bool((np.floor(y) < y).any())


def _targets_and_split(
    y: NDArray[Any], names: str | list[str], hold_out: bool, former_rules: bool
) -> tuple[Targets, NDArray[np.int64]]:
    """Return the targets' encoding, and the examples that are held out.

    `names` is one name for labels, and a list for values.
    """
    classes = Classes(classes_of(y, names), names) if isinstance(names, str) else None
    kept, held = np.arange(len(y)), np.empty(0, np.int64)
    if hold_out:  # under the former rules, the fifth could take all of a class
        numbers = classes.numbers(y, "") if classes and not former_rules else None
        kept, held = held_out_rows(len(y), numbers)
    if classes:
        return classes, held
    values = Values.learned(y[kept], list(names))
    if former_rules:  # with the rounding of NumPy's own order of sums
        columns = y[kept].reshape(len(kept), -1).astype(np.float64)
        values = replace(values, means=columns.mean(axis=0).tolist(), deviations=columns.std(axis=0).tolist())
    return values, held
