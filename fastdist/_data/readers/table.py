"""A table as columns of cells, whatever it came from."""

import abc
import functools
import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._util.wording import listed

# What programs write for a missing value, into a file that has no nulls.
MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "?", "<NA>")
PADDING = " \t\xa0"
MOST_COLUMNS = 100_000
SAMPLED_ROWS = 100


@dataclass(frozen=True)
class Cells:
    """A column's distinct texts, where "" is an empty cell, and each row's place among them."""

    texts: list[str]
    codes: NDArray[np.intp]

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Cells":
        places: dict[Any, int] = defaultdict(itertools.count().__next__)
        codes = np.fromiter(map(places.__getitem__, values), np.intp)
        return cls(list(places), codes).respelled(text_of)

    def respelled(self, spelling: Callable[[Any], str]) -> "Cells":
        """Change each text, and merge those that become equal."""
        places: dict[str, int] = {}
        merged = np.array([places.setdefault(spelling(text), len(places)) for text in self.texts], np.intp)
        return Cells(list(places), self.codes if len(places) == len(merged) else merged[self.codes])

    def counts(self, rows: NDArray[np.int64] | slice = slice(None)) -> NDArray[np.intp]:
        """Count the rows of each text."""
        return np.bincount(self.codes[rows], minlength=len(self.texts))

    def by_row(self) -> NDArray[np.object_]:
        """Return each row's text. The rows share the strings, so a long one costs no more than a short."""
        return np.array(self.texts, object)[self.codes]

    def first(self, chosen: NDArray[np.bool_]) -> tuple[int, str]:
        """Return the first row that has one of the chosen texts, counted from 1, and the text's start."""
        row = int(chosen[self.codes].argmax())
        return row + 1, self.texts[self.codes[row]][:60]


class Column(abc.ABC):
    """One column as its reader holds it. The table gives it its name, its place and its length."""

    name: str
    place: int
    rows: int
    kind: Literal["number", "boolean", "text"] = "text"  # as stored; all of a CSV is text
    tick: float | None = None  # of durations: the seconds that the stored number 1 stands for

    @abc.abstractmethod
    def cells(self, start: int = 0, stop: int | None = None) -> Cells:
        """Return the texts of these rows, which by default are all."""

    @abc.abstractmethod
    def plain_numbers(self, mark: str | None, absent: Collection[str]) -> NDArray[np.float64] | None:
        """Return the numbers quickly, with NaN for the `absent` texts; or None if a cell needs a closer look.

        Text may have no other `mark` among its digits than this decimal one.
        """

    @functools.cached_property
    def sample(self) -> list[str]:
        """The distinct texts of the first rows."""
        return self.cells(0, min(self.rows, SAMPLED_ROWS)).texts


@dataclass
class Table:
    """Named columns of one length."""

    name: str
    headers: list[str]
    columns: list[Column]
    rows: int
    separator: str | None = None  # of a text file, which alone has no nulls
    has_guessed_header: bool = (
        False  # the first line was taken for the header, though the user did not say so
    )
    advice: str = ""  # added to the error about a column that is not found
    notes: list[str] = field(default_factory=list)
    layout: dict[str, Any] = field(default_factory=dict)  # the options that would read it so with no guess

    def __post_init__(self) -> None:
        require_few_columns(len(self.columns), self.name)
        for place, name in enumerate(_column_names(self.headers, self.name)):
            column = self.columns[place]
            column.name, column.place, column.rows = name, place, self.rows
        self.headers = [normalised(header) for header in self.headers]

    def drop_last_row(self) -> None:
        self.rows -= 1
        for column in self.columns:
            column.rows = self.rows
            vars(column).pop("sample", None)

    def close(self) -> None:
        """Free the cells. The columns cannot be used afterwards."""
        for column in self.columns:
            vars(column).clear()

    def find(self, name: str) -> list[Column]:
        """Return the columns of that name. Letter case counts only if it tells two apart."""
        name = normalised(name)
        alike = self._by_name.get(name.casefold(), [])
        return [column for column in alike if column.name == name] or alike

    def column(self, name: str, purpose: str) -> Column:
        """Return the one column of that name."""
        found = self.find(name)
        if len(found) == 1:
            return found[0]
        problem = "several columns" if found else "no column"
        raise DataError(f"{self.name} has {problem} {normalised(name)!r} {purpose}. {self.contents()}")

    def contents(self) -> str:
        return f"Its columns are {listed((repr(c.name[:60]) for c in self.columns), 40)}.{self.advice}"

    def subject(self, column: Column) -> str:
        """Return what a message calls the column."""
        return f"the column {column.name!r} of {self.name}"

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        found = defaultdict(list)
        for column in self.columns:
            found[column.name.casefold()].append(column)
        # A header that is repeated in another letter case also answers to its number: `t` after `T` is `t_1`.
        repeats = Counter[str]()
        for header, column in zip(map(str.casefold, self.headers), self.columns, strict=True):
            if repeats[header]:
                found.setdefault(f"{header}_{repeats[header]}", [column])
            repeats[header] += 1
        return found


def require_few_columns(count: int, table: str) -> None:
    if count > MOST_COLUMNS:
        raise DataError(
            f"{table} has {count:,} columns, and the most is {MOST_COLUMNS:,}. Save so many numbers as "
            "x_train and y_train in an .npz."
        )


def _column_names(headers: Sequence[str], table: str) -> list[str]:
    """Give each column a name of its own: `column3` for an empty header, and `a_1` for a second `a`."""
    spellings: dict[str, str] = {}
    for header in headers:
        name, written = normalised(header), header.strip(PADDING)
        if spellings.setdefault(name, written) != written:
            raise DataError(
                f"{table} has two columns {name!r}, whose accents are only encoded differently. Rename one."
            )
    names = []
    taken = set(spellings)
    repeats = Counter[str]()
    digits = len(str(len(headers) - 1))
    for place, header in enumerate(map(normalised, headers)):
        name = base = header or f"column{place:0{digits}}"
        while name in taken and (repeats[base] or not header):
            name = f"{base}_{max(1, repeats[base])}"
            if name in taken:
                repeats[base] += 1
        repeats[base] += 1
        taken.add(name)
        names.append(name)
    return names


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip(PADDING))


def text_of(value: Any) -> str:
    """Return a cell's text, which is the same from every kind of table, and empty for a null."""
    if isinstance(value, str):
        return normalised(value)
    if isinstance(value, float | np.floating):
        if value != value:  # NaN
            return ""
        return str(int(value) if value.is_integer() else value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' own
        return ""
    return normalised(value.decode("latin-1") if isinstance(value, bytes) else str(value))
