import fcntl
import importlib.util
import os
import re

import numpy as np
import pytest

import fastdist as fd
from tests.cli.commands import arguments_for, arrays_in, metrics_in, run_here
from tests.data.files import changed, clean_arrays, write_npz
from tests.support.launch import ROOT, launch


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required"),
        ("train --epochs 0", "--epochs: must be at least 1"),
        ("train --batch-size 1.5", "--batch-size: invalid integer value: '1.5'"),
        ("train --seed -1", "--seed: must be at least 0"),
        ("train --learning-rate nan", "--learning-rate: must be a finite number above 0"),
        ("train --learning-rate fast", "--learning-rate: must be a finite number above 0"),
        ("train --model vgg", "--model: invalid choice: 'vgg'"),
        ("train --model absent.py:make", "there is no file absent.py"),
        ("train --weight-decay -1", "--weight-decay: must be a finite number, at least 0"),
        ("train --data tiny.npz --model cnn1d", "signals are .examples, length."),
        ("evaluate absent tiny.npz", "cannot read absent"),
        ("export tiny.npz --out a.onnx", "not a safetensors file"),
        ("train --out=", "--out: must not be empty"),
        ("train --resume", "--resume needs --out"),
        ("train --data absent", "cannot read absent: No such file"),
        ("train --data tiny.npz --model cnn", "at least 4x4, not 3x3"),
        ("train --out tiny.npz", "--out tiny.npz is a file"),
        ("train --out tiny.npz/run", "cannot write tiny.npz/run"),
        ("predict absent tiny.npz --out labels.npy", "cannot read absent"),
        ("predict tiny.npz tiny.npz", "required: --out"),
        pytest.param(
            "train --device gpu",
            "--device gpu: .*CuPy",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("cupy")), reason="CuPy is installed"),
        ),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_trace(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "tiny", changed(clean_arrays(), x=lambda x: x[:, :3, :3]))
    assert run_here(*words.split()) in (1, 2)
    output, error = capsys.readouterr()
    assert (output, error.count("\n")) == ("", 1)
    assert re.search(f"^fastdist: error: .*{message}", error)
    assert os.listdir() == ["tiny.npz"]


def test_ranks_speak_once_and_without_a_traceback(tmp_path):
    commands = (
        ["train", "--help"],
        ["train", "--epochs", "many"],
        ["train", "--data", tmp_path / "absent"],
        ["train", "--out", __file__],
        ["train", "--optimizer", "sgd", "--learning-rate", 1e30, "--out", tmp_path / "run"],
    )
    job = launch(3, *arguments_for(*commands))
    assert job.returncode != 0
    assert job.stdout.count("usage: fastdist train") == 1
    lines = job.stderr.splitlines()
    for line, cause in zip(lines, ("--epochs", "absent", "is a file", "non-finite"), strict=True):
        assert line.startswith("fastdist: error: ") and cause in line


def test_the_module_exits_with_the_command_s_status():
    job = launch(None, "-m", "fastdist", "train", "--epochs", "0")
    assert (job.returncode, job.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("name", ["FASTDIST_NUM_THREADS", "FASTDIST_ISA"])
def test_a_bad_environment_variable_gets_one_line(tmp_path, name):
    job = launch(None, ROOT / "train.py", cwd=tmp_path, env={name: "many"})
    assert (job.returncode, job.stderr.count("\n")) == (1, 1)
    assert job.stderr.startswith(f"fastdist: error: {name} is 'many'")


def test_an_earlier_run_is_never_overwritten(tmp_path, small_data, capsys):
    command = ["train", "--data", small_data, "--epochs", 1, "--out", tmp_path]
    assert run_here(*command) == 0
    model = (tmp_path / "model.safetensors").read_bytes()
    assert run_here(*command, "--seed", 1) == 1
    assert "already holds a run" in capsys.readouterr().err
    (tmp_path / "checkpoint.safetensors").unlink()
    assert run_here(*command, "--seed", 1, "--resume") == 1
    assert "would start afresh" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").read_bytes() == model


def test_two_jobs_cannot_share_a_folder(tmp_path, small_data, capsys, monkeypatch):
    monkeypatch.setattr("fastdist._fit.locked_folder._LOCK_PATIENCE_SECONDS", 0)
    other_job = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(other_job, fcntl.LOCK_EX)
    assert run_here("train", "--data", small_data, "--out", tmp_path, "--resume") == 1
    os.close(other_job)
    assert "another job is training" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rate", "every"),
    [(1e30, 100), (1e30, 1), (1e300, 1)],
    ids=["the loss", "huge weights", "infinite weights"],
)
def test_a_non_finite_run_stops_on_all_ranks_and_keeps_its_last_good_checkpoint(
    tmp_path, small_data, rate, every
):
    command = [
        "train",
        "--data",
        small_data,
        "--batch-size",
        4,
        "--optimizer",
        "sgd",
        "--out",
        tmp_path,
        "--resume",
    ]
    assert run_here(*command, "--epochs", 1) == 0
    good = {path: path.read_bytes() for path in tmp_path.iterdir()}

    job = launch(2, *arguments_for([*command, "--learning-rate", rate, "--checkpoint-every", every]))
    assert job.returncode == 1
    assert re.fullmatch(
        r"fastdist: error: training turned non-finite at step 1\d: .* keeps step 10\..*\n", job.stderr
    )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == good

    assert run_here(*command, "--epochs", 2) == 0
    assert [line["step"] for line in metrics_in(tmp_path)] == [10, 20]
    assert fd.load_checkpoint(tmp_path / "checkpoint.safetensors")["optimizer"]["learning_rate"] == 1e-3
    assert all(np.isfinite(array).all() for array in arrays_in(tmp_path).values())
