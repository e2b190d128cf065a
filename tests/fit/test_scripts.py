"""What a script needs to do as the command does. Under mpirun, the checks are each rank's."""

import csv
import os
import signal
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_equal

import fastdist as fd
from fastdist import nn
from fastdist._cli import main, options
from fastdist._data import reading
from fastdist._fit import locked_folder
from fastdist._model import spreadsheets
from fastdist._util import limits
from tests.support.launch import assert_check_passes, checks_in

PLANTS = {"id": [f"p{row}" for row in range(200)], "height": np.arange(200) % 40 / 10}
PLANTS["kind"] = np.where(PLANTS["height"] > 2, "tall", "=short")


def train(folder, epochs=1, **reading):
    data = folder.load_data(PLANTS, "kind", ignore="id", **reading)
    network = nn.Dense(*data.example_shape, data.outputs, seed=0)
    optimizer = nn.AdamW(network.parameters(), 0.5)
    return fd.fit(network, data, optimizer=optimizer, epochs=epochs, batch_size=32, seed=3, out=folder)


def test_a_folder_tells_how_its_run_began_and_reads_the_data_alike(tmp_path):
    with fd.RunFolder(tmp_path / "broken") as folder:
        assert folder.settings is None
        train(folder, features="plain")
    with fd.RunFolder(tmp_path / "broken", resume=True) as folder:
        expected = {"batch_size": 32, "seed": 3, "schedule": "constant", "dtype": "float32"}
        expected |= {"optimizer": "adamw", "learning_rate": 0.5, "auto_epochs": False}
        assert folder.settings == expected
        resumed = train(folder, epochs=2)
    with fd.RunFolder(tmp_path / "whole") as folder:
        whole = train(folder, epochs=2, features="plain")
    assert_equal(resumed.network.state_dict(), whole.network.state_dict())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"width": 9}, "width is 9, not 8"),
        ({}, "width is None, not 8"),
        ({"width": 8, "depth": 2}, "depth is 2, not None"),
        (None, "was not written by fd.fit alone"),
    ],
)
def test_a_resume_with_other_options_is_refused(tmp_path, given, message):
    with fd.RunFolder(tmp_path, options={"width": 8}) as folder:
        train(folder)
    with pytest.raises(fd.SettingError, match=message), fd.RunFolder(tmp_path, resume=True, options=given):
        pass
    with fd.RunFolder(tmp_path, resume=True, options={"width": 8, "new": None}) as folder:
        assert folder.settings is not None


def test_options_must_be_plain(tmp_path):
    with pytest.raises(TypeError, match="options has 'sizes'"):
        fd.RunFolder(tmp_path, options={"sizes": (1, 2)})


def test_a_folder_serves_one_fit_while_it_is_open(tmp_path):
    folder, pair = fd.RunFolder(tmp_path), ([[0.0], [1.0]], [0, 1])
    with pytest.raises(fd.SettingError, match="is not open"):
        fd.fit(nn.Dense(1, 2), pair, out=folder)
    with folder:
        train(folder)
        model = (tmp_path / "model.safetensors").read_bytes()
        with pytest.raises(fd.SettingError, match="has served a fit already"):
            fd.fit(nn.Dense(1, 2), pair, out=folder)
    assert (tmp_path / "model.safetensors").read_bytes() == model


def test_a_signal_before_fit_saves_the_run_at_its_first_step(tmp_path):
    with pytest.raises(SystemExit), fd.RunFolder(tmp_path) as folder:
        os.kill(os.getpid(), signal.SIGUSR1)
        train(folder)
    assert fd.load_checkpoint(tmp_path / "checkpoint.safetensors")["step"] == 1


def test_the_command_loads_the_checkpoint_once_in_a_resume(tmp_path, monkeypatch):
    from fastdist._checkpoint import container

    words, reads, read = ["train", "--out", str(tmp_path), "--resume", "--max-steps"], [], container.read
    assert main([*words, "1"]) == 0
    monkeypatch.setattr(container, "read", lambda path, *rest: reads.append(path) or read(path, *rest))
    assert main([*words, "2"]) == 0
    assert [os.path.basename(path) for path in reads].count(locked_folder.CHECKPOINT) == 1


def test_the_commands_choices_are_the_librarys():
    assert tuple(reading.SEPARATORS) == options.SEPARATORS
    assert (options.QUOTINGS, options.TABLE_SUFFIXES) == (reading.QUOTINGS, spreadsheets.TABLE_SUFFIXES)


def test_data_describes_itself_and_takes_the_form_of_the_network(capsys):
    table = fd.load_data(PLANTS, "kind", ignore="id")
    assert table.is_table and table.classes.tolist() == ["=short", "tall"]
    assert fd.load_data(PLANTS, "height", ignore="id", task="regression").classes is None
    signals = fd.load_data(None, form="signals")
    assert not signals.is_table and len(signals.example_shape) == 2
    signals.notes += ("Read as signals",)
    fd.fit(nn.Sequential(nn.Flatten(), nn.Dense(64, 10)), signals, max_steps=1)
    assert "\nRead as signals\n" in capsys.readouterr().out
    with pytest.raises(ValueError, match="form is 'sounds'"):
        fd.load_data(None, form="sounds")
    with pytest.raises(TypeError, match="notes is 'one'"):
        signals.notes = "one"


def test_a_model_writes_its_predictions_and_reports_its_scores(tmp_path):
    with fd.RunFolder(tmp_path / "run") as folder:
        model = train(folder, epochs=10)
    new, out = {"id": ["a", "b"], "height": [3.5, 0.5]}, tmp_path / "kinds.csv"
    assert model.write_predictions(new, out, keep="id").startswith(f"Saved 2 labels in {out}")
    rows = list(csv.reader(out.read_text().splitlines()))
    assert rows == [["id", "kind"], ["a", "tall"], ["b", "'=short"]]

    labelled = tmp_path / "labelled.csv"
    labelled.write_text("height,kind\n3.5,tall\n3.6,tall\n0.5,=short\n0.6,tall\n")
    score, _, short, tall = model.report(labelled).splitlines()
    assert score.startswith("accuracy 75.00%")
    assert short.split() == ["=short", "50.00%", "100.00%", "1", "0"]
    assert tall.split() == ["tall", "100.00%", "66.67%", "1", "2"]
    for wrong, message in [(labelled, "is one of the inputs"), (tmp_path / "a.xlsx", "out ends in .xlsx")]:
        with pytest.raises(fd.SettingError, match=message):
            model.write_predictions(labelled, wrong)


def test_load_model_builds_a_network_of_the_files_shapes(tmp_path):
    with fd.RunFolder(tmp_path) as folder:
        model = train(folder)
    path = tmp_path / "model.safetensors"
    loaded = fd.load_model(path, lambda shape, outputs: nn.Dense(*shape, outputs))
    assert_equal(loaded.predict_proba(PLANTS), model.predict_proba(PLANTS))
    with pytest.raises(TypeError, match="network is a str"):
        fd.load_model(path, lambda shape, outputs: "a network")


def test_a_program_reports_in_one_line_and_in_its_own_words(capsys):
    def program():
        warnings.simplefilter("always")
        warnings.warn("a\x1bb", stacklevel=1)
        fd.load_data(None, "kind")

    assert fd.run_program(program, name="sorter", spelling=lambda name, _: f"/{name}") == 1
    warning, error = capsys.readouterr().err.splitlines()
    assert warning == r"sorter: warning: a\x1bb" and error.startswith("sorter: error: /target is for a table")
    assert [fd.run_program(lambda status=status: status, name="sorter") for status in (None, 3)] == [0, 3]
    with pytest.raises(ZeroDivisionError):
        fd.run_program(lambda: 1 // 0, name="sorter")


def check_one_ranks_error_becomes_everyones():
    for kind, kinds in [(fd.RunError, ()), (OSError, (OSError,))]:
        with pytest.raises(kind, match="no room"), fd.failing_together(*kinds):
            if fd.world().rank == 1:
                raise kind("no room")


def check_the_ranks_of_a_host_divide_its_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "memory_limits", lambda: {"host": 1000})
        assert (fd.memory_per_rank(), fd.memory_per_rank(None)) == (500, 1000)


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_ranks(name):
    assert_check_passes(sys.modules[__name__], name, 2)
