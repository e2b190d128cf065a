"""Finding x_train, y_train, x_test and y_test in a file or folder, and decoding them once for each host."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.errors import DataError
from fastdist._data.readers import hdf5, npy, picture_sets
from fastdist._data.readers.request import Planned, ReadRequest, ReadResult
from fastdist._data.sharing import READ_ERRORS, PendingArray, host_reading
from fastdist._util.files import reason
from fastdist._util.wording import setting

_HDF5_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))", re.IGNORECASE)
_NPY_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))\.npy", re.IGNORECASE)
_IDX_NAME = re.compile(
    r"((?:[^.].*[-_.])?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d+(?:-\w+)?(\.gz)?", re.IGNORECASE
)


def read_arrays(path: Path, group: Group, wanted: ReadRequest) -> ReadResult:
    """Read arrays or pictures. Only one rank of each host lists a folder. A collective."""
    with host_reading(path, group) as host:
        names, manifest = host.first(lambda: _contents(path, wanted))
        with failing_together(group, *READ_ERRORS):
            if manifest:
                planned, found = picture_sets.plan(path, manifest)
            else:
                planned, found = _plan_arrays(path, names, wanted)
        return found._replace(arrays=host.decode(planned))


def _contents(path: Path, wanted: ReadRequest) -> tuple[list[str] | None, picture_sets.Manifest | None]:
    """Return the names in a folder of arrays, and the manifest of pictures. At least one is None."""
    if not os.path.isdir(path):
        is_file_of_arrays = path.suffix.lower() in ("", ".npy", ".npz", *hdf5.SUFFIXES)
        if wanted.use == "predict" and not is_file_of_arrays:
            return None, picture_sets.manifest_of_file(path, wanted)
        return None, None
    try:
        names = sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in path.iterdir())
    except OSError as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error
    if _keys(_NPY_NAME, names) or _idx_names(names):
        return names, None
    manifest = picture_sets.manifest_of_folder(path, wanted)
    return (None, manifest) if manifest else (names, None)


def _plan_arrays(path: Path, names: list[str] | None, wanted: ReadRequest) -> tuple[Planned, ReadResult]:
    """Find the wanted arrays in a file or a folder, and plan how to read each."""
    read: Callable[[Path, str], NDArray[Any] | PendingArray]
    if names is not None:
        arrays, idx = _keys(_NPY_NAME, names), _idx_names(names)
        if arrays and idx:
            raise DataError(f"{path} holds both .npy and IDX data. Give each its own folder.")
        found = arrays or idx
        read = _read_npy_in if arrays else _read_idx_in
    elif path.suffix.lower() in hdf5.SUFFIXES:
        names, read = hdf5.names_in(path), hdf5.read_dataset
        found = _keys(_HDF5_NAME, names)
    elif wanted.use == "predict" and path.suffix.lower() != ".npz":
        return {"x_test": npy.read_npy(path)}, ReadResult({}, [], {})
    else:
        names, read = npy.npz_members(path), npy.read_npz_member
        found = _keys(_NPY_NAME, names)
    if isinstance(wanted.picture, int) or wanted.ignored:
        option = setting("ignore" if wanted.ignored else "image_size")
        raise DataError(f"{option} is for a folder of pictures, which {path} is not. Leave it out.")
    splits = wanted.splits_among([key[2:] for key in found])
    kinds = ["x"] if wanted.use == "predict" else ["x", "y"]
    keys = [f"{kind}_{split}" for split in splits for kind in kinds]
    planned = {key: read(path, _only(path, key, names, found)) for key in keys}
    return planned, ReadResult({}, [], {"splits": splits})


def _read_npy_in(folder: Path, name: str) -> NDArray[Any]:
    return npy.read_npy(folder / name)


def _read_idx_in(folder: Path, name: str) -> NDArray[Any] | PendingArray:
    return npy.read_idx(folder / name)


def _keys(pattern: re.Pattern[str], names: list[str]) -> dict[str, list[str]]:
    """Return the names that match the pattern, by their key, such as `x_train`."""
    found = defaultdict(list)
    for name in names:
        match = pattern.fullmatch(name)
        if match:
            found[match[1].lower()].append(name)
    return found


def _idx_names(names: list[str]) -> dict[str, list[str]]:
    """Return the names of IDX files by their key, such as `x_train`."""
    # A file often lies beside its own archive: take the one that can be mapped.
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(names, key=lambda name: name.lower().endswith(".gz")):
        match = _IDX_NAME.fullmatch(name.lower())
        if match:
            prefix = match[1]
            split = "train" if match[2] == "train" else "test"
            kind = "x" if match[3] == "images" else "y"
            by_prefix[f"{kind}_{split}"].setdefault(prefix, name)
    return {key: list(files.values()) for key, files in by_prefix.items()}


def _only(path: Path, key: str, names: list[str], found: dict[str, list[str]]) -> str:
    """Return the one name that was found for the key. Refuse none, or several."""
    if key not in found:
        raise DataError(
            f"{path} has no {key}; it holds {names[:8]}{' and more' if names[8:] else ''}. Data is a .csv, "
            ".tsv, .xlsx or .parquet table; an .npz, an .h5 or a folder of .npy files, with x_train, y_train "
            "and optionally x_test, y_test; a folder of IDX files; or a folder of pictures for each class."
        )
    if len(found[key]) > 1:
        raise DataError(f"{path} has several candidates for {key}: {found[key]}. Keep one.")
    return found[key][0]
