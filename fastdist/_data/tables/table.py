"""A table as columns of cells, whatever it came from."""

import functools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastdist import _migrations
from fastdist._data.errors import DataError
from fastdist._wording import listed

# What programs write for a missing value, into a file that has no nulls.
MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "?", "<NA>")
PADDING = " \t\xa0"


@dataclass(frozen=True)
class Cells:
    """A column's distinct texts, where "" is an empty cell, and each row's place among them."""

    texts: list[str]
    codes: NDArray[np.intp]

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Cells":
        places: dict[Any, int] = {}
        codes = np.fromiter((places.setdefault(value, len(places)) for value in values), np.intp, len(values))
        return cls(list(places), codes).respelled(text_of)

    def respelled(self, spelling: Callable[[Any], str]) -> "Cells":
        """Change each text, and merge those that become equal."""
        places: dict[str, int] = {}
        merged = np.array([places.setdefault(spelling(text), len(places)) for text in self.texts], np.intp)
        return Cells(list(places), merged[self.codes])

    def counts(self, rows: NDArray[np.int64] | slice = slice(None)) -> NDArray[np.intp]:
        return np.bincount(self.codes[rows], minlength=len(self.texts))

    def by_row(self) -> NDArray[np.object_]:
        """Each row's text. The rows share the strings, so a long one costs no more than a short one."""
        return np.array(self.texts, object)[self.codes]


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    place: int
    kind: Literal["number", "boolean", "text"]  # as stored; all of a CSV is text
    cells: Callable[[], Cells]
    plain_numbers: Callable[[], NDArray[np.float64] | None]  # quick, but None if any cell needs a closer look


@dataclass
class Table:
    name: str
    rows: int
    headers: list[str]
    columns: list[Column]
    decimal: str | None = None  # the mark that the user named, or that the first rows show
    decimal_is_given: bool = False
    # Only for a file without nulls: which of a column's cells are one of MISSING, and not in quotes.
    bare_missing: Callable[[Column], NDArray[np.bool_]] | None = None
    advice: str = ""  # for one who does not find a column
    notes: list[str] = field(default_factory=list)

    def column(self, name: str, purpose: str) -> Column:
        """Find a column. Padding does not count, nor letter case unless it tells two columns apart."""
        name = normalised(name)
        alike = self._by_name.get(name.casefold(), [])
        found = [column for column in alike if column.name == name] or alike
        if len(found) == 1:
            return found[0]
        problem = "several columns" if found else "no column"
        raise DataError(f"{self.name} has {problem} {name!r} {purpose}. {self.contents()}")

    def contents(self) -> str:
        return f"Its columns are {listed((repr(c.name[:60]) for c in self.columns), 40)}.{self.advice}"

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        found = defaultdict(list)
        for column in self.columns:
            found[column.name.casefold()].append(column)
        for name, column in zip(_migrations.former_column_names(self.headers), self.columns, strict=True):
            found.setdefault(name.casefold(), [column])
        return found


def column_names(headers: Sequence[str], table: str) -> list[str]:
    """Give each column a name of its own: `column3` for an empty header, and `a_1` for a second `a`."""
    spellings: dict[str, str] = {}
    for header in (header.strip(PADDING) for header in headers):
        if spellings.setdefault(name := normalised(header), header) != header:
            raise DataError(
                f"{table} has two columns {name!r}, whose accents are only encoded differently. Rename one."
            )
    names, taken, repeats = [], set(spellings), Counter[str]()
    for place, header in enumerate(map(normalised, headers)):
        name = base = header or f"column{place:0{len(str(len(headers) - 1))}}"
        while name in taken and (repeats[base] or not header):
            name = f"{base}_{max(1, repeats[base])}"
            repeats[base] += name in taken
        repeats[base] += 1
        taken.add(name)
        names.append(name)
    return names


def table_in_memory(x: Any, name: str) -> Table:
    """Take columns by name, as in a dict, a DataFrame or a structured array; or a list of dicts."""
    if _is_records(x):
        x = {key: [row.get(key) for row in x] for key in dict.fromkeys(key for row in x for key in row)}
    if not holds_columns(x):
        raise DataError(
            f"{name} is a {type(x).__name__}, but the model takes a table: a file's path, a DataFrame, a "
            "dict of columns or a list of dicts."
        )
    keys = list(_field_names(x) or getattr(x, "columns", x))
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise DataError(f"{name} has several columns {twice[0]!r}. Rename one.")
    return table_of(name, [str(key) for key in keys], [x[key] for key in keys])


def table_of(name: str, headers: list[str], contents: Sequence[Any]) -> Table:
    arrays = [_as_array(content) for content in contents]
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise DataError(f"{name} has columns of the shapes {shapes}. Give all one length.")
    columns = list(map(_column_of, column_names(headers, name), range(len(arrays)), arrays))
    return Table(name, shapes[0][0], list(map(normalised, headers)), columns)


def holds_columns(x: Any) -> bool:
    return bool(_field_names(x)) or isinstance(x, Mapping) or hasattr(x, "columns") or _is_records(x)


def _field_names(x: Any) -> Any:
    return getattr(getattr(x, "dtype", None), "names", None) or getattr(x, "column_names", None)


def _is_records(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(isinstance(row, Mapping) for row in x)


def _as_array(content: Any) -> NDArray[Any]:
    """NumPy would pad every string of a list to the longest, and turn a NaN among them into a word."""
    if isinstance(content, list | tuple) and any(isinstance(value, str) for value in content):
        return np.array(content, object)
    return np.atleast_1d(content)


def _column_of(name: str, place: int, array: NDArray[Any]) -> Column:
    def cells() -> Cells:
        if array.dtype.kind == "M":  # as objects, nanoseconds would be integers
            return Cells.of(np.where(np.isnat(array), "", np.datetime_as_string(array)).tolist())
        try:
            return Cells.of(array.tolist())
        except TypeError:  # lists and dicts have no hash
            return Cells.of([text_of(value) for value in array])

    if array.dtype.kind in "iuf":
        return Column(name, place, "number", cells, lambda: array.astype(np.float64))
    types = set(map(type, array)) if array.dtype.kind == "O" else {array.dtype.type}
    if types & {bool, np.bool_} and str not in types:
        return Column(name, place, "boolean", cells, lambda: None)
    is_numbers = any(issubclass(kind, int | float | np.number) for kind in types) and str not in types
    return Column(name, place, "number" if is_numbers else "text", cells, lambda: None)


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip(PADDING))


def text_of(value: Any) -> str:
    """Return a cell's text, which is the same from every kind of table, and empty for a null."""
    if isinstance(value, str):
        return normalised(value)
    if isinstance(value, float | np.floating):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' own
        return ""
    return normalised(value.decode("latin-1") if isinstance(value, bytes) else str(value))
