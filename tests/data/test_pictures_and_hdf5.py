import sys

import numpy as np
import pytest

from fastdist._comm import ALONE
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset
from fastdist._util.files import MissingPackageError
from tests.data.files import changed, clean_arrays, write_hdf5, write_pictures

Image, h5py = map(pytest.importorskip, ("PIL.Image", "h5py"))
pytestmark = pytest.mark.usefixtures("as_flags")
ARRAYS = clean_arrays()


def assert_holds(data, arrays):
    """In any order."""
    for name, split in (("train", data.train), ("test", data.test)):
        found = zip(
            map(int, data.targets.decode(split.targets)), split.examples.take(slice(None)), strict=True
        )
        expected = zip(arrays[f"y_{name}"].astype(int), arrays[f"x_{name}"], strict=True)
        assert sorted((y, x.tolist()) for y, x in found) == sorted((y, x.tolist()) for y, x in expected)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"group": "data/"}])
def test_hdf5_gives_the_arrays(tmp_path, options):
    assert_holds(load_dataset(write_hdf5(tmp_path / "data.h5", ARRAYS, **options), ALONE), ARRAYS)


def test_hdf5_with_text_labels_and_big_endian_values(tmp_path):
    arrays = changed(ARRAYS, lambda x: x.astype(">f4"), lambda y: y.astype(str).astype(object))
    assert_holds(load_dataset(write_hdf5(tmp_path / "DATA.HDF5", arrays), ALONE), ARRAYS)


def test_hdf5_that_is_cut_short_or_has_other_names(tmp_path):
    path = write_hdf5(tmp_path / "data.h5", {"images": ARRAYS["x_train"]})
    with pytest.raises(DataError, match=r"has no x_train; it holds \['images'\]"):
        load_dataset(path, ALONE)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DataError, match=r"cannot read .*data.h5 as HDF5: .*truncated"):
        load_dataset(path, ALONE)


def test_data_past_the_memory_is_refused_before_it_is_read(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "data.h5", {"y_train": np.arange(4)}), "a") as file:
        file.create_dataset("x_train", (10**9, 10**4), "f4", chunks=(1, 10**4))
    with pytest.raises(DataError, match=r"x_train in .* takes 40,000.0 GB"):
        load_dataset(tmp_path / "data.h5", ALONE)
    with pytest.raises(DataError, match=r"does not fit in memory.* smaller --image-size"):
        load_dataset(write_pictures(tmp_path / "pictures", ARRAYS), ALONE, image_size=10**6)


def test_pictures_give_the_arrays_whatever_lies_beside_them(tmp_path):
    folder = write_pictures(tmp_path, ARRAYS)
    for stray in (
        "train/0/Thumbs.db",
        "train/0/._1.png",
        "train/.cache/1.png",
        "train/README.txt",
        "LICENSE",
    ):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("no picture")
    (folder / "train/1/loop").symlink_to(folder / "train")
    data = load_dataset(folder, ALONE)
    assert_holds(data, ARRAYS)
    assert {"Pictures: read at 6x6 in grey (or pass --image-size)", "Left out: 2 other files"} <= set(
        data.notes
    )


def test_without_a_test_folder_a_fifth_is_held_out(tmp_path):
    data = load_dataset(write_pictures(tmp_path, ARRAYS) / "train", ALONE)
    assert (len(data.train), len(data.test), data.targets.texts()) == (32, 8, list("0123"))


def test_every_size_and_mode_gives_the_same_grey(tmp_path):
    grey = Image.new("L", (30, 20), 100)
    pictures = {
        "grey.png": grey,
        "colour.JPG": grey.convert("RGB").resize((300, 500)),
        "palette.gif": grey.convert("P"),
        "print.tiff": grey.convert("CMYK"),
        "opaque.webp": grey.convert("RGBA"),
        "sixteen bits.png": Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)),
        "black on the white behind it.png": Image.new("RGBA", (5, 5), (0, 0, 0, 155)),
    }
    for kind in "ab":
        (tmp_path / kind).mkdir()
        for name, picture in pictures.items():
            picture.save(tmp_path / kind / name)
    stored = load_dataset(tmp_path, ALONE, image_size=8).train.examples.stored
    assert stored.shape == (14, 8, 8, 3)
    np.testing.assert_allclose(stored, 100, atol=1)


def test_photographs_are_turned_upright_and_made_small(tmp_path):
    exif, pixels = Image.Exif(), np.zeros((640, 640), np.uint8)
    exif[0x0112], pixels[:, :320] = 6, 255  # the stored left is the top
    for row in range(6):
        (tmp_path / str(row % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(row % 2) / f"{row}.jpg", exif=exif)
    stored = load_dataset(tmp_path, ALONE).train.examples.stored
    assert stored.shape == (6, 64, 64, 1)
    assert stored[:, :30].min() > 250 and stored[:, 34:].max() < 5


@pytest.mark.parametrize("keep", [0, 20, 60])
def test_a_damaged_picture_is_named(tmp_path, keep):
    path = max(write_pictures(tmp_path, ARRAYS).glob("test/2/*"))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=f"cannot read {path}: .* Replace it, or remove it"):
        load_dataset(tmp_path, ALONE)


def test_a_picture_outside_the_classes_is_named(tmp_path):
    Image.new("L", (6, 6)).save(write_pictures(tmp_path, ARRAYS) / "train/cover.png")
    with pytest.raises(DataError, match=r"cover\.png is in no class's folder"):
        load_dataset(tmp_path, ALONE)


@pytest.mark.parametrize(
    ("module", "name", "package"),
    [("h5py", "data.h5", "h5py"), ("pyarrow", "data.parquet", "pyarrow"), ("PIL.Image", "", "pillow")],
)
def test_a_missing_reader_is_named_with_its_install_command(tmp_path, monkeypatch, module, name, package):
    write_pictures(tmp_path, ARRAYS)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingPackageError, match=f"pip install {package}"):
        load_dataset(tmp_path / name, ALONE)
