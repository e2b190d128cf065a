"""Finding x_train, y_train, x_test and y_test in a file or folder."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastdist._data import formats
from fastdist._data.errors import DataError
from fastdist._files import reason

_NPY_NAME = re.compile(r"(?:.*/)?([xy]_(?:train|test))\.npy", re.IGNORECASE)
_IDX_NAME = re.compile(
    r"((?:[^.].*[-_.])?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d+(?:-\w+)?(\.gz)?", re.IGNORECASE
)


def read_examples(path: Path) -> NDArray[Any]:
    return formats.read_npy(path)


def read_scored(path: Path) -> tuple[str, NDArray[Any], NDArray[Any]]:
    """The test split, or else the training split: which it is, its examples and its targets."""
    arrays = read_arrays(path, to_train=False)
    split = "test" if "x_test" in arrays else "train"
    return split, arrays[f"x_{split}"], arrays[f"y_{split}"]


def read_arrays(path: Path, *, to_train: bool = True) -> dict[str, NDArray[Any]]:
    """The training arrays, and the test arrays if there are any, as they were stored."""
    if not path.is_dir():
        names = formats.npz_members(path)
        return _read(
            path, names, _npy_names(names), lambda name: formats.read_npz_member(path, name), to_train
        )
    try:
        names = sorted(entry.name + "/" * entry.is_dir() for entry in path.iterdir())
    except OSError as error:
        raise DataError(f"cannot read {path}: {reason(error)}") from error
    npy, idx = _npy_names(names), _idx_names(names)
    if npy and idx:
        raise DataError(f"{path} holds both .npy and IDX data. Give each its own folder.")
    reader = formats.read_npy if npy else formats.read_idx
    return _read(path, names, npy or idx, lambda name: reader(path / name), to_train)


def _npy_names(names: list[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        if match := _NPY_NAME.fullmatch(name):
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


def _read(
    path: Path,
    names: list[str],
    found: dict[str, list[str]],
    read: Callable[[str], NDArray[Any]],
    to_train: bool,
) -> dict[str, NDArray[Any]]:
    test = ["x_test", "y_test"] if found.keys() & {"x_test", "y_test"} else []
    wanted = (["x_train", "y_train"] if to_train or not test else []) + test
    for key in wanted:
        if key not in found:
            raise DataError(
                f"{path} has no {key}; it holds {names[:8]}{' and more' if names[8:] else ''}. Data is an "
                ".npz, or a folder of .npy files, with x_train, y_train and optionally x_test, y_test; "
                "or a folder of IDX files named like train-images-idx3-ubyte and train-labels-idx1-ubyte."
            )
        if len(found[key]) > 1:
            raise DataError(f"{path} has several candidates for {key}: {found[key]}. Keep one.")
    return {key: read(found[key][0]) for key in wanted}
