"""Finding x_train, y_train, x_test and y_test in a file or folder, and decoding them once for each host."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data import formats, hdf5, images
from fastdist._data.errors import DataError
from fastdist._data.sharing import READ_ERRORS, Arrays, Pending, host_reading
from fastdist._files import reason

Planned: TypeAlias = dict[str, NDArray[Any] | Pending]
_HDF5_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))", re.IGNORECASE)
_NPY_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))\.npy", re.IGNORECASE)
_IDX_NAME = re.compile(
    r"((?:[^.].*[-_.])?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d+(?:-\w+)?(\.gz)?", re.IGNORECASE
)


class Wanted(NamedTuple):
    """What to read. Except for training, that is the test split if there is one, and else the other."""

    use: str = "train"  # or "score", or "predict"
    picture: int | tuple[int, ...] | None = None  # the side of a square, or an example's shape


class Found(NamedTuple):
    arrays: Arrays  # as they were stored
    notes: list[str]
    files: list[str] | None = None  # if the examples are pictures, those of the last split


def read_arrays(path: Path, group: Group, wanted: Wanted) -> Found:
    """A collective."""
    with host_reading(path, group) as host:
        with failing_together(group, *READ_ERRORS):
            planned, notes, files = _plan(path, wanted)
        return Found(host.decode(planned), notes, files)


def _plan(path: Path, wanted: Wanted) -> tuple[Planned, list[str], list[str] | None]:
    read: Callable[[Path, str], NDArray[Any] | Pending]
    try:
        names = (
            sorted(entry.name + "/" * entry.is_dir() for entry in path.iterdir()) if path.is_dir() else None
        )
    except OSError as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error
    if names is not None:
        npy, idx = _keys(_NPY_NAME, names), _idx_names(names)
        if npy and idx:
            raise DataError(f"{path} holds both .npy and IDX data. Give each its own folder.")
        listings = {} if npy or idx else images.listings(path)
        if any(listing.files for listing in listings.values()):
            return _pictures(path, listings, wanted)
        found, read = npy or idx, _read_npy if npy else _read_idx
    elif path.suffix.lower() in hdf5.SUFFIXES:
        names, read = hdf5.names_in(path), hdf5.read_dataset
        found = _keys(_HDF5_NAME, names)
    elif wanted.use == "predict" and path.suffix.lower() != ".npz":
        return {"x_test": formats.read_npy(path)}, [], None
    else:
        names, read = formats.npz_members(path), formats.read_npz_member
        found = _keys(_NPY_NAME, names)
    if isinstance(wanted.picture, int):
        raise DataError(f"--image-size is for a folder of pictures, which {path} is not. Leave it out.")
    return {key: read(path, _only(path, key, names, found)) for key in _needed(set(found), wanted)}, [], None


def _read_npy(folder: Path, name: str) -> NDArray[Any] | Pending:
    return formats.read_npy(folder / name)


def _read_idx(folder: Path, name: str) -> NDArray[Any] | Pending:
    return formats.read_idx(folder / name)


def _needed(present: set[str], wanted: Wanted) -> list[str]:
    splits = ["test"] if present & {"x_test", "y_test"} else []
    splits = ["train", *splits] if wanted.use == "train" else splits or ["train"]
    return [f"{kind}_{split}" for split in splits for kind in ("x" if wanted.use == "predict" else "xy")]


def _pictures(
    path: Path, listings: dict[str, images.Listing], wanted: Wanted
) -> tuple[Planned, list[str], list[str]]:
    keys = _needed({f"x_{split}" for split, listing in listings.items() if listing.files}, wanted)
    if keys[0][2:] not in listings or not listings[keys[0][2:]].files:
        raise DataError(
            f"{path} has no pictures to train on. Put them in train/, in a folder for each class."
        )
    shape = wanted.picture
    if not isinstance(shape, tuple):
        shape = images.shape_for(listings[keys[0][2:]], shape)
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise DataError(f"{path} holds pictures, but examples of shape {shape} are needed.")
    planned: Planned = {}
    for key in keys:
        listing = listings[key[2:]]
        planned[key] = images.read_pictures(listing, shape) if key[0] == "x" else images.labels_of(listing)
    strays = sum(listing.strays for listing in listings.values())
    note = f"Pictures: read at {shape[0]}x{shape[1]} in {'colour' if shape[2] == 3 else 'grey'}"
    note += f"; {strays:,} other file{'s' * (strays > 1)} left out" if strays else ""
    return planned, [note], listing.files


def _keys(pattern: re.Pattern[str], names: list[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        if match := pattern.fullmatch(name):
            found[match[1].lower()].append(name)
    return found


def _idx_names(names: list[str]) -> dict[str, list[str]]:
    # A file often lies beside its own archive: take the one that can be mapped.
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(names, key=lambda name: name.lower().endswith(".gz")):
        if match := _IDX_NAME.fullmatch(name.lower()):
            key = f"{'x' if match[3] == 'images' else 'y'}_{'train' if match[2] == 'train' else 'test'}"
            by_prefix[key].setdefault(match[1], name)
    return {key: list(files.values()) for key, files in by_prefix.items()}


def _only(path: Path, key: str, names: list[str], found: dict[str, list[str]]) -> str:
    if key not in found:
        raise DataError(
            f"{path} has no {key}; it holds {names[:8]}{' and more' if names[8:] else ''}. Data is a .csv, "
            ".tsv or .parquet table; an .npz, an .h5 or a folder of .npy files, with x_train, y_train and "
            "optionally x_test, y_test; a folder of IDX files; or a folder of pictures for each class."
        )
    if len(found[key]) > 1:
        raise DataError(f"{path} has several candidates for {key}: {found[key]}. Keep one.")
    return found[key][0]
