"""`fit` under a real launcher. The checks run on every rank."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from tests.cli.commands import assert_same_run
from tests.cuda import gpus
from tests.fit.networks import X, Y, residual_network
from tests.support.launch import assert_check_passes, checks_in, launch


def run_jobs(ranks, *jobs, env=None):
    done = launch(ranks, "-m", "tests.fit.networks", json.dumps(jobs, default=str), env=env)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    for ranks, steps in ((4, 4), (1, 9), (3, None)):
        whole = {"out": folder / f"whole-{ranks}"}, {"out": folder / f"own-loss-{ranks}", "own_loss": True}
        run_jobs(ranks, *whole, {"out": folder / "resumed", "max_steps": steps})
    return folder


@pytest.mark.parametrize("name", ["whole-3", "whole-4", "resumed", "own-loss-3", "own-loss-4"])
def test_the_ranks_change_only_the_speed(runs, name):
    assert_same_run(runs / name, runs / ("own-loss-1" if "own" in name else "whole-1"), 1e-8)


@pytest.mark.parametrize("kind", gpus.KINDS)
def test_gpus_give_the_cpus_run(runs, kind, tmp_path):
    jobs = {"out": tmp_path, "device": "gpu", "max_steps": 4}, {"out": tmp_path, "device": "gpu"}
    run_jobs(2, *jobs, env=gpus.environment_for(kind))
    assert_same_run(tmp_path, runs / "whole-1", 1e-8)


def check_ranks_that_differ_are_refused_before_anything_is_written():
    odd = fd.world().rank == 1
    changed = X.copy()
    changed[20, 3, 3] += odd
    cases = {
        "different data on ranks 0 and 1": {"data": (changed, Y)},
        "batch_size is 8 on rank 0, but 9 on rank 1": {"batch_size": 8 + odd},
        "epochs is 1 on rank 0": {"epochs": 1 + odd},
        "the network is one of": {
            "network": nn.Sequential(nn.Flatten(), nn.Dense(36, 3, bias=odd, dtype="float64"))
        },
        "epochs is 0": {"epochs": 1 - odd},
    }
    with tempfile.TemporaryDirectory() as folder:
        for message, changes in cases.items():
            with pytest.raises(ValueError, match=message):
                fd.fit(
                    **{"network": residual_network(), "data": (X, Y), "out": Path(folder, "run")} | changes
                )
        network = residual_network()
        with pytest.raises(ValueError, match="optimizer's next step"):
            fd.fit(
                network, (X, Y), optimizer=nn.SGD(network.parameters(), 0.1 + odd), out=Path(folder, "run")
            )
        assert not any(Path(folder).iterdir())


def check_one_rank_can_stop_all_and_all_end_with_the_same_network():
    network, comm = residual_network(), fd.world()
    model = fd.fit(network, (X, Y), on_epoch=lambda metrics: (metrics["epoch"], comm.rank) != (2, 1))
    assert len(model.history) == 2
    for each in (network, model.network):
        outputs = each(X, training=False)
        np.testing.assert_array_equal(outputs, comm.broadcast(outputs))
    if comm.rank == 0:  # using a model never communicates
        assert model.evaluate(X, Y)["confusion_matrix"].sum() == len(X)


def check_a_layer_that_cannot_take_an_empty_batch_is_found_out_at_once():
    class Flat(nn.Flatten):
        def forward(self, x, training):
            x.reshape(len(x), -1)
            return super().forward(x, training)

    with pytest.raises(ValueError, match="cannot take an empty batch"):
        fd.fit(nn.Sequential(Flat(), nn.Dense(36, 3)), (X, Y), batch_size=6)


def check_a_frozen_layer_stays_when_the_step_is_divided():
    network = residual_network()
    network.layers[0].trainable = False
    before = fd.world().broadcast(network.layers[0].weight.numpy())
    fd.fit(network, (X, Y), optimizer=nn.AdamW(network.parameters(), 0.1), epochs=2)
    np.testing.assert_array_equal(network.layers[0].weight.numpy(), before)


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_every_rank(name):
    assert_check_passes(sys.modules[__name__], name, 2)
