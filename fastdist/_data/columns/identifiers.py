"""Columns that name or count the rows, and so give no input. A key among them groups related rows."""

import re

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns import dates
from fastdist._data.columns.base import FEW, Candidate, Content, LeftOut
from fastdist._data.columns.categories import without_missing
from fastdist._data.columns.notation import number_in
from fastdist._data.errors import DataError
from fastdist._data.readers.table import MISSING, Cells
from fastdist._util.wording import setting

_KEY = re.compile(r"(?i:(^|[\W_])(id|key|no|nr|number|uuid|guid))$|[a-z]I[dD]$")
_INDEX = re.compile(r"(^|[\W_])(index|row|unnamed.*)$", re.IGNORECASE)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_UNNAMED_FIRST = re.compile(r"column0+|Unnamed: 0")
_YEAR = re.compile(r"(^|[\W_])(year|yr)$", re.IGNORECASE)
_ROWS_FOR_A_KEY = 20  # with so many for each value, it is a category


class KeyColumn(LeftOut):
    """Raised for a column such as `customer_id`. `codes` numbers each row's value, with -1 for missing."""

    def __init__(self, codes: NDArray[np.intp]) -> None:
        super().__init__("a key")
        self.codes = codes


def codes_of(cells: Cells, missing: tuple[str, ...]) -> NDArray[np.intp]:
    """Number the distinct values of a column. A missing one is -1."""
    cells = without_missing(cells, missing or MISSING)
    is_empty = np.array([not text for text in cells.texts])
    return np.where(is_empty[cells.codes], -1, cells.codes)


def refuse_by_name(candidate: Candidate) -> None:
    """Raise LeftOut for an index or a key, whose cells may be numbers, text or both."""
    column = candidate.column
    if _PANDAS_INDEX.fullmatch(column.name):
        raise LeftOut("an index")
    is_key = bool(_KEY.search(column.name))
    if not is_key and not _INDEX.search(column.name):
        return
    numbers = [number_in(text) or number_in(text, ",") or 0.0 for text in column.sample]
    if not _are_whole(np.array(numbers)):  # a measurement, such as a Reynolds number
        return
    codes = codes_of(candidate.all_cells(), candidate.parser.missing)
    present = codes[codes >= 0]
    rows, values = len(present), len(np.unique(present))
    if values > FEW and rows == values:
        raise LeftOut("an index" if _UNNAMED_FIRST.fullmatch(column.name) else "identifiers")
    if is_key and values > FEW and rows < _ROWS_FOR_A_KEY * values:
        raise KeyColumn(codes)


def refuse_by_content(candidate: Candidate, content: Content, classes: NDArray[np.int64] | None) -> None:
    """Raise LeftOut for a column from which a model could only learn its training rows by heart."""
    if isinstance(content, Cells):
        _refuse_text(content)
    elif _are_whole(content[:100]) and _are_whole(content):
        if _UNNAMED_FIRST.fullmatch(candidate.column.name):
            raise LeftOut("an index")
        _refuse_row_numbers(candidate, content, classes)


def _are_whole(values: NDArray[np.float64]) -> bool:
    return not (np.floor(values) < values).any()


def _refuse_text(cells: Cells) -> None:
    """Raise LeftOut for text that holds dates, or that seldom repeats."""
    sample = [text for text in cells.texts[:100] if text]
    like_dates = [text for text in sample if dates.LOOKS_LIKE_A_DATE.fullmatch(text)]
    if 2 * len(like_dates) > len(sample):
        raise LeftOut("dates or times")
    rows = len(cells.codes)
    counts = cells.counts()[[bool(text) for text in cells.texts]]
    has_common_words = 2 * counts[counts >= 10].sum() > counts.sum()
    seldom_repeats = len(cells.texts) > max(FEW, counts.sum() / 2) and not has_common_words
    if seldom_repeats or len(cells.texts) == rows:
        has_sentences = sum(text.count(" ") for text in sample) > 2 * len(sample)
        raise LeftOut("free text" if has_sentences else "identifiers")


def _refuse_row_numbers(
    candidate: Candidate, values: NDArray[np.float64], classes: NDArray[np.int64] | None
) -> None:
    """Leave out a column that counts the rows. Ask if it may be a measurement that gives a class away."""
    column = candidate.column
    if len(values) <= FEW or not (values[1:] > values[:-1]).all() or np.ptp(values) >= 2 * len(values):
        return
    if column.place == 0 and values[0] in (0, 1):
        raise LeftOut("counts the rows")
    if _YEAR.search(column.name):
        raise LeftOut("a year for each row")  # like any other date, it takes a flag
    if classes is None:
        return
    is_sorted_by_class = np.count_nonzero(np.diff(classes)) < 2 * (classes.max() + 1)
    if is_sorted_by_class:
        raise DataError(
            f"{candidate.parser.table.subject(column)} rises from {values[0]:g} with the rows, which are "
            f"sorted by their class. Pass {setting('ignore', [column.name])} if it counts the rows, or "
            f"{setting('numbers', [column.name])} if it is a measurement."
        )
