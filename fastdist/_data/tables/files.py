"""Opening a table: CSV and Parquet through DuckDB, a workbook through calamine, or one that Python holds."""

import codecs
import contextlib
import functools
import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.reading import Reading, is_path
from fastdist._data.tables import csv_file
from fastdist._data.tables.numbers import NO_NUMBER, decimal_mark_of, number_in
from fastdist._data.tables.table import (
    MISSING,
    PADDING,
    Cells,
    Column,
    Table,
    column_names,
    holds_columns,
    normalised,
    table_in_memory,
    table_of,
    text_of,
)
from fastdist._files import needed, reason
from fastdist._wording import counted, setting

_PARQUET, _WORKBOOK = (".parquet", ".pq"), (".xlsx", ".xlsm")
_TEXT = tuple(f".{kind}{end}" for kind in ("csv", "tsv", "tab", "txt") for end in ("", ".gz"))
_SETTINGS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d,]*\)")
_SAMPLED_ROWS, _FETCHED_CELLS = 100, 1 << 20


def is_table(source: Any) -> bool:
    if not is_path(source):
        return holds_columns(source)
    return Path(source).name.lower().endswith((*_PARQUET, *_WORKBOOK, *_TEXT)) and not os.path.isdir(source)


@contextlib.contextmanager
def open_table(source: Any, name: str, reading: Reading, warnings: list[str]) -> Iterator[Table]:
    """Open a file, or what Python holds under `name`. Its columns can be read until the block ends."""
    with contextlib.ExitStack() as stack:
        if not is_path(source):
            table = table_in_memory(source, name)
        elif (path := Path(source)).suffix.lower() in _WORKBOOK:
            table = _workbook(path, reading, warnings)
        elif path.suffix.lower() in _PARQUET:
            table = _parquet(stack.enter_context(_database(path)), path, reading)
        else:
            table = _csv(stack.enter_context(_database(path)), path, reading, warnings, stack)
        if reading.decimal:
            table.decimal, table.decimal_is_given = reading.decimal, True
        yield table


def _workbook(path: Path, reading: Reading, warnings: list[str]) -> Table:
    calamine = needed("python_calamine", "python-calamine", f"Reading {path}")
    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
            rows = book.get_sheet_by_index(0).to_python()
    except (OSError, calamine.CalamineError) as error:
        raise DataError(f"cannot read {path} as a workbook: {reason(error)}") from error
    while rows and not any(map(text_of, rows[-1])):
        rows.pop()
    if not rows:
        raise DataError(f"the first sheet of {path} is empty.")
    head = [list(map(text_of, row)) for row in rows[:_SAMPLED_ROWS]]
    titles = csv_file.titles_above(head, len(rows[0]), reading.header)
    headers, body = _headers(head[titles], reading), rows[titles + reading.header :]
    contents = [[None if row[place] == "" else row[place] for row in body] for place in range(len(headers))]
    table = table_of(str(path), headers, contents)
    if len(book.sheet_names) > 1:
        table.notes.append(f"only the first sheet, {book.sheet_names[0]!r}, of {len(book.sheet_names)}")
    _describe_header(table, titles, reading, warnings)
    return table


def _headers(first: list[str], reading: Reading) -> list[str]:
    return first if reading.header else [str(place + 1) for place in range(len(first))]


def _describe_header(table: Table, titles: int, reading: Reading, warnings: list[str]) -> None:
    if not reading.header:
        return
    table.notes += [f"{counted(titles, 'line')} above the header skipped"] * bool(titles)
    table.advice = (
        f" If those look wrong, make the header the first line, or pass {setting('header', False)}."
    )
    numbers = [h for h in table.headers if number_in(h) is not None or number_in(h, ",") is not None]
    counting = [str(place) for place in range(len(numbers) + 1)]
    if 2 * len(numbers) > len(table.headers) and numbers not in (counting[:-1], counting[1:]):
        warnings.append(
            f"the first line of {table.name} is taken as its header, but holds numbers such as {numbers[0]}. "
            f"If it is a row, pass {setting('header', False)}, which names the columns 1, 2 and so on."
        )


@contextlib.contextmanager
def _database(path: Path) -> Iterator[Any]:
    duckdb = needed("duckdb", "duckdb", f"Reading {path}")
    try:
        if path.stat().st_size == 0:
            raise DataError(f"{path} is empty.")
        if os.fsencode(path.absolute()).decode(errors="replace") != str(path.absolute()):
            raise DataError(f"cannot read {path.absolute()}: a table's path must be UTF-8. Rename it.")
        with duckdb.connect(config=_SETTINGS) as database:
            database.execute("set enable_progress_bar = false")
            yield database
    except OSError as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error
    except duckdb.OutOfMemoryException:
        raise DataError(
            f"{path} does not fit in memory. Save it as Parquet, or as .npy files, which are mapped."
        ) from None
    except (duckdb.Error, UnicodeError) as error:
        raise DataError(f"cannot read {path}: {str(error).splitlines()[0][:200]}") from error


def _parquet(database: Any, path: Path, reading: Reading) -> Table:
    file = [glob.escape(str(path.absolute()))]
    database.execute("create table rows as from read_parquet(?, hive_partitioning=false)", file)
    # The file's own names, since DuckDB changes one of T and t. Its fields are listed depth first.
    headers, inner = [], 0
    for name, children in database.execute(
        "select name, num_children from parquet_schema(?)", file
    ).fetchall()[1:]:
        headers += [name] * (inner == 0)
        inner = max(inner - 1, 0) + (children or 0)
    (rows,) = database.execute("select count(*) from rows").fetchone()
    return _Queries(database, rows, reading.decimal, guess=False).table(str(path), headers)


def _csv(
    database: Any, path: Path, reading: Reading, warnings: list[str], stack: contextlib.ExitStack
) -> Table:
    """Let DuckDB read the file itself if that gives a row for each line, and otherwise a plain copy."""
    import duckdb

    layout = csv_file.layout_of(path, reading)
    width = len(layout.first)
    # Cells stay text, so that no guess at a type hides one. Nothing from the file enters a query.
    columns = ", ".join(f"'c{place}': 'varchar'" for place in range(width))
    reader = (
        f"read_csv(?, delim=?, header=?, compression=?, nullstr=?, columns={{{columns}}}, auto_detect=false, "
        """quote='"', escape='"', comment='', allow_quoted_nulls=false, hive_partitioning=false)"""
    )

    def load(*source: Any) -> int:
        return database.execute(f"create or replace table rows as from {reader}", [*source, ""]).fetchone()[0]

    compression = "gzip" if path.suffix.lower() == ".gz" else "none"
    source, rows = (glob.escape(str(path.absolute())), layout.separator, reading.header, compression), None
    if layout.starts_plainly and codecs.lookup(reading.encoding).name == "utf-8":
        lines = csv_file.count_lines(path) - reading.header
        with contextlib.suppress(duckdb.InvalidInputException):
            rows = lines if load(*source) == lines else None
    if rows is None:
        database.execute("drop table if exists rows")
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.csv")
        rows = csv_file.write_plainly(layout, copy, warnings)
        source = glob.escape(str(copy)), ",", True, "none"
        if (found := load(*source)) != rows:
            raise DataError(
                f"cannot read {path}: {found:,} of its {rows:,} rows arrived. Save it as Parquet."
            )

    # The first cell settles most rows.
    cells = ", ".join(f"c{place}" for place in range(width))
    filled = f"case when trim(c0, $1) <> '' then true else trim(concat({cells}), $1) <> '' end"
    (kept,) = database.execute(
        f"select coalesce(max(rowid) + 1, 0) from rows where {filled}", [PADDING]
    ).fetchone()

    def bare_missing(column: Column) -> NDArray[np.bool_]:
        cell = f"c{column.place}"  # padding keeps DuckDB from seeing a null, and is seldom within quotes
        query = f"select {cell} is null or trim({cell}) <> {cell} as bare from {reader}"
        return database.execute(query, [*source, list(MISSING)]).fetchnumpy()["bare"][:kept]

    queries = _Queries(database, kept, reading.decimal, guess=layout.separator != ",")
    table = queries.table(str(path), _headers(layout.first, reading))
    table.bare_missing = bare_missing
    _describe_header(table, layout.titles, reading, warnings)
    table.notes += [f"{counted(rows - kept, 'empty row')} at the end left out"] * (kept < rows)
    return table


class _Queries:
    """Reads the columns of DuckDB's table `rows`, naming each by its number.

    A query takes time for every column of the table, so each fetches a block of like columns.
    """

    def __init__(self, database: Any, rows: int, decimal: str | None, *, guess: bool) -> None:
        self._database, self._rows = database, rows
        self._types = [field[1] for field in database.execute("describe rows").fetchall()]
        texts = [place for place, kind in enumerate(self._types) if kind == "VARCHAR"]
        head = self._fetch(texts, self._text, min(rows, _SAMPLED_ROWS))
        samples = {place: set(map(normalised, cells)).difference(NO_NUMBER) for place, cells in head.items()}
        self._decimal = decimal or (decimal_mark_of(samples.values()) if guess else None)
        self._numeric = {place for place, kind in enumerate(self._types) if _NUMERIC_TYPE.fullmatch(kind)}
        mark = self._decimal or "."
        self._numeric |= {p for p in texts if all(number_in(text, mark) is not None for text in samples[p])}
        size = max(1, _FETCHED_CELLS // max(1, rows))
        self._blocks: dict[int, tuple[int, ...]] = {}
        for like in (sorted(self._numeric), sorted(set(range(len(self._types))) - self._numeric)):
            for block in (tuple(like[start : start + size]) for start in range(0, len(like), size)):
                self._blocks |= dict.fromkeys(block, block)
        self._latest: dict[tuple[str, bool], dict[int, Any]] = {}

    def table(self, name: str, headers: list[str]) -> Table:
        columns = [
            Column(
                each,
                place,
                "number" if _NUMERIC_TYPE.fullmatch(kind) else "boolean" if kind == "BOOLEAN" else "text",
                functools.partial(self._cells, place),
                functools.partial(self._plain_numbers, place),
            )
            for place, (each, kind) in enumerate(zip(column_names(headers, name), self._types, strict=True))
        ]
        return Table(name, self._rows, list(map(normalised, headers)), columns, self._decimal)

    def _cells(self, place: int) -> Cells:
        return Cells.of(self._column(place, self._text))

    def _plain_numbers(self, place: int) -> NDArray[np.float64] | None:
        if place not in self._numeric or np.ma.is_masked(found := self._column(place, self._number)):
            return None
        return np.asarray(found)

    def _text(self, place: int) -> str:
        cell = f"#{place + 1}"
        if self._types[place] == "TIMESTAMP WITH TIME ZONE":  # in UTC, and not in this machine's zone
            cell = f"make_timestamp(epoch_us({cell}))"
        elif self._types[place] in ("FLOAT", "DOUBLE"):
            cell = f"nullif({cell}, 'nan')"
        return f"coalesce({cell}::varchar, '')"

    def _number(self, place: int) -> str:
        """NaN for a missing cell, and null for one that needs a closer look."""
        cell = f"#{place + 1}"
        if self._types[place] != "VARCHAR":
            return f"coalesce({cell}::double, 'nan')"
        # DuckDB would read 1_1 as eleven.
        doubtful, plain = f"contains({cell}, '_')", cell
        if self._decimal == ",":
            doubtful, plain = f"{doubtful} or contains({cell}, '.')", f"replace({cell}, ',', '.')"
        words = ", ".join(f"'{word}'" for word in NO_NUMBER)
        absent = f"case when {cell} is null or trim({cell}) in ({words}) then 'nan'::double end"
        return f"case when {doubtful} then null else coalesce(try_cast({plain} as double), {absent}) end"

    def _column(self, place: int, expression: Callable[[int], str]) -> Any:
        key = expression.__name__, place in self._numeric
        if place not in self._latest.get(key, ()):
            self._latest.pop(key, None)
            self._latest[key] = self._fetch(self._blocks[place], expression, self._rows)
        return self._latest[key][place]

    def _fetch(self, places: Any, expression: Callable[[int], str], rows: int) -> dict[int, Any]:
        if not places:
            return {}
        wanted = ", ".join(f"{expression(place)} as v{place}" for place in places)
        limit = f" limit {rows}" * (rows <= _SAMPLED_ROWS)
        found = self._database.execute(f"select {wanted} from rows{limit}").fetchnumpy()
        return {place: found[f"v{place}"][:rows] for place in places}
