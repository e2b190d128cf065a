"""Gradients travel while backward runs. As a program, this is each rank."""

import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from fastdist import nn
from fastdist._backend import CPU
from tests.comm.transports import MESSAGES, TWO_HOSTS
from tests.support.launch import launch

WIDTH = 256


def make_network():
    return nn.Sequential(*(nn.Dense(WIDTH, WIDTH, bias=False, seed=i, dtype="float64") for i in range(3)))


def run_backward(strategy, network, x):
    (batch,) = strategy.distribute_dataset([x])
    strategy.run(lambda x: network.backward(np.sin(network(x))), (batch,))


def overlap(strategy, network, x):
    from fastdist._comm.transports import mpi

    events, product, start = [], CPU.product, mpi.Transfer
    with (
        mock.patch.object(CPU, "product", lambda *args: (events.append("product"), product(*args))),
        mock.patch.object(mpi, "Transfer", lambda *args: (events.append("send"), start(*args))[1]),
    ):
        run_backward(strategy, network, x)
    if fd.world().rank == 0:  # after forward's three products, and the last layer's dx
        assert events[4:6] == ["send", "product"] and events.count("send") == 3, events
    first, second, third = (layer.weight.numpy() for layer in network.layers)
    dy = np.sin(x @ first @ second @ third)
    expected = x.T @ dy @ third.T @ second.T, (x @ first).T @ dy @ third.T, (x @ first @ second).T @ dy
    for layer, gradient in zip(network.layers, expected, strict=True):
        assert_allclose(fd.world().all_reduce(layer.weight.grad), gradient, atol=1e-10)
        layer.weight.grad = 0


def interrupt(strategy, network, x, ranks):
    """An error in the first layer, while the last one's terms are on their way."""
    first = network.layers[0]
    (batch,) = strategy.distribute_dataset([x])

    def step(x):
        y = network(x)
        if fd.world().rank in ranks:
            del first._saved
        network.backward(y)

    strategy.run(step, (batch,))


@pytest.mark.parametrize(("ranks", "env"), [(3, MESSAGES), (5, TWO_HOSTS)], ids=["messages", "hosts"])
def test_terms_set_off_before_backward_ends_and_survive_an_error_on_all_ranks(ranks, env):
    job = launch(ranks, "-m", __name__, "all", env=env)
    assert (job.returncode, job.stderr, job.stdout.count("checked")) == (0, "", ranks)


def test_an_error_on_one_rank_ends_the_job_with_a_transfer_under_way():
    job = launch(3, "-m", __name__, "one", env=TWO_HOSTS, timeout=30)
    assert job.returncode != 0 and "rank 1 raised RuntimeError" in job.stderr, job.stderr


if __name__ == "__main__":
    strategy = fd.MultiWorkerMirroredStrategy(reproducible=True)
    with strategy.scope():
        network = make_network()
    x = np.random.default_rng(0).normal(size=(200, WIDTH))
    if sys.argv[1] == "one":
        interrupt(strategy, network, x, [1])
    for _ in range(2):  # the second error's transfer is left for the end of the program
        for parameter in network.parameters():
            parameter.grad = 0
        overlap(strategy, network, x)
        with pytest.raises(RuntimeError, match="forward"):
            interrupt(strategy, network, x, range(fd.world().size))
    print("checked")
