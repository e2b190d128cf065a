"""HDF5 files, through h5py."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.sharing import Pending
from fastdist._files import needed, reason
from fastdist._ops.partition import rows_of

SUFFIXES = (".h5", ".hdf5", ".hdf")


def names_in(path: Path) -> list[str]:
    with _opened(path) as file:
        names: list[str] = []
        file.visititems(lambda name, item: names.append(name) if hasattr(item, "dtype") else None)
        return names


def read_dataset(path: Path, name: str) -> NDArray[Any] | Pending:
    def fill(array: NDArray[Any], part: int, parts: int) -> None:
        rows = rows_of(part, parts, len(array))
        if array[rows].size:
            with _opened(path) as file:
                file[name].read_direct(array, rows, rows)

    with _opened(path) as file:
        dataset = file[name]
        if dataset.dtype.kind in "OS":  # h5py knows their encoding, and refuses what is no text
            return np.array(dataset.asstr("utf-8")[()], str)
        if not dataset.shape:
            raise DataError(f"{name} in {path} is no array: it has the shape {dataset.shape}.")
        return Pending(f"{name} in {path}", dataset.shape, dataset.dtype, fill)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = needed("h5py", "h5py", f"Reading {path}")
    try:
        path.stat()  # for a plain message
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, UnicodeError) as error:
        raise DataError(f"cannot read {path} as HDF5: {reason(error).splitlines()[0]}") from error
