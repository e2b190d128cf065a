"""`fit` in one process."""

import copy
import gc
import math
import os
import pickle
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastdist as fd
from fastdist import nn
from fastdist._fit import run
from tests.cli.commands import metrics_in
from tests.fit.networks import WIDE, Gain, X, Y, plain_mean_loss, residual_network

ROWS = X.reshape(len(X), -1)


def linear():
    return nn.Dense(36, 3, seed=0, **WIDE)


def test_it_takes_the_steps_of_plain_gradient_descent_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network, losses = nn.Dense(36, 3, bias=False, seed=0, **WIDE), []
    weight = average = network.weight.numpy()
    for step in range(4):
        weights = np.exp(ROWS @ weight)
        probabilities = weights / weights.sum(axis=1, keepdims=True)
        losses.append(-np.log(probabilities[np.arange(37), Y]).mean())
        weight = weight - 0.5 * (1 - step / 4) * ROWS.T @ (probabilities - np.eye(3)[Y]) / 37
        average = weight + (average - weight) * (1 + step) / (10 + step)
    optimizer = nn.SGD(network.parameters(), 0.5)
    model = fd.fit(
        network, (ROWS, Y), optimizer=optimizer, epochs=4, schedule=lambda step, steps: 1 - step / steps
    )
    assert_allclose([network.weight.numpy(), model.network.weight.numpy()], [weight, average], atol=1e-12)
    assert_allclose([line["train_loss"] for line in model.history], losses)
    assert (optimizer.learning_rate, optimizer.state_dict()["steps"], os.listdir()) == (0.5, 4, [])


def test_the_cosine_warms_up_and_then_falls_towards_zero():
    network, seen = nn.Dense(1, 1, **WIDE), [0.0]
    options = {
        "epochs": 100,
        "schedule": "cosine",
        "on_epoch": lambda _: seen.append(network.bias.numpy().item()),
    }
    options |= {
        "loss": lambda outputs, y: (0.0, -np.ones_like(outputs) / 2),
        "optimizer": nn.SGD([network.bias], 1),
    }
    fd.fit(network, (np.zeros((2, 1)), np.zeros(2)), **options)
    falling = [(1 + math.cos(math.pi * step / 96)) / 2 for step in range(1, 96)]
    assert_allclose(np.diff(seen), [0.2, 0.4, 0.6, 0.8, 1, *falling], atol=1e-12)


def test_the_network_and_its_optimizer_go_on_working_afterwards():
    whole, parts = linear(), linear()
    fd.fit(whole, (ROWS, Y), epochs=3)
    optimizer = nn.Adam(parts.parameters())
    for _ in range(2):
        fd.fit(parts, (ROWS, Y), optimizer=optimizer, epochs=1)
    parts, optimizer = pickle.loads(pickle.dumps((parts, optimizer)))
    parts.backward(nn.softmax_cross_entropy(parts(ROWS), Y)[1])
    optimizer.step()
    assert_allclose(parts.weight.numpy(), whole.weight.numpy(), atol=1e-12)


class OneCall(nn.Layer):
    def __init__(self):
        self.state = {}

    def forward(self, x, training):
        y, self.saved = fd.batch_normalize(x, self.state, training=training, seed=0, return_saved=True)
        return y

    def backward(self, dy):
        return fd.batch_norm_backward(dy, self.saved).dx


@pytest.mark.parametrize("rows", [37, 2000])  # one batch, and several
def test_the_statistics_are_those_of_the_training_data_and_training_does_not_notice(rows, tmp_path):
    x, y = np.random.default_rng(0).normal(50, 3, (rows, 200)), np.arange(rows) % 3

    def trained(**options):
        norms = nn.BatchNorm(4, unbiased_variance=True, renorm=True, **WIDE), OneCall()
        network = nn.Sequential(nn.Dense(200, 4, seed=0, **WIDE), nn.Residual(*norms), nn.Dense(4, 3, seed=1))
        return network, fd.fit(network, (x, y), epochs=2, **options).network

    latest, averaged = trained(out=tmp_path / "a")
    for network in (latest, averaged):
        dense, block, _ = network.layers
        hidden = x @ dense.weight.numpy() + dense.bias.numpy()
        found = [block.body.moving_mean, block.body.moving_variance, block.shortcut.state["moving_var"]]
        assert_allclose(
            [v.numpy() for v in found], [hidden.mean(0), hidden.var(0, ddof=1), hidden.var(0)], 1e-10
        )
    trained(out=tmp_path / "b", validation=(x, y))
    assert_equal(*(fd.load_checkpoint(tmp_path / name / "checkpoint.safetensors")["model"] for name in "ab"))


def test_a_frozen_batch_norm_keeps_its_statistics_and_a_deferred_one_gets_its_updates(tmp_path):
    frozen, deferred = nn.BatchNorm(36), nn.BatchNorm(36, defer_updates=True, **WIDE)
    frozen.trainable, before = False, frozen.state_dict()
    model = fd.fit(nn.Sequential(deferred, frozen, linear()), (ROWS, Y), epochs=1, out=tmp_path)
    assert_equal([frozen.state_dict(), model.network.layers[1].state_dict()], [before] * 2)
    saved = fd.load_checkpoint(tmp_path / "checkpoint.safetensors")["model"]
    assert_allclose(saved["layers.0.moving_mean"], 0.1 * ROWS.mean(0))


def test_a_rate_that_on_epoch_set_survives_resuming_and_a_new_one_replaces_it(tmp_path):
    def rate_after(epochs, rate=1.0):
        network = linear()
        optimizer = nn.SGD(network.parameters(), rate)

        def halve(metrics):
            optimizer.learning_rate /= 2

        fd.fit(
            network, (ROWS, Y), optimizer=optimizer, epochs=epochs, on_epoch=halve, out=tmp_path, resume=True
        )
        return optimizer.learning_rate

    assert [rate_after(2), rate_after(3), rate_after(4, 0.1)] == [1 / 4, 1 / 8, 0.05]


def test_a_signal_stops_it_and_the_handlers_come_back(tmp_path):
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = list(map(signal.getsignal, numbers))

    def send(metrics):
        assert signal.getsignal(signal.SIGINT) is before[0]  # a notebook's interrupt still works
        signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit) as caught:
        fd.fit(linear(), (ROWS, Y), epochs=1000, on_epoch=send, out=tmp_path)
    assert caught.value.code == 0
    assert len(fd.load_model(tmp_path / "model.safetensors").history) == len(metrics_in(tmp_path)) < 10
    assert list(map(signal.getsignal, numbers)) == before


def test_it_runs_off_the_main_thread_on_mapped_data(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    models, data = [], (np.load(tmp_path / "x.npy", mmap_mode="r"), Y)
    thread = threading.Thread(target=lambda: models.append(fd.fit(linear(), data, out=tmp_path / "run")))
    thread.start()
    thread.join(60)
    assert_array_equal(models[0].predict_proba(ROWS), fd.fit(linear(), (ROWS, Y)).predict_proba(ROWS))


def test_an_interrupt_leaves_the_network_usable():
    def interrupt(metrics):
        raise KeyboardInterrupt

    network = linear()
    with pytest.raises(KeyboardInterrupt):
        fd.fit(network, (ROWS, Y), on_epoch=interrupt)
    expected = linear()
    fd.fit(expected, (ROWS, Y), epochs=1)
    assert_array_equal(pickle.loads(pickle.dumps(network))(ROWS), expected(ROWS))


def test_a_transform_that_writes_in_place_cannot_touch_the_data():
    x = ROWS.copy()
    fd.fit(linear(), (x, Y), transform=lambda x, random: np.negative(x, out=x), epochs=1)
    assert_array_equal(x, ROWS)


def test_a_test_example_that_overflows_is_named_and_costs_no_epoch(tmp_path):
    x = ROWS.astype(np.float32)
    spoiled = x.copy()
    spoiled[5, 0] = np.finfo(np.float32).max
    with pytest.warns(UserWarning, match="example 5 of validation's x overflows") as caught:
        model = fd.fit(nn.Dense(36, 3), (x, Y), validation=(spoiled, Y), epochs=2, out=tmp_path)
    assert (len(caught), fd.load_checkpoint(tmp_path / "checkpoint.safetensors")["epoch"]) == (1, 2)
    right = np.delete(model.predict(x) == Y, 5).sum()
    assert model.history[-1]["ema_test_accuracy"] == right / len(Y)


def test_a_long_history_is_not_saved_every_epoch(tmp_path, monkeypatch):
    lengths, save = [], run.save_checkpoint
    monkeypatch.setattr(run, "_SHORT_HISTORY", 3)
    clock = iter(range(10**6))
    monkeypatch.setattr(run, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))

    def slow_save(path, state, comm):
        lengths.append(len(state["history"]))
        for _ in state["history"]:
            next(clock)
        save(path, state, comm=comm)

    monkeypatch.setattr(run, "save_checkpoint", slow_save)
    fd.fit(linear(), (ROWS, Y), epochs=200, out=tmp_path)
    assert lengths[:3] == [1, 2, 3] and lengths[-1] == len(metrics_in(tmp_path)) == 200
    assert sum(lengths) < 2 * 200


def frozen():
    layer = linear()
    layer.trainable = False
    return layer


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": nn.Dense(36, 4)}, r"shape \(2, 4\), but 3 classes need \(2, 3\)"),
        ({"network": nn.Dense(35, 3)}, "cannot take the examples.*in_features, 35"),
        ({"network": nn.Dense}, "must be a fastdist.nn.Layer"),
        ({"network": frozen()}, "nothing to train"),
        ({"optimizer": nn.Adam(linear().parameters())}, "2 parameters that are not the network's"),
        ({"optimizer": "adam"}, "optimizer is 'adam'"),
        ({"data": ROWS}, "must be a pair"),
        ({"data": (ROWS, Y[1:])}, r"y has shape \(36,\), but x has 37"),
        ({"data": (ROWS, Y + 0.5)}, "loss=nn.mean_squared_error"),
        ({"data": (np.where(ROWS > 4, np.nan, ROWS), Y)}, "x has NaN in example"),
        (
            {"data": (ROWS, np.where(Y == 1, np.inf, Y)), "loss": plain_mean_loss},
            "y has an infinity in example",
        ),
        ({"validation": (X, Y)}, "validation's x has shape"),
        ({"validation": (ROWS, Y + 1)}, "is the label 3"),
        ({"loss": nn.mean_squared_error}, "loss cannot compare"),
        ({"loss": lambda outputs, y: 0.0}, "must return two things"),
        ({"transform": lambda x, random: None}, "transform returned None"),
        ({"transform": lambda x, random: x[:, 1:]}, "cannot take transform's result"),
        ({"schedule": "linear"}, "schedule is 'linear'"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"on_epoch": 1}, "on_epoch is 1"),
        ({"device": "tpu"}, "device tpu"),
        ({"out": None, "resume": True}, "resume needs out"),
    ],
)
def test_bad_arguments_are_refused_before_anything_changes(tmp_path, changes, message):
    network = linear()
    with pytest.raises((TypeError, ValueError), match=message):
        fd.fit(**{"network": network, "data": (ROWS, Y), "out": tmp_path / "run"} | changes)
    assert not any(tmp_path.iterdir())
    assert_equal(network.state_dict(), linear().state_dict())


def test_messages_name_arguments_and_not_flags(tmp_path):
    fd.fit(linear(), (ROWS, Y), epochs=1, out=tmp_path)
    with pytest.raises(ValueError, match="Pass resume=True"):
        fd.fit(linear(), (ROWS, Y), out=tmp_path)
    with pytest.raises(ValueError, match=": batch_size is 8, not 256"):
        fd.fit(linear(), (ROWS, Y), batch_size=8, out=tmp_path, resume=True)
    with pytest.raises(fd.CheckpointError, match="does not fit"):
        fd.fit(nn.Sequential(linear(), Gain()), (ROWS, Y), out=tmp_path, resume=True)
    network = linear()
    with pytest.raises(RuntimeError, match="non-finite.*a learning_rate under"):
        fd.fit(network, (ROWS * 1e200, Y), optimizer=nn.SGD(network.parameters(), 1e200))


def test_the_seed_alone_decides_the_run():
    start = residual_network()
    weights = [
        fd.fit(copy.deepcopy(start), (X, Y), epochs=1, seed=seed).predict_proba(X) for seed in (1, 1, 2)
    ]
    assert [np.array_equal(weights[0], other) for other in weights[1:]] == [True, False]


def test_steps_leave_no_reference_cycles():
    found = []
    gc.disable()
    try:
        fd.fit(
            residual_network(), (X, Y), epochs=3, batch_size=8, on_epoch=lambda _: found.append(gc.collect())
        )
    finally:
        gc.enable()
    assert found[1:] == [0, 0]
