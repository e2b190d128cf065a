"""Reading a table's columns as numbers, of which they may hold few or none."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.notation import (
    MARKS,
    NO_NUMBER,
    Notation,
    marks_that_fit,
    number_in,
    numbers_among,
    unit_key,
    without_unit,
)
from fastdist._data.errors import DataError
from fastdist._data.readers.table import Cells, Column, Table
from fastdist._util.wording import setting

SECONDS = "s"  # the unit of durations
_LARGEST = 1e150  # its square is still finite
_UNKNOWN = Notation()


@dataclass(frozen=True)
class Numbers:
    """A column read as numbers.

    `cells` and `units` are set only if the column had to be parsed text by text. `units` then has an entry
    for each distinct text.
    """

    subject: str
    values: NDArray[np.float64]  # NaN where a cell is missing, or is a word
    notation: Notation
    cells: Cells | None = None
    units: NDArray[np.object_] | None = None  # "" for a bare number or a missing one, and None for a word
    doubt: str | None = None  # a text that the other decimal mark would turn into another number

    def strays(self) -> NDArray[np.bool_]:
        """Return for each text whether it is a word, or has another unit than the column."""
        own = ("", unit_key(self.notation.unit or ""))
        units = () if self.units is None else self.units
        return np.array([unit is None or unit_key(unit) not in own for unit in units], bool)

    def in_unit(self, unit: str) -> "Numbers":
        return replace(self, notation=replace(self.notation, unit=unit))

    def checked(self, *fixes: str) -> NDArray[np.float64]:
        """Return the values, if every cell is a usable number or missing. `fixes` are options for a stray."""
        strays = self.strays()
        if self.cells is not None and strays.any():
            row, text = self.cells.first(strays)
            kind = f"numbers in {self.notation.unit!r}" if self.notation.unit else "numbers"
            fix = "Write it as one, or leave it empty"
            if fixes:
                fix = f"Correct it, or pass {' or '.join([setting('missing', [text]), *fixes])}"
            raise DataError(f"{self.subject} holds {kind}, but row {row} has {text!r}. {fix}.")
        if self.doubt:
            raise DataError(
                f"{self.subject} has {self.doubt!r}, whose mark may start the decimals or end the thousands. "
                f"Pass {setting('decimal', ',')} or {setting('decimal', '.')} to name the decimal mark."
            )
        huge = np.flatnonzero(np.abs(self.values) > _LARGEST)
        if huge.size:
            raise DataError(
                f"{self.subject} has {self.values[huge[0]]} in row {huge[0] + 1}. Correct it, or leave the "
                "cell empty."
            )
        return self.values


@dataclass
class NumberParser:
    """Reads the columns of one table as numbers.

    A column's decimal mark is the first of these: the one that the user has named, that its own cells show,
    that the table's other columns show, and that training found.
    """

    table: Table
    missing: tuple[str, ...]
    decimal: str | None = None

    def numbers(self, column: Column, trained: Notation = _UNKNOWN) -> Numbers:
        """Read a column as numbers. `trained` is how the training table wrote it, if this is a later one."""
        subject, absent = self.table.subject(column), {*NO_NUMBER, *self.missing}
        if column.tick is not None:
            return self._durations(column, trained)
        marks = self._marks_of(column)
        own_mark = self.decimal or (marks[0] if len(marks) == 1 else None)
        values = None
        if marks or column.kind == "number":
            values = column.plain_numbers(own_mark, absent)
        if values is None:
            return self._parse_each_text(column, trained, absent)
        mark = own_mark or self._table_mark
        return Numbers(subject, self._without_missing(values), replace(trained, decimal=mark))

    def _durations(self, column: Column, trained: Notation) -> Numbers:
        subject, ticks = self.table.subject(column), column.plain_numbers(None, ())
        assert ticks is not None and column.tick is not None
        if trained.unit not in (None, SECONDS):
            raise DataError(f"{subject} holds durations, but training had numbers. Give those, in its unit.")
        if trained.unit is None:
            return Numbers(subject, ticks, trained)
        seconds = ticks * column.tick if column.tick >= 1 else ticks / round(1 / column.tick)
        return Numbers(subject, self._without_missing(seconds), trained)

    def _parse_each_text(self, column: Column, trained: Notation, absent: set[str]) -> Numbers:
        """Read a column that may hold units, thousands separators or words."""
        cells = column.cells()
        split = [("nan", "") if text in absent else without_unit(text) for text in cells.texts]
        texts = [text for text, _ in split]
        mark, doubt = self._mark_for(column, texts, cells.counts(), trained)
        if doubt and "," in doubt and any(unit in ("$", "£", "¥") for _, unit in split):
            mark, doubt = ".", None  # as these are always written
        numbers = [number_in(text, mark or ".") for text in texts]
        units = [None if number is None else unit for number, (_, unit) in zip(numbers, split, strict=True)]
        values = self._without_missing(np.array([math.nan if n is None else n for n in numbers], np.float64))
        notation = replace(trained, decimal=mark if column.kind == "text" else None)
        subject = self.table.subject(column)
        return Numbers(subject, values[cells.codes], notation, cells, np.array(units, object), doubt)

    def _mark_for(
        self, column: Column, texts: list[str], counts: NDArray[np.intp], trained: Notation
    ) -> tuple[str | None, str | None]:
        """Return the column's decimal mark or None, and an ambiguous text if the user must be asked."""
        if column.kind != "text":
            return ".", None
        if self.decimal:
            return self.decimal, None
        marked = [place for place, text in enumerate(texts) if "." in text or "," in text]
        fits = {mark: [p for p in marked if number_in(texts[p], mark) is not None] for mark in MARKS}
        rows_with_point = counts[fits["."]].sum()
        rows_with_comma = counts[fits[","]].sum()
        if rows_with_point > rows_with_comma:
            return ".", None
        if rows_with_comma > rows_with_point:
            return ",", None
        known = self._table_mark or trained.decimal
        either = [texts[place] for place in fits["."]]
        if known or not either:
            return known, None
        commas = [text for text in either if "," in text]
        if commas:
            return None, commas[0]
        # 1.340 beside 820 may mean 1340. If every cell has a point, a wrong guess only scales the column.
        if any(text.lstrip("-").isdecimal() and text.strip("-0") for text in texts):
            doubts = [text for text in either if self.table.separator == ";" or text.endswith("0")]
            return None, doubts[0] if doubts else None
        return None, None

    def _marks_of(self, column: Column) -> list[str]:
        """Return the marks with which the first rows are numbers."""
        if column.kind != "text":
            return []
        return marks_that_fit(text for text in column.sample if text not in (*NO_NUMBER, *self.missing))

    @functools.cached_property
    def _table_mark(self) -> str | None:
        """The decimal mark that some of the table's columns need, if none needs the other mark."""
        needed = {marks[0] for marks in map(self._marks_of, self.table.columns) if len(marks) == 1}
        if needed == {","} and self.table.separator in (",", None):
            return None  # a list such as 2,6 says nothing of the other columns
        return needed.pop() if len(needed) == 1 else None

    def _without_missing(self, values: NDArray[Any]) -> NDArray[np.float64]:
        numbers = numbers_among(self.missing)
        return np.where(np.isin(values, numbers), np.nan, values) if numbers else values
