"""HDF5 files, through h5py."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.sharing import PendingArray
from fastdist._ops.partitioning import rows_of
from fastdist._util.files import needed, reason

SUFFIXES = (".h5", ".hdf5", ".hdf")
_DEEPEST_SOURCE = 20  # virtual data sets may form a circle


def names_in(path: Path) -> list[str]:
    """List the data sets and the broken links. A data set with one name under two paths counts once."""
    with _opened(path) as file:
        names: list[str] = []
        groups = [("", file)]
        seen = {file["/"].id}
        for prefix, group in groups:  # the list grows as groups are found
            for name in group:
                item = group.get(name)
                is_group = hasattr(item, "keys")
                identity: object
                if item is None:  # a broken link
                    identity = prefix + name
                elif is_group:
                    identity = item.id
                else:
                    identity = (item.id, name)
                if identity in seen:
                    continue
                seen.add(identity)
                if is_group:
                    groups.append((f"{prefix}{name}/", item))
                else:
                    names.append(prefix + name)
        return names


def read_dataset(path: Path, name: str) -> NDArray[Any] | PendingArray:
    """Read a data set of text, or plan to read one of numbers."""

    def fill(array: NDArray[Any], part: int, parts: int) -> None:
        rows = rows_of(part, parts, len(array))
        if array[rows].size:
            with _opened(path) as file:
                file[name].read_direct(array, rows, rows)

    with _opened(path) as file:
        dataset = _complete_dataset(file, name, path)
        if dataset.dtype.kind in "OS":  # h5py knows their encoding, and refuses what is no text
            return np.array(dataset.asstr("utf-8")[()], object)
        if not dataset.shape:
            raise DataError(f"{name} in {path} is no array: it has the shape {dataset.shape}.")
        return PendingArray(f"{name} in {path}", dataset.shape, dataset.dtype, fill)


def _complete_dataset(file: Any, name: str, path: Path, depth: int = 0) -> Any:
    """Return the data set, if all that it needs is there. HDF5 would read a missing source as zeros."""
    h5py = sys.modules["h5py"]
    dataset = file.get(name)
    if dataset is None:
        link = file.get(name, getlink=True)
        if hasattr(link, "path"):
            target = f"{link.path} in {getattr(link, 'filename', path)}"
            raise DataError(f"{name} in {path} is a link to {target}, which is missing.")
        raise DataError(f"{name} in {path} is missing.")
    if not isinstance(dataset, h5py.Dataset) or depth > _DEEPEST_SOURCE:
        raise DataError(f"{name} in {path} is no array.")
    properties = dataset.id.get_create_plist()
    for code, _, _, title in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise DataError(
                f"{name} in {path} needs the filter {code} {title.decode('latin-1')[:40]!r}, which h5py "
                "lacks. Set HDF5_PLUGIN_PATH to the folder of its plugin, or save the data with gzip."
            )
    if dataset.is_virtual:
        _require_sources(dataset, name, path, depth)
    return dataset


def _require_sources(dataset: Any, name: str, path: Path, depth: int) -> None:
    """Check that every source of a virtual data set is in a place where HDF5 looks for it."""
    holder = Path(dataset.file.filename)
    sources = {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}
    for source, inner in sources:
        if source == ".":
            places = [holder]
        else:
            places = [holder.parent / source, Path(source), holder.parent / Path(source).name]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise DataError(
                f"{name} in {path} is virtual, and its source {source} is missing. Put it beside {holder}."
            )
        with _opened(found) as other:
            _complete_dataset(other, inner, found, depth + 1)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = needed("h5py", "h5py", f"Reading {path}")
    try:
        path.stat()  # for a plain message
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, UnicodeError) as error:
        raise DataError(f"cannot read {path} as HDF5: {reason(error).splitlines()[0]}") from error
