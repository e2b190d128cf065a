"""From `fit`'s `data` and `validation` to a module's data set."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Dataset, Split, dataset_as_given, enough, surveyed
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Scaling
from fastdist._data.inputs import ArrayInputs
from fastdist._data.lazy import is_lazy
from fastdist._data.records import TensorInputs, parts_of, shape_of
from fastdist._data.targets import Classes, Targets, Values
from fastdist._fit.protocols import FitArguments
from fastdist._model.errors import SettingError
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.sequences import ExampleSequence, UnreadTargets, as_array, sample_of, x_and_y
from fastdist.torch._structures import main_output

_ALL_VALUES = 2**62


def read(
    call: FitArguments, data: Any, validation: Any, objective: Objective
) -> tuple[Dataset, NDArray[Any] | None]:
    """Return the data set, and the labels that were seen in it. A collective.

    The labels are None unless each example's y is one whole number.
    """
    with failing_together(call.group, DataError):
        data = _in_plain_form(data, "data", call)
        validation = None if validation is None else _in_plain_form(validation, "validation", call)
        if validation is not None and isinstance(data, tuple) != isinstance(validation, tuple):
            raise DataError(
                "Only one of data and validation is a pair of arrays. Give both in the same form."
            )
    if not isinstance(data, tuple):
        return _read_sequences(call, data, validation)
    found = _read_arrays(data, validation, objective, call.group)
    if isinstance(found.targets, Classes):
        labels = [found.targets.labels]
    else:
        labels = [split.targets for split in _splits(found)]
    if not all(y.ndim == 1 and y.dtype.kind in "iu" for y in labels):
        return found, None
    return found, np.concatenate([np.unique(y).astype(np.int64) for y in labels])


def _splits(data: Dataset) -> list[Split]:
    return [data.train] if data.test is None else [data.train, data.test]


def _in_plain_form(data: Any, name: str, call: FitArguments) -> Any:
    """Return a tuple (x, y) where the data is of arrays, which read quicker, or else a sequence."""
    if isinstance(data, DataLoader):
        raise DataError(f"{name} is a DataLoader, but fit makes the batches itself. Pass its dataset.")
    if isinstance(data, IterableDataset):
        raise DataError(f"{name} is an IterableDataset, but must have __len__ and __getitem__.")
    if isinstance(data, tuple | list):
        if not _is_pair(data, call):
            return list(data) if isinstance(data, tuple) else data
        if call.collate is None:
            return tuple(data)
        if len(data[0]) != len(data[1]):
            raise DataError(
                f"{name} has {len(data[0])} examples, but {len(data[1])} in its y. Make them equal."
            )
        return StackDataset(*data)
    if call.collate is None and type(data) is TensorDataset and len(data.tensors) == 2:
        return tuple(data.tensors)
    if call.collate is None and isinstance(data, Mapping):
        return x_and_y(data, name)
    if not is_lazy(data):
        raise DataError(
            f"{name} is a {type(data).__name__}, but must be a pair of arrays, (x, y), or a sequence of "
            "examples, such as a list or a Dataset."
        )
    return data


def _is_pair(data: tuple[Any, ...] | list[Any], call: FitArguments) -> bool:
    """Return whether the data is (x, y), and not a sequence of examples, which may also have two items."""
    if len(data) != 2 or all(isinstance(item, Mapping) and "labels" in item for item in data):
        return False
    if isinstance(data, tuple):
        return True
    return call.collate is None and not all(isinstance(item, tuple) and len(item) == 2 for item in data)


def _read_sequences(call: FitArguments, data: Any, validation: Any) -> tuple[Dataset, NDArray[Any] | None]:
    """Do as `read`, for sequences of examples, of which only a sample is read now."""
    with failing_together(call.group, DataError, SettingError):
        sequences = [ExampleSequence(data, "data", call.collate)]
        if validation is not None:
            sequences.append(ExampleSequence(validation, "validation", call.collate))
        enough(sequences[0].examples())
    samples = [sample_of(sequence, call.group) for sequence in sequences]

    train = _unread_split(sequences[0])
    test = None if validation is None else _unread_split(sequences[1])
    inputs = TensorInputs.of(train.examples, samples[0].scaling)
    targets = Values(sequences[0].y_shape, [])
    checksums = "".join(f"{sample.checksum:08x}" for sample in samples)
    are_labels = all(sequence.y_shape == () and sequence.y_dtype.kind in "iu" for sequence in sequences)
    labels = np.concatenate([sample.labels for sample in samples]) if are_labels else None
    return Dataset(train, test, inputs, targets, checksums), labels


def _unread_split(sequence: ExampleSequence) -> Split:
    y: Any = UnreadTargets(sequence, np.arange(len(sequence)))
    return Split(sequence.examples(), y)


def _read_arrays(data: tuple[Any, Any], validation: Any, objective: Objective, group: Group) -> Dataset:
    x, y = data
    if parts_of(x) is not None or (parts_of(y) is not None and not _is_flat(y)):
        with failing_together(group, DataError):
            train = _split_of(x, y, "data", None)
            enough(train.examples)
        targets = Values(shape_of(train.targets), [])
        checksums, survey = surveyed("x and y", [train], targets, group, _ALL_VALUES)
        inputs = TensorInputs.of(train.examples, Scaling(survey.low, survey.high))
        found = Dataset(train, None, inputs, targets, checksums)
    else:
        alike = validation if validation is not None and _shapes(validation) == _shapes(data) else None
        has_classes = objective.is_cross_entropy and _are_labels(y, objective)
        found = dataset_as_given(data, alike, has_classes, group)
        assert isinstance(found.inputs, ArrayInputs)
        found = replace(found, inputs=TensorInputs.of(found.train.examples, found.inputs.scaling))
    if validation is None or found.test is not None:
        return found
    with failing_together(group, DataError):
        test = _split_of(validation[0], validation[1], "validation", found.targets)
    checksums, _ = surveyed("validation", [test], found.targets, group, _ALL_VALUES)
    return replace(found, test=test, checksums=found.checksums + checksums)


def _is_flat(y: Any) -> bool:
    """Return whether y is a tuple of the examples' labels, and not of several arrays."""
    return isinstance(y, tuple) and all(np.ndim(item) == 0 for item in y)


def _shapes(pair: tuple[Any, Any]) -> list[tuple[int, ...]]:
    """Return the shapes of one example's x and y, as far as the arrays say."""
    return [tuple(getattr(part, "shape", ())[1:]) for part in pair]


def _split_of(x: Any, y: Any, name: str, targets: Targets | None) -> Split:
    """Return a split of x and y, which may have any shapes and structures."""
    if parts_of(x) is None:
        examples = Examples.as_given(x, f"{name}'s x")
    else:
        stored = as_array(x, f"{name}'s x")
        examples = Examples(f"{name}'s x", stored, shape_of(stored))
    if len(examples) == 0:
        raise DataError(f"{name} has no examples.")
    if isinstance(targets, Classes):
        return Split(examples, targets.encode(y, f"{name}'s y", examples))
    return Split(examples, targets_as_given(y, f"{name}'s y", examples))


def targets_as_given(y: Any, name: str, examples: Examples) -> NDArray[Any]:
    """Return an array, or records for a tuple or a dict of arrays, with a row for each example."""
    array = as_array(list(y) if _is_flat(y) else y, name)
    if array.shape[:1] != (len(examples),):
        raise DataError(
            f"{name} has shape {array.shape}, but {examples.name} has {len(examples)} examples. Their "
            "lengths must be equal."
        )
    return array


def _are_labels(y: Any, objective: Objective) -> bool:
    """Return whether each example has one label, and the loss ignores none of them."""
    if torch.is_tensor(y):
        y = y.cpu()
    y = np.asarray(y, object if isinstance(y, list) else None)
    return y.ndim == 1 and not (y.dtype.kind in "iO" and (y == objective.ignored_label).any())


def with_classes(
    call: FitArguments, data: Dataset, labels: NDArray[Any] | None, outputs: Any, objective: Objective
) -> Dataset:
    """Return the data set with a class for each of the module's outputs, if it is a classifier. A collective.

    As in torch, a label is the index of an output, and some indices may never occur. `labels` is the second
    result of `read`, and `outputs` are the module's for a few examples.
    """
    shape = main_output(outputs).shape[1:]
    if not objective.is_cross_entropy or labels is None or len(shape) != 1:
        return data
    known = data.targets
    labels = labels[labels != objective.ignored_label]
    low, high = labels.min(initial=0), labels.max(initial=0)
    if low < 0 or high >= shape[0]:
        if isinstance(known, Classes):
            return data
        raise DataError(
            f"The labels run from {low} to {high}, but with {shape[0]} outputs must be from 0 to "
            f"{shape[0] - 1}. Change them, or the network's last layer."
        )
    if shape[0] < 2:
        raise DataError("The network has one output, so its cross entropy is always 0. Give each class one.")

    def numbered(split: Split) -> Split:
        y: Any = known.decode(split.targets) if isinstance(known, Classes) else split.targets
        if not isinstance(y, UnreadTargets):
            return replace(split, targets=y.astype(np.int64))
        if split is data.train and (call.settings.stops_itself or isinstance(call.weights, str)):
            return replace(split, targets=y.read_together(call.group).astype(np.int64))  # both go by class
        return split

    train = numbered(data.train)
    test = None if data.test is None else numbered(data.test)
    return replace(data, train=train, test=test, targets=Classes(np.arange(shape[0])))
