import hashlib
import tracemalloc
from functools import partial

import numpy as np
import pytest

from fastdist._comm import ALONE
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset
from tests.data.files import changed, clean_arrays, write_idx, write_npy, write_npz
from tests.support.launch import launch

CLEAN = clean_arrays()
COLOUR = clean_arrays((6, 5, 3))


def everything(split, data, dtype="float32"):
    return split.examples.batch(np.arange(len(split)), data.inputs.scaling, dtype)


def assert_gives(path, clean, classes=(0, 1, 2, 3)):
    data = load_dataset(path, ALONE, form="images")
    low, high = float(clean["x_train"].min()), float(clean["x_train"].max())
    for split, name in ((data.train, "train"), (data.test, "test")):
        for dtype in ("float32", "float64"):
            expected = ((clean[f"x_{name}"] - low) / (high - low)).astype(dtype)
            np.testing.assert_array_equal(everything(split, data, dtype), expected, strict=True)
        np.testing.assert_array_equal(split.targets, clean[f"y_{name}"])
    assert data.targets.labels.tolist() == list(classes)
    assert data.test.examples.rows is None


def idx_beside_its_archive(path, arrays):
    return write_idx(write_idx(path, arrays), arrays, "{split}-{kind}-idx{rank}-ubyte.gz", gzipped=True)


def capitalised(arrays):
    return {key.capitalize(): array for key, array in arrays.items()}


CONTAINERS = {
    "idx": write_idx,
    "idx.gz": lambda path, arrays: write_idx(path, arrays, "{split}-{kind}-idx{rank}-ubyte.gz", gzipped=True),
    "dotted idx": lambda path, arrays: write_idx(path, arrays, "{split}-{kind}.idx{rank}-ubyte"),
    "prefixed idx": lambda path, arrays: write_idx(path, arrays, "emnist-{split}-{kind}-idx{rank}-ubyte"),
    "idx gzipped in secret": lambda path, arrays: write_idx(path, arrays, gzipped=True),
    "idx beside its archive": idx_beside_its_archive,
    "npz": write_npz,
    "compressed npz": lambda path, arrays: write_npz(path, arrays, compressed=True),
    "npz with capitals": lambda path, arrays: write_npz(path, capitalised(arrays)),
    "npz with a pickled extra": lambda path, arrays: write_npz(path, {**arrays, "notes": np.array({})}),
    "npy": write_npy,
    "npy with capitals": lambda path, arrays: write_npy(path, capitalised(arrays)),
}
IMAGES = {
    **{dtype: partial(np.asarray, dtype=dtype) for dtype in ("i1", ">u2", ">i4", "u8", "f2", ">f4", "g")},
    "Fortran order": np.asfortranarray,
    "flat": lambda x: x.reshape(len(x), -1),
    "flat in Fortran order": lambda x: np.asfortranarray(x.reshape(len(x), -1)),
    "no channel axis": lambda x: x[..., 0],
    "channels first": lambda x: x.transpose(0, 3, 1, 2),
    "signed": lambda x: (x.astype(int) * 2 - 120).astype(np.int8),
    "tiny": lambda x: x / 2.0**40,
    "at a large offset": lambda x: x + 1e12,
}
LABELS = {
    "column": (lambda y: y[:, None], [0, 1, 2, 3]),
    "row": (lambda y: y[None], [0, 1, 2, 3]),
    "floats": (lambda y: y.astype(">f4"), [0.0, 1.0, 2.0, 3.0]),
    "one-hot": (lambda y: np.eye(4, dtype=np.float32)[y], [0, 1, 2, 3]),
    "one-hot booleans": (lambda y: np.eye(4, dtype=bool)[y], [0, 1, 2, 3]),
    "from 1": (lambda y: y + 1, [1, 2, 3, 4]),
    "far apart": (lambda y: y * 10**12 - 1, [n * 10**12 - 1 for n in range(4)]),
    "strings": (lambda y: np.array(["ant", "bee", "cat", "élan"])[y], ["ant", "bee", "cat", "élan"]),
    "numbers in strings": (lambda y: (y + 8).astype("S"), [b"8", b"9", b"10", b"11"]),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_batches(tmp_path, container):
    assert_gives(CONTAINERS[container](tmp_path / "data", CLEAN), CLEAN)


@pytest.mark.parametrize("write", [write_npy, write_npz])
@pytest.mark.parametrize("form", IMAGES)
def test_every_form_of_image_gives_the_same_batches(tmp_path, write, form):
    assert_gives(write(tmp_path / "data", changed(CLEAN, x=IMAGES[form])), CLEAN)


@pytest.mark.parametrize("shape", [(6, 5, 3), (6, 6, 9), (4, 4, 1), (4, 4, 3)])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_channels_are_found_first_or_last(tmp_path, shape, axes):
    clean = clean_arrays(shape)
    assert_gives(write_npy(tmp_path, changed(clean, x=lambda x: x.transpose(axes))), clean)


@pytest.mark.parametrize("form", LABELS)
def test_every_form_of_label_gives_the_same_classes(tmp_path, form):
    change, classes = LABELS[form]
    assert_gives(write_npz(tmp_path / "data", changed(CLEAN, y=change)), CLEAN, classes)


def test_a_missing_test_split_is_held_out_and_plays_no_part_in_scaling(tmp_path):
    x, y = np.arange(50.0), np.arange(50) % 2
    data = load_dataset(write_npy(tmp_path / "a", {"x_train": x, "y_train": y}), ALONE)
    train, test = data.train.examples.rows, data.test.examples.rows
    assert "held out" in data.log()[1]
    assert (len(test), sorted([*train, *test])) == (10, list(range(50)))
    np.testing.assert_array_equal(data.test.targets, test % 2)

    x[test[0]] = 1e6
    data = load_dataset(write_npy(tmp_path / "b", {"x_train": x, "y_train": y}), ALONE)
    expected = (x[test] - train.mean()) / train.std()
    np.testing.assert_allclose(everything(data.test, data, "float64")[:, 0], expected, 1e-14)


def test_the_digits_are_whole_and_their_split_never_moves():
    data = load_dataset(None, ALONE)
    assert (len(data.train), len(data.test), data.inputs.shape) == (1438, 359, (8, 8, 1))
    # The class counts and the total ink of scikit-learn's digits.csv.
    counts = np.bincount(np.concatenate([data.train.targets, data.test.targets]))
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert sum(16 * everything(split, data, "float64").sum() for split in (data.train, data.test)) == 561718
    # Frozen: checkpoints and published accuracies depend on it.
    assert hashlib.sha256(data.test.examples.rows.tobytes()).hexdigest()[:16] == "19a276a62efe6d18"


def spoiled(key, at, value):
    array = CLEAN[key].astype(float)
    array[at] = value
    return {key: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (spoiled("x_train", (7, 1, 1), np.nan), "x_train has NaN in example 7"),
        (spoiled("x_test", (3, 0, 0), -np.inf), "x_test has an infinity in example 3"),
        (spoiled("x_train", ([0, 1], 0, 0, 0), [-1e308, 1e308]), "beyond float64"),
        (spoiled("y_train", 5, np.nan), r"y_train\[5\] is NaN"),
        (spoiled("y_train", 5, 0.5), r"y_train\[5\] is 0.5"),
        (spoiled("y_test", 2, 9), r"y_test\[2\] is the label 9.0, which training never has"),
        ({"y_train": CLEAN["y_train"][:-1]}, r"y_train has shape \(39,\), but x_train has 40"),
        ({"x_test": CLEAN["x_test"][:0]}, r"y_test has shape \(12,\), but x_test has 0"),
        ({"y_train": np.array(1)}, r"y_train has shape \(\)"),
        ({"y_train": np.full((40, 4), 0.25)}, "row 0 is not one-hot"),
        ({"y_train": np.ones((40, 4))}, "row 0 is not one-hot"),
        ({"y_train": np.ones((40, 2, 2))}, "one one-hot row"),
        ({"y_train": np.ones(40, int)}, "two classes"),
        ({"y_train": np.ones(40, complex)}, "y_train has dtype complex128"),
        ({"y_test": CLEAN["y_test"].astype(str)}, "one kind of label"),
        ({"x_train": CLEAN["x_train"].astype(complex)}, "x_train has dtype complex128"),
        ({"x_train": CLEAN["x_train"].astype(str)}, "must be real numbers"),
        ({"x_train": CLEAN["x_train"][:0]}, "at least two examples"),
        ({"x_train": np.ones((40, 0))}, "a row of values"),
        ({"x_train": np.ones((40, 35)), "x_test": np.ones((12, 35))}, "no height and width"),
        ({"x_train": np.ones((40, 5, 6, 7)), "x_test": np.ones((12, 5, 6, 7))}, "ambiguous"),
        ({"x_test": np.ones((12, 4, 9))}, r"x_test has shape \(12, 4, 9\), but x_train has .* \(6, 6, 1\)"),
        ({"x_train": COLOUR["x_train"], "x_test": np.ones((12, 90))}, r"x_test has shape \(12, 90\)"),
        ({"y_test": None}, "has no y_test"),
        ({"x_train": None}, "has no x_train; it holds .*y_train"),
        ({"X_train": CLEAN["x_train"]}, "several candidates for x_train"),
    ],
)
def test_bad_data_is_refused_with_the_cause(tmp_path, changes, message):
    arrays = {key: array for key, array in (CLEAN | changes).items() if array is not None}
    with pytest.raises(DataError, match=message):
        load_dataset(write_npz(tmp_path / "data", arrays), ALONE, form="images")


def test_a_wrong_path_is_explained(tmp_path):
    both = write_idx(write_npy(tmp_path / "both", CLEAN), CLEAN)
    two = write_idx(write_idx(tmp_path / "two", CLEAN), CLEAN, "other-{split}-{kind}-idx{rank}-ubyte")
    for path, message in [
        (tmp_path / "absent", "absent: No such file"),
        (tmp_path, "has no x_train; it holds .'both/', 'two/'"),
        (both / "x_train.npy", "pass the folder"),
        (both, "both .npy and IDX"),
        (two, "several candidates"),
    ]:
        with pytest.raises(DataError, match=message):
            load_dataset(path, ALONE)


@pytest.mark.parametrize("key", CLEAN)
def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path, key):
    original = load_dataset(write_npy(tmp_path / "a", CLEAN), ALONE).fingerprint
    assert load_dataset(write_npz(tmp_path / "b", CLEAN), ALONE).fingerprint == original
    edited = CLEAN[key].copy()
    edited.flat[-1] ^= 1
    assert load_dataset(write_npy(tmp_path / "c", CLEAN | {key: edited}), ALONE).fingerprint != original


def write_large(folder):
    """256 MB of mostly zeros, which take no room on disk."""
    folder.mkdir()
    x = np.lib.format.open_memmap(folder / "x_train.npy", "w+", np.uint8, (2**16, 1, 64, 64))
    x[-20:] = 7
    np.save(folder / "y_train.npy", np.arange(len(x)) % 2)
    return folder


def test_mapped_data_is_scanned_to_its_end_but_never_held(tmp_path):
    script = f"""
from pathlib import Path
from fastdist._comm import ALONE
from fastdist._data.loading import load_dataset
def peak(): return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
before = peak()
data = load_dataset(Path({str(write_large(tmp_path / "data"))!r}), ALONE)
data.train.examples.batch(slice(0, 64), data.inputs.scaling, "float32")
print(data.inputs.scaling.high, peak() - before)
"""
    job = launch(None, "-c", script)
    assert job.returncode == 0, job.stderr
    high, kilobytes = map(float, job.stdout.split())
    assert high == 7
    assert kilobytes < 32_000


@pytest.mark.parametrize("write", [write_npy, lambda path, arrays: write_npz(path, arrays, compressed=True)])
def test_bytes_stay_bytes_whatever_their_order(tmp_path, write):
    x = np.zeros((2**12, 1, 64, 64), np.uint8, order="F")
    path = write(tmp_path / "data", {"x_train": x, "y_train": np.arange(len(x)) % 2})
    tracemalloc.start()
    try:
        data = load_dataset(path, ALONE)
        data.train.examples.batch(np.arange(16), data.inputs.scaling, "float32")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes * (0.3 if write is write_npy else 1.4)
    finally:
        tracemalloc.stop()
