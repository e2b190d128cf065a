"""Mistakes that would train the wrong thing get a warning. The checks run on every rank."""

import contextlib
import sys
import warnings

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from tests.support.launch import assert_check_passes, checks_in


@contextlib.contextmanager
def warns(text=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [text in str(warning.message) for warning in caught] == [True] * (text is not None), caught


def check_samplers_with_different_seeds():
    comm = fd.world()
    for collective in (comm.barrier, lambda: comm.all_reduce(np.ones(100_000)), lambda: comm.all_gather([1])):
        with warns():
            list(fd.ShardedSampler(10, 4, comm=comm, seed=comm.rank))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            collective()
        assert "different seeds" in str(caught[0].message)
        with warns():
            collective()


def check_samplers_that_agree_or_that_one_rank_makes_alone():
    comm = fd.world()
    with warns():
        fd.ShardedSampler(10, 4, comm=comm, seed=3)
        comm.barrier()
        if comm.rank == 0:
            fd.ShardedSampler(10, 4, comm=comm, seed=4)
        assert comm.all_reduce(np.ones(1)) == comm.size


def check_parameters_outside_every_strategy():
    with warns("a model of its own"):
        optimizer = nn.SGD(nn.Dense(1, 1).parameters(), 1)
        optimizer.step(), optimizer.step()
    with warns(), fd.OneDeviceStrategy().scope():
        nn.SGD(nn.Dense(1, 1).parameters(), 1).step()


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_on_every_rank(name, shared_memory):
    assert_check_passes(sys.modules[__name__], name, 2, env={"FASTDIST_SHARED_MEMORY": shared_memory})


def test_replicas_with_different_seeds():
    def sample():
        context = fd.get_replica_context()
        fd.ShardedSampler(10, 4, comm=context, seed=context.rank)
        context.barrier()

    with warns("different seeds"):
        fd.MirroredStrategy(["cpu", "cpu"]).run(sample)


def test_a_spent_iterator():
    batches = [np.arange(4)]
    once, again = (fd.OneDeviceStrategy().distribute_dataset(b) for b in (iter(batches), batches))
    with warns():
        assert [len(list(dataset)) for dataset in (once, again, again)] == [1, 1, 1]
    with warns("used up"):
        assert list(once) == []
