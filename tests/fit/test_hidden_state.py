"""A run depends on nothing but its arguments. Under mpirun, the checks are each rank's."""

import collections
import gc
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import fastdist as fd
from fastdist import nn
from fastdist._comm.transports.shared import SharedMemory
from tests.support.launch import assert_check_passes, checks_in

X = np.random.default_rng(0).normal(size=(96, 6)).astype("f")
DATA = X, X[:, 0] > 0


def network(width=16):
    return nn.Sequential(
        nn.Dense(6, width, seed=0), nn.BatchNorm(width), nn.ReLU(), nn.Dense(width, 2, seed=1)
    )


def result(made, data=DATA, **options):
    model = fd.fit(made, data, **{"epochs": 3, "batch_size": 32} | options)
    return made.state_dict(), model.network.state_dict()


def check_a_fit_inside_on_epoch_leaves_the_outer_one_alone():
    assert_equal(result(network(), on_epoch=lambda _: result(network(4))), result(network(), comm=None))


class Clamping(nn.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.parameters = parameters

    def step(self):
        for parameter in self.parameters:
            parameter.grad /= max(1e-3, np.abs(parameter.grad).max())  # which needs the whole gradient
        super().step()
        for parameter in self.parameters:
            parameter.assign(np.clip(parameter.value, -0.25, 0.25))


def check_a_users_optimizer_runs_as_in_one_process():
    together, alone = network(), network()
    found = result(together, optimizer=Clamping(together.parameters()))
    assert max(np.abs(parameter.value).max() for parameter in together.parameters()) == 0.25
    assert_equal(found, result(alone, optimizer=Clamping(alone.parameters()), comm=None))


def check_a_crop_that_is_contiguous_on_some_ranks_only():
    images = np.random.default_rng(1).normal(size=(9, 20, 8, 3)).astype("f")

    def trained(comm):
        layers = nn.BatchNorm(3), nn.MaxPool2D(2), nn.GlobalAveragePool(), nn.Dense(3, 2, seed=0)
        options = {"transform": lambda x, _: x[:, 2:18], "batch_size": 3, "comm": comm}
        return result(nn.Sequential(*layers), (images, np.arange(9) % 2), **options)

    assert_equal(trained("auto"), trained(None))


def check_a_batch_of_more_than_the_usual_grains():
    x = np.random.default_rng(2).normal(size=(9000, 6)).astype("f")
    options = {"data": (x, x[:, 0] > 0), "batch_size": 4200, "epochs": 1}
    assert_equal(result(network(), **options), result(network(), comm=None, **options))


def shared_bytes():
    spans = re.findall(r"^(\w+)-(\w+) .*memfd:fastdist", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def check_a_fit_gives_its_shared_memory_back():
    def square(width):
        return nn.Sequential(nn.Dense(6, width), nn.Dense(width, width), nn.Dense(width, 2))

    during = []
    gc.disable()
    try:
        for width in range(100, 1201, 100):
            result(square(width), epochs=1, max_steps=3, on_epoch=lambda _: during.append(shared_bytes()))
    finally:
        gc.enable()
    of_last = 4 * 4 * 1200**2  # its weights, average and two slots
    assert of_last < max(during) < of_last + 4e6 and shared_bytes() < 4e6


def check_a_step_of_the_mlp_makes_few_python_calls():
    from fastdist._cli.networks import build_network

    calls, waits = [], []

    def watch(frame, event, _):
        """Note each call, but none of a wait for a late rank. Ranks can be late in turn, so any may wait."""
        if event == "call" and frame.f_code is SharedMemory._settle.__code__:
            waits.append(frame)
        elif event == "return" and waits and frame is waits[-1]:
            waits.pop()
        elif event == "call" and not waits:
            calls.append(frame.f_code.co_qualname)

    def count(step, steps):  # the schedule is asked once for each step
        sys.setprofile(watch if step == 2 else None)
        return 1.0

    x = np.zeros((1280, 28, 28, 1), "f")
    fd.fit(build_network("mlp", x.shape[1:], 2), (x, np.arange(1280) % 2), epochs=1, schedule=count)
    assert 0 < len(calls) <= 330, collections.Counter(calls)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_ranks(name, ranks):
    assert_check_passes(sys.modules[__name__], name, ranks)


@pytest.mark.parametrize("dies", ["in on_epoch", "after it"])
def test_a_run_that_dies_around_on_epoch_resumes_as_the_unbroken_one(tmp_path, dies):
    def train(out, fatal=None):
        made = network()
        optimizer = nn.Adam(made.parameters(), 0.1)

        def halve(metrics):
            if fatal == "in on_epoch" and metrics["epoch"] == 2:
                raise KeyboardInterrupt
            optimizer.learning_rate /= 2

        def constant(step, steps):
            if fatal == "after it" and step == 7:
                raise KeyboardInterrupt
            return 1.0

        options = {"optimizer": optimizer, "on_epoch": halve, "schedule": constant}
        return result(made, out=tmp_path / out, resume=True, **options), optimizer.learning_rate

    with pytest.raises(KeyboardInterrupt):
        train("broken", dies)
    assert_equal(train("broken"), (train("whole")[0], 0.1 / 8))


def test_a_signal_during_an_inner_fit_stops_the_outer_one_too(tmp_path):
    def inner(_):
        result(network(4), out=tmp_path / "inner", on_epoch=lambda _: os.kill(os.getpid(), signal.SIGUSR1))

    with pytest.raises(SystemExit):
        fd.fit(network(), DATA, epochs=1000, out=tmp_path / "outer", on_epoch=inner)
    saved = fd.load_checkpoint(tmp_path / "outer" / "checkpoint.safetensors")
    assert (saved["epoch"], saved["in_on_epoch"]) == (1, True)
