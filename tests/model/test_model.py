"""Using, saving and exporting a model. scikit-learn and ONNX Runtime are the oracles."""

import pickle
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd
from fastdist import nn
from fastdist._cli.networks import NETWORKS
from fastdist.nn import _description
from tests.cli.commands import run_here
from tests.fit.networks import X, Y, plain_mean_loss, residual_network
from tests.support.launch import launch

onnx, onnxruntime, metrics = map(pytest.importorskip, ("onnx", "onnxruntime", "sklearn.metrics"))
NAMES = np.array(["ant", "bee", "élan"])


class Block(nn.Residual):
    """Only its __init__ is its own, so a file can hold it."""

    def __init__(self):
        super().__init__(nn.Conv2D(4, 4, (1, 2)), nn.BatchNorm(4, center=False, renorm=True))


LAYERS = {
    "images": lambda: [
        nn.BatchNorm(6, channel_axis=1, scale=False),
        nn.Conv2D(1, 4, (2, 3), stride=(1, 2)),
        Block(),
        nn.Residual(nn.ReLU()),
        nn.MaxPool2D((2, 1)),
        nn.Conv2D(4, 5, 2, padding="valid", bias=False),
        nn.Conv2D(5, 5, 1, stride=4),
        nn.Dropout(0.5),
        nn.GlobalAveragePool(),
        nn.Dense(5, 3),
    ],
    "signals": lambda: [
        nn.Conv1D(6, 4, 4, stride=2, dtype="float64"),
        nn.BatchNorm(4, activation="relu", epsilon=0.1, dtype="float64"),
        nn.Dense(4, 5),
        nn.Conv1D(5, 4, 2, padding="valid"),
        nn.ReLU(),
        nn.MaxPool1D(2),
        nn.Flatten(),
        nn.Dense(4, 3),
    ],
}


def run_onnx(path, **inputs):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def assert_onnx_agrees(model, x, path):
    outputs = run_onnx(path, x=x.astype(np.float32))
    assert_allclose(outputs["probabilities"], model.predict_proba(x), atol=1e-4)
    assert outputs["label"].tolist() == model.predict(x).tolist()


def test_the_cases_have_every_layer():
    used = {type(layer).__name__ for make in LAYERS.values() for layer in make()} | {"Sequential"}
    kinds = {
        name
        for name in nn.__all__
        if isinstance(kind := getattr(nn, name), type) and issubclass(kind, nn.Layer)
    }
    assert kinds - {"Layer"} == used - {"Block"}, kinds ^ used


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_goes_through_a_file_a_pickle_and_onnx(name, tmp_path):
    network, x = nn.Sequential(*LAYERS[name]()), X if name == "images" else X[..., 0]
    model = fd.fit(network, (x, NAMES[Y].astype(object)), optimizer=nn.Adam(network.parameters(), 0.05))
    model.save(tmp_path / "model")
    for twin in (fd.load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(twin.predict_proba(x), model.predict_proba(x))
        assert twin.classes.tolist() == NAMES.tolist()
        for line, original in zip(twin.history, model.history, strict=True):  # a file has no speeds
            assert line | {"samples_per_second": 0} == original | {"samples_per_second": 0}
        assert _description.describe(twin.network) == _description.describe(network)
    assert set(re.findall(rb"fastdist[\w.]*", pickle.dumps(model, 2))) == {b"fastdist", b"fastdist.nn"}
    model.export_onnx(tmp_path / "model.onnx")
    assert_onnx_agrees(model, x, tmp_path / "model.onnx")


@pytest.mark.parametrize("name", NETWORKS)
def test_every_built_in_model_exports_and_scores_as_its_log_says(name, tmp_path, capsys):
    x = 100 + 20 * {"mlp": X.reshape(37, 36)[:, :5] * [1, 1, 1, 1, 100], "cnn1d": X[..., 0]}.get(
        name, X.transpose(0, 3, 1, 2)
    )
    np.savez(tmp_path / "data.npz", x_train=x[:25], y_train=Y[:25] + 5, x_test=x[25:], y_test=Y[25:] + 5)
    words = ["--data", tmp_path / "data.npz", "--model", name, "--epochs", 3, "--out", tmp_path]
    assert run_here("train", *words, "--schedule", "cosine", "--weight-decay", 1e-4) == 0
    logged = re.search(
        r"accuracy (\S+) on the 12 test examples; always guessing .*\n$", capsys.readouterr().out
    )[1]
    code = (
        "import fastdist as fd, numpy as np; d = np.load('data.npz');"
        "scores = fd.load_model('model.safetensors').evaluate(d['x_test'], d['y_test']);"
        "print(format(scores['accuracy'], '.2%'))"
    )
    assert launch(None, "-c", code, cwd=tmp_path).stdout == f"{logged}\n"
    assert run_here("export", tmp_path / "model.safetensors", "--out", tmp_path / "model.onnx") == 0
    assert_onnx_agrees(fd.load_model(tmp_path / "model.safetensors"), x, tmp_path / "model.onnx")


def test_a_classifiers_scores_are_scikit_learns():
    model = fd.fit(nn.Sequential(nn.Flatten(), nn.Dense(36, 3)), (X, NAMES[Y]), epochs=1)
    truth, found = NAMES[Y % 2], model.predict(X)  # one class never occurs
    scores, options = model.evaluate(X, truth), {"labels": NAMES, "average": None, "zero_division": 0}
    wanted = {
        "loss": metrics.log_loss(truth, model.predict_proba(X), labels=NAMES),
        "accuracy": metrics.accuracy_score(truth, found),
        "baseline_accuracy": np.mean(truth == "ant"),
        "precision": metrics.precision_score(truth, found, **options),
        "recall": metrics.recall_score(truth, found, **options),
        "confusion_matrix": metrics.confusion_matrix(truth, found, labels=NAMES),
    }
    assert scores.pop("never_predicted").tolist() == sorted(set(truth) - set(found))
    assert scores.keys() == wanted.keys()
    for name, value in wanted.items():
        assert_allclose(scores[name], value, 1e-5, err_msg=name)
    assert (model.predict(X[:0]).shape, model.predict_proba(X[:0]).shape) == ((0,), (0, 3))


@pytest.mark.parametrize("targets", [(), (2,)])
def test_a_regression_is_in_the_targets_units(targets, tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(400, 3))
    y = (5000 + x @ [[300, 0], [200, 0.01], [0, 0.02]])[:, : targets[0] if targets else 1].reshape(
        400, *targets
    )
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y)
    assert run_here("train", "--data", tmp_path / "data.npz", "--epochs", 30, "--out", tmp_path) == 0
    assert "regression" in capsys.readouterr().out
    model = fd.load_model(tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="training rows are among these"):
        found, scores = model.predict(x), model.evaluate(x, y)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(y, found))
    assert found.shape == y.shape and model.classes is None and scores["r2"] > 0.95
    assert_allclose(
        [scores["r2"], scores["rmse"] ** 2],
        [metrics.r2_score(y, found), metrics.mean_squared_error(y, found)],
    )
    model.export_onnx(tmp_path / "model.onnx")
    assert_allclose(run_onnx(tmp_path / "model.onnx", x=x.astype(np.float32))["prediction"], found, 1e-5)
    with pytest.raises(ValueError, match="no probabilities"):
        model.predict_proba(x)


def test_what_a_file_cannot_hold_is_asked_for_by_name(tmp_path):
    model = fd.fit(residual_network(), (X, Y), loss=plain_mean_loss, epochs=1, out=tmp_path)
    path = tmp_path / "model.safetensors"
    assert_allclose(model.evaluate(X, Y)["loss"], plain_mean_loss(model.predict(X), Y)[0])
    with pytest.raises(fd.CheckpointError, match="a layer of your own, Gain.*network="):
        fd.load_model(path)
    with pytest.raises(fd.CheckpointError, match="does not fit the network"):
        fd.load_model(path, nn.Dense(1, 1))
    loaded = fd.load_model(path, residual_network())
    assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="a loss of your own"):
        loaded.evaluate(X, Y)
    with pytest.raises(ValueError, match="Gain, which ONNX cannot hold"):
        model.export_onnx(tmp_path / "model.onnx")


def test_the_command_trains_and_uses_a_network_from_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "mine.py").write_text(
        "from fastdist import nn\nfrom tests.fit.networks import Gain\n"
        "def make(shape, outputs):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Dense(shape[0] * shape[1], outputs), Gain())\n"
        "def broken(shape, outputs):\n    return nn.Dense(0, outputs)\n"
    )
    np.savez("data.npz", x_train=X, y_train=Y)
    for out in "ab":
        assert run_here("train", "--data", "data.npz", "--model", "mine.py:make", "--out", out) == 0
    assert_array_equal(
        *(fd.load_checkpoint(f"{out}/checkpoint.safetensors")["model"]["layers.1.weight"] for out in "ab")
    )
    assert run_here("evaluate", "a/model.safetensors", "data.npz", "--network", "mine.py:make") == 0
    for words, message in [
        (["evaluate", "a/model.safetensors", "data.npz"], "--network FILE.py:FUNCTION"),
        (["train", "--model", "mine.py:broken"], "line 6 of mine.py raised ValueError: in_features is 0"),
        (["train", "--model", "mine.py:absent"], "mine.py has no function absent"),
        (["train", "--model", "mine.py:make", "--dtype", "float64"], "Pass --dtype float32"),
    ]:
        assert run_here(*words) == 1
        assert message in capsys.readouterr().err
