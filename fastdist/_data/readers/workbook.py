"""Excel's workbooks, through calamine. A sheet is read as it shows."""

from pathlib import Path
from typing import Any

from fastdist._data.errors import DataError
from fastdist._data.readers import headers
from fastdist._data.readers.frames import table_of
from fastdist._data.readers.table import SAMPLED_ROWS, Table, require_few_columns, text_of
from fastdist._data.reading import ReadOptions
from fastdist._util.files import needed, reason
from fastdist._util.wording import listed, setting

SUFFIXES = (".xlsx", ".xlsm")


def read_workbook(path: Path, reading: ReadOptions) -> Table:
    calamine = needed("python_calamine", "python-calamine", f"Reading {path}")
    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
            sheet = _chosen_sheet(calamine, book, path, reading.sheet)
            found = sheet.to_python(preserve_errors=reading.as_shown)
    except (OSError, calamine.CalamineError) as error:
        raise DataError(f"cannot read {path} as a workbook: {reason(error)}") from error
    rows = [[cell.value if isinstance(cell, calamine.CellError) else cell for cell in row] for row in found]
    while rows and not any(map(text_of, rows[-1])):
        rows.pop()
    if not rows:
        raise DataError(f"the sheet {sheet.name!r} of {path} is empty.")
    require_few_columns(len(rows[0]), str(path))

    head = [list(map(text_of, row)) for row in rows[:SAMPLED_ROWS]]
    titles = headers.titles_above(head, len(rows[0]), reading.header)
    start = titles if reading.header is False else titles + 1
    if reading.as_shown:
        _fill_merged(rows, sheet, start)
    names = headers.headers_of(head[titles], reading.header)
    contents = []
    for place in range(len(names)):
        contents.append([None if row[place] == "" else row[place] for row in rows[start:]])
    table = table_of(str(path), names, contents)
    table.layout = {"sheet": sheet.name, "as_shown": reading.as_shown}
    if len(book.sheet_names) > 1:
        table.notes.append(
            f"the sheet {sheet.name!r}, of {len(book.sheet_names)} (or pass {setting('sheet')})"
        )
    headers.describe_header(table, titles, reading.header)
    if len(book.sheet_names) > 1:
        table.advice += f" {setting('sheet')} names another sheet than {sheet.name!r}."
    return table


def _chosen_sheet(calamine: Any, book: Any, path: Path, name: str | None) -> Any:
    """Return the sheet of that name, or else the first visible one that has rows."""
    sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    if name is not None:
        if name not in (each.name for each in sheets):
            names = listed(repr(each.name) for each in sheets)
            raise DataError(f"{path} has no sheet {name!r} for {setting('sheet')}. Its sheets are {names}.")
        return book.get_sheet_by_name(name, load_merged_cells=True)
    cover = None  # a sheet of one row is a cover, unless there is no other
    for each in sheets:
        if each.visible == calamine.SheetVisibleEnum.Visible:
            sheet = book.get_sheet_by_name(each.name, load_merged_cells=True)
            if sheet.height > 1:
                return sheet
            if cover is None and sheet.start is not None:
                cover = sheet
    if cover is not None:
        return cover
    raise DataError(f"every visible sheet of {path} is empty. To read a hidden one, pass {setting('sheet')}.")


def _fill_merged(rows: list[list[Any]], sheet: Any, start: int) -> None:
    """Give every merged cell below the header the value that its range shows."""
    above, before = sheet.start  # the empty rows and columns that `rows` leaves out
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        top, bottom, left, right = top - above, bottom - above, left - before, right - before
        if start <= top < len(rows) and 0 <= left < len(rows[0]):
            value = rows[top][left]
            for row in rows[top : bottom + 1]:
                row[left : right + 1] = [value] * len(row[left : right + 1])
