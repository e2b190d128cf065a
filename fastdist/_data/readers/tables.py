"""Which reader a table needs."""

from pathlib import Path
from typing import Any

from fastdist._comm import Group
from fastdist._comm.agreement import gather_json
from fastdist._data.readers import arrow, frames, workbook
from fastdist._data.readers.delimited import read_delimited
from fastdist._data.readers.table import Table
from fastdist._data.reading import ReadOptions, is_path

_TEXT = tuple(f".{kind}{end}" for kind in ("csv", "tsv", "tab", "txt", "data", "dat") for end in ("", ".gz"))


def is_table(source: Any, group: Group) -> bool:
    """Return whether the source is a table. Only the first rank looks into a folder. A collective."""
    return gather_json(group, group.rank == 0 and _is_table(source))[0]


def _is_table(source: Any) -> bool:
    if not is_path(source):
        return frames.holds_columns(source)
    path = Path(source)
    try:
        if path.is_dir():
            return bool(arrow.parts_in(path))
    except OSError:  # the reader will give the cause
        pass
    return path.name.lower().endswith((*arrow.SUFFIXES, *workbook.SUFFIXES, *_TEXT))


def read_table(source: Any, name: str, reading: ReadOptions) -> Table:
    """Read a file, a folder of Parquet parts, or what Python holds under `name`."""
    if not is_path(source):
        return frames.read_frame(source, name)
    path = Path(source)
    if path.name.lower().endswith(_TEXT):
        return read_delimited(path, reading)
    if path.suffix.lower() in workbook.SUFFIXES:
        return workbook.read_workbook(path, reading)
    return arrow.read_parquet(path)
