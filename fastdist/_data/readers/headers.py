"""Where a table starts in a text file or on a sheet, and what its columns are called."""

from fastdist._data.readers.table import PADDING, Table
from fastdist._util.wording import counted, setting


def is_blank(record: list[str]) -> bool:
    """Return whether a record is an empty line. A line of bare separators is a row of empty cells."""
    return len(record) < 2 and not "".join(record).strip(PADDING)


def titles_above(records: list[list[str]], width: int, header: bool | None) -> int:
    """Count the records above the table: empty lines and, if there is a header, titles."""
    filled = [sum(bool(cell.strip(PADDING)) for cell in record) for record in records]
    fullest = max(filled)
    for place, record in enumerate(records):
        if header is False:
            is_skipped = is_blank(record)
        else:
            is_short = len(record) <= width / 2
            has_one_cell_of_many = filled[place] == 1 and fullest > 2
            is_skipped = is_short or filled[place] == 0 or has_one_cell_of_many
        if not is_skipped:
            return place
    return 0


def headers_of(first: list[str], header: bool | None) -> list[str]:
    """Return the first record, or else the columns' numbers."""
    return [str(place + 1) for place in range(len(first))] if header is False else first


def describe_header(table: Table, titles: int, header: bool | None) -> None:
    """Add to the table what its log and its messages say of the header."""
    if header is False:
        return
    table.has_guessed_header = header is None
    if titles:
        table.notes.append(f"{counted(titles, 'line')} above the header skipped")
    table.advice = (
        f" If those look wrong, make the header the first line, or pass {setting('header', False)}."
    )
