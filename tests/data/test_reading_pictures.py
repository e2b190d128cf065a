"""Pictures keep their bits and their splits, and HDF5 files their links."""

import struct
import zlib

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._comm import ALONE
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset
from tests.cli.commands import run_here
from tests.data.files import clean_arrays, write_hdf5, write_pictures
from tests.data.test_pictures_and_hdf5 import assert_holds

Image, h5py = map(pytest.importorskip, ("PIL.Image", "h5py"))
ARRAYS = clean_arrays()


def write_png(path, pixels):
    """Of 16 bits, in grey or in colour. Pillow writes no such colours."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2 * (pixels.shape[2] == 3), 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def write_tiff(path, pixels):
    """Of 16 bits, which are signed for grey."""
    height, width, channels = pixels.shape
    content = pixels.astype("<i2").tobytes()
    tags = {256: width, 257: height, 258: 16, 262: 1 + (channels == 3), 273: 8, 277: channels}
    tags |= {278: height, 279: len(content), 339: 1 + (channels == 1)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(content))
    path.write_bytes(start + content + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize(
    ("write", "channels", "offset"),
    [
        (write_png, 1, 0),
        (write_png, 1, 3000),
        (write_png, 3, 900),
        (write_tiff, 1, -1000),
        (write_tiff, 3, 900),
    ],
)
def test_deep_pictures_give_what_the_same_pixels_give_as_arrays(tmp_path, write, channels, offset):
    arrays = clean_arrays((6, 6, channels))
    suffix = ".png" if write is write_png else ".tif"
    for split in ("train", "test"):
        arrays[f"x_{split}"] = arrays[f"x_{split}"].astype(int) + offset
        for row, (x, y) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
            (tmp_path / split / str(y)).mkdir(parents=True, exist_ok=True)
            write(last := tmp_path / split / str(y) / f"{row}{suffix}", x)
    assert_holds(load_dataset(tmp_path, ALONE), arrays)
    model = fd.fit(nn.Sequential(nn.Flatten(), nn.Dense(36 * channels, 4)), fd.load_data(tmp_path), epochs=1)
    np.testing.assert_array_equal(model.predict_proba(last), model.predict_proba(x[None]))


def folders(root, *names):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for row in range(3):
            Image.new("L", (4, 4), 10 * number + row).save(root / name / f"{row}.png")
    return root


def both(*splits):
    return [f"{split}/{kind}" for split in splits for kind in ("cat", "dog")]


@pytest.mark.parametrize(
    ("names", "note", "tested"),
    [
        (both("seg_train", "seg_test"), "seg_train/ to train on; seg_test/ to test on", 20),
        (both("train/train", "test/test"), "train/train/ to train on; test/test/ to test on", 20),
        (both("train", "val", "test"), "train/ to train on; test/ to test on; not used: val/", 40),
        (
            [*both("train", "val"), "test"],
            "train/ to train on; val/ to test on; not used: test/ (not sorted into the classes)",
            20,
        ),
        (
            [*both("train"), "test/new"],
            "train/ to train on; not used: test/ (not sorted into the classes)",
            None,
        ),
    ],
)
def test_the_log_says_which_folder_is_which_split(tmp_path, names, note, tested):
    data = load_dataset(folders(tmp_path, *names), ALONE)
    assert {f"Folders: {note}", "Classes: cat (3), dog (3)"} <= set(data.notes)
    if tested is None:
        assert data.test.examples.stored is data.train.examples.stored
    else:
        assert data.test.examples.stored.min() == tested


def test_a_class_may_have_a_splits_name(tmp_path):
    names = ["bus", "test tube", "train"]
    assert load_dataset(folders(tmp_path, *names), ALONE).targets.texts() == names


def test_exif_that_pillow_cannot_write_back(tmp_path):
    # A turn, and a resolution that is text where a fraction belongs.
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 3, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    pixels = np.zeros((16, 16), np.uint8)
    pixels[:8] = 255
    for row in range(6):
        (tmp_path / str(row % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(row % 2) / f"{row}.jpg", exif=exif)
    stored = load_dataset(tmp_path, ALONE).train.examples.stored
    assert stored[:, :8].max() < 5 and stored[:, 8:].min() > 250


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_turn_is_pillows(tmp_path, orientation, suffix):
    from PIL import ImageOps

    exif, pixels = Image.Exif(), np.arange(16, dtype=np.uint8).reshape(4, 4)
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path := folders(tmp_path, "a", "b") / f"a/!{suffix}", exif=exif)
    with Image.open(path) as picture:
        expected = np.asarray(ImageOps.exif_transpose(picture))
    assert not np.array_equal(expected, pixels)
    np.testing.assert_array_equal(load_dataset(tmp_path, ALONE).train.examples.stored[0, ..., 0], expected)


def test_pages_and_avif(tmp_path):
    page = Image.new("L", (4, 4), 200)
    page.save(folders(tmp_path, "a", "b") / "a/pages.tif", save_all=True, append_images=[page])
    assert any("first page" in note and "pages.tif" in note for note in load_dataset(tmp_path, ALONE).notes)
    if ".avif" not in Image.registered_extensions():
        pytest.skip("this Pillow lacks AVIF")
    page.save(tmp_path / "b/new.avif")
    np.testing.assert_allclose(load_dataset(tmp_path, ALONE).train.examples.stored[-1], 200, atol=2)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A run on pictures 4 high and 5 wide, whose shape alone would not show where the channels are."""
    root = tmp_path_factory.mktemp("colours")
    for name in ("red", "blue"):
        (root / "data" / name).mkdir(parents=True)
        for row in range(8):
            Image.new("RGB", (5, 4), name).save(root / "data" / name / f"{row}.png")
    assert run_here("train", "--data", root / "data", "--model", "cnn", "--out", root / "run") == 0
    Image.new("RGB", (50, 30), "red").save(root / "photo.jpg")
    return root


def test_a_model_takes_pictures_from_python(colours):
    model, blue = fd.load_model(colours / "run/model.safetensors"), Image.new("RGB", (9, 9), "blue")
    assert (
        model.predict(colours / "photo.jpg").tolist()
        == model.predict(str(colours / "photo.jpg")).tolist()
        == ["red"]
    )
    assert model.predict(blue).tolist() == ["blue"]
    assert model.predict([colours / "photo.jpg", blue]).tolist() == ["red", "blue"]
    assert model.predict(colours / "data").tolist() == ["blue"] * 8 + ["red"] * 8
    assert model.predict(np.asarray(blue.resize((5, 4)))[None]).tolist() == ["blue"]
    with pytest.raises(DataError, match="cannot read .*absent.jpg"):
        model.predict([colours / "absent.jpg"])


def test_the_command_takes_one_picture(colours, tmp_path):
    assert (
        run_here(
            "predict", colours / "run/model.safetensors", colours / "photo.jpg", "--out", tmp_path / "y.csv"
        )
        == 0
    )
    assert (tmp_path / "y.csv").read_text().split() == ["file,label", "photo.jpg,red"]


def test_a_model_of_8_bits_takes_the_high_byte_and_one_of_16_spreads_8(tmp_path):
    data = fd.load_data(write_pictures(tmp_path, ARRAYS))
    model, x = fd.fit(nn.Sequential(nn.Flatten(), nn.Dense(36, 4)), data, epochs=1), ARRAYS["x_test"][0]
    deep = Image.fromarray(x[..., 0].astype(np.uint16) * 257)
    np.testing.assert_array_equal(model.predict_proba(deep), model.predict_proba(x[None]))
    for path in tmp_path.glob("train/*/*"):
        deep.save(path)
    assert load_dataset(tmp_path, ALONE).test.examples.stored.max() == 257 * int(ARRAYS["x_test"].max())


@pytest.fixture
def linked(tmp_path):
    """A file with the training split, beside one that has the test split under other names."""
    write_hdf5(tmp_path / "other.h5", {"images": ARRAYS["x_test"], "labels": ARRAYS["y_test"]})
    return write_hdf5(tmp_path / "data.h5", {key: ARRAYS[key] for key in ("x_train", "y_train")})


@pytest.mark.parametrize("kind", ["soft", "hard", "external", "virtual"])
def test_links_are_followed(linked, kind):
    with h5py.File(linked, "a") as file:
        file["again/x_train"], file["again/loop"] = file["x_train"], h5py.SoftLink("/")
        for key, name in (("x_test", "images"), ("y_test", "labels")):
            file[name] = array = ARRAYS[key]
            if kind == "virtual":
                layout = h5py.VirtualLayout(array.shape, array.dtype)
                layout[...] = h5py.VirtualSource("other.h5", name, array.shape)
                file.create_virtual_dataset(key, layout)
            else:
                links = {"soft": h5py.SoftLink(f"/{name}"), "external": h5py.ExternalLink("other.h5", name)}
                file[key] = links.get(kind, file[name])
    assert_holds(load_dataset(linked, ALONE), ARRAYS)
    if kind in ("external", "virtual"):
        write_hdf5(linked.with_name("other.h5"), {"else": [1]})
        with pytest.raises(DataError, match="images in .*other.h5.* is missing"):
            load_dataset(linked, ALONE)
        linked.with_name("other.h5").unlink()
        with pytest.raises(DataError, match="x_test in .*other.h5.* is missing"):
            load_dataset(linked, ALONE)


def test_a_missing_filter_is_named(linked):
    with h5py.File(linked, "a") as file:
        del file["x_train"]
        options = {"chunks": (40, 6, 6, 1), "compression": 32001, "allow_unknown_filter": True}
        file.create_dataset("x_train", (40, 6, 6, 1), "u1", **options).id.write_direct_chunk(
            (0,) * 4, b"packed"
        )
    with pytest.raises(DataError, match="x_train in .* needs the filter 32001"):
        load_dataset(linked, ALONE)


def test_a_class_in_a_rare_format_is_read_or_is_a_question(tmp_path):
    (folders(tmp_path, "a", "b") / "c").mkdir()
    for row in range(3):
        Image.new("L", (4, 4), 200).save(tmp_path / f"c/{row}.tga")
    assert load_dataset(tmp_path, ALONE).targets.texts() == ["a", "b", "c"]
    (tmp_path / "d").mkdir()
    (tmp_path / "d/1.heic").write_bytes(bytes(20))
    with pytest.raises(DataError, match=r"d has files such as 1.heic, .* ignore=\['d'\]"):
        load_dataset(tmp_path, ALONE)
    assert load_dataset(tmp_path, ALONE, ignore="d").targets.texts() == ["a", "b", "c"]


def test_new_pictures_beside_a_splits_folder_are_all_predicted(tmp_path):
    data = fd.load_data(folders(tmp_path / "old", "a", "b"))
    model = fd.fit(nn.Sequential(nn.Flatten(), nn.Dense(16, 2)), data, epochs=1)
    Image.new("L", (4, 4), 9).save(folders(tmp_path / "new", "val") / "loose.png")
    assert len(model.predict(tmp_path / "new")) == 4
    (tmp_path / "new/1.heic").write_bytes(bytes(20))
    with pytest.raises(DataError, match="Pillow cannot read .*1.heic"):
        model.predict(tmp_path / "new")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_planar_tiff_of_16_bits_is_refused(tmp_path, compression):
    planes = np.random.default_rng(0).integers(65536, size=(3, 4, 4), dtype=np.uint16)
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
    pytest.importorskip("tifffile").imwrite(folders(tmp_path, "a", "b") / "a/p.tif", planes, **options)
    with pytest.raises(DataError, match="p.tif: it has colours of over 8 bits in separate planes"):
        load_dataset(tmp_path, ALONE)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("length", [8, 11, 15, 20])
def test_a_truncated_exif_block_loses_no_picture(tmp_path, suffix, length):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.new("L", (4, 4), 200).save(
        folders(tmp_path, "a", "b") / f"b/z{suffix}", exif=exif.tobytes()[:length]
    )
    np.testing.assert_allclose(load_dataset(tmp_path, ALONE).train.examples.stored[-1], 200, atol=2)


def test_a_callers_picture_is_not_turned(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6)).save(path := tmp_path / "new.png", exif=exif)
    data = fd.load_data(folders(tmp_path / "old", "a", "b"))
    model = fd.fit(nn.Sequential(nn.Flatten(), nn.Dense(16, 2)), data, epochs=1)
    with Image.open(path) as picture:
        np.testing.assert_array_equal(model.predict_proba(picture), model.predict_proba(path))
        assert picture.size == (6, 4)
