"""Numbers as people write them."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.tables.table import MISSING, Cells, Column, Table
from fastdist._wording import setting

NO_NUMBER = (*MISSING, "-", ".", "None", "none")
_OTHER_MARK = {".": ",", ",": "."}
_SPACERS = " '’\xa0\u202f"  # between the thousands, like the other mark
_PATTERNS = {
    mark: re.compile(
        rf"[-+−]?((\d+|[1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
        r"|[-+]?(?i:inf|infinity|nan)"
    )
    for mark, other in _OTHER_MARK.items()
}
_TO_PYTHON = {mark: str.maketrans(mark + "−", ".-", other + _SPACERS) for mark, other in _OTHER_MARK.items()}
_LARGEST = 1e150  # its square is still finite


def number_in(text: str, mark: str = ".") -> float | None:
    """Return the number that the text spells with this decimal mark, if any."""
    return float(text.translate(_TO_PYTHON[mark])) if _PATTERNS[mark].fullmatch(text) else None


def meaning(text: str) -> str | float:
    """Return what is common to the spellings of a value: `1`, `01`, `1.0` and `True` have one meaning."""
    number = {"true": 1.0, "false": 0.0}.get(text.lower(), number_in(text))
    return number if number is not None and abs(number) < 2**53 else text


def decimal_mark_of(columns: Iterable[set[str]]) -> str | None:
    """Return a comma if some of these columns can be read only with that, and none only with a point."""
    needed: set[str] = set()
    for texts in columns:
        if any("," in text or "." in text for text in texts):
            marks = [mark for mark, pattern in _PATTERNS.items() if all(map(pattern.fullmatch, texts))]
            needed.update(marks if len(marks) == 1 else ())
    return "," if needed == {","} else None


@dataclass(frozen=True)
class Numbers:
    """A column read as numbers, of which it may hold few or none."""

    table: Table
    column: Column
    values: NDArray[np.float64]  # NaN where a cell is missing, or is a stray
    mark: str = "."
    cells: Cells | None = None  # if they had to be looked at
    strays: NDArray[np.bool_] | None = None  # for each text, whether it is neither a number nor missing
    ambiguous: str | None = None  # a text that the other mark would turn into another number

    def first_stray(self) -> tuple[str, str]:
        """Return its text, and the start of a message about it."""
        assert self.cells is not None and self.strays is not None
        row = int(self.strays[self.cells.codes].argmax())
        text = self.cells.texts[self.cells.codes[row]][:60]
        return text, f"{self._subject} holds numbers, but row {row + 1} has {text!r}"

    def checked(self, fix: str = "Write it as a plain number, or leave it empty") -> NDArray[np.float64]:
        """Return the values, if every cell is a usable number or missing."""
        if self.strays is not None:
            raise DataError(f"{self.first_stray()[1]}. {fix}.")
        if self.ambiguous:
            raise DataError(
                f"{self._subject} has {self.ambiguous!r}, where the comma may start the decimals or end the "
                f"thousands. Pass {setting('decimal', ',')} or {setting('decimal', '.')} to name the decimal "
                "mark, or write it without a comma."
            )
        if (rows := np.flatnonzero(np.abs(self.values) > _LARGEST)).size:
            raise DataError(
                f"{self._subject} has {self.values[rows[0]]} in row {rows[0] + 1}. Correct it, or leave the "
                "cell empty."
            )
        return self.values

    @property
    def _subject(self) -> str:
        return f"the column {self.column.name!r} of {self.table.name}"


def read_numbers(table: Table, column: Column, missing: Collection[str]) -> Numbers:
    """Read with the table's decimal mark or, unless the user named that, the one that leaves fewer strays."""
    mark = (table.decimal or ".") if column.kind == "text" else "."
    if (values := column.plain_numbers()) is not None:
        return Numbers(table, column, _without(values, missing), mark)
    cells, ambiguous = column.cells(), None
    absent, counts = {*NO_NUMBER, *missing}, cells.counts()
    values, strays = _parsed(cells.texts, mark, absent)
    if not table.decimal_is_given and (mark == "," or any("," in text for text in cells.texts)):
        other_values, other_strays = _parsed(cells.texts, _OTHER_MARK[mark], absent)
        if counts[other_strays].sum() < counts[strays].sum():
            values, strays, mark = other_values, other_strays, _OTHER_MARK[mark]
        elif table.decimal is None and not other_strays.any():
            ambiguous = next((text for text in cells.texts if "," in text and text not in absent), None)
    values = _without(values, missing)[cells.codes]
    return Numbers(table, column, values, mark, cells, strays if strays.any() else None, ambiguous)


def numbers_among(missing: Collection[str]) -> list[float]:
    """Return the numbers that the user has named as missing. `-200` also stands for `-200.0`."""
    return [number for number in map(number_in, missing) if number is not None]


def _without(values: NDArray[np.float64], missing: Collection[str]) -> NDArray[np.float64]:
    numbers = numbers_among(missing)
    return np.where(np.isin(values, numbers), np.nan, values) if numbers else values


def _parsed(texts: list[str], mark: str, absent: set[str]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    numbers = [math.nan if text in absent else number_in(text, mark) for text in texts]
    return np.array(numbers, np.float64), np.array([number is None for number in numbers], bool)
