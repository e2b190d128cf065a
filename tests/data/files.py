"""Data files, written without the code under test."""

import csv
import gzip
import io
import struct

import numpy as np
import pytest

IDX_CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}


def clean_arrays(shape=(6, 6, 1), train=40, test=12, classes=4):
    """Noise from 0 to 19, with a bright row that gives the class away."""
    random = np.random.default_rng(0)
    y = random.permutation(train + test) % classes
    x = random.integers(0, 20, (train + test, *shape), dtype=np.uint8)
    x[np.arange(len(y)), y] += 100
    return {"x_train": x[:train], "y_train": y[:train], "x_test": x[train:], "y_test": y[train:]}


def text_of(table, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(
        [table, *zip(*table.values(), strict=True)]
    )
    return text.getvalue()


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, IDX_CODES[array.dtype.name], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(folder, arrays, name="{split}-{kind}-idx{rank}-ubyte", gzipped=False):
    folder.mkdir(exist_ok=True)
    for key, array in arrays.items():
        is_x = key.startswith("x")
        content = idx_bytes(array[..., 0] if is_x else array.astype(np.uint8))
        split, kind = "train" if key.endswith("train") else "t10k", "images" if is_x else "labels"
        path = folder / name.format(split=split, kind=kind, rank=3 if is_x else 1)
        path.write_bytes(gzip.compress(content) if gzipped else content)
    return folder


def write_npy(folder, arrays):
    folder.mkdir(exist_ok=True)
    for key, array in arrays.items():
        np.save(folder / f"{key}.npy", array)
    return folder


def write_npz(path, arrays, compressed=False):
    path = path.with_suffix(".npz")
    (np.savez_compressed if compressed else np.savez)(path, **arrays)
    return path


def write_hdf5(path, arrays, group="", **options):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(group + key, data=array, **options)
    return path


def write_pictures(folder, arrays):
    for split in ("train", "test"):
        for row, (x, y) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
            (folder / split / str(y)).mkdir(parents=True, exist_ok=True)
            pytest.importorskip("PIL.Image").fromarray(x[..., 0]).save(folder / split / str(y) / f"{row}.png")
    return folder


def changed(arrays, x=None, y=None):
    changes = {"x": x or np.asarray, "y": y or np.asarray}
    return {key: changes[key[0]](array) for key, array in arrays.items()}
