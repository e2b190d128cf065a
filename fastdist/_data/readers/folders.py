"""Folders of pictures: which are splits, which are classes, and what lies in them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._util.files import reason
from fastdist._util.wording import listed, setting

# The names of the splits' folders. The first is preferred.
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")


# The suffixes of pictures that Pillow needs a plugin for.
_OTHER_PICTURES = (".heic", ".heif", ".jxl", ".svg", ".dcm", ".exr", ".cr2", ".nef", ".arw", ".dng", ".avif")


class PictureFilter(NamedTuple):
    """Which of a folder's files are its pictures."""

    suffixes: tuple[str, ...]
    ignored: Sequence[str] = ()  # folders, by their names

    def is_picture(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes) and not _is_hidden(os.path.basename(name))


class Listing(NamedTuple):
    """The pictures in a folder and below it, and the other files there."""

    folder: Path
    files: list[str]  # relative to it
    strays: list[str]  # the other files

    def paths(self) -> list[str]:
        return [os.path.join(self.folder, name) for name in self.files]

    def classes(self) -> Counter[str]:
        return Counter(name.partition(os.sep)[0] for name in self.files if os.sep in name)

    def labels(self) -> NDArray[np.object_]:
        loose = next((name for name in self.files if os.sep not in name), None)
        if loose:
            raise DataError(
                f"{self.folder / loose} is in no class's folder. Put each picture in a folder that has "
                "its class's name."
            )
        return np.array([name.partition(os.sep)[0] for name in self.files], object)

    def require_all_read(self, labelled: bool) -> None:
        """Ask about a class that has no picture, and refuse pictures that would get no prediction."""
        classes = self.classes()
        for name in self.strays:
            folder = name.partition(os.sep)[0]
            if labelled and folder != name and folder not in classes:
                raise DataError(
                    f"{self.folder / folder} has files such as {os.path.basename(name)}, but no picture that "
                    f"Pillow reads. Convert them if it is a class, or pass {setting('ignore', [folder])}."
                )
            if not labelled and name.lower().endswith(_OTHER_PICTURES):
                raise DataError(f"Pillow cannot read {self.folder / name}. Convert it, or remove it.")


def splits_in(path: Path, labelled: bool, chosen: PictureFilter, notes: list[str]) -> dict[str, Listing]:
    """Return the pictures by split. Without a folder for either, they are all for training."""
    folders = [folder for folder in _folders_in(path) if folder.name not in chosen.ignored]
    trains, tests = _named(folders, _TRAIN), _named(folders, _TEST)
    if not labelled and any(map(chosen.is_picture, os.listdir(path))):
        trains = tests = []  # these are new pictures, whatever lies beside them
    if len(trains) + len(tests) < len(folders):
        # A class may be called "train" or "test tube". It then has pictures, and other classes beside it.
        trains = [f for f in trains if _folders_in(f) and (tests or f.name.lower() in _TRAIN)]
        tests = tests if trains else []
    if not trains and not tests:
        return {"train": listing_of(path, chosen)}
    if len(trains) > 1 and trains[0].name.lower() not in _TRAIN:
        raise DataError(
            f"{path} has several folders to train on: {listed(f.name for f in trains)}. Name one."
        )
    found = {"train": listing_of(_unwrapped(trains[0]), chosen)} if trains else {}
    unused = dict.fromkeys(folders, "")
    for folder in tests:
        listing = listing_of(_unwrapped(folder), chosen)
        classes = listing.classes().keys()
        training_classes = found["train"].classes().keys() if found else classes
        is_sorted = len(classes) > 1 or classes & training_classes
        if listing.files and (is_sorted or not labelled):
            found["test"] = listing
            break
        unused[folder] = " (not sorted into the classes)"
    roles = [f"{found[split].folder.relative_to(path)}/ to {split} on" for split in found]
    used = {path / listing.folder.relative_to(path).parts[0] for listing in found.values()}
    rest = [f"{folder.name}/{why}" for folder, why in unused.items() if folder not in used]
    rest += sorted(filter(chosen.is_picture, os.listdir(path)))
    if rest:
        roles.append(f"not used: {listed(rest)}")
    notes.append(f"Folders: {'; '.join(roles)}")
    return found


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    """Return the folders whose name is one of the words, and then those such as `seg_train`."""
    exact = [folder for word in words for folder in folders if folder.name.lower() == word]
    patterns = [re.compile(rf"(^|[^a-z]){word}([^a-z]|set$|$)") for word in words]
    longer = [folder for pattern in patterns for folder in folders if pattern.search(folder.name.lower())]
    return list(dict.fromkeys(exact + longer))


def _unwrapped(folder: Path) -> Path:
    """Return the inner folder of a `train/train/`, which unpacking an archive often leaves."""
    return folder / folder.name if _folders_in(folder) == [folder / folder.name] else folder


def _folders_in(path: Path) -> list[Path]:
    try:
        return sorted(entry for entry in path.iterdir() if entry.is_dir() and not _is_hidden(entry.name))
    except OSError as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error


def listing_of(folder: Path, chosen: PictureFilter) -> Listing:
    """List the files in a folder and below it. Links are followed, and hidden files are skipped."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read {error.filename}: {reason(error)}")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))  # a link may lead back up
        inside = (name for name in folders if not _is_hidden(name) and name not in chosen.ignored)
        folders[:] = [name for name in inside if os.path.realpath(os.path.join(parent, name)) not in seen]
        start = os.path.relpath(parent, folder)
        files += [os.path.normpath(os.path.join(start, name)) for name in names if not _is_hidden(name)]
    pictures = set(filter(chosen.is_picture, files))
    return Listing(folder, sorted(pictures), sorted(set(files) - pictures))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.upper() == "__MACOSX"
