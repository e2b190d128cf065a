"""Parquet files, and the Arrow columns that they and some DataFrames give."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.readers.table import Cells, Column, Table, text_of
from fastdist._util.files import needed, reason
from fastdist._util.wording import counted, listed, setting

SUFFIXES = (".parquet", ".pq")
_TICKS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SPLIT = re.compile(r"(?<![a-z])(train|test|val)(ing|id|idation)?(?![a-z])")


class ArrowColumn(Column):
    """A column that Arrow holds."""

    def __init__(self, array: Any) -> None:
        import pyarrow as pa

        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        if pa.types.is_duration(array.type):
            self.tick = _TICKS[array.type.unit]
            array = array.cast(pa.int64())
        elif pa.types.is_timestamp(array.type):  # in UTC, as Arrow stores it
            array = array.cast(pa.timestamp("us"), safe=False)
        elif pa.types.is_decimal(array.type):  # through its digits, which gives the nearest float
            array = array.cast(pa.string()).cast(pa.float64())
        if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
            self.kind = "number"
        elif pa.types.is_boolean(array.type):
            self.kind = "boolean"
        self._array = pa.chunked_array([array]) if isinstance(array, pa.Array) else array

    def cells(self, start: int = 0, stop: int | None = None) -> Cells:
        import pyarrow as pa

        array = self._array[start : self.rows if stop is None else stop]
        if self.kind != "text":
            array = array.cast(pa.string())
        try:
            distinct = array.dictionary_encode(null_encoding="encode").combine_chunks()
        except pa.ArrowNotImplementedError:  # lists and records
            return Cells.of(map(text_of, array.to_pylist()))
        cells = Cells(distinct.dictionary.to_pylist(), np.asarray(distinct.indices, np.intp))
        is_number = self.kind == "number"
        return cells.respelled(lambda value: "" if is_number and value == "nan" else text_of(value))

    def plain_numbers(self, mark: str | None, absent: Collection[str]) -> NDArray[np.float64] | None:
        if self.kind != "number":
            return None
        return np.asarray(self._array[: self.rows].cast("float64", safe=False))


def parts_in(folder: Path) -> list[Path]:
    """Return a folder's Parquet files. Beside them, it may hold only hidden files and Spark's `_SUCCESS`."""
    parts = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "_")):
            continue
        if "=" in entry.name and entry.is_dir():  # a partition, such as year=2024
            parts += parts_in(entry)
        elif entry.suffix.lower() in SUFFIXES:
            parts.append(entry)
        else:
            return []
    return parts


def read_parquet(path: Path) -> Table:
    """Read a file, or a folder of parts."""
    pa = needed("pyarrow", "pyarrow", f"Reading {path}")
    from pyarrow import parquet

    try:
        if path.is_dir():
            content, notes = _read_parts(path)
        else:
            with path.open("rb") as file:
                content = parquet.ParquetFile(file, pre_buffer=False).read(use_threads=False)
            notes = []
        columns: list[Column] = [ArrowColumn(array) for array in content.columns]
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError(f"cannot read {path}: {reason(error).splitlines()[0][:200]}") from error
    return Table(str(path), content.column_names, columns, content.num_rows, notes=notes)


def _read_parts(folder: Path) -> tuple[Any, list[str]]:
    """Return a folder's parts as one Arrow table, and a note for the log."""
    from pyarrow import dataset

    parts = parts_in(folder)
    splits = {match[1] for part in parts for match in _SPLIT.finditer(part.stem.lower())}
    if len(splits) > 1:
        raise DataError(
            f"{folder} holds parts of several splits: {listed((part.name for part in parts), 4)}. Name one "
            f"file, or a folder of one split; {setting('test')} takes the other."
        )
    files = [str(part.absolute()) for part in parts]
    base = str(folder.absolute())
    whole = dataset.dataset(files, format="parquet", partitioning="hive", partition_base_dir=base)
    first, *others = whole.get_fragments()
    for other in others:
        if set(other.physical_schema.names) != set(first.physical_schema.names):
            raise DataError(f"{other.path} has other columns than {first.path}. Keep one table in a folder.")
    return whole.to_table(), [f"in {counted(len(parts), 'part')}"]
