"""A data set, checked and ready to give batches."""

import math
import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import ALONE, Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._core import permutation
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Scaling
from fastdist._data.inputs import ArrayInputs
from fastdist._data.sources import read_arrays
from fastdist._data.targets import (
    Classes,
    Targets,
    Values,
    are_measurements,
    as_labels,
    as_values,
    classes_of,
    doubt_about,
)

Inputs: TypeAlias = ArrayInputs

DIGITS = Path(__file__).with_name("digits.npz")
_SPLIT_SEED = 0  # not the run's seed: runs with different seeds must share one test set
_COMPARED_VALUES = 1 << 22  # between the ranks' copies of a file, or of a mapped array


@dataclass(frozen=True)
class Split:
    examples: Examples
    targets: NDArray[Any]  # as the loss takes them

    def __len__(self) -> int:
        return len(self.targets)

    def only(self, rows: NDArray[np.int64]) -> "Split":
        return Split(replace(self.examples, rows=rows), self.targets[rows])


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split | None
    inputs: Inputs
    targets: Targets
    fingerprint: str
    notes: tuple[str, ...] = ()  # for the log

    def encoded_as(self, fields: dict[str, Any] | None) -> "Dataset":
        """A resumed run keeps its encoding. Format 1's release recorded none, and had one scale for all."""
        if fields is not None:
            return replace(self, inputs=inputs_from_json(fields))
        scaling = Scaling(self.inputs.scaling.low, self.inputs.scaling.high)
        return replace(self, inputs=replace(self.inputs, scaling=scaling))


def inputs_from_json(fields: dict[str, Any]) -> Inputs:
    return ArrayInputs.from_json(fields)


def load_dataset(
    path: Path | None,
    group: Group,
    *,
    form: str | None = None,
    dtype: str = "float32",
    task: str | None = None,
) -> Dataset:
    """A collective. `path=None` gives the built-in digits; `form` insists on "images" or "signals"."""
    name = str(path or "the built-in digits")
    with failing_together(group, DataError):
        arrays = read_arrays(path or DIGITS)
        examples = _enough(Examples.of(arrays["x_train"], "x_train", signals=form == "signals"))
        examples = examples.as_images() if form == "images" else examples
        held_out = not any(arrays[key].size for key in ("x_test", "y_test") if key in arrays)
        kept, held = held_out_rows(len(examples)) if held_out else (np.arange(len(examples)), None)
        targets = _targets_of(arrays["y_train"], examples, kept, task)
        train = Split(examples, targets.encode(arrays["y_train"], "y_train", examples))
        if held is not None:
            train, test = train.only(kept), train.only(held)
        else:
            others = Examples.of(arrays["x_test"], "x_test", signals=form == "signals")
            others = others.shaped_as(examples.shape, "x_train has")
            test = Split(others, targets.encode(arrays["y_test"], "y_test", others))
    doubt = isinstance(targets, Classes) and doubt_about(targets.labels, len(examples), "y_train")
    if doubt and task is None and group.rank == 0:
        warnings.warn(doubt, stacklevel=1)
    data = _surveyed(name, train, test, targets, dtype, group, _COMPARED_VALUES)
    notes = [
        f"Data: {name}, {len(train):,} training and {len(test):,} test examples of shape {examples.shape}, "
        + ("" if isinstance(targets, Classes) else "regression on ")
        + targets.summary
    ]
    notes += ["The data has no test split, so a fixed random 20% of it is held out as one"] * held_out
    notes += ["Its columns differ in their units, so each is standardised"] * bool(data.inputs.scaling.means)
    return replace(data, notes=tuple(notes))


def dataset_as_given(data: Any, validation: Any, classify: bool, group: Group) -> Dataset:
    """From `fit`'s arguments. A collective."""
    with failing_together(group, DataError):
        x, y = _pair("data", data)
        examples = _enough(Examples.as_given(x, "x"))
        if classify:
            targets: Targets = Classes(classes_of(as_labels(y, "y", examples), "y"))
        else:
            targets = Values(as_values(y, "y", examples).shape[1:], [])
        train, test = Split(examples, targets.encode(y, "y", examples)), None
        if validation is not None:
            x, y = _pair("validation", validation)
            others = Examples.as_given(x, "validation's x").exactly(examples.shape, "x has")
            if len(others) == 0:
                raise DataError("validation has no examples. Pass None instead.")
            test = Split(others, targets.encode(y, "validation's y", others))
    mapped = isinstance(examples.stored.base, np.memmap)
    compared = _COMPARED_VALUES if group.all_reduce(np.array([mapped]), "max")[0] else 2**62
    return _surveyed("x and y", train, test, targets, None, group, compared)


def held_out_rows(count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Those to train on, and the fifth to test on."""
    order, held = permutation(count, _SPLIT_SEED, 0), max(1, count // 5)
    return np.sort(order[held:]), np.sort(order[:held])


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise DataError(f"{name} is a {type(value).__name__}, but must be a pair of arrays, (x, y).")
    return value[0], value[1]


def _enough(examples: Examples) -> Examples:
    if len(examples) < 2:
        raise DataError(
            f"{examples.name} has shape {examples.stored.shape}; training needs at least two examples."
        )
    return examples


def _targets_of(y: NDArray[Any], examples: Examples, kept: NDArray[np.int64], task: str | None) -> Targets:
    if task == "classification" or (task is None and not are_measurements(y)):
        return Classes(classes_of(as_labels(y, "y_train", examples, fractions=task is not None), "y_train"))
    values = as_values(y, "y_train", examples)
    if values.ndim > 2:
        raise DataError(f"y_train has shape {values.shape}; give one value, or one row of them, per example.")
    _require_finite(values, "y_train")
    count = values[0].size
    return Values.learned(values[kept], [f"prediction{i if count > 1 else ''}" for i in range(count)])


def _require_finite(values: NDArray[Any], name: str) -> None:
    Examples.as_given(values, name).survey(ALONE)


def _surveyed(
    name: str,
    train: Split,
    test: Split | None,
    targets: Targets,
    dtype: str | None,
    group: Group,
    compared: int,
) -> Dataset:
    """Once the ranks know that they hold the same data, they share one pass over it."""
    splits = [train] if test is None else [train, test]
    labels = targets.labels.tolist() if isinstance(targets, Classes) else None
    outline = [zlib.crc32(repr((train.examples.shape, labels)).encode())]
    outline += [zlib.crc32(np.ascontiguousarray(split.targets).data) for split in splits]
    samples = [split.examples.digest(compared) for split in splits if group.size > 1]
    for rank, other in enumerate(outlines := gather_json(group, outline + samples)):
        if other != outlines[0]:
            raise DataError(f"{name}: there is different data on ranks 0 and {rank}. Give all the same copy.")
    for split in splits if isinstance(targets, Values) else ():
        _require_finite(split.targets, split.examples.name.replace("x", "y"))
    surveys = [split.examples.survey(group) for split in splits]
    low, high = surveys[0].low, surveys[0].high
    if not math.isfinite(high - low):
        raise DataError(
            f"{train.examples.name} runs from {low} to {high}, a range beyond float64. Scale it down."
        )
    fingerprint = "".join(f"{part:08x}" for part in (*outline, *(survey.checksum for survey in surveys)))
    return Dataset(train, test, ArrayInputs.learned(train.examples, surveys[0], dtype), targets, fingerprint)
