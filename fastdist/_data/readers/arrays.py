"""Finding x_train, y_train, x_test and y_test in a file or folder, and decoding them once for each host."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.errors import DataError
from fastdist._data.readers import folders, hdf5, npy, pictures
from fastdist._data.sharing import READ_ERRORS, Arrays, Pending, host_reading
from fastdist._util.files import MissingPackageError, reason
from fastdist._util.wording import counted, listed, setting

Planned: TypeAlias = dict[str, NDArray[Any] | Pending]
_HDF5_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))", re.IGNORECASE)
_NPY_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))\.npy", re.IGNORECASE)
_IDX_NAME = re.compile(
    r"((?:[^.].*[-_.])?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d+(?:-\w+)?(\.gz)?", re.IGNORECASE
)


class Wanted(NamedTuple):
    """What to read. Except for training, that is the test split if there is one, and else the other."""

    use: str = "train"  # or "score", or "predict"
    picture: int | pictures.Format | None = None  # the side of a square, or all that a model needs
    ignored: Sequence[str] = ()  # folders of pictures
    layout: dict[str, Any] | None = None  # all or some of what was found before


class Found(NamedTuple):
    arrays: Arrays  # as they were stored
    notes: list[str]
    layout: dict[str, Any]  # the splits that were read and, of pictures, their folders and suffixes
    files: list[str] | None = None  # if the examples are pictures, those of the last split
    format: pictures.Format | None = None


def read_arrays(path: Path, group: Group, wanted: Wanted) -> Found:
    """Read arrays or pictures. Only one rank of each host lists a folder. A collective."""
    with host_reading(path, group) as host:
        names, album = host.first(lambda: _contents(path, wanted))
        with failing_together(group, *READ_ERRORS):
            planned, found = _plan_pictures(path, album) if album else _plan_arrays(path, names, wanted)
        return found._replace(arrays=host.decode(planned))


def _contents(path: Path, wanted: Wanted) -> tuple[list[str] | None, dict[str, Any] | None]:
    """Return the names in a folder, or else all that is needed to read its pictures."""
    if not os.path.isdir(path):
        is_file_of_arrays = path.suffix.lower() in ("", ".npy", ".npz", *hdf5.SUFFIXES)
        if wanted.use == "predict" and not is_file_of_arrays and path.suffix.lower() in _suffixes():
            return None, _album(path, {"test": folders.Listing(path.parent, [path.name], [])}, wanted, [])
        return None, None
    try:
        names = sorted(entry.name + "/" * entry.is_dir() for entry in path.iterdir())
    except OSError as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error
    if _keys(_NPY_NAME, names) or _idx_names(names):
        return names, None
    notes: list[str] = []
    layout = wanted.layout or {}
    chosen = folders.Choice(tuple(layout.get("suffixes") or _suffixes()), wanted.ignored)
    if "folders" in layout:
        listings = {
            split: folders.listing_of(path / place, chosen) for split, place in layout["folders"].items()
        }
    else:
        listings = folders.splits_in(path, wanted.use != "predict", chosen, notes)
    if not any(listing.files for listing in listings.values()):
        return names, None
    return None, _album(path, listings, wanted, notes)


def _suffixes() -> tuple[str, ...]:
    """Without Pillow, the usual ones lead to the message that it is needed."""
    try:
        return tuple(pictures.readable_suffixes())
    except MissingPackageError:
        return (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


def _album(
    path: Path, listings: dict[str, folders.Listing], wanted: Wanted, notes: list[str]
) -> dict[str, Any]:
    """Choose the splits and the pictures' format, and return them as JSON."""
    splits = _splits([split for split, listing in listings.items() if listing.files], wanted)
    first = listings.get(splits[0])
    if first is None or not first.files:
        raise DataError(
            f"{path} has no pictures to train on. Put them in train/, in a folder for each class."
        )
    listings = {split: listings[split] for split in splits if split in listings}
    for listing in () if wanted.layout else listings.values():
        listing.require_all_read(labelled=wanted.use != "predict")
    form = wanted.picture
    if not isinstance(form, pictures.Format):
        form = pictures.format_for(first.paths(), form, notes)
    if len(form.shape) != 3 or form.shape[2] not in (1, 3):
        raise DataError(f"{path} holds pictures, but examples of shape {form.shape} are needed.")

    if wanted.use == "train":
        height, width, channels = form.shape
        colour = ("colour" if channels == 3 else "grey") + " of 16 bits" * (form.depth == 16)
        notes.append(f"Pictures: read at {height}x{width} in {colour} (or pass {setting('image_size')})")
        notes.append(f"Classes: {listed(f'{name} ({count:,})' for name, count in first.classes().items())}")
    else:
        notes = [f"Read {counted(len(first.files), 'picture')} in {first.folder}"]
    strays = sum(len(listing.strays) for listing in listings.values())
    if strays:
        notes.append(f"Left out: {counted(strays, 'other file')}")
    return {
        "folders": {split: os.path.relpath(listing.folder, path) for split, listing in listings.items()},
        "files": {split: listing.files for split, listing in listings.items()},
        "format": form,
        "labelled": wanted.use != "predict",
        "notes": notes,
    }


def _plan_pictures(path: Path, album: dict[str, Any]) -> tuple[Planned, Found]:
    form = pictures.Format(tuple(album["format"][0]), album["format"][1])
    planned: Planned = {}
    for split, files in album["files"].items():
        listing = folders.Listing(
            path.parent if path.is_file() else path / album["folders"][split], files, []
        )
        planned[f"x_{split}"] = pictures.read_pictures(str(listing.folder), listing.paths(), form)
        if album["labelled"]:
            planned[f"y_{split}"] = listing.labels()
    suffixes = {os.path.splitext(name)[1].lower() for files in album["files"].values() for name in files}
    layout = {"splits": list(album["files"]), "folders": album["folders"], "suffixes": sorted(suffixes)}
    return planned, Found({}, album["notes"], layout, listing.files, form)


def _plan_arrays(path: Path, names: list[str] | None, wanted: Wanted) -> tuple[Planned, Found]:
    read: Callable[[Path, str], NDArray[Any] | Pending]
    if names is not None:
        arrays, idx = _keys(_NPY_NAME, names), _idx_names(names)
        if arrays and idx:
            raise DataError(f"{path} holds both .npy and IDX data. Give each its own folder.")
        found, read = arrays or idx, _read_npy_in if arrays else _read_idx_in
    elif path.suffix.lower() in hdf5.SUFFIXES:
        names, read = hdf5.names_in(path), hdf5.read_dataset
        found = _keys(_HDF5_NAME, names)
    elif wanted.use == "predict" and path.suffix.lower() != ".npz":
        return {"x_test": npy.read_npy(path)}, Found({}, [], {})
    else:
        names, read = npy.npz_members(path), npy.read_npz_member
        found = _keys(_NPY_NAME, names)
    if isinstance(wanted.picture, int) or wanted.ignored:
        option = setting("ignore" if wanted.ignored else "image_size")
        raise DataError(f"{option} is for a folder of pictures, which {path} is not. Leave it out.")
    splits = _splits([key[2:] for key in found], wanted)
    keys = [f"{kind}_{split}" for split in splits for kind in ("x" if wanted.use == "predict" else "xy")]
    return {key: read(path, _only(path, key, names, found)) for key in keys}, Found(
        {}, [], {"splits": splits}
    )


def _read_npy_in(folder: Path, name: str) -> NDArray[Any]:
    return npy.read_npy(folder / name)


def _read_idx_in(folder: Path, name: str) -> NDArray[Any] | Pending:
    return npy.read_idx(folder / name)


def _splits(present: list[str], wanted: Wanted) -> list[str]:
    if wanted.layout and "splits" in wanted.layout:
        return wanted.layout["splits"]
    tests = ["test"] if "test" in present else []
    return ["train", *tests] if wanted.use == "train" else tests or ["train"]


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
