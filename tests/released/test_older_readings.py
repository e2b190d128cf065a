"""The third release's runs keep their rows and their encodings, where today's rules would choose others."""

import shutil

import numpy as np
import pytest

import fastdist as fd
from fastdist._comm import ALONE
from fastdist._data.data import dataset_of
from fastdist._fit.resumed_data import resumed_data
from fastdist._migrations.runs import run_state
from tests.cli.commands import run_here, run_on
from tests.released import older_readings
from tests.released.test_formats_2_and_3 import THIRD, assert_resumed_as_then

FOLDER = THIRD / "older_readings"


@pytest.mark.parametrize("name", older_readings.COMMANDS)
def test_a_run_goes_on_as_it_would_have_through_every_resume(tmp_path, name):
    run = shutil.copytree(FOLDER / f"{name}_run", tmp_path / "run")
    for steps in (4, 6):
        assert run_here(*older_readings.command(name, FOLDER, run, steps)) == 0
    assert_resumed_as_then(name, run, FOLDER)
    if (run / "test_rows.csv").exists():
        then, now = ((f / "test_rows.csv").read_text().splitlines() for f in (FOLDER / f"{name}_run", run))
        assert [line.split(",")[:2] for line in now] == [line.split(",")[:2] for line in then]


def test_so_it_does_on_two_ranks(tmp_path):
    runs = {
        name: shutil.copytree(FOLDER / f"{name}_run", tmp_path / name) for name in older_readings.COMMANDS
    }
    run_on(2, *(older_readings.command(name, FOLDER, run, 6) for name, run in runs.items()))
    for name, run in runs.items():
        assert_resumed_as_then(name, run, FOLDER)


@pytest.mark.parametrize("change", ["a cell", "--ignore"])
def test_other_data_is_still_refused(tmp_path, capsys, change):
    run, text = shutil.copytree(FOLDER / "prices_run", tmp_path / "run"), (FOLDER / "table.csv").read_text()
    (tmp_path / "table.csv").write_text(text.replace(";820;", ";821;", change == "a cell"))
    flags = ["--decimal", ".", *["--ignore", "x"] * (change == "--ignore")]
    assert run_here(*older_readings.command("prices", tmp_path, run, 4), *flags) == 1
    assert "holds other examples or labels, or is read otherwise" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["regions", "prices", "ages", "signals"])
def test_its_model_predicts_what_it_did_then(tmp_path, name):
    data = FOLDER / older_readings.COMMANDS[name][0]
    words = ["predict", FOLDER / f"{name}_run/model.safetensors", data, "--out", tmp_path / "y.npy"]
    words += ["--probabilities"] * (name != "prices")
    assert run_here(*words) == 0
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), np.load(FOLDER / f"{name}_predicted.npy"), 1e-4, 1e-6
    )


def test_a_script_learns_the_shape_that_its_resumed_run_needs():
    data = fd.load_data(FOLDER / "table.csv", "age", task="classification", decimal=".")
    stored = run_state(fd.load_checkpoint(FOLDER / "ages_run/checkpoint.safetensors"))["data"]
    with pytest.warns(UserWarning, match=r"examples of shape \(84,\). Its network must take that shape"):
        resumed, stored = resumed_data(dataset_of(data), stored, ALONE)
    assert resumed.fingerprint == stored["fingerprint"]
