"""Tables that Python holds: DataFrames, dicts of columns, structured arrays and lists of dicts."""

import datetime
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.examples import require_unmasked
from fastdist._data.readers.arrow import ArrowColumn
from fastdist._data.readers.table import Cells, Column, Table, require_few_columns, text_of


class ArrayColumn(Column):
    """A column that a NumPy array holds."""

    def __init__(self, array: NDArray[Any]) -> None:
        types = set(map(type, array)) if array.dtype.kind == "O" else {array.dtype.type}
        has_text = any(issubclass(kind, str) for kind in types)
        self._array = self._numbers = array
        if any(issubclass(kind, datetime.timedelta) for kind in types) and not has_text:
            array = np.array([value if text_of(value) else None for value in array], "timedelta64[us]")
        if array.dtype.kind == "m":
            self.kind = "number"
            self.tick = float(np.ones((), array.dtype) / np.timedelta64(1, "s"))
            self._numbers = np.where(np.isnat(array), np.nan, array.astype(np.int64))
        elif types & {bool, np.bool_} and not has_text:
            self.kind = "boolean"
        elif any(issubclass(kind, int | float | np.number) for kind in types) and not has_text:
            self.kind = "number"

    def cells(self, start: int = 0, stop: int | None = None) -> Cells:
        array = self._array[start : self.rows if stop is None else stop]
        if array.dtype.kind == "M":  # as objects, nanoseconds would be integers
            return Cells.of(np.where(np.isnat(array), "", np.datetime_as_string(array)).tolist())
        try:
            return Cells.of(array.tolist())
        except TypeError:  # lists and dicts have no hash
            return Cells.of(map(text_of, array))

    def plain_numbers(self, mark: str | None, absent: Collection[str]) -> NDArray[np.float64] | None:
        return self._numbers[: self.rows].astype(np.float64) if self._numbers.dtype.kind in "iuf" else None


def holds_columns(x: Any) -> bool:
    """Return whether `x` is a table of a kind that `read_frame` takes."""
    return bool(_field_names(x)) or isinstance(x, Mapping) or hasattr(x, "columns") or _is_records(x)


def read_frame(x: Any, name: str) -> Table:
    if _is_records(x):
        all_keys = dict.fromkeys(key for row in x for key in row)
        x = {key: [row.get(key) for row in x] for key in all_keys}
    if not holds_columns(x):
        raise DataError(
            f"{name} is a {type(x).__name__}, but the model takes a table: a file's path, a DataFrame, a "
            "dict of columns or a list of dicts."
        )
    keys = list(_field_names(x) or getattr(x, "columns", x))
    require_few_columns(len(keys), name)
    twice = [key for key, count in Counter(keys).items() if count > 1]
    if twice:
        raise DataError(f"{name} has several columns {twice[0]!r}. Rename one.")
    return table_of(name, [str(key) for key in keys], [x[key] for key in keys])


def table_of(name: str, headers: list[str], contents: Sequence[Any]) -> Table:
    """Make a table of sequences, one for each column."""
    for header, content in zip(headers, contents, strict=True):
        if isinstance(content, np.ndarray):
            require_unmasked(content, f"the column {header!r} of {name}")
    arrays = [content if _is_arrow(content) else _as_array(content) for content in contents]
    shapes = sorted({(len(array),) if _is_arrow(array) else array.shape for array in arrays})
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise DataError(f"{name} has columns of the shapes {shapes}. Give all one length.")
    columns: list[Column] = [
        ArrowColumn(array) if _is_arrow(array) else ArrayColumn(array) for array in arrays
    ]
    return Table(name, headers, columns, shapes[0][0])


def _is_arrow(content: Any) -> bool:
    return type(content).__module__.startswith("pyarrow")


def _field_names(x: Any) -> Any:
    return getattr(getattr(x, "dtype", None), "names", None) or getattr(x, "column_names", None)


def _is_records(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(isinstance(row, Mapping) for row in x)


def _as_array(content: Any) -> NDArray[Any]:
    # NumPy would pad every string of a list to the longest, and turn a NaN among them into a word.
    if isinstance(content, list | tuple) and any(isinstance(value, str) for value in content):
        return np.array(content, object)
    return np.atleast_1d(content)
