"""Reading CSV and other delimited text. Python's `csv` parses the file once, in strict mode."""

import contextlib
import csv
import gzip
import itertools
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.readers import headers
from fastdist._data.readers.dialect import Dialect, dialect_of
from fastdist._data.readers.table import PADDING, Cells, Column, Table, require_few_columns
from fastdist._data.reading import SEPARATORS, ReadOptions
from fastdist._util.files import reason
from fastdist._util.wording import counted, setting

LONGEST_CELL = 1_000_000
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 1000, 1 << 18
_BLOCK_CELLS = 1 << 14  # stay in the cache between parsing and packing


class PackedColumn(Column):
    """A column of text in blocks, each one string of cells joined by NULs.

    A string for each cell would take 60 bytes.
    """

    def __init__(self, block_rows: int) -> None:
        self._blocks: list[str] = []
        self._block_rows = block_rows

    def append(self, cells: list[str]) -> None:
        """Add a block. The last one is filled up with zeros, which lie beyond the column's rows."""
        cells += ["0"] * (self._block_rows - len(cells))
        block = "\0".join(cells)
        if block.count("\0") >= len(cells):
            block = "\0".join(cell.replace("\0", "") for cell in cells)
        self._blocks.append(block)

    def cells(self, start: int = 0, stop: int | None = None) -> Cells:
        first, skipped = divmod(start, self._block_rows)
        texts = itertools.chain.from_iterable(block.split("\0") for block in self._blocks[first:])
        count = (self.rows if stop is None else stop) - start
        return Cells.of(itertools.islice(texts, skipped, skipped + count))

    def plain_numbers(self, mark: str | None, absent: Collection[str]) -> NDArray[np.float64] | None:
        blocks = self._blocks
        if not blocks or (mark != "." and any("." in block for block in blocks)):
            return None
        if mark == ",":
            blocks = [block.replace(",", ".") for block in blocks]
        if set(self.sample).isdisjoint(absent):
            with contextlib.suppress(ValueError):
                return self._parsed(blocks)
        with contextlib.suppress(ValueError):
            return self._parsed([_with_nan(block, absent) for block in blocks])
        return None

    def _parsed(self, blocks: list[str]) -> NDArray[np.float64]:
        return np.loadtxt(blocks, delimiter="\0", comments=None).reshape(-1)[: self.rows]


def _with_nan(block: str, absent: Collection[str]) -> str:
    """Return the block with `nan` in each cell that holds one of the `absent` texts."""
    block = f"\0{block}\0"
    for text in absent:
        if text in block:  # twice, as neighbours share a NUL
            block = block.replace(f"\0{text}\0", "\0nan\0").replace(f"\0{text}\0", "\0nan\0")
    return block[1:-1]


def read_delimited(path: Path, reading: ReadOptions) -> Table:
    with opened_text(path, reading.encoding) as file, _long_cells():
        sample, is_whole_file = _first_lines(file)
        if "\0" in sample[0]:
            raise _not_text(path, reading.encoding)
        dialect, width = dialect_of(sample, reading, is_whole_file=is_whole_file)
        require_few_columns(width, str(path))
        if not width and len(sample[0]) > LONGEST_CELL:
            raise _too_long(path, 1)
        if not width:
            raise DataError(f"{path} is empty.")
        records = dialect.records(sample)
        titles = headers.titles_above(records, width, reading.header)
        names = headers.headers_of(records[titles], reading.header)
        require_few_columns(len(names), str(path))

        lines = itertools.chain(sample, file)
        above = dialect.reader(lines)
        records_above = titles if reading.header is False else titles + 1
        list(itertools.islice(above, records_above))  # skip them
        # A program that has quoted the header knows about quotes.
        trusts_quotes = bool(reading.quoting) or '"' in "".join(sample[titles : above.line_num])
        rows = _RowReader(path, dialect, len(names), above.line_num, trusts_quotes)
        columns = rows.packed(lines)

    table = Table(str(path), names, columns, rows.filled, SEPARATORS[dialect.separator])
    table.layout = {"separator": dialect.separator, "quoting": dialect.quoting}
    table.notes.append(dialect.note())
    headers.describe_header(table, titles, reading.header)
    if rows.filled < rows.count:
        table.notes.append(f"{counted(rows.count - rows.filled, 'empty row')} at the end left out")
    return table


class _RowReader:
    """Reads, checks and counts the rows below the header. A broken row is an error that names its line."""

    def __init__(self, path: Path, dialect: Dialect, width: int, lines_above: int, trusts_quotes: bool):
        self._path = path
        self._dialect = dialect
        self._width = width
        self._lines_above = lines_above
        self._trusts_quotes = trusts_quotes
        self._joined: tuple[int, int] | None = None  # the first lines that look like rows within one cell
        self.count = 0
        self.filled = 0  # up to the last row that is not empty

    def packed(self, lines: Iterator[str]) -> list[Column]:
        """Read all the rows, and return their columns."""
        block_rows = min(1024, max(16, _BLOCK_CELLS // self._width))
        columns = [PackedColumn(block_rows) for _ in range(self._width)]
        records = self._checked(lines)
        while True:
            cells: list[str] = []
            for record in itertools.islice(records, block_rows):
                cells += record
            if not cells:
                break
            for place, column in enumerate(columns):
                column.append(cells[place :: self._width])
        if self._joined and not self._trusts_quotes:
            raise DataError(
                f"lines {self._joined[0]} to {self._joined[1]} of {self._path} each look like a row, but a "
                f"quote opens in the first and closes in the last. Pass {setting('quoting', 'none')} if they "
                f"are rows, or {setting('quoting', self._dialect.quoting)} if they are one."
            )
        return list(columns)

    def _checked(self, lines: Iterator[str]) -> Iterator[list[str]]:
        """Yield each row with the table's number of cells, and skip empty lines."""
        reader = self._dialect.reader(lines, strict=True)
        start = 1  # the next record's first line, below the header
        try:
            for record in reader:
                line, start = start, reader.line_num + 1
                if len(record) != self._width:
                    if headers.is_blank(record) and self._width > 1:
                        continue
                    record = self._fitted(record or [""], self._lines_above + line)
                if start > line + 1:
                    self._note_line_breaks(record, self._lines_above + line, start - line)
                self.count += 1
                if any(record):
                    self.filled = self.count
                yield record
        except csv.Error as error:
            if "limit" in str(error) and reader.line_num == start:
                raise _too_long(self._path, self._lines_above + start) from None
            raise DataError(
                f"line {self._lines_above + start} of {self._path} has a quote that does not close at the "
                f"end of its cell ({error}). Pass {setting('quoting', 'none')} if quotes are text, or "
                f"{setting('quoting', 'backslash')} if a backslash escapes them."
            ) from error

    def _fitted(self, record: list[str], line: int) -> list[str]:
        """Return the record without empty cells beyond the last column. Refuse any other misfit."""
        if len(record) < self._width or any(cell.strip(PADDING) for cell in record[self._width :]):
            raise DataError(
                f"line {line} of {self._path} has {counted(len(record), 'cell')}, but the table's first "
                f"line has {self._width}. Give each row as many cells."
            )
        return record[: self._width]

    def _note_line_breaks(self, record: list[str], line: int, lines: int) -> None:
        """Judge a record that spans several lines.

        If each line looks like a row, a stray quote may have joined them. If not, the file's quotes are real.
        """
        separator = SEPARATORS[self._dialect.separator]
        counts = [part.count(separator) for part in separator.join(record).splitlines() if part]
        lines_look_like_rows = self._width > 1 and len(counts) > 1 and set(counts) == {self._width - 1}
        if lines_look_like_rows:
            self._joined = self._joined or (line, line + lines - 1)
        else:
            self._trusts_quotes = True


def _first_lines(file: IO[str]) -> tuple[list[str], bool]:
    """Return the file's first lines, and whether they are all that it has."""
    lines = [file.readline().removeprefix("\ufeff")]
    characters = len(lines[0])
    for line in file:
        lines.append(line)
        characters += len(line)
        if len(lines) == _SAMPLED_LINES or (characters > _SAMPLED_CHARACTERS and len(lines) >= 10):
            return lines, False
    return lines, True


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """Raise `csv`'s limit, which is one for the whole process, and put it back."""
    before = csv.field_size_limit(LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@contextlib.contextmanager
def opened_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding, newline="") as file:
            yield file
    except UnicodeError as error:
        raise _not_text(path, encoding) from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error


def _too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"line {line} of {path} has a cell that is too long: the most is {LONGEST_CELL:,} characters. "
        "Shorten it, or remove its column."
    )


def _not_text(path: Path, encoding: str) -> DataError:
    return DataError(
        f"{path} is not text in {encoding}. Save it as UTF-8, or name its encoding, as with "
        f"{setting('encoding', 'cp1252')} or {setting('encoding', 'utf-16')}."
    )
