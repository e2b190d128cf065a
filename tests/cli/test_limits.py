"""Too little memory, and paths that cannot be used: one line, or it works."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._util import limits
from tests.cli.commands import arguments_for, run_here
from tests.data.files import clean_arrays, write_hdf5, write_npy, write_npz, write_pictures
from tests.support.launch import ROOT, launch
from tests.support.memory import needs_rlimits, room_for


def one_line(capsys):
    error = capsys.readouterr().err
    assert error.startswith("fastdist: error: ") and error.count("\n") == 1, error
    return error


def blank_images(folder, count, side):
    """In a sparse file."""
    np.lib.format.open_memmap(folder / "x_train.npy", "w+", np.uint8, (count, side, side)).flush()
    np.save(folder / "y_train.npy", np.arange(count) % 2)
    return folder


@needs_rlimits
@pytest.mark.parametrize(
    ("count", "side", "message"),
    [
        (5, 2048, r"2,147,483,648 weights, and needs at least 34.36 GB .* has 1.00 GB.*--image-size"),
        # An example, and 32 channels of 32x32, 64 of 16x16, 128 and 2 values: 201,224 bytes.
        (10_000, 32, r"--batch-size is 1,000,000,000, .* 1.62 GB .* a --batch-size well under 4,9\d\d"),
    ],
)
def test_what_cannot_fit_is_refused_at_once(tmp_path, capsys, monkeypatch, count, side, message):
    monkeypatch.setattr(limits, "memory_limits", lambda: {"host": 10**9})
    words = ["--data", blank_images(tmp_path, count, side), "--model", "cnn", "--batch-size", 10**9]
    with room_for(1 << 30):
        assert run_here("train", *words, "--out", tmp_path / "run") == 1
    assert re.search(message, one_line(capsys))
    assert not (tmp_path / "run").exists()


def test_fit_refuses_it_too_but_counts_only_the_examples_that_there_are(monkeypatch):
    monkeypatch.setattr(limits, "memory_limits", lambda: {"host": 10**6})
    x, y = np.ones((1000, 2), np.float32), np.arange(1000) % 2
    network = nn.Sequential(nn.Dense(2, 500), nn.Residual(nn.Dense(500, 500)), nn.Dense(500, 2))
    with pytest.raises(ValueError, match="Training the network needs at least"):
        fd.fit(network, (x, y))
    network = nn.Sequential(nn.Dense(2, 500), nn.Dense(500, 2))
    with pytest.raises(ValueError, match="^batch_size is 1,000,000,000"):
        fd.fit(network, (x, y), batch_size=10**9)
    assert len(fd.fit(network, (x[:100], y[:100]), batch_size=10**9, epochs=1).history) == 1


GREEDY = """
import numpy as np, fastdist as fd
from fastdist import nn

class Greedy(nn.Flatten):
    def forward(self, x, training):
        np.empty(2**60 * (training == {training} and fd.world().rank == 1), np.uint8)
        return super().forward(x, training)

def make(shape, outputs):
    return nn.Sequential(Greedy(), nn.Dense(64, outputs))
"""


@pytest.mark.parametrize("training", [False, True], ids=["before the first step", "in a step"])
def test_one_rank_runs_out_of_memory(tmp_path, training):
    (tmp_path / "greedy.py").write_text(GREEDY.format(training=training))
    job = launch(2, *arguments_for(["train", "--model", f"{tmp_path}/greedy.py:make", "--out", tmp_path]))
    assert job.returncode != 0 and "Traceback" not in job.stderr
    assert len(re.findall(r"error: .*out of memory \(.* 1.00 EiB.*--batch-size", job.stderr)) == 1, job.stderr


KINDS = ["data.csv", "data.npz", "data.h5", "data"]


@pytest.mark.parametrize("name", KINDS)
def test_a_name_that_is_too_long(tmp_path, capsys, small_data, name):
    path = tmp_path / ("long" * 100 + name)
    for words in (["--data", path], ["--data", small_data, "--test-data", path], ["--out", path]):
        assert run_here("train", "--out", tmp_path / "run", *words) == 1
        one_line(capsys)


def test_an_unreadable_folder(tmp_path):
    powerless = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    if powerless and (not shutil.which("setpriv") or subprocess.run([*powerless, "true"]).returncode):
        pytest.skip("root can read everything")
    (tmp_path / "closed").mkdir(0)
    model = ROOT / "tests/released/format_1/model.safetensors"
    paths = [tmp_path / "closed", *(tmp_path / "closed" / name for name in KINDS)]
    commands = [["train", "--data", path, "--out", tmp_path / "run"] for path in paths]
    commands += [["predict", model, path, "--out", tmp_path / "labels.csv"] for path in paths[2:]]
    commands += [["evaluate", paths[1], paths[2]], ["train", "--out", paths[1]]]
    words = [*powerless, sys.executable, *arguments_for(*commands)]
    job = subprocess.run(words, capture_output=True, text=True, cwd=ROOT, timeout=60)
    (tmp_path / "closed").chmod(0o700)
    lines = job.stderr.splitlines()
    assert len(lines) == len(commands), job.stderr
    assert all(line.startswith("fastdist: error: cannot") and "denied" in line for line in lines), job.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_tables_path_need_not_be_utf_8(tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.csv")).write_text("a,y\n" + "1,2\n3,4\n" * 5)
    assert run_here("train", "--data", path, "--target", "y", "--epochs", 1, "--out", tmp_path / "run") == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(
    ("package", "write"),
    [
        ("numpy", lambda folder: write_npz(folder / "data", clean_arrays())),
        ("numpy", lambda folder: write_npy(folder, clean_arrays())),
        ("h5py", lambda folder: write_hdf5(folder / "data.h5", clean_arrays())),
        ("PIL", lambda folder: write_pictures(folder / "pictures", clean_arrays())),
    ],
    ids=["npz", "npy", "h5", "pictures"],
)
def test_a_path_that_is_not_utf_8_works(tmp_path, capsys, monkeypatch, package, write):
    pytest.importorskip(package)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)  # drawing takes longer than these runs
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    data, model = write(folder), folder / "run" / "model.safetensors"
    for words in (
        ["train", "--data", data, "--epochs", 1, "--out", folder / "run"],
        ["evaluate", model, data],
        ["predict", model, data, "--out", folder / "labels.csv"],
    ):
        assert run_here(*words) == 0, capsys.readouterr().err
    assert "caf\\udce9" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_a_damaged_npz_of_any_compression(tmp_path, capsys, method):
    if not hasattr(zipfile, f"ZIP_{method}"):
        pytest.skip("this Python lacks it")
    path = tmp_path / "data.npz"
    with zipfile.ZipFile(path, "w", getattr(zipfile, f"ZIP_{method}")) as archive:
        for name, array in clean_arrays().items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, array)
        start = 30 + len(archive.namelist()[0])  # past the first member's header
    path.write_bytes(path.read_bytes()[:start] + b"\xff" * 12 + path.read_bytes()[start + 12 :])
    assert run_here("train", "--data", path, "--out", tmp_path / "run") == 1
    assert "data.npz" in one_line(capsys)
