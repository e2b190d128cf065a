"""Numbers as people write them: with either decimal mark, with thousands set apart, and with a unit."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fastdist._data.readers.table import MISSING
from fastdist._util.from_json import require

NO_NUMBER = (*MISSING, "-", ".", "None", "none")
MARKS = (".", ",")
_SPACERS = " '’\xa0\u202f"  # between the thousands, like the other mark
_LONGEST = 400  # characters of a number


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+"
    return re.compile(
        rf"[-+−]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|[-+]?(?i:inf|infinity|nan)"
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("−", "-", "," + _SPACERS),
    ",": str.maketrans(",−", ".-", "." + _SPACERS),
}
_CURRENCY = "$¢£¤¥\u20a0-\u20c0"
_WITH_UNIT = re.compile(
    rf"(?P<sign>[-+−]?)(?P<before>[A-Z]{{0,3}}[{_CURRENCY}]|(USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)(?=\s))?\s?"
    rf"(?P<digits>[-+−]?[.,]?\d([\d.,{_SPACERS}]*\d)?)\s?"
    rf"(?P<after>([^\W\d_]|[%‰°℃℉\"′″{_CURRENCY}])([^\W\d_]|[°/·.²³]| (?=ft|m\b)){{0,11}}((?<=m)[23])?)?"
)
_FULL_WIDTH = str.maketrans("．，－＋％", ".,-+%")
_NO_UNITS = ("st", "nd", "rd", "th", "am", "pm")


@dataclass(frozen=True)
class Notation:
    """How the training table wrote a column's numbers. A field is None if the table did not show it."""

    decimal: str | None = None
    unit: str | None = None

    def check(self, name: str) -> None:
        require(self.decimal in (None, *MARKS), f"{name} has an unknown decimal mark")


def number_in(text: str, mark: str = ".") -> float | None:
    """Return the number that the text spells with this decimal mark, if any."""
    if len(text) > _LONGEST or not _PATTERNS[mark].fullmatch(text):
        return None
    return float(text.translate(_TO_PYTHON[mark]))


def is_number(text: str) -> bool:
    return any(number_in(text, mark) is not None for mark in MARKS)


def without_unit(text: str) -> tuple[str, str]:
    """Split a text such as `-$1,200` or `12.5 kg` into its number and its unit, which is "" if none."""
    text = text.translate(_FULL_WIDTH)
    is_debt = text.startswith("(") and text.endswith(")")  # as accountants write one
    signed = f"-{text[1:-1]}" if is_debt else text
    match = _WITH_UNIT.fullmatch(signed) if len(text) <= _LONGEST else None
    if match is None or (match["after"] or "").lower() in _NO_UNITS:
        return text, ""
    unit = (match["before"] or "") + (match["after"] or "")
    return (match["sign"] + match["digits"], unit) if unit else (text, "")


def unit_key(unit: str) -> str:
    """Return what is common to the spellings of a unit, as to `kg` and `KG`, or to `year` and `years`."""
    unit = unit.rstrip(".")
    if len(unit) > 3 or unit in ("lbs", "yrs", "hrs"):
        return unit.lower().removesuffix("s")
    return unit if unit[:1] in "mM" else unit.lower()  # milli is not mega


def meaning(text: str) -> str | float:
    """Return what is common to the spellings of a value: `1`, `01`, `1.0` and `True` have one meaning."""
    number = {"true": 1.0, "false": 0.0}.get(text.lower(), number_in(text))
    return number if number is not None and abs(number) < 2**53 else text


def numbers_among(missing: Collection[str]) -> list[float]:
    """Return the numbers that the user has named as missing. `-200` also stands for `-200.0`."""
    return [number for number in map(number_in, missing) if number is not None and math.isfinite(number)]


def marks_that_fit(texts: Iterable[str]) -> list[str]:
    """Return the decimal marks with which all these texts are numbers."""
    marks = list(MARKS)
    for text in texts:
        if not text.isdecimal():
            marks = [mark for mark in marks if number_in(text, mark) is not None]
        if not marks:
            break
    return marks
