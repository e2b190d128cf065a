"""Files written by the first release. Never regenerate them: users hold files like these."""

import json
import math
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._checkpoint import container
from tests.cli.commands import metrics_in, run_here, run_on
from tests.released import objects
from tests.support.launch import launch

FOLDER = Path(__file__).with_name("format_1")


def test_a_checkpoint_of_format_1_restores_every_kind_of_state():
    model = nn.Sequential(nn.Dense(2, 2, dtype="float64"), nn.BatchNorm(2, dtype="float64"))
    weight, smoothed = fd.Variable([0.0]), fd.Variable([0.0])
    optimizer, ema = nn.Adam([weight]), fd.ExponentialMovingAverage(0.5, zero_debias=True)
    saved = {"model": model, "weight": weight, "optimizer": optimizer, "ema": ema, "smoothed": smoothed}
    rest = fd.load_checkpoint(FOLDER / "checkpoint.safetensors", saved)

    assert rest.pop("half").astype(float).tolist() == [1.5, -2]
    assert rest == {
        "epoch": 1,
        "step": 7,
        "notes": {0: (None, True, "é"), "best": [math.inf, np.float32(0.5)]},
    }
    # The identity, then statistics that have seen the batch [[1, 10], [3, 30]] once.
    expected = (np.array([[1.0, 2.0]]) - [0.2, 2]) / np.sqrt(np.array([1, 10.9]) + 1e-5)
    np.testing.assert_allclose(model(np.array([[1.0, 2.0]]), training=False), expected, atol=1e-12)
    # Adam has taken one step of 0.1 from 1. With a steady gradient the next is as long.
    optimizer.apply_gradients([np.array([3.0])])
    np.testing.assert_allclose(weight.numpy(), [0.8])
    # Both averages have seen one value, 0.9 and 4, which now counts half as much as the new one.
    ema.apply([weight])
    np.testing.assert_allclose(ema.average(weight).numpy(), [(0.45 + 0.8) / 1.5])
    np.testing.assert_allclose(fd.assign_moving_average(smoothed, [1.0], 0.5).numpy(), [(2 + 1) / 1.5])


def test_a_model_file_of_format_1_still_predicts(tmp_path):
    # A cnn trained on 4x4 images of values from 100 to 200, to tell which half is the bright one.
    images = np.full((3, 4, 4), 110)
    images[0, :2] = images[1, 2:] = images[2, :, :2] = 190
    np.save(tmp_path / "x.npy", images)
    assert (
        run_here("predict", FOLDER / "model.safetensors", tmp_path / "x.npy", "--out", tmp_path / "y.npy")
        == 0
    )
    assert np.load(tmp_path / "y.npy").tolist() == ["top", "bottom", "left"]


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_run_of_format_1_resumes_as_it_did_then(tmp_path, ranks):
    shutil.copytree(FOLDER / "run", tmp_path / "run")
    options = ["--data", FOLDER / "data.npz", "--model", "cnn", "--batch-size", 8, "--epochs", 2]
    run_on(ranks, ["train", *options, "--resume", "--out", tmp_path / "run"])
    then = map(json.loads, (FOLDER / "resumed_metrics.jsonl").read_text().splitlines())
    for found, wanted in zip(metrics_in(tmp_path / "run"), then, strict=True):
        for key in ("step", "train_loss"):  # the test scores are now of statistics that are measured anew
            assert found[key] == pytest.approx(wanted[key], rel=1e-3)


def assert_takes_the_next_step(job):
    objects.step(job)
    with np.load(FOLDER / "next_step.npz") as wanted:
        for found, array in zip(objects.outcome(job), wanted.values(), strict=True):
            np.testing.assert_allclose(found, array, 1e-7, 1e-9)


def test_pickles_of_the_release_load_and_go_on_training():
    job = pickle.loads((FOLDER / "numpy.pickle").read_bytes())
    assert_takes_the_next_step(job)
    sampler, moments, strategy = job["others"]
    assert (len(sampler), moments.variance, strategy) == (3, 1, fd.get_strategy())
    assert all(function is getattr(fd, function.__name__) for function in job["functions"])


def test_they_load_before_fastdist_is_imported():
    code = "import pickle; print(pickle.loads(b'cfastdist._io.checkpoint\\nsave_checkpoint\\n.').__name__)"
    job = launch(None, "-c", code)
    assert job.stdout == "save_checkpoint\n", job.stderr


def test_new_pickles_name_only_public_modules():
    job = objects.job()
    objects.step(job)
    content = pickle.dumps(job, protocol=2)
    assert set(re.findall(rb"fastdist[\w.]*", content)) == {b"fastdist", b"fastdist.nn"}
    assert_takes_the_next_step(pickle.loads(content))


def test_a_checkpoint_that_lists_a_weight_under_a_second_name_loads():
    layer = objects.Scale()
    layer(np.ones(1))
    path = FOLDER / "cached_weight.safetensors"
    fd.load_checkpoint(path, {"layer": layer})
    assert layer.state_dict() == {"factor": fd.load_checkpoint(path)["layer"]["cache.1"]}


def test_a_converted_torch_model_of_the_release_loads():
    torch = pytest.importorskip("torch")
    import fastdist.torch as fdt
    from tests.released import torch_objects

    model, ema = torch.load(FOLDER / "torch.pickle", weights_only=False)
    assert all(isinstance(layer, fdt.SyncBatchNorm) for layer in model)
    plain = torch_objects.model()
    plain(torch_objects.X)
    with ema.swapped():
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model(torch_objects.X), plain(torch_objects.X))
    assert set(re.findall(rb"fastdist[\w.]*", pickle.dumps((model, ema), 2))) == {b"fastdist.torch"}


def test_a_model_file_of_format_1_loads_as_a_model_and_saves_as_format_2(tmp_path):
    model, data = fd.load_model(FOLDER / "run" / "model.safetensors"), np.load(FOLDER / "data.npz")
    logged = json.loads((FOLDER / "run" / "metrics.jsonl").read_text().splitlines()[-1])["ema_test_accuracy"]
    model.save(tmp_path / "model")
    for each in (model, fd.load_model(tmp_path / "model")):
        assert each.evaluate(data["x_test"], data["y_test"])["accuracy"] == logged


def test_the_mlp_of_format_1_loads_too(tmp_path):
    """Its file is too large to keep, so this writes one by the format's description."""
    layers = [nn.Flatten(), nn.Dense(3, 512, bias=False), nn.BatchNorm(512, activation="relu")]
    layers += [nn.Dense(512, 256, bias=False), nn.BatchNorm(256, activation="relu"), nn.Dense(256, 2)]
    network, x = nn.Sequential(*layers), np.random.default_rng(0).uniform(2, 6, (9, 3))
    fields = {
        "architecture": {"name": "mlp", "dtype": "float32", "example_shape": [3]},
        "scaling": {"low": 2, "high": 6},
        "classes": {"labels": ["a", "b"], "dtype": "|S1"},
    }
    with mock.patch.dict(container.FORMAT_VERSIONS, {container.MODEL: 1}):
        container.write(tmp_path / "model", container.MODEL, network.state_dict(), fields)
    weights = np.exp(network((x - 2) / 4, training=False))
    found = fd.load_model(tmp_path / "model").predict_proba(x)
    np.testing.assert_allclose(found, weights / weights.sum(axis=1, keepdims=True), 1e-5)


def test_a_run_of_format_1_keeps_its_one_scale_for_all_columns(tmp_path):
    x = np.random.default_rng(0).uniform(size=(30, 2)) * [1, 1000]
    np.savez(tmp_path / "data.npz", x_train=x, y_train=x[:, 0] > 0.5, x_test=x, y_test=x[:, 0] > 0.5)
    command = ["train", "--data", tmp_path / "data.npz", "--resume", "--out", tmp_path / "run", "--epochs"]
    assert run_here(*command, 1) == 0
    state = fd.load_checkpoint(path := tmp_path / "run" / "checkpoint.safetensors")
    settings = {name: state["settings"][name] for name in ("batch-size", "optimizer", "dtype", "seed")}
    settings |= {"data": state["data"]["fingerprint"], "model": "mlp"}
    entries = {name: state[name] for name in ("model", "optimizer", "average", "step", "tally", "history")}
    fd.save_checkpoint(path, entries | {"settings": settings})
    for epochs in (2, 3):
        assert run_here(*command, epochs) == 0
        model = fd.load_model(tmp_path / "run" / "model.safetensors")
        weights = np.exp(model.network((x - x.min()) / np.ptp(x), training=False))
        np.testing.assert_allclose(model.predict_proba(x), weights / weights.sum(axis=1, keepdims=True), 1e-4)
