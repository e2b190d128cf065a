"""What a network is to predict: labels in the user's terms, or values in the user's units."""

import re
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import ALONE
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, host_array, require_shape
from fastdist._data.moments import distinct_among, mean_and_deviation, require_moments
from fastdist._util.from_json import require, typed
from fastdist._util.wording import counted, listed, setting

MOST_CLASSES = 100_000  # in data that is read from a file or a table
_BLOCK_VALUES = 1 << 20
_LONGEST_PADDED = 100  # an array of strings gives each the room of the longest
# The type of the labels in JSON, by their dtype's kind.
_LABELS = {"b": list[bool], "i": list[int], "u": list[int], "f": list[float]}
_TEXT_TYPES = {"S": bytes, "U": str, "O": str}
_REGRESSION = " For values, use --task regression, or in Python loss=nn.mean_squared_error."


@dataclass(frozen=True)
class Classes:
    """The targets of a classification. A class's number is the place of its label in `labels`."""

    labels: NDArray[Any]  # Python's own strings, if one is long
    name: str = "label"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (len(self.labels),)

    @property
    def summary(self) -> str:
        return f"{len(self.labels):,} classes"

    def as_json(self) -> dict[str, Any]:
        labels = self.texts() if self.labels.dtype.kind == "S" else self.labels.tolist()
        return {"kind": "classes", "name": self.name, "labels": labels, "dtype": self.labels.dtype.str}

    def texts(self) -> list[str]:
        """Return the labels as text. Bytes are decoded as Latin-1, which has a character for each."""
        return [c.decode("latin-1") if isinstance(c, bytes) else str(c) for c in self.labels.tolist()]

    def encode(self, y: Any, name: str, examples: Examples) -> NDArray[np.int64]:
        return self.numbers(as_labels(y, name, examples, fractions=True), name)

    def decode(self, numbers: NDArray[np.int64]) -> NDArray[Any]:
        return self.labels[numbers]

    def numbers(self, labels: NDArray[Any], name: str) -> NDArray[np.int64]:
        """Return each label's class number. Refuse a label that training never had."""
        classes = self.labels
        if _TEXT_TYPES.get(labels.dtype.kind) is not _TEXT_TYPES.get(classes.dtype.kind):
            kinds = ["text" if array.dtype.kind == "O" else array.dtype for array in (labels, classes)]
            raise DataError(f"{name} holds {kinds[0]}, but training had {kinds[1]}. Use one kind of label.")
        if classes.dtype.kind in "SUO":
            places = {label: place for place, label in enumerate(classes.tolist())}
            numbers = np.fromiter((places.get(label, -1) for label in labels), np.int64, len(labels))
        else:
            order = np.argsort(classes)
            numbers = order[np.searchsorted(classes[order], labels).clip(max=len(classes) - 1)]
            numbers[classes[numbers] != labels] = -1
        unknown = np.flatnonzero(numbers < 0)
        if unknown.size:
            raise self.unknown_label(f"{name}[{unknown[0]}]", labels[unknown[:1]].item())
        return numbers

    def unknown_label(self, where: str, label: Any) -> DataError:
        return DataError(
            f"{where} is the label {label!r}, which training never has (its classes are "
            f"{listed(map(repr, self.labels.tolist()), 12)}). Correct it, or remove the example."
        )


@dataclass(frozen=True)
class Values:
    """The targets of a regression.

    With `means`, the network learns them standardised. Without, they reach the loss as they are.
    """

    shape: tuple[int, ...]  # of one example's
    names: list[str]
    means: list[float] | None = None
    deviations: list[float] | None = None

    @classmethod
    def learned(cls, values: NDArray[Any], names: list[str]) -> "Values":
        columns = values.reshape(len(values), -1).astype(np.float64)
        with np.errstate(all="ignore"):
            means, deviations = mean_and_deviation(columns)
        bad = np.flatnonzero(~np.isfinite(deviations) | (np.ptp(columns, axis=0) == 0))
        if bad.size:
            raise DataError(
                f"the target {names[bad[0]]} is constant, or beyond float64's range. It cannot be learned."
            )
        return cls(values.shape[1:], names, means.tolist(), deviations.tolist())

    @property
    def output_shape(self) -> tuple[int, ...] | None:
        return None if self.means is None else (len(self.means),)

    @property
    def summary(self) -> str:
        if self.means is None:
            return f"targets of shape {self.shape}"
        return counted(len(self.means), "value")

    def as_json(self) -> dict[str, Any]:
        return {"kind": "values", **asdict(self)}

    def encode(self, y: Any, name: str, examples: Examples) -> NDArray[Any]:
        values = as_values(y, name, examples)
        if values.shape[1:] != self.shape and (self.means is None or values[:1].size != len(self.means)):
            raise DataError(
                f"{name} has shape {values.shape}, but training had targets of shape {self.shape}."
            )
        return self.standardised(values)

    def standardised(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.means is None:
            return values
        return (values.reshape(len(values), len(self.means)) - np.array(self.means)) / self.deviations

    def in_units(self, columns: NDArray[Any]) -> NDArray[Any]:
        return columns if self.means is None else columns * np.array(self.deviations) + self.means

    def decode(self, outputs: NDArray[Any]) -> NDArray[Any]:
        return outputs if self.means is None else self.in_units(outputs).reshape(len(outputs), *self.shape)


Targets: TypeAlias = Classes | Values


def targets_from_json(fields: dict[str, Any]) -> Targets:
    """Raise a ValueError unless the fields fit together."""
    require(fields.get("kind") in ("classes", "values"), "targets is neither of classes nor of values")
    if fields["kind"] == "classes":
        return Classes(_labels_from_json(fields), typed(str, fields.get("name"), "targets.name"))
    values: Values = typed(Values, fields, "targets")
    require_shape(values.shape, "targets.shape")
    require_moments(values.means, values.deviations, values.shape, "targets")
    require(len(values.names) == len(values.means or ()), "targets needs a name for each mean")
    return values


def _labels_from_json(fields: dict[str, Any]) -> NDArray[Any]:
    code = typed(str, fields.get("dtype"), "targets.dtype")
    known = re.fullmatch(r"[<>|](b1|[iu][1248]|f[248]|O|[SU]\d{1,5})", code)
    require(
        known, f"targets.dtype is {code[:60]!r}, but labels are numbers or texts of under 100,000 characters"
    )
    dtype = np.dtype(code)
    labels = typed(_LABELS.get(dtype.kind, list[str]), fields.get("labels"), "targets.labels")
    require(len(labels) > 1, "targets has fewer than two labels")
    if dtype.kind in "UO":
        array = _text_array(labels, dtype)
    elif dtype.kind == "S":
        require(
            0 < len(labels) * dtype.itemsize <= 1 << 28, "targets has labels of bytes that take over 256 MiB"
        )
        array = np.array([label.encode("latin-1") for label in labels], dtype)
    else:
        with np.errstate(all="ignore"):
            array = np.array(labels, dtype)
    require(len(set(array.tolist())) == len(labels), "targets has a label twice")
    return array


def _text_array(texts: list[str], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return text labels as an array of `dtype`, unless every prediction would then take much room."""
    if dtype.kind == "U" and dtype.itemsize <= 4 * _LONGEST_PADDED:
        return np.array(texts, dtype)
    fits = all(len(text) <= _LONGEST_PADDED and text[-1:] != "\0" for text in texts)  # NumPy pads with nulls
    return np.array(texts, str if fits else object)


def as_values(y: Any, name: str, examples: Examples) -> NDArray[Any]:
    """Return a regression's targets as an array, with a finite value or row for each example."""
    array = host_array(y, name)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} has dtype {array.dtype}; targets that are no classes must be real numbers.")
    _require_one_each(array, name, examples)
    Examples.as_given(array, name).survey(ALONE)  # refuses NaN and infinity
    return array


def _require_one_each(array: NDArray[Any], name: str, examples: Examples) -> None:
    if array.shape[:1] != (len(examples),):
        raise DataError(
            f"{name} has shape {array.shape}, but {examples.name} has {len(examples)} examples. "
            "Their lengths must be equal."
        )


def as_labels(y: Any, name: str, examples: Examples, *, fractions: bool = False) -> NDArray[Any]:
    """Return one label for each example, from a vector, a column, a row or one-hot rows."""
    is_list = isinstance(y, list | tuple) and len(y) > 0 and all(isinstance(label, str) for label in y)
    array = np.array(y, object) if is_list else host_array(y, name)
    if array.dtype.kind in "OT" and all(isinstance(label, str) for label in array.flat):  # as in pandas
        array = array.astype(object, copy=False)
    elif array.dtype.kind not in "biufSU":
        raise DataError(f"{name} has dtype {array.dtype}; labels must be whole numbers or strings.")
    if array.ndim and array.size == len(examples) == max(array.shape):
        array = array.reshape(-1)
    _require_one_each(array, name, examples)
    if array.ndim > 1:
        return _from_one_hot(array, name)
    if array.dtype.kind == "f":
        is_bad = ~np.isfinite(array)
        if not fractions:
            is_bad |= array != np.floor(array)
        bad = np.flatnonzero(is_bad)
        if bad.size:
            is_nan = np.isnan(array[bad[0]])
            value = "NaN" if is_nan else array[bad[0]]
            hint = "" if is_nan else _REGRESSION
            raise DataError(f"{name}[{bad[0]}] is {value}; labels must be whole numbers or strings.{hint}")
        if array.dtype.itemsize > 8:
            return array.astype(np.float64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _from_one_hot(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.ndim > 2 or array.dtype.kind in "SUO" or not array.size:
        raise DataError(f"{name} has shape {array.shape}; give one label, or one one-hot row, per example.")
    labels = np.empty(len(array), np.int64)
    step = max(1, _BLOCK_VALUES // array.shape[1])
    for start in range(0, len(array), step):
        block = array[start : start + step]
        ones = (block == 1).sum(axis=1)
        non_zeros = (block != 0).sum(axis=1)
        bad = np.flatnonzero((ones != 1) | (non_zeros != 1))
        if bad.size:
            raise DataError(
                f"{name} has shape {array.shape}, but row {start + bad[0]} is not one-hot: "
                f"{np.array2string(block[bad[0]], threshold=12)}. "
                f"Each example needs exactly one class.{_REGRESSION}"
            )
        labels[start : start + step] = block.argmax(axis=1)
    return labels


def classes_of(labels: NDArray[Any], name: str, *, limited: bool = False) -> NDArray[Any]:
    """Return the distinct labels, in order. Digits in strings count by value: "9" comes before "10"."""
    is_text = labels.dtype.kind in "SUO"
    classes: Any = set(labels.tolist()) if is_text else distinct_among(np.sort(labels))
    if len(classes) < 2:
        raise DataError(f"every label in {name} is {labels[:1].item()!r}; training needs two classes.")
    if limited and len(classes) > MOST_CLASSES:
        raise DataError(
            f"{name} has {len(classes):,} classes, and the most is {MOST_CLASSES:,}. If they are "
            f"measurements, pass {setting('task', 'regression')}."
        )
    if not is_text:
        return classes
    texts = sorted(sorted(classes), key=_natural_order)
    return np.array(texts, labels.dtype) if labels.dtype.kind == "S" else _text_array(texts, labels.dtype)


def _natural_order(label: str | bytes) -> str:
    text = label.decode("latin-1") if isinstance(label, bytes) else label
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)
