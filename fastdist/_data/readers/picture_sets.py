"""A folder of pictures as a data set. One rank lists it in a manifest, from which all ranks read it."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from fastdist._data.errors import DataError
from fastdist._data.readers import folders, pictures
from fastdist._data.readers.request import Planned, ReadRequest, ReadResult
from fastdist._util.files import MissingPackageError
from fastdist._util.wording import counted, listed, setting

Manifest: TypeAlias = dict[str, Any]  # JSON: each split's folder and files, their format, and the log's notes


def manifest_of_file(path: Path, wanted: ReadRequest) -> Manifest | None:
    """Return the manifest of a single picture to predict for, or None if the file is no picture."""
    if path.suffix.lower() not in _suffixes():
        return None
    return _manifest(path, {"test": folders.Listing(path.parent, [path.name], [])}, wanted, [])


def manifest_of_folder(path: Path, wanted: ReadRequest) -> Manifest | None:
    """Return the manifest of a folder's pictures, or None if it has none."""
    notes: list[str] = []
    layout = wanted.layout or {}
    chosen = folders.PictureFilter(tuple(layout.get("suffixes") or _suffixes()), wanted.ignored)
    if "folders" in layout:
        places = layout["folders"]
        listings = {split: folders.listing_of(path / place, chosen) for split, place in places.items()}
    else:
        listings = folders.splits_in(path, wanted.use != "predict", chosen, notes)
    if not any(listing.files for listing in listings.values()):
        return None
    return _manifest(path, listings, wanted, notes)


def plan(path: Path, manifest: Manifest) -> tuple[Planned, ReadResult]:
    """Plan to decode the manifest's pictures, and return their labels if they have any."""
    shape, depth = manifest["format"]
    form = pictures.Format(tuple(shape), depth)
    planned: Planned = {}
    suffixes: set[str] = set()
    for split, files in manifest["files"].items():
        folder = path.parent if path.is_file() else path / manifest["folders"][split]
        listing = folders.Listing(folder, files, [])
        planned[f"x_{split}"] = pictures.read_pictures(str(folder), listing.paths(), form)
        if manifest["labelled"]:
            planned[f"y_{split}"] = listing.labels()
        suffixes.update(os.path.splitext(name)[1].lower() for name in files)
    layout = {"splits": list(manifest["files"]), "folders": manifest["folders"], "suffixes": sorted(suffixes)}
    return planned, ReadResult({}, manifest["notes"], layout, listing.files, form)


def _suffixes() -> tuple[str, ...]:
    """Return the suffixes of pictures. Without Pillow, the usual ones lead to a message about it."""
    try:
        return tuple(pictures.readable_suffixes())
    except MissingPackageError:
        return (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


def _manifest(
    path: Path, listings: dict[str, folders.Listing], wanted: ReadRequest, notes: list[str]
) -> Manifest:
    """Choose the splits to read and the pictures' format."""
    labelled = wanted.use != "predict"
    splits = wanted.splits_among([split for split, listing in listings.items() if listing.files])
    first = listings.get(splits[0])
    if first is None or not first.files:
        raise DataError(
            f"{path} has no pictures to train on. Put them in train/, in a folder for each class."
        )
    listings = {split: listings[split] for split in splits if split in listings}
    if not wanted.layout:
        for listing in listings.values():
            listing.require_all_read(labelled)
    form = wanted.picture
    if not isinstance(form, pictures.Format):
        form = pictures.format_for(first.paths(), form, notes)
    if len(form.shape) != 3 or form.shape[2] not in (1, 3):
        raise DataError(f"{path} holds pictures, but examples of shape {form.shape} are needed.")

    if wanted.use == "train":
        notes += _training_notes(first, form)
    else:
        notes = [f"Read {counted(len(first.files), 'picture')} in {first.folder}"]
    strays = sum(len(listing.strays) for listing in listings.values())
    if strays:
        notes.append(f"Left out: {counted(strays, 'other file')}")
    return {
        "folders": {split: os.path.relpath(listing.folder, path) for split, listing in listings.items()},
        "files": {split: listing.files for split, listing in listings.items()},
        "format": form,
        "labelled": labelled,
        "notes": notes,
    }


def _training_notes(listing: folders.Listing, form: pictures.Format) -> list[str]:
    height, width, channels = form.shape
    colour = "colour" if channels == 3 else "grey"
    if form.depth == 16:
        colour += " of 16 bits"
    classes = [f"{name} ({count:,})" for name, count in listing.classes().items()]
    return [
        f"Pictures: read at {height}x{width} in {colour} (or pass {setting('image_size')})",
        f"Classes: {listed(classes)}",
    ]
