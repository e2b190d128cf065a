"""Finding x_train, y_train, x_test and y_test in a file or folder, and decoding them once for each host."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data import folders, formats, hdf5, images
from fastdist._data.errors import DataError
from fastdist._data.sharing import READ_ERRORS, Arrays, Pending, host_reading
from fastdist._files import reason
from fastdist._wording import counted, listed, setting

Planned: TypeAlias = dict[str, NDArray[Any] | Pending]
_HDF5_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))", re.IGNORECASE)
_NPY_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))\.npy", re.IGNORECASE)
_IDX_NAME = re.compile(
    r"((?:[^.].*[-_.])?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d+(?:-\w+)?(\.gz)?", re.IGNORECASE
)


class Wanted(NamedTuple):
    """What to read. Except for training, that is the test split if there is one, and else the other."""

    use: str = "train"  # or "score", or "predict"
    picture: int | images.Format | None = None  # the side of a square, or all that a model needs
    former_rules: bool = False  # see _migrations


class Found(NamedTuple):
    arrays: Arrays  # as they were stored
    notes: list[str]
    files: list[str] | None = None  # if the examples are pictures, those of the last split
    pictures: images.Format | None = None


def read_arrays(path: Path, group: Group, wanted: Wanted) -> Found:
    """A collective."""
    with host_reading(path, group) as host:
        with failing_together(group, *READ_ERRORS):
            planned, found = _plan(path, wanted)
        return found._replace(arrays=host.decode(planned))


def _plan(path: Path, wanted: Wanted) -> tuple[Planned, Found]:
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
        notes: list[str] = []
        labelled = wanted.use != "predict"
        listings = {} if npy or idx else folders.splits_in(path, labelled, wanted.former_rules, notes)
        if any(listing.files for listing in listings.values()):
            return _pictures(path, listings, wanted, notes)
        found, read = (
            npy or idx,
            lambda path, name: (formats.read_npy if npy else formats.read_idx)(path / name),
        )
    elif path.suffix.lower() in hdf5.SUFFIXES:
        names, read = hdf5.names_in(path, not wanted.former_rules), hdf5.read_dataset
        found = _keys(_HDF5_NAME, names)
    elif wanted.use == "predict" and path.suffix.lower() in folders.SUFFIXES:
        return _pictures(path, {"test": folders.Listing(path.parent, [path.name], 0)}, wanted, [])
    elif wanted.use == "predict" and path.suffix.lower() != ".npz":
        return {"x_test": formats.read_npy(path)}, Found({}, [])
    else:
        names, read = formats.npz_members(path), formats.read_npz_member
        found = _keys(_NPY_NAME, names)
    if isinstance(wanted.picture, int):
        raise DataError(
            f"{setting('image_size')} is for a folder of pictures, which {path} is not. Leave it out."
        )
    keys = _needed(set(found), wanted)
    return {key: read(path, _only(path, key, names, found)) for key in keys}, Found({}, [])


def _needed(present: set[str], wanted: Wanted) -> list[str]:
    splits = ["test"] if present & {"x_test", "y_test"} else []
    splits = ["train", *splits] if wanted.use == "train" else splits or ["train"]
    return [f"{kind}_{split}" for split in splits for kind in ("x" if wanted.use == "predict" else "xy")]


def _pictures(
    path: Path, listings: dict[str, folders.Listing], wanted: Wanted, notes: list[str]
) -> tuple[Planned, Found]:
    keys = _needed({f"x_{split}" for split, listing in listings.items() if listing.files}, wanted)
    if (first := listings.get(keys[0][2:])) is None or not first.files:
        raise DataError(
            f"{path} has no pictures to train on. Put them in train/, in a folder for each class."
        )
    form = wanted.picture
    if not isinstance(form, images.Format):
        form = images.format_for(first.paths(), form, notes)
        form = form._replace(depth=8) if wanted.former_rules else form
    if len(form.shape) != 3 or form.shape[2] not in (1, 3):
        raise DataError(f"{path} holds pictures, but examples of shape {form.shape} are needed.")
    planned: Planned = {}
    for key in keys:
        listing = listings[key[2:]]
        planned[key] = (
            images.read_pictures(str(listing.folder), listing.paths(), form)
            if key[0] == "x"
            else listing.labels()
        )
    if wanted.use == "train":
        height, width, channels = form.shape
        colour = ("colour" if channels == 3 else "grey") + " of 16 bits" * (form.depth == 16)
        notes.append(f"Pictures: read at {height}x{width} in {colour} (or pass {setting('image_size')})")
        notes.append(f"Classes: {listed(f'{name} ({count:,})' for name, count in first.classes().items())}")
    else:
        notes = [f"Read {counted(len(first.files), 'picture')} in {first.folder}"]
    if strays := sum(listings[split].strays for split in {key[2:] for key in keys}):
        notes.append(f"Left out: {counted(strays, 'other file')}")
    return planned, Found({}, notes, listing.files, form)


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
            ".tsv, .xlsx or .parquet table; an .npz, an .h5 or a folder of .npy files, with x_train, y_train "
            "and optionally x_test, y_test; a folder of IDX files; or a folder of pictures for each class."
        )
    if len(found[key]) > 1:
        raise DataError(f"{path} has several candidates for {key}: {found[key]}. Keep one.")
    return found[key][0]
