"""Checking a table's first and last lines: the header may be a row, and the last row may be totals."""

import re

import numpy as np

from fastdist._data.columns.notation import NO_NUMBER, is_number, number_in
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.errors import DataError
from fastdist._data.readers.table import Column, Table
from fastdist._util.wording import setting

_TOTAL = re.compile(
    r"((grand|overall) )?(totals?|sum|summe|gesamt|gesamtergebnis|totale|totaal):?", re.IGNORECASE
)


def require_header(table: Table, targets: list[Column]) -> None:
    """Ask if the line that was taken for the header looks like a row."""
    if not table.has_guessed_header:
        return
    pairs = list(zip(table.headers, table.columns, strict=True))
    over_numbers = [(header, column) for header, column in pairs if _holds_numbers(column)]
    if any(header not in NO_NUMBER and not is_number(header) for header, _ in over_numbers):
        return
    # A header looks like a cell if it is a number above numbers, or a text that its column has too.
    like_cells = {column: header for header, column in over_numbers if is_number(header)}
    if _count_steadily(list(like_cells.values())):
        like_cells = {}
    for header, column in pairs:
        if header and header in column.sample and not is_number(header):
            like_cells[column] = header

    doubtful_targets = [column for column in targets if column in like_cells]
    if doubtful_targets or 2 * len(like_cells) > len(pairs):
        example_column = doubtful_targets[0] if doubtful_targets else next(iter(like_cells))
        cell = like_cells[example_column]
        raise DataError(
            f"the first line of {table.name} has {cell[:60]!r}, which looks like the cells below it. If the "
            f"line is a row, pass {setting('header', False)}, which names the columns 1, 2 and so on. If it "
            f"is the header, pass {setting('header', True)}."
        )


def _holds_numbers(column: Column) -> bool:
    texts = [text for text in column.sample if text not in NO_NUMBER]
    return bool(texts) and all(map(is_number, texts))


def _count_steadily(headers: list[str]) -> bool:
    """Return whether the headers rise in equal steps, like pandas' 0, 1, 2, or years, or wavelengths."""
    numbers = np.array([number_in(header) for header in headers], np.float64)
    steps = np.diff(numbers)
    if len(numbers) < 3:
        return len(numbers) == 2 and steps[0] == 1 and all(map(str.isdecimal, headers))
    return bool(steps[0] > 0 and np.allclose(steps, steps[0]))


def leave_out_totals(parser: NumberParser, targets: list[Column], totals: bool | None) -> None:
    """Drop a last row of totals. Unless the user has said whether there is one, look for it."""
    table = parser.table
    if totals is None:
        totals = _has_totals(parser, targets)
    table.layout["totals"] = totals
    if totals and table.rows:
        table.notes.append(f"row {table.rows:,} left out as totals (or pass {setting('totals', False)})")
        table.drop_last_row()


def _has_totals(parser: NumberParser, targets: list[Column]) -> bool:
    if parser.table.rows <= 3:
        return False
    if any(_ends_with_the_word(column) for column in parser.table.columns):
        return True
    return any(_ends_with_its_sum(parser, column) for column in targets)


def _last_text(column: Column) -> str:
    return column.cells(column.rows - 1).texts[0]


def _ends_with_the_word(column: Column) -> bool:
    """Return whether the last cell, and no other, has a word such as "Total"."""
    if column.kind != "text" or not _TOTAL.fullmatch(_last_text(column)):
        return False
    cells = column.cells()
    return bool(cells.counts()[cells.codes[-1]] == 1)


def _ends_with_its_sum(parser: NumberParser, column: Column) -> bool:
    """Return whether the column's last number is the sum of the others."""
    if not any(map(str.isdigit, _last_text(column))):
        return False
    values = parser.numbers(column).values
    last, above = values[-1], values[:-1]
    others = above[np.isfinite(above)]
    if np.count_nonzero(others) < 5 or not np.isfinite(last) or last == 0:
        return False
    # A sum that is no larger than its terms may be chance, unless it is exact and they are varied.
    is_largest = abs(last) > np.abs(others).max()
    with np.errstate(all="ignore"):
        is_sum = np.isclose(last, others.sum(), rtol=1e-3 if is_largest else 1e-9, atol=0)
    return bool(is_sum and (is_largest or (others != np.floor(others)).any()))
