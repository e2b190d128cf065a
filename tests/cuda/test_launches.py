"""What docs/gpu.md says of launches, waits and contexts. Every kernel, fill and copy counts as a launch."""

import contextlib

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._backend import backend_for
from fastdist._cli.networks import build_network
from fastdist._comm import ALONE
from fastdist._data.loading import load_dataset
from fastdist._fit.learner import LayerLearner
from fastdist._fit.protocols import FitArguments
from fastdist._fit.settings import Settings
from tests.cuda import emulator
from tests.support.launch import launch

# The launches that each shape's sums and output take: one where a block can hold whole channels.
SHAPES = [((64, 8), 1), ((9000, 8), 2)]


@contextlib.contextmanager
def queued(cupy):
    """Gives the launches of the block, which must not wait."""
    launches = []
    cupy.cuda.launches.clear()
    cupy.cuda.waits.clear()
    yield launches
    launches += cupy.cuda.launches
    assert cupy.cuda.waits == []


@pytest.mark.parametrize(("shape", "kernels"), SHAPES)
def test_the_functions(emulated, shape, kernels):
    x, ones = emulated.ones(shape, np.float32), emulated.ones(8, np.float32)
    with queued(emulated) as launches:
        _, saved = fd.batch_norm_forward(x, ones, ones, activation="relu", residual=x)
        fd.batch_norm_backward(x, saved)
    assert launches == ["forward"] * kernels + ["backward"] * kernels
    with queued(emulated) as launches:
        fd.batch_norm_inference(x, ones, ones, ones, ones)
    assert launches == ["forward"]


@pytest.mark.parametrize(("shape", "kernels"), SHAPES)
def test_the_layer(emulated, shape, kernels):
    x, strategy = emulated.ones(shape, np.float32), fd.OneDeviceStrategy("gpu:0")
    with strategy.scope():
        layer = nn.BatchNorm(8, activation="relu", unbiased_variance=True)
    for _ in range(2):  # the second pass adds to the gradients
        with queued(emulated) as launches:
            strategy.run(lambda: layer.backward(layer(x)))
        assert launches == ["forward"] * kernels + ["track"] + ["backward"] * kernels
    with queued(emulated) as launches:
        strategy.run(layer, (x, False))
    assert launches == ["forward"]


def test_merging_the_ranks_statistics(emulated):
    parts = emulated.ones((5, 3, 8))
    with queued(emulated) as launches:
        backend_for(parts).merge(parts, True)
    assert launches == ["merge"]


def test_a_step_of_the_mlp(emulated):
    network, data = build_network("mlp", (8, 8, 1), 10), load_dataset(None, ALONE)
    optimizer, settings = nn.Adam(network.parameters()), Settings(1, None, 16, 0, None, None, None)
    call = FitArguments(network, optimizer, nn.softmax_cross_entropy, None, "gpu:0", False, settings, ALONE)
    learner = LayerLearner(call, data)
    emulated.cuda.launches.clear()
    emulated.cuda.waits.clear()
    learner.step(np.arange(16), 0)
    assert emulated.cuda.launches.count("optimize") == emulated.cuda.launches.count("average") == 1
    assert len(emulated.cuda.launches) == 31, emulated.cuda.launches
    assert emulated.cuda.waits == ["__float__"]  # the trainer reads the loss once all is queued
    learner.close()


def test_a_rank_never_selects_another_ranks_gpu(tmp_path):
    code = (
        "import sys, cupy, fastdist as fd; from fastdist._cli import main;"
        "status = main(sys.argv[1:]);"
        "assert (status, cupy.cuda.contexts) == (0, {fd.world().rank}), cupy.cuda.contexts"
    )
    words = ["train", "--device", "gpu", "--max-steps", 2, "--batch-size", 8, "--out", tmp_path / "run"]
    job = launch(2, "-c", code, *words, env=emulator.environment())
    assert job.returncode == 0, job.stdout + job.stderr


def test_a_thread_that_uses_a_gpu_goes_back_to_it(emulated):
    emulated.zeros(1)
    strategy = fd.OneDeviceStrategy("gpu:1")
    assert strategy.local_results(strategy.run(emulated.cuda.runtime.getDevice)) == (1,)
    assert emulated.cuda.runtime.getDevice() == 0
