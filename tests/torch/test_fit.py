"""`fd.fit` on PyTorch modules, in one process. A plain PyTorch loop is the oracle."""

# ruff: noqa: NPY002

import copy
import pickle
import random
import traceback

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

import fastdist as fd
from fastdist._cli import main
from tests.cuda import gpus
from tests.torch.fit_networks import (
    Shapes,
    assert_matches_plain_loop,
    bits_of,
    mlp,
    plain_loop,
    quietly,
    rows,
    sgd,
    transformer,
    unet,
)
from tests.torch.support import NormAct, normal


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing them takes longer than these runs do."""
    monkeypatch.setattr("fastdist._fit.fit.draw_curves", lambda *_: None)


class Through(nn.Module):
    """A network whose forward is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.body, self.function = mlp(), function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("make", [unet, transformer])
def test_it_matches_a_plain_loop(make):
    module, data, _ = make(False)
    assert_matches_plain_loop(module.double(), data, rate=lambda step: 1 / (1 + step))


def test_frozen_and_resting_layers_stay_so_and_the_classes_come_back():
    module = nn.Sequential(
        *mlp()[:3], NormAct(8), nn.Dropout(0.5), nn.BatchNorm1d(8), nn.Linear(8, 3)
    ).double()
    module[0].requires_grad_(False)
    module[4:6].eval()
    kinds, modes = list(map(type, module.modules())), [part.training for part in module.modules()]
    model, expected = assert_matches_plain_loop(module, rows())
    assert list(map(type, module.modules())) == list(map(type, model.network.modules())) == kinds
    assert [part.training for part in module.modules()] == modes
    assert not any(part.training for part in model.network.modules())
    assert_close(model.network[5].state_dict()["running_var"], expected[5].running_var, rtol=0, atol=0)


def test_the_statistics_are_measured_anew_for_the_averaged_weights():
    x, y = rows()
    network = quietly(mlp(), (x, y), epochs=3).network
    hidden = network[0](x).detach()
    assert_close((network[1].running_mean, network[1].running_var), (hidden.mean(0), hidden.var(0)))


def test_a_loss_may_compare_examples_and_use_parameters():
    def loss_for(module):
        return lambda outputs, y: (outputs @ outputs.T).logsumexp(1).mean() + module[4].weight.square().sum()

    module, expected, (x, y) = mlp(), mlp(), rows()
    loss_for(expected)(expected(x), y).backward()
    sgd(expected).step()
    quietly(module, (x, y), loss=loss_for(module), optimizer=sgd(module), epochs=1)
    assert_close(list(module.parameters()), list(expected.parameters()), rtol=0, atol=1e-12)


def test_a_layer_that_reads_a_batch_norms_output_gets_it_without_the_relu():
    def forward(self, x):
        hidden = self.body[:2](x)
        return self.body[2:](hidden) + self.training * hidden[:, :3]

    assert_matches_plain_loop(Through(forward), rows())


def test_weights_weigh_the_examples():
    (x, y), module = rows(), mlp()
    classes = len(y) / 3 / y.bincount().double()
    expected, _, _ = plain_loop(module, (x, y), loss=nn.CrossEntropyLoss(classes), batch_size=24)
    quietly(module, (x, y), optimizer=sgd(module), epochs=2, weights="balanced")
    assert_close(list(module.parameters()), list(expected.parameters()), rtol=0, atol=1e-12)


def test_the_bits_follow_the_seed_and_neither_the_threads_nor_the_users_generators():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    found, threads = [], torch.get_num_threads()
    try:
        for count, seed in (1, 0), (3, 0), (1, 1):
            module, data, _ = unet(True)
            torch.set_num_threads(count)
            torch.rand(count), np.random.rand(), random.random()
            before = states()
            found.append(bits_of(quietly(module, data, max_steps=1, batch_size=6, seed=seed)))
            assert (states(), torch.get_num_threads()) == (before, count)
    finally:
        torch.set_num_threads(threads)
    assert found[0] == found[1] != found[2]


def test_every_example_has_its_own_random_numbers_and_a_single_draw_is_for_the_whole_batch():
    draws = []

    def draw():
        draws.extend([torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()])

    class Drawing(TensorDataset):
        def __getitem__(self, row):
            draw()
            return super().__getitem__(row)

    def forward(self, x):
        draw()
        draws.extend(torch.rand(len(x), dtype=torch.float64).tolist())
        return self.body(x)

    def mark(step, steps):
        marks.append(len(draws))
        return 1.0

    marks = []
    quietly(Through(forward), Drawing(*rows(96)), epochs=1, batch_size=24, schedule=mark)
    two_steps = draws[marks[1] : marks[3]]
    assert len(set(two_steps)) == len(two_steps) == 2 * (3 * 24 + 3 + 24)


def test_activation_checkpointing_changes_nothing_even_with_dropout():
    found = []
    for call in lambda body, x: body(x), lambda body, x: checkpoint(body, x, use_reentrant=False):
        module = Through(lambda self, x, call=call: call(self.body, x))
        module.body[3].p = 0.5
        found.append(list(quietly(module, rows(), epochs=1, batch_size=12).network.parameters()))
    assert_close(found[0], found[1], rtol=0, atol=0)


def test_a_resumed_run_keeps_what_on_epoch_changed(tmp_path):
    def train(**options):
        module, data, _ = unet(False)
        module.to(memory_format=torch.channels_last).down.requires_grad_(False).eval()
        optimizer = torch.optim.Adam(module.parameters(), fused=True)

        def thaw(metrics):
            if metrics["epoch"] == 1:
                module.down.requires_grad_().train()
                optimizer.param_groups[0]["lr"] /= 2

        data = torch.utils.data.Subset(data, range(4))
        return quietly(module, data, optimizer=optimizer, on_epoch=thaw, **options)

    frozen = train(epochs=1).network.down[0][0].weight
    train(epochs=2, out=tmp_path)
    resumed = train(epochs=3, out=tmp_path, resume=True)
    assert bits_of(resumed) == bits_of(train(epochs=3))
    assert not torch.equal(resumed.network.down[0][0].weight, frozen)


def test_auto_keeps_the_best_epoch_across_a_resume(tmp_path):
    def train(**options):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam((module := nn.Linear(4, 3)).parameters(), 0.3)
        noise = rows(30)[0], rows(30, 1)[1]
        return quietly(module, noise, optimizer=optimizer, epochs="auto", reproducible=False, **options)

    whole = train()
    best = min(whole.history, key=lambda line: line["held_out_loss"])
    assert best["epoch"] < len(whole.history) - 1
    assert bits_of(train(max_steps=best["step"]))[0] == bits_of(whole)[0]
    train(out=tmp_path, max_steps=best["step"] + 1)
    assert bits_of(train(out=tmp_path, resume=True)) == bits_of(whole)


@pytest.fixture(scope="module")
def reader():
    """A trained transformer, with examples."""
    module, data, validation = transformer(True)
    return quietly(module, data, epochs=1, reproducible=False), *default_collate(list(validation))


def test_the_model_predicts_and_scores_as_its_network_does(reader, tmp_path):
    model, x, y = reader
    logits = model.network(**x).detach()
    model.save(path := tmp_path / "model.safetensors")
    for each in model, fd.load_model(path, network=transformer(True)[0]), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(each.predict_proba(x), logits.softmax(1), 1e-4, 1e-7)
        assert each.predict(x).tolist() == logits.argmax(1).tolist()
        assert each.evaluate(x, y)["loss"] == pytest.approx(functional.cross_entropy(logits, y).item(), 1e-5)
    with pytest.raises(fd.CheckpointError, match="the PyTorch module Transformer.*pass it as network="):
        fd.load_model(path)
    with pytest.raises(fd.CheckpointError, match="does not fit the network: only the network has 0.weight"):
        fd.load_model(path, network=mlp())
    with pytest.raises(ValueError, match="but the model takes inputs .*'tokens'.*'padding'"):
        model.predict({"tokens": x["tokens"]})


def test_a_tuple_of_arrays_gives_the_inputs_by_position():
    torch.manual_seed(0)
    module, x, y = (
        nn.Bilinear(4, 2, 1).double(),
        (normal(24, 4), normal(24, 2, seed=1)),
        normal(24, 1, seed=2),
    )
    data = torch.utils.data.StackDataset(TensorDataset(*x), y)
    expected, _, _ = plain_loop(module, data, loss=functional.mse_loss, batch_size=24)
    model = quietly(module, (x, y[:, 0]), loss=nn.MSELoss(), optimizer=sgd(module), epochs=2)
    assert_close(module.weight, expected.weight, rtol=0, atol=1e-12)
    np.testing.assert_allclose(model.predict(x), model.network(*x).detach())


NETWORK = """
from torch import nn

def build(shape, outputs):
    height, width, channels = shape
    layers = nn.Conv2d(channels, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(2 * (height - 2) * (width - 2), outputs))
"""


def test_the_command_takes_a_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NETWORK)
    pictures = np.random.default_rng(0).integers(256, size=(40, 5, 6, 3), dtype=np.uint8)
    np.savez("data.npz", x_train=pictures, y_train=np.arange(40) % 2)
    np.save("x.npy", pictures)
    train = ["train", "--data", "data.npz", "--model", "net.py:build", "--augment", "flip", "--out"]
    for flags in ["a", "--epochs", "2"], ["b", "--epochs", "1"], ["b", "--epochs", "2", "--resume"]:
        assert main([*train, *flags]) == 0
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    predict = ["predict", "a/model.safetensors", "x.npy", "--network", "net.py:build"]
    assert main([*predict, "--probabilities", "--out", "p.npy"]) == 0
    exec(NETWORK, names := {})
    network = fd.load_model("a/model.safetensors", names["build"]((5, 6, 3), 2)).network
    expected = network(torch.tensor(pictures).permute(0, 3, 1, 2) / 255).softmax(1)
    np.testing.assert_allclose(np.load("p.npy"), expected.detach(), 1e-5)


def run_onnx(model, path, feed):
    pytest.importorskip("onnxscript")
    model.export_onnx(path)
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, feed)


def test_onnx_takes_pictures_as_they_were_stored(tmp_path):
    exec(NETWORK, names := {})
    model = quietly(names["build"]((8, 8, 1), 10), fd.load_data(None), max_steps=1, reproducible=False)
    x = np.random.default_rng(0).uniform(0, 16, (5, 8, 8)).astype(np.float32)
    labels, probabilities = run_onnx(model, tmp_path / "model.onnx", {"x": x})
    np.testing.assert_allclose(probabilities, model.predict_proba(x), 1e-4)
    assert labels.tolist() == model.predict(x).tolist()


@pytest.mark.slow
def test_onnx_takes_named_inputs_and_gives_fields(reader, tmp_path):
    model, x, _ = reader
    _, found = run_onnx(model, tmp_path / "model.onnx", {name: part.numpy() for name, part in x.items()})
    np.testing.assert_allclose(found, model.predict_proba(x), 1e-3, 1e-6)
    model, x = quietly(*unet(True)[:2], max_steps=1), normal(5, 2, 8, 8).float().numpy()
    (found,) = run_onnx(model, tmp_path / "model.onnx", {"x": x})
    np.testing.assert_allclose(found, model.predict(x), 1e-4, 1e-5)


X, Y = rows()
PAIRS = list(zip(X, Y, strict=True))


class Listed(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


MISTAKES = {
    "Pass an instance": lambda: {"loss": nn.CrossEntropyLoss},
    "loss returns a tuple": lambda: {"loss": lambda outputs, y: (0.0, outputs)},
    "loss cannot compare": lambda: {"loss": nn.MSELoss()},
    "must be one such as torch.optim": lambda: {"optimizer": fd.nn.Adam(fd.nn.Dense(1, 1).parameters())},
    "not the network's": lambda: {"optimizer": sgd(mlp())},
    "needs a closure": lambda: {"optimizer": torch.optim.LBFGS(mlp().parameters())},
    "nothing to train": lambda: {"network": mlp().requires_grad_(False)},
    "Look for a detach": lambda: {"network": Through(lambda self, x: self.body(x).detach())},
    "Pass the plain module": lambda: {"network": nn.DataParallel(mlp())},
    "has torch's OptimizedModule": lambda: {"network": torch.compile(mlp(), backend="eager")},
    "is sparse": lambda: {"network": nn.Embedding(3, 3, sparse=True), "data": (Y, Y)},
    "cannot take the examples": lambda: {"data": (X[:, :3], Y)},
    "is a DataLoader": lambda: {"data": DataLoader(TensorDataset(X, Y))},
    r"data\[0\] is a Tensor, but must be a pair": lambda: {"data": Listed(X)},
    r"data\[0\]'s y is a str": lambda: {"data": Listed([(x, "a") for x in X])},
    r"data\[24\] has x of float64 \(3,\)": lambda: {"data": Listed([*PAIRS, (X[0, :3], Y[0])])},
    r"data\[24\] has NaN": lambda: {"data": Listed([*PAIRS, (X[0] * np.nan, Y[0])])},
    "labels run from 0 to 3": lambda: {"data": Listed([*PAIRS, (X[0], 3)])},
    "weights is for": lambda: {"weights": "balanced", "loss": nn.CrossEntropyLoss(reduction="sum")},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error_before_anything_changes(message, tmp_path):
    arguments = {"network": mlp(), "data": (X, Y)} | MISTAKES[message]()
    before = copy.deepcopy(arguments["network"].state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        fd.fit(**arguments, out=tmp_path / "run")
    assert_close(arguments["network"].state_dict(), before, rtol=0, atol=0)
    assert not (tmp_path / "run").exists()


def test_a_dataset_with_a_generator_of_its_own_gets_a_warning():
    class Own(Shapes):
        generator = np.random.default_rng(0)

        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + self.generator.random(), y

    with pytest.warns(UserWarning, match="this run cannot be repeated"):
        quietly(unet(False)[0], Own(2, False), epochs=1)


@pytest.mark.parametrize("row", [9, 23])
def test_an_exception_in_the_module_has_its_own_traceback(row):
    def faulty(self, x):
        hidden = self.body[:1](x)
        if self.training and (x == X[row]).all(1).any():
            raise KeyError("one of them")
        return self.body[1:](hidden)

    threads = torch.get_num_threads()
    with pytest.raises(KeyError, match="one of them") as caught:
        quietly(Through(faulty), (X, Y))
    assert traceback.extract_tb(caught.tb)[-1].name == "faulty"
    assert torch.get_num_threads() == threads


@pytest.mark.gpu
def test_on_a_gpu_it_matches_a_plain_loop_and_resumes(tmp_path):
    gpus.require_real()
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA device")
    _, average, losses = plain_loop(mlp(), (X, Y))
    ones = torch.ones(3, dtype=torch.float64, device="cuda")

    def loss(outputs, y):
        return functional.cross_entropy(outputs, y, ones)

    for epochs in 1, 2:
        options = {"epochs": epochs, "batch_size": 16, "device": "gpu", "out": tmp_path, "resume": True}
        model = quietly(
            module := mlp(), (X, Y), validation=(X, Y), loss=loss, optimizer=sgd(module), **options
        )
    assert module[0].weight.is_cuda
    assert_close(dict(model.network.named_parameters()), average, rtol=0, atol=1e-9)
    np.testing.assert_allclose([line["train_loss"] for line in model.history], losses, 0, 1e-9)
    np.testing.assert_allclose(model.predict(X), model.network(X).detach())
