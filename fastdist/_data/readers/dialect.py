"""How a text file sets its cells apart. It is chosen once, from the first lines."""

import contextlib
import csv
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdist._data.readers.headers import is_blank, titles_above
from fastdist._data.reading import SEPARATORS, ReadOptions
from fastdist._util.wording import setting

_QUOTINGS: dict[str, dict[str, Any]] = {
    "double": {},
    "backslash": {"escapechar": "\\"},  # as Spark and MySQL write
    "single": {"quotechar": "'"},
    "none": {"quoting": csv.QUOTE_NONE},
}
_LIKELY = ("tab", "semicolon", "bar", "comma")  # a comma is most often part of a cell, so it loses a tie


@dataclass(frozen=True)
class Dialect:
    separator: str  # one of SEPARATORS
    quoting: str = "double"

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        """Return a `csv.reader` of the lines."""
        if self.separator == "space":
            lines = (line.expandtabs(1).strip() + "\n" for line in lines)
        delimiter, quoting = SEPARATORS[self.separator], _QUOTINGS[self.quoting]
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, **quoting)

    def records(self, lines: list[str]) -> list[list[str]]:
        """Return the records of a sample, up to any that is broken."""
        records = []
        with contextlib.suppress(csv.Error):
            for record in self.reader(lines):
                records.append(record)
        return records

    def note(self) -> str:
        note = f"separated by {self.separator}s (or pass {setting('separator')})"
        return note if self.quoting == "double" else f"{note}, with {setting('quoting', self.quoting)}"


class _Score(NamedTuple):
    """How well a separator turns the first lines into a table. The greater score wins."""

    has_several_columns: bool
    share_of_full_rows: float
    first_row_is_full: bool


def usual_width(records: list[list[str]]) -> int:
    widths = Counter(len(record) for record in records if not is_blank(record))
    return widths.most_common(1)[0][0] if widths else 0


def dialect_of(lines: list[str], reading: ReadOptions, *, is_whole_file: bool) -> tuple[Dialect, int]:
    """Return the dialect of the first lines, and the number of cells that most of them have."""
    quoting = reading.quoting or "double"
    separators = [reading.separator] if reading.separator else _LIKELY
    scores, widths = {}, {}
    for name in separators:
        scores[name], widths[name] = _score_and_width(Dialect(name, quoting).records(lines), reading.header)
    best = max(separators, key=lambda name: scores[name])
    dialect, width = Dialect(best, quoting), widths[best]
    # Columns that are lined up with spaces may have a tab among those.
    may_be_spaced = width == 1 or (dialect.separator == "tab" and "  " in lines[len(lines) // 2])
    if may_be_spaced and not reading.separator:
        spaced = Dialect("space", quoting)
        records = [record for record in spaced.records(lines) if not is_blank(record)]
        is_even = len(set(map(len, records))) == 1
        if is_even and len(records[0]) > width and any(cell[-1:].isdigit() for cell in records[-1]):
            dialect, width = spaced, len(records[0])
    if reading.quoting or not width:
        return dialect, width
    return Dialect(
        dialect.separator, _quoting_of(lines, dialect, width, reading.header, is_whole_file)
    ), width


def _score_and_width(records: list[list[str]], header: bool | None) -> tuple[_Score, int]:
    """Return how well the records make a table, and that table's width."""
    widths = [len(record) for record in records if not is_blank(record)]
    if not widths:
        return _Score(False, 0, False), 0
    width = usual_width(records)
    names = records[titles_above(records, width, header)]
    names_with_letters = [name for name in names if any(map(str.isalpha, name))]
    if widths[0] == 1 and width > 1 and len(names_with_letters) < 2:
        width = 1  # one column of cells such as 2,6 is no table with a title
    return _Score(width > 1, widths.count(width) / len(widths), widths[0] == width), width


def _quoting_of(
    lines: list[str], dialect: Dialect, width: int, header: bool | None, is_whole_file: bool
) -> str:
    """Return the first way of quoting under which the lines are well formed."""
    records = dialect.records(lines)
    titles = titles_above(records, width, header)
    if header is not False and all(len(cell) > 2 and cell[0] == cell[-1] == "'" for cell in records[titles]):
        return "single"
    quotings = ["double", "backslash"]
    if dialect.separator == "tab":
        quotings.append("none")
    for quoting in quotings:
        reader = Dialect(dialect.separator, quoting).reader(lines[titles:], strict=True)
        try:
            list(reader)
        except csv.Error as error:
            if is_whole_file or "end of data" not in str(error):  # a sample may end within a cell
                continue
        return quoting
    return "double"
