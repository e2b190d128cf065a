"""The layout of a CSV: its separator and its header, and the lines that its rows take."""

import contextlib
import csv
import gzip
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fastdist._data.errors import DataError
from fastdist._data.reading import Reading
from fastdist._data.tables.table import MISSING, PADDING
from fastdist._files import reason
from fastdist._wording import counted, setting

_SEPARATORS = "\t;|,"  # a comma is the likeliest to be part of a cell, so it loses a tie
_SAMPLED_LINES = 100
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Layout:
    path: Path
    encoding: str
    separator: str
    quote: str
    titles: int  # the records above the first of the table, with the empty ones
    first: list[str]  # the header, or else the first row
    has_header: bool
    starts_plainly: bool  # with that record, on one line


def layout_of(path: Path, reading: Reading) -> Layout:
    """Choose the separator that gives most of the first lines one number of cells, of at least two."""
    with _opened(path, reading.encoding) as file:
        lines = list(itertools.islice(_without_mark(file), _SAMPLED_LINES))
    if any("\0" in line for line in lines[:1]):
        raise _not_text(path, reading.encoding)
    best: tuple[tuple[bool, float, bool], str, int, list[list[str]]] | None = None
    for separator in _SEPARATORS:
        records = []
        with contextlib.suppress(csv.Error):  # the whole file is checked later
            for record in csv.reader(lines, delimiter=separator, skipinitialspace=True):
                records.append(record)
        if widths := [len(record) for record in records if not _is_blank(record)]:
            width, count = Counter(widths).most_common(1)[0]
            names = records[titles_above(records, width, reading.header)]
            if widths[0] == 1 < width and sum(any(map(str.isalpha, name)) for name in names) < 2:
                width, count = 1, widths.count(1)  # one column of cells such as 2,6 is no table with a title
            merit = width > 1, count / len(widths), widths[0] == width
            if best is None or merit > best[0]:
                best = merit, separator, width, records
    if best is None:
        raise DataError(f"{path} is empty.")
    _, separator, width, records = best
    titles = titles_above(records, width, reading.header)
    first, quote = records[titles], '"'
    if reading.header and all(len(cell) > 2 and cell[0] == cell[-1] == "'" for cell in first):
        first, quote = [cell[1:-1] for cell in first], "'"
    plain = titles == 0 and quote == '"' and not any("\n" in cell or "\r" in cell for cell in first)
    return Layout(path, reading.encoding, separator, quote, titles, first, reading.header, plain)


def titles_above(records: list[list[str]], width: int, has_header: bool) -> int:
    """Count the records before the table: empty ones and, above a header, those with too little in them."""
    filled = [sum(bool(cell.strip(PADDING)) for cell in record) for record in records]
    for place, record in enumerate(records):
        is_title = len(record) <= width / 2 or (filled[place] <= 1 and max(filled) > 2) or not filled[place]
        if not (is_title if has_header else _is_blank(record)):
            return place
    return 0


def count_lines(path: Path) -> int:
    """Count the lines up to the last that is not empty."""
    count = trailing = 0
    with _opened(path, None) as file:
        while chunk := file.read(_CHUNK):
            count += chunk.count(b"\n")
            content = len(chunk.rstrip(b"\r\n"))
            trailing = chunk.count(b"\n", content) + (0 if content else trailing)
    return count - trailing + 1


def write_plainly(layout: Layout, target: Path, warnings: list[str]) -> int:
    """Write a standard CSV in UTF-8, and count its rows. A broken row is an error that names its line."""
    # Spark and MySQL escape a quote with a backslash, and many programs quote nothing between tabs.
    quotings: list[dict[str, Any]] = [{}, {"escapechar": "\\"}]
    quotings += [{"quoting": csv.QUOTE_NONE}] * (layout.separator == "\t")
    errors = []
    for quoting in quotings:
        try:
            with target.open("w", encoding="utf-8", newline="") as file:
                return _copy_rows(layout, quoting, file, warnings)
        except DataError as error:
            errors.append(error)
        except OSError as error:
            raise DataError(
                f"cannot write a copy of {layout.path} in {target.parent}: {reason(error)}"
            ) from error
    raise errors[0]


def _copy_rows(layout: Layout, quoting: dict[str, Any], file: IO[str], warnings: list[str]) -> int:
    width, rows, merged = len(layout.first), 0, None
    writer, quoting_writer = csv.writer(file), csv.writer(file, quoting=csv.QUOTE_ALL)
    writer.writerow(range(width))  # DuckDB takes the first line end for the kind that the file has
    quoted_words = {word: f"{layout.quote}{word}{layout.quote}" for word in MISSING if word}
    for number, lines, record in _records(layout, quoting):
        if _is_blank(record) and width > 1:
            continue
        record = record or [""]
        if len(record) < width or any(cell.strip(PADDING) for cell in record[width:]):
            raise DataError(
                f"line {number} of {layout.path} has {counted(len(record), 'cell')}, but the "
                f"{'header' if layout.has_header else 'first row'} has {width}. Give each row as many cells."
            )
        if len(lines) > 1 < width and all(line.count(layout.separator) == width - 1 for line in lines):
            merged = merged or (number, number + len(lines) - 1)
        # Whether NA was in quotes decides whether it is a label.
        quoted = any(quoted_words[word] in "".join(lines) for word in quoted_words.keys() & record)
        (quoting_writer if quoted else writer).writerow(record[:width])
        rows += 1
    if merged:
        warnings.append(
            f"lines {merged[0]} to {merged[1]} of {layout.path} each look like a row, but are read as one, "
            "because a quote opens in the first and closes in the last. If they are rows, remove the quotes."
        )
    return rows


def _records(layout: Layout, quoting: dict[str, Any]) -> Iterator[tuple[int, list[str], list[str]]]:
    """For each record below the header: the number of its first line, its lines, and its cells."""
    lines: list[str] = []

    def noting(file: IO[str]) -> Iterator[str]:
        for line in _without_mark(file):
            lines.append(line)
            yield line

    dialect: dict[str, Any] = {"delimiter": layout.separator, "skipinitialspace": True}
    with _opened(layout.path, layout.encoding) as file:
        source = noting(file)
        list(itertools.islice(csv.reader(source, **dialect), layout.titles + layout.has_header))
        number = len(lines) + 1
        lines.clear()
        try:
            for record in csv.reader(source, **dialect, quotechar=layout.quote, **quoting, strict=True):
                yield number, lines, record
                number += len(lines)
                lines.clear()
        except csv.Error as error:
            raise DataError(
                f"line {number} of {layout.path} has a quote that does not close at the end of its cell "
                f"({error}). Remove it, or put the cell in quotes and double those within."
            ) from error


def _is_blank(record: list[str]) -> bool:
    return len(record) < 2 and not "".join(record).strip(PADDING)


def _without_mark(file: IO[str]) -> Iterator[str]:
    """The lines, without a byte-order mark."""
    return itertools.chain([file.readline().removeprefix("\ufeff")], file)


@contextlib.contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding, newline="") if encoding else opener(path, "rb") as file:
            yield file
    except UnicodeError as error:
        raise _not_text(path, encoding) from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error


def _not_text(path: Path, encoding: str | None) -> DataError:
    return DataError(
        f"{path} is not text in {encoding}. Save it as UTF-8, or name its encoding, as with "
        f"{setting('encoding', 'cp1252')} or {setting('encoding', 'utf-16')}."
    )
