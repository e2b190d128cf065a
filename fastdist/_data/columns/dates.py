"""Columns of dates and times. Their content is the seconds since 1970."""

import datetime
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.base import Candidate, ColumnEncoding, GraphBuilder, LeftOut, Slot
from fastdist._data.columns.numbers import extremes
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.columns.scale import Scale
from fastdist._data.errors import DataError
from fastdist._data.readers.table import MISSING, Column
from fastdist._data.reading import is_date_format
from fastdist._util.from_json import require
from fastdist._util.wording import setting

LOOKS_LIKE_A_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?([-/.]\d\d?)|\d{4}-\d\d|\d{8}(?=T\d)|\d\d?[-/.]\d\d?[-/.]\d{2,4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([T ].*)?|\d\d?:\d\d.*"
)
_DAY = 86_400
_PARTS = ("days", "weekday", "hour")
# The formats of `strptime` that are tried for what is not ISO 8601.
_ORDERS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d")
_DAYS = [order.replace("-", mark) for mark in "-/." for order in _ORDERS]
_DAYS += ["%Y-%m", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]
_TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
_FORMATS = [*_DAYS, *(f"{day} {time}" for day in _DAYS for time in _TIMES), *_TIMES, "%H.%M.%S"]
_FIRST_YEAR = 1969  # of the century in which `strptime` puts a year of two digits
_LAST_CLEAR_YEAR = 2040  # a later one is as likely to be a century earlier


@dataclass(frozen=True)
class DatePart:
    """The days since 1970, the weekday from 0 for Monday, or the hour with its fraction."""

    name: str
    scale: Scale


@dataclass(frozen=True)
class DateEncoding(ColumnEncoding):
    """A column of dates or times, with the inputs of a number for each part that varies."""

    KIND = "date"
    parts: list[DatePart]
    format: str | None = None  # of the cells that are not ISO 8601
    first_year: int = _FIRST_YEAR  # of the hundred years that a year of two digits may stand for

    @classmethod
    def recognise(cls, candidate: Candidate) -> tuple[Self, NDArray[np.float64]] | None:
        if candidate.named != "dates":
            return None
        column, parser, reading = candidate.column, candidate.parser, candidate.reading
        absent, subject = (*MISSING, *parser.missing), parser.table.subject(column)
        texts = [text for text in column.cells().texts if text not in absent]
        form = _format_of(texts, reading.date_format, subject)
        first_year = reading.first_year or _first_year_of(texts, form, subject)
        encoding = cls(column.name, [], form, first_year)
        return encoding, encoding.read(parser, column)

    def learned(self, content: NDArray[np.float64], training: NDArray[np.int64], bins: int | None) -> Self:
        parts = []
        for name in _PARTS:
            values = _part_of(content[training], name)
            low, high = extremes(values)
            if low < high:
                parts.append(DatePart(name, Scale.learned(values, bins, narrow=False)))
        if not parts:
            raise LeftOut("one value")
        return replace(self, parts=parts)

    def read(self, parser: NumberParser, column: Column) -> NDArray[np.float64]:
        """Return the seconds since 1970. A time with a zone is converted to UTC."""
        cells, absent = column.cells(), (*MISSING, *parser.missing)
        found = [math.nan if text in absent else self._seconds(text) for text in cells.texts]
        if None in found:
            row, text = cells.first(np.array([seconds is None for seconds in found]))
            raise DataError(
                f"{parser.table.subject(column)} is to hold dates, but row {row} has {text!r}. Write it as "
                f"2024-01-31 or 2024-01-31 18:30, or leave it empty. For training, {setting('date_format')} "
                "names another format."
            )
        return np.array(found, np.float64)[cells.codes]

    def _seconds(self, text: str) -> float | None:
        moment = _parsed(text, self.format, self.first_year)
        if moment is None:
            return None
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()

    def stored(self, content: NDArray[np.float64], missing: tuple[str, ...]) -> list[NDArray[Any]]:
        return [part.scale.stored(_part_of(content, part.name), narrow=False) for part in self.parts]

    def slots(self) -> list[Slot]:
        return [part.scale.slot() for part in self.parts]

    def onnx(self, graph: GraphBuilder, missing: tuple[str, ...]) -> list[str]:
        seconds = graph.column(self.name, np.float64, "dates")
        inputs = []
        for part in self.parts:
            inputs += part.scale.onnx(graph, _onnx_part(graph, seconds, part.name))
        return inputs

    def check(self, name: str) -> None:
        known = self.parts and all(part.name in _PARTS for part in self.parts)
        readable = (self.format is None or is_date_format(self.format)) and 1000 <= self.first_year <= 9000
        require(known and readable, f"{name} has an unknown part or format of a date")
        for part in self.parts:
            part.scale.check(name)

    def summary(self, content: NDArray[np.float64]) -> tuple[str, str]:
        remarks = [", ".join(part.name for part in self.parts)]
        if self.format:
            remarks.append(f"written as {self.format}, or pass {setting('date_format')}")
        if "%y" in (self.format or ""):
            remarks.append(f"from {self.first_year} on, or pass {setting('first_year')}")
        return "Dates", f"{self.name} ({'; '.join(remarks)})"


def _part_of(seconds: NDArray[np.float64], part: str) -> NDArray[np.float64]:
    if part == "days":
        return seconds / _DAY
    days = np.floor(seconds / _DAY)
    if part == "hour":
        return (seconds - days * _DAY) / 3600
    return days + 3 - np.floor((days + 3) / 7) * 7  # 1970 began on a Thursday


def _onnx_part(graph: GraphBuilder, seconds: str, part: str) -> str:
    """Compute `_part_of` in the graph."""
    elapsed = graph("Div", seconds, np.float64(_DAY))
    if part == "days":
        return elapsed
    days = graph("Floor", elapsed)
    if part == "hour":
        return graph("Div", graph("Sub", seconds, graph("Mul", days, np.float64(_DAY))), np.float64(3600))
    days = graph("Add", days, np.float64(3))
    weeks = graph("Floor", graph("Div", days, np.float64(7)))
    return graph("Sub", days, graph("Mul", weeks, np.float64(7)))


def _format_of(texts: list[str], given: Sequence[str], subject: str) -> str | None:
    """Return the format that the texts share, or None for ISO 8601. The `given` ones are tried first."""
    for form in given:
        if any(_parsed_in_format(text, form) for text in texts) and all(
            _parsed(text, form) for text in texts
        ):
            return form
    texts = [text for text in texts if not _parsed(text, None)]
    if not texts:
        return None
    formats = _FORMATS
    for text in texts:
        fitting = [form for form in formats if _parsed(text, form)]
        if not fitting:  # reading the column will report it
            return formats[0]
        formats = fitting
        if len(formats) == 1:
            return formats[0]
    if any(len({_parsed(text, form) for form in formats}) > 1 for text in texts):
        raise DataError(
            f"{subject} has dates such as {texts[0]!r}, and none shows the order of the day, the month and "
            f"the year. Pass {' or '.join(setting('date_format', [form]) for form in formats)}."
        )
    return formats[0]


def _first_year_of(texts: list[str], form: str | None, subject: str) -> int:
    """Return the start of the century around the years that are written with two digits."""
    moments = {text: _parsed_in_format(text, form) for text in texts} if form and "%y" in form else {}
    years = {text: moment.year for text, moment in moments.items() if moment}
    if not years:
        return _FIRST_YEAR
    latest = max(years, key=years.__getitem__)
    if years[latest] > _LAST_CLEAR_YEAR:
        raise DataError(
            f"{subject} has {latest!r}, whose year may be {years[latest] - 100} or {years[latest]}. Name the "
            f"first of the hundred years that the dates lie in, as with {setting('first_year', 1926)} or "
            f"{setting('first_year', _FIRST_YEAR)}."
        )
    return (min(years.values()) + years[latest]) // 2 - 50


def _parsed(text: str, form: str | None, first_year: int = _FIRST_YEAR) -> datetime.datetime | None:
    """Return the time that a text gives in this format, or else in ISO 8601, or else None."""
    moment = _parsed_in_format(text, form, first_year) if form else None
    try:
        return moment or datetime.datetime.fromisoformat(text)
    except ValueError:
        return None


def _parsed_in_format(text: str, form: str, first_year: int = _FIRST_YEAR) -> datetime.datetime | None:
    """Return the time that a text gives in this format, or None."""
    try:
        moment = datetime.datetime.strptime(text, form)
        if "%y" in form:
            return moment.replace(year=first_year + (moment.year - first_year) % 100)
    except ValueError:
        return None
    return moment
