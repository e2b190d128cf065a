"""Dates and times, as seconds since 1970."""

import datetime
import math
import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.tables.table import MISSING, Cells

DAY = 86_400
PARTS = ("days", "weekday", "hour")
LOOKS_LIKE_ONE = re.compile(
    r"(\d{4}[-/.]\d\d?([-/.]\d\d?)|\d{4}-\d\d|\d{8}(?=T\d)|\d\d?[-/.]\d\d?[-/.]\d{2,4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([T ].*)?|\d\d?:\d\d.*"
)
# Those of `strptime`, for what is not ISO 8601.
_ORDERS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y")
_DAYS = [order.replace("-", mark) for mark in "-/." for order in _ORDERS]
_DAYS += ["%Y-%m", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]
_TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
FORMATS = [*_DAYS, *(f"{day} {time}" for day in _DAYS for time in _TIMES), *_TIMES, "%H.%M.%S"]


def part_of(seconds: NDArray[np.float64], part: str) -> NDArray[np.float64]:
    """Return the days since 1970, the weekday from 0 for Monday, or the hour with its fraction."""
    days = np.floor(seconds / DAY)
    if part == "weekday":
        return days + 3 - np.floor((days + 3) / 7) * 7
    return seconds / DAY if part == "days" else (seconds - days * DAY) / 3600


def format_of(cells: Cells, missing: Collection[str], subject: str) -> str | None:
    """Return the one format of the cells that are not ISO 8601, if there are any."""
    texts = [
        text for text in cells.texts if text not in (*MISSING, *missing) and _seconds(text, None) is None
    ]
    formats = FORMATS
    for text in texts:
        if not (fitting := [form for form in formats if _seconds(text, form) is not None]):
            break  # which reading them will report
        if len(formats := fitting) == 1:
            break
    else:
        if len({tuple(_seconds(text, form) for text in texts) for form in formats}) > 1:
            raise DataError(
                f"{subject} has dates such as {texts[0]!r}, and none shows whether the day or the month is "
                "first. Write them as 2024-01-31."
            )
    return None if formats is FORMATS else formats[0]


def seconds_in(cells: Cells, form: str | None, missing: Collection[str], subject: str) -> NDArray[np.float64]:
    """Return each row's seconds, or NaN. A time with a zone is taken in UTC, and one without as it stands."""
    found = [math.nan if text in (*MISSING, *missing) else _seconds(text, form) for text in cells.texts]
    if None in found:
        row = int(np.array([seconds is None for seconds in found])[cells.codes].argmax())
        raise DataError(
            f"{subject} is to hold dates, but row {row + 1} has {cells.texts[cells.codes[row]][:60]!r}. "
            "Write it as 2024-01-31 or 2024-01-31 18:30, or leave it empty."
        )
    return np.array(found, np.float64)[cells.codes]


def _seconds(text: str, form: str | None) -> float | None:
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        try:
            moment = datetime.datetime.strptime(text, form or "")
        except ValueError:
            return None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
