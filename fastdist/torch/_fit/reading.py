"""From `fit`'s `data` and `validation` to a module's data set."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Dataset, Split, dataset_as_given
from fastdist._data.errors import DataError
from fastdist._data.inputs import ArrayInputs
from fastdist._data.lazy import is_lazy
from fastdist._data.records import TensorInputs, parts_of
from fastdist._data.targets import Classes
from fastdist.torch._fit.items import check_map_style, dataset_of_items, paired
from fastdist.torch._fit.objective import Objective


def read(data: Any, validation: Any, objective: Objective, group: Group) -> Dataset:
    with failing_together(group, DataError):
        data, validation = _plainly(data, "data"), _plainly(validation, "validation")
        if validation is not None and is_lazy(data) != is_lazy(validation):
            raise DataError("Only one of data and validation is a Dataset. Give both in the same form.")
    if is_lazy(data):
        return dataset_of_items(data, validation, group)
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    classify = objective.is_cross_entropy and is_pair and _are_labels(data[1], objective)
    found = dataset_as_given(data, validation, classify, group)
    assert isinstance(found.inputs, ArrayInputs)
    return replace(found, inputs=TensorInputs.of(found.train.examples, found.inputs.scaling))


def _are_labels(y: Any, objective: Objective) -> bool:
    """Return whether each example has one, which counts."""
    y = np.asarray(y.cpu() if torch.is_tensor(y) else y, object if isinstance(y, list) else None)
    return y.ndim == 1 and not (y.dtype.kind in "iO" and (y == objective.ignored_label).any())


def with_classes(data: Dataset, outputs: tuple[int, ...], objective: Objective) -> Dataset:
    """Take whole numbers as torch does, for the places of the outputs, of which some may never occur."""
    known = data.targets if isinstance(data.targets, Classes) else None
    splits = [data.train] if data.test is None else [data.train, data.test]
    labels = [split.targets if known is None else known.decode(split.targets) for split in splits]
    if len(outputs) != 1 or not all(
        y.ndim == 1 and y.dtype.kind in "iu" and _are_labels(y, objective) for y in labels
    ):
        return data
    low, high = min(y.min() for y in labels), max(y.max() for y in labels)
    if low < 0 or high >= outputs[0]:
        if known is None:
            raise DataError(
                f"The labels run from {low} to {high}, but with {outputs[0]} outputs must be from 0 to "
                f"{outputs[0] - 1}. Change them, or the network's last layer."
            )
        return data
    train, *test = (
        Split(split.examples, y.astype(np.int64)) for split, y in zip(splits, labels, strict=True)
    )
    return replace(data, train=train, test=next(iter(test), None), targets=Classes(np.arange(outputs[0])))


def _plainly(data: Any, name: str) -> Any:
    """Return a pair of arrays where there is one, which is quicker to read, and otherwise a Dataset."""
    check_map_style(data, name)
    if type(data) is TensorDataset and len(data.tensors) == 2:
        return data.tensors
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    return paired(data[0], data[1], name) if is_pair and parts_of(data[0]) is not None else data
