"""Folders of pictures, with a folder for each class, through Pillow."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.sharing import Pending
from fastdist._files import needed, reason

Shape = tuple[int, ...]

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_SPLITS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_GREYS = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_SAMPLED, _LONGEST_SIDE = 1000, 64  # for choosing a size


class Listing(NamedTuple):
    folder: Path
    files: list[str]  # relative to it
    strays: int


def listings(path: Path) -> dict[str, Listing]:
    """By split. Without a folder for either, the pictures are all for training."""
    with _naming(path):
        folders = {entry.name.lower(): entry for entry in path.iterdir() if entry.is_dir()}
    found = {
        split: next((folders[n] for n in names if n in folders), None) for split, names in _SPLITS.items()
    }
    others = [name for name in folders if name not in _SPLITS["test"] and not _is_hidden(name)]
    if found["train"] is None and (others or found["test"] is None):  # a class may be called "test"
        return {"train": _listing(path)}
    return {split: _listing(folder) for split, folder in found.items() if folder}


def labels_of(listing: Listing) -> NDArray[np.str_]:
    if loose := next((name for name in listing.files if os.sep not in name), None):
        raise DataError(
            f"{listing.folder / loose} is in no class's folder. Put each picture in a folder that has "
            "its class's name."
        )
    return np.array([name.partition(os.sep)[0] for name in listing.files], str)


def shape_for(listing: Listing, side: int | None) -> Shape:
    """The median size of a sample, made small enough to train on; in colour if any of them is."""
    sizes, colour = [], False
    for name in listing.files[:: len(listing.files) // _SAMPLED + 1]:
        with _opened(listing.folder / name) as picture:
            sizes.append(picture.size[::-1])
            colour |= picture.mode not in _GREYS
    median = np.median(sizes, axis=0)
    height, width = (side, side) if side else np.ceil(median * min(1, _LONGEST_SIDE / median.max()))
    return int(height), int(width), 3 if colour else 1


def read_pictures(listing: Listing, shape: Shape) -> Pending:
    def fill(array: NDArray[np.uint8], part: int, parts: int) -> None:
        for row in range(part, len(array), parts):
            array[row] = _pixels(listing.folder / listing.files[row], shape)

    whole = (len(listing.files), *shape)
    return Pending(
        str(listing.folder), whole, np.dtype(np.uint8), fill, advice="Pass a smaller --image-size."
    )


def _pixels(path: Path, shape: Shape) -> NDArray[np.uint8]:
    mode, size = "RGB" if shape[2] == 3 else "L", (shape[1], shape[0])
    with _opened(path) as picture:
        from PIL import Image, ImageOps

        picture.draft(None, (max(size), max(size)))  # a JPEG then decodes only as much as is needed
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode == "F":
            raise ValueError("its values are floats of no known range. Save it with 8 or 16 bits")
        if picture.mode.startswith("I"):  # converting would clip 16 bits, not scale them
            picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return np.asarray(picture.convert(mode).resize(size, Image.Resampling.BILINEAR)).reshape(shape)


def _listing(folder: Path) -> Listing:
    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read {error.filename}: {reason(error)}")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))  # a link may lead back up
        inside = (name for name in folders if not _is_hidden(name))
        folders[:] = [name for name in inside if os.path.realpath(os.path.join(parent, name)) not in seen]
        start = os.path.relpath(parent, folder)
        files += [os.path.normpath(os.path.join(start, name)) for name in names if not _is_hidden(name)]
    pictures = sorted(name for name in files if name.lower().endswith(_SUFFIXES))
    return Listing(folder, pictures, len(files) - len(pictures))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.upper() == "__MACOSX"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    image = needed("PIL.Image", "pillow", "Reading pictures")
    with (
        _naming(path, image.DecompressionBombError),
        warnings.catch_warnings(action="ignore"),
        image.open(path) as picture,
    ):
        yield picture


@contextlib.contextmanager
def _naming(path: Path, other: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, EOFError, other) as error:
        raise DataError(f"cannot read {path}: {reason(error)}. Replace it, or remove it.") from error
