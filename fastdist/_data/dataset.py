"""A classification data set, checked and ready to give batches."""

import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._core import permutation
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Scaling
from fastdist._data.labels import as_labels, class_numbers, classes_of
from fastdist._data.sources import read_arrays

DIGITS = Path(__file__).with_name("digits.npz")
_SPLIT_SEED = 0  # not the run's seed: runs with different seeds must share one test set


@dataclass(frozen=True)
class Split:
    examples: Examples
    targets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.targets)

    def only(self, rows: NDArray[np.int64]) -> "Split":
        return Split(replace(self.examples, rows=rows), self.targets[rows])


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: NDArray[Any]
    scaling: Scaling
    fingerprint: str

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.train.examples.shape

    @property
    def test_is_held_out(self) -> bool:
        return self.test.examples.rows is not None


def load_dataset(path: Path | None, group: Group, *, images: bool = False) -> Dataset:
    """A collective. `path=None` gives the built-in digits; `images` insists on height, width and channels."""
    with failing_together(group, DataError):
        train, test, classes = _splits(read_arrays(path or DIGITS), images)
    outline = [
        zlib.crc32(repr((train.examples.shape, classes.tolist())).encode()),
        *(zlib.crc32(split.targets.data) for split in (train, test)),
    ]
    for rank, other in enumerate(outlines := gather_json(group, outline)):
        if other != outlines[0]:
            raise DataError(f"{path} holds different data on ranks 0 and {rank}. Give all the same copy.")
    train_survey, test_survey = train.examples.survey(group), test.examples.survey(group)
    low, high = train_survey.low, train_survey.high
    if not math.isfinite(high - low):
        raise DataError(f"x_train runs from {low} to {high}, a range beyond float64. Scale it down.")
    fingerprint = "".join(f"{part:08x}" for part in (*outline, train_survey.checksum, test_survey.checksum))
    return Dataset(train, test, classes, Scaling(low, high), fingerprint)


def _splits(arrays: dict[str, NDArray[Any]], images: bool) -> tuple[Split, Split, NDArray[Any]]:
    examples = Examples.of(arrays["x_train"], "x_train")
    if len(examples) < 2:
        raise DataError(f"x_train has shape {examples.stored.shape}; training needs at least two examples.")
    examples = examples.as_images() if images else examples
    labels = as_labels(arrays["y_train"], "y_train", len(examples))
    classes = classes_of(labels)
    train = Split(examples, class_numbers(labels, classes, "y_train"))

    if not any(arrays[key].size for key in ("x_test", "y_test") if key in arrays):
        order, held = permutation(len(train), _SPLIT_SEED, 0), max(1, len(train) // 5)
        return train.only(np.sort(order[held:])), train.only(np.sort(order[:held])), classes
    examples = Examples.of(arrays["x_test"], "x_test").shaped_as(examples.shape, "x_train has")
    labels = as_labels(arrays["y_test"], "y_test", len(examples))
    return train, Split(examples, class_numbers(labels, classes, "y_test")), classes
