"""From a file of arrays, or a folder of pictures, to the examples and the targets of its splits."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data import splits
from fastdist._data.dataset import COMPARED_VALUES, Dataset, Split, StoredReading, enough, surveyed
from fastdist._data.decisions import Decisions
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples
from fastdist._data.inputs import ArrayInputs
from fastdist._data.readers.arrays import read_arrays
from fastdist._data.readers.pictures import Format
from fastdist._data.readers.request import ReadRequest
from fastdist._data.reading import ReadOptions
from fastdist._data.targets import (
    Classes,
    Targets,
    Values,
    as_labels,
    as_values,
    classes_of,
)
from fastdist._data.task import are_measurements, require_repeats


def dataset_from_arrays(
    source: Any, name: str, reading: ReadOptions, group: Group, form: str | None, stored: StoredReading | None
) -> Dataset:
    """Decide how to read the arrays, or else go by what a run has `stored`. A collective."""
    known = stored.decisions.layouts if stored else {}
    picture: int | Format | None = reading.image_size
    if stored and isinstance(stored.inputs, ArrayInputs):
        picture = Format(stored.inputs.stored_shape, stored.inputs.depth)
    found = read_arrays(
        Path(source), group, ReadRequest("train", picture, reading.ignore, known.get("source"))
    )
    arrays, notes = found.arrays, found.notes
    layouts = {"source": found.layout}
    shape, depth = found.format or (None, None)
    with failing_together(group, DataError):
        examples = enough(Examples.of(arrays["x_train"], "x_train", shape))
    if reading.test is not None:
        side = math.isqrt(examples.shape[0])  # flat images may be tested on pictures
        shape = (side, side, 1) if examples.shape == (side * side,) else examples.shape
        wanted = ReadRequest("score", Format(shape, depth), reading.ignore, known.get("test"))
        found = read_arrays(Path(reading.test), group, wanted)
        arrays["x_test"], arrays["y_test"] = found.arrays.values()
        layouts["test"] = found.layout

    with failing_together(group, DataError):
        if stored:
            targets, train, test = _as_stored(examples, arrays["y_train"], stored)
        else:
            has_test = any(arrays[key].size for key in ("x_test", "y_test") if key in arrays)
            targets, train, test = _learn(examples, arrays["y_train"], not has_test, reading, notes)
        test_rows = None if test is None else test.examples.rows
        if test is None:
            test = _test_split(arrays, examples, targets, name)
    checksums, survey = surveyed(name, [train, test], targets, group, COMPARED_VALUES)
    inputs = ArrayInputs.learned(train.examples, survey, reading.dtype, form)
    decisions = Decisions(reading.state_dict(), layouts, None, test_rows)
    data = Dataset(train, test, replace(inputs, depth=depth), targets, checksums, name, tuple(notes))
    return replace(data, decisions=decisions).presented_as(form)


def _test_split(arrays: dict[str, Any], training: Examples, targets: Targets, name: str) -> Split:
    """Return the data's own test split, shaped and encoded like the training examples."""
    if "x_test" not in arrays:
        raise DataError(f"{name} lacks the test split that the resumed run had. Repeat its options.")
    examples = Examples.of(arrays["x_test"], "x_test", training.known_shape)
    examples = examples.shaped_as(training.shape, "x_train has")
    return Split(examples, targets.encode(arrays["y_test"], "y_test", examples))


def _as_stored(
    examples: Examples, y: NDArray[Any], stored: StoredReading
) -> tuple[Targets, Split, Split | None]:
    """Return the targets' encoding, the training split and any held-out split, as the run stored them."""
    whole = Split(examples, stored.targets.encode(y, "y_train", examples))
    kept, held = stored.decisions.split(np.arange(len(examples)))
    if held is None:
        return stored.targets, whole, None
    if len(kept) == 0 or len(held) == 0:
        raise DataError("x_train lacks the examples that the resumed run was trained on. Repeat its options.")
    return stored.targets, whole.only(kept), whole.only(held)


def _learn(
    examples: Examples, y: NDArray[Any], hold_out: bool, reading: ReadOptions, notes: list[str]
) -> tuple[Targets, Split, Split | None]:
    """Return the targets' encoding, the examples to train on, and those that are held out."""
    classes = None
    if reading.task == "classification" or (reading.task is None and not are_measurements(y, "y_train")):
        labels = as_labels(y, "y_train", examples, fractions=reading.task is not None)
        classes = Classes(classes_of(labels, "y_train", limited=True))
        if reading.task is None:
            require_repeats(classes, len(labels), "y_train")
        y = classes.numbers(labels, "y_train")
    else:
        y = as_values(y, "y_train", examples)
        if y.ndim > 2:
            raise DataError(f"y_train has shape {y.shape}; give one value, or one row of them, per example.")

    kept = np.arange(len(examples))
    held = None
    if hold_out:
        row_groups = splits.copies_of_examples(examples)
        notes += splits.copies_note(row_groups)
        kept, held = splits.held_out_rows(len(examples), y if classes else None, row_groups=row_groups)
    targets = classes or Values.learned(y[kept], prediction_names(y[0].size))
    whole = Split(examples, y if isinstance(targets, Classes) else targets.standardised(y))
    if held is None:
        return targets, whole, None
    return targets, whole.only(kept), whole.only(held)


def prediction_names(count: int) -> list[str]:
    """Return names for the targets of an array, which has none of its own."""
    return ["prediction"] if count == 1 else [f"prediction{place}" for place in range(count)]
