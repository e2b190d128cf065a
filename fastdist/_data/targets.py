"""What a network is to predict: labels in the user's terms, or values in the user's units."""

import re
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import ALONE
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, host_array, require_shape
from fastdist._data.moments import mean_and_deviation, require_moments
from fastdist._util.from_json import require, typed
from fastdist._util.wording import listed, setting

MOST_CLASSES = 100_000  # in data that is read from a file or a table
_BLOCK_VALUES = 1 << 20
_LONGEST_PADDED = 100  # an array of strings gives each the room of the longest
_LABELS = {
    "b": list[bool],
    "i": list[int],
    "u": list[int],
    "f": list[float],
}  # in JSON, by their dtype's kind
FEW_NUMBERS = 20  # so many different whole numbers are classes
_MOST_CODES = 100  # in a table, more whole numbers with gaps are measurements
_REGRESSION = " For values, use --task regression, or in Python loss=nn.mean_squared_error."


@dataclass(frozen=True)
class Classes:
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
        """Latin-1 gives every byte a character of its own."""
        return [c.decode("latin-1") if isinstance(c, bytes) else str(c) for c in self.labels.tolist()]

    def encode(self, y: Any, name: str, examples: Examples) -> NDArray[np.int64]:
        return self.numbers(as_labels(y, name, examples, fractions=True), name)

    def decode(self, numbers: NDArray[np.int64]) -> NDArray[Any]:
        return self.labels[numbers]

    def numbers(self, labels: NDArray[Any], name: str) -> NDArray[np.int64]:
        classes = self.labels
        if len({{"S": bytes, "U": str, "O": str}.get(array.dtype.kind) for array in (labels, classes)}) > 1:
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
    """With `means`, the network learns them standardised. Without, they reach the loss as they are."""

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
        return (
            f"targets of shape {self.shape}"
            if self.means is None
            else f"{len(self.means):,} value{'s' * (len(self.means) > 1)}"
        )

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
    """Keep the labels' dtype, unless every prediction would then take the room of a long text."""
    if dtype.kind == "U" and dtype.itemsize <= 4 * _LONGEST_PADDED:
        return np.array(texts, dtype)
    fits = all(len(text) <= _LONGEST_PADDED and text[-1:] != "\0" for text in texts)  # NumPy pads with nulls
    return np.array(texts, str if fits else object)


def are_measurements(y: NDArray[Any], name: str) -> bool:
    """Whether an array's targets are values. Those that are not must be labels. If both may be, ask."""
    if y.dtype.kind not in "iuf" or y.ndim not in (1, 2) or y.size == 0:
        return False
    some = y[:: max(1, y.size // _BLOCK_VALUES)]
    is_one_each = y.size == max(y.shape)
    if y.dtype.kind == "f" and (np.floor(some) < some).any():
        with np.errstate(all="ignore"):
            are_soft_labels = (
                not is_one_each and (some >= 0).all() and np.allclose(some.sum(axis=1), 1, 0, 1e-2)
            )
        return not are_soft_labels and len(np.unique(some)) > min(FEW_NUMBERS, len(y) / 2)
    if not is_one_each:
        return len(np.unique(some)) > FEW_NUMBERS  # which one-hot rows have not
    ordered = np.sort(y, axis=None)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return bool(np.isfinite(distinct).all()) and not whole_numbers_are_classes(distinct, y.size, name)


def whole_numbers_are_classes(
    distinct: NDArray[Any], examples: int, name: str, in_table: bool = False
) -> bool:
    """Decide by their distinct values, in order. If they may be classes or measurements, ask."""
    if len(distinct) <= FEW_NUMBERS:
        return True
    low, high = int(distinct[0]), int(distinct[-1])
    count_without_gaps = low in (0, 1) and high - low + 1 == len(distinct)
    if count_without_gaps and not in_table:
        return True
    if examples < 10 * len(distinct) or (in_table and not count_without_gaps and len(distinct) > _MOST_CODES):
        return False
    raise DataError(
        f"{name} has {len(distinct):,} whole numbers from {low} to {high}. Pass "
        f"{setting('task', 'classification')} if they are codes for classes, or "
        f"{setting('task', 'regression')} if they are measurements."
    )


def require_repeats(classes: Classes, examples: int, name: str) -> None:
    """Ask about labels of which none occurs twice."""
    if len(classes.labels) == examples > 4:
        are_numbers = classes.labels.dtype.kind in "iuf"
        other = f"{setting('task', 'regression')} if they are measurements" if are_numbers else ""
        raise DataError(
            f"the labels of {name} are all different, like identifiers, so none can be learned. Pass "
            f"{other or 'another target'}, or {setting('task', 'classification')} to train all the same."
        )


def as_values(y: Any, name: str, examples: Examples) -> NDArray[Any]:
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
    """One label per example, from a vector, a column, a row or one-hot rows."""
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
        bad = np.flatnonzero(~np.isfinite(array) | ((array != np.floor(array)) & (not fractions)))
        if bad.size:
            value, hint = ("NaN", "") if np.isnan(array[bad[0]]) else (array[bad[0]], _REGRESSION)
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
        bad = np.flatnonzero(((block == 1).sum(axis=1) != 1) | ((block != 0).sum(axis=1) != 1))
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
    classes: Any = set(labels.tolist()) if is_text else np.sort(labels)
    classes = classes if is_text else classes[np.append(True, classes[1:] != classes[:-1])]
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
