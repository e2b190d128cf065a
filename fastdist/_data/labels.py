"""Labels in the user's terms, and the class numbers that stand for them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError

_BLOCK_VALUES = 1 << 20


def as_labels(array: NDArray[Any], name: str, examples: int) -> NDArray[Any]:
    """One label per example, from a vector, a column, a row or one-hot rows."""
    if array.dtype.kind not in "biufSU":
        raise DataError(f"{name} has dtype {array.dtype}; labels must be whole numbers or strings.")
    if array.ndim and array.size == examples == max(array.shape):
        array = array.reshape(-1)
    if array.shape[:1] != (examples,):
        raise DataError(
            f"{name} has shape {array.shape}, but x{name[1:]} has {examples} examples. "
            "Their lengths must be equal."
        )
    if array.ndim > 1:
        return _from_one_hot(array, name)
    if array.dtype.kind == "f":
        bad = np.flatnonzero(~np.isfinite(array) | (array != np.floor(array)))
        if bad.size:
            value = "NaN" if np.isnan(array[bad[0]]) else array[bad[0]]
            raise DataError(f"{name}[{bad[0]}] is {value}; labels must be whole numbers or strings.")
        if array.dtype.itemsize > 8:
            return array.astype(np.float64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _from_one_hot(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.ndim > 2 or array.dtype.kind in "SU" or not array.size:
        raise DataError(f"{name} has shape {array.shape}; give one label, or one one-hot row, per example.")
    labels = np.empty(len(array), np.int64)
    step = max(1, _BLOCK_VALUES // array.shape[1])
    for start in range(0, len(array), step):
        block = array[start : start + step]
        bad = np.flatnonzero(((block == 1).sum(axis=1) != 1) | ((block != 0).sum(axis=1) != 1))
        if bad.size:
            raise DataError(
                f"{name} has shape {array.shape}, but row {start + bad[0]} is not one-hot: "
                f"{np.array2string(block[bad[0]], threshold=12)}. Each example needs exactly one class."
            )
        labels[start : start + step] = block.argmax(axis=1)
    return labels


def classes_of(labels: NDArray[Any]) -> NDArray[Any]:
    """The distinct labels, in order. Digits in strings count by value: "9" comes before "10"."""
    ordered = np.sort(labels)
    classes = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if len(classes) < 2:
        raise DataError(f"every label in y_train is {classes[0].item()!r}; training needs two classes.")
    if classes.dtype.kind in "SU":
        classes = np.array(sorted(classes.tolist(), key=_natural_order), classes.dtype)
    return classes


def _natural_order(label: str | bytes) -> str:
    text = label.decode("latin-1") if isinstance(label, bytes) else label
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def class_numbers(labels: NDArray[Any], classes: NDArray[Any], name: str) -> NDArray[np.int64]:
    """Each label's position in `classes`."""
    kinds = {array.dtype.kind if array.dtype.kind in "SU" else "number" for array in (labels, classes)}
    if len(kinds) > 1:
        raise DataError(f"{name} holds {labels.dtype}, but y_train {classes.dtype}. Use one kind of label.")
    order = np.argsort(classes)
    numbers = order[np.searchsorted(classes[order], labels).clip(max=len(classes) - 1)]
    unknown = np.flatnonzero(classes[numbers] != labels)
    if unknown.size:
        raise DataError(
            f"{name}[{unknown[0]}] is the label {labels[unknown[0]].item()!r}, which y_train never has "
            f"(its classes are {np.array2string(classes, threshold=12)}). Correct it, or remove the example."
        )
    return numbers
