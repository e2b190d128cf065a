"""Mistakes that would let the ranks part are errors, and what only looks like one is not.

The checks run on every rank. An error may leave a communicator unusable, so each takes one of its own.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd
from fastdist import nn
from tests.support.launch import assert_check_passes, checks_in

X = np.random.default_rng(0).normal(size=(12, 3))


class Loop:
    def __init__(self, **options):
        self.comm = fd.world().split(0)
        self.strategy = fd.MultiWorkerMirroredStrategy(comm=self.comm, **options)
        with self.strategy.scope():
            self.model = nn.Sequential(nn.Dense(3, 4, seed=0), nn.BatchNorm(4))
            self.optimizer = nn.Adam(self.model.parameters(), 0.1)

    def step(self, x):
        self.model.backward(np.sin(self.model(x, training=True)))
        self.optimizer.step()

    def train(self, batches):
        for x in self.strategy.distribute_dataset(batches):
            self.strategy.run(self.step, (x,))


def is_first():
    return fd.world().rank == 0


def mpi_world():
    fd.world()
    from mpi4py import MPI

    return MPI.COMM_WORLD


def check_settings_that_one_rank_changes():
    for name, value in [("learning_rate", 0.5), ("weight_decay", 0.5), ("betas", (0.5, 0.9))]:
        loop = Loop()
        loop.train([X] * 5)
        if is_first():
            setattr(loop.optimizer, name, value)
        with pytest.raises(fd.CollectiveError, match=rf"rank 0: Adam\(.*{name}=\(?0.5"):
            loop.train([X])


def check_a_setting_that_one_rank_sets_under_fit():
    network = nn.Dense(3, 2)
    optimizer = nn.SGD(network.parameters(), 0.1)

    def on_epoch(_):
        if is_first():
            optimizer.weight_decay = 0.5

    with pytest.raises(fd.CollectiveError, match="weight_decay=0.5"):
        fd.fit(network, (X, X[:, 0] > 0), optimizer=optimizer, on_epoch=on_epoch, comm=fd.world().split(0))


def check_state_that_one_rank_loads():
    for reproducible in (False, True):
        for part, steps in [("model", 1), ("optimizer", 2)]:
            loop = Loop(reproducible=reproducible)
            earlier = getattr(loop, part).state_dict()
            loop.train([X] * 5)
            if is_first():
                getattr(loop, part).load_state_dict(earlier)
            with pytest.raises(fd.CollectiveError, match="different values of the variable"):
                loop.train([X] * steps)


def check_a_variable_that_is_no_parameter_is_compared_now_and_then():
    loop = Loop()
    with loop.strategy.scope():
        temperature = fd.Variable(1.0, name="temperature")
    loop.train([X] * 5)
    temperature.assign(fd.world().rank)
    with pytest.raises(fd.CollectiveError, match="'temperature'"):
        loop.train([X] * 100)


def check_writes_that_leave_the_ranks_equal():
    loop, average = Loop(), fd.ExponentialMovingAverage(0.5)
    for _ in range(4):
        loop.train([X] * 2)
        loop.model.layers[0].bias.assign(0.25)
        if is_first():
            loop.model.load_state_dict(loop.model.state_dict())
            average.apply(loop.model.parameters())
            with average.swapped():
                loop.model(X, training=False)
            next(iter(loop.strategy.distribute_dataset([X[::-1]])))
    assert (
        len({row.tobytes() for row in loop.comm.all_gather(loop.model.layers[0].weight.numpy()[None])}) == 1
    )


def check_gradients_that_are_taken_as_summed():
    with fd.MultiWorkerMirroredStrategy().scope():
        weight = fd.Variable(np.zeros(3000))
    optimizer = nn.SGD([weight], 1.0)
    for _ in range(5):
        optimizer.apply_gradients([np.ones(3000)])
    with pytest.raises(fd.CollectiveError, match="gave apply_gradients different gradients"):
        optimizer.apply_gradients([np.full(3000, fd.world().rank)])
    assert_array_equal(weight.numpy(), -5)


def check_samplers_that_differ():
    rank = fd.world().rank
    changes = [{"seed": rank}, {"num_examples": 10 + rank}, {"weights": np.arange(10) + rank}, {}, {}]
    places = [(0, 0), (0, 0), (0, 0), (rank, 0), (0, rank)]
    for size, change, place in zip([1, 100_000, 1, 1, 1], changes, places, strict=True):
        comm = fd.world().split(0)
        sampler = fd.ShardedSampler(**{"num_examples": 10, "global_batch_size": 4, **change}, comm=comm)
        sampler.set_epoch(*place)
        next(iter(sampler))
        with pytest.raises(fd.CollectiveError, match="Ranks 0 and 1 have ShardedSamplers that differ"):
            comm.all_reduce(np.ones(size))


def check_a_sampler_is_compared_by_any_communicator_of_its_ranks():
    loop = Loop()
    sampler = fd.ShardedSampler(len(X), 4, comm=mpi_world(), seed=fd.world().rank)
    with pytest.raises(fd.CollectiveError, match="ShardedSamplers that differ"):
        loop.strategy.run(loop.step, (X[next(iter(sampler))],))


def check_samplers_that_agree_or_that_one_rank_reads_alone():
    loop = Loop()
    sampler = fd.ShardedSampler(len(X), 4, comm=loop.comm, seed=3)
    in_order = fd.ShardedSampler(len(X), 4, comm=loop.comm, shuffle=False, seed=loop.comm.rank)
    for _ in range(2):
        if is_first():
            list(fd.ShardedSampler(10, 4, comm=loop.comm, seed=4))
        for rows in (*sampler, *in_order):
            loop.strategy.run(loop.step, (X[rows],))
    assert loop.optimizer.state_dict()["steps"] == 12


def check_batches_that_each_rank_has_shuffled():
    order = np.random.default_rng(fd.world().rank).permutation(len(X))
    with pytest.raises(fd.CollectiveError, match="different batches in distribute_dataset"):
        Loop().train([X[order[:6]]])


def train_outside_strategies(comm, sum_by_hand):
    layer = nn.Dense(3, 1, bias=False, seed=0)
    optimizer = nn.SGD(layer.parameters(), 0.1)
    for rows in fd.ShardedSampler(len(X), 4, comm=comm):
        layer.backward(np.ones_like(layer(X[rows])))
        if sum_by_hand:
            layer.weight.grad = fd.world().all_reduce(layer.weight.grad)
        optimizer.step()
    return layer.weight.numpy()


def check_parameters_outside_every_strategy():
    for comm in ("auto", mpi_world()):
        expected = nn.Dense(3, 1, seed=0).weight.numpy() - 0.1 * X.sum(axis=0)[:, None]
        with warnings.catch_warnings(action="error"):
            assert_allclose(train_outside_strategies(comm, sum_by_hand=True), expected, 1e-5)
        with pytest.raises(fd.CollectiveError, match="a model of its own"):
            train_outside_strategies(comm, sum_by_hand=False)


def check_a_model_for_each_rank():
    with pytest.warns(UserWarning, match="a model of its own"):
        nn.SGD(nn.Dense(1, 1).parameters(), 1).step()
    with warnings.catch_warnings(action="error"), fd.OneDeviceStrategy().scope():
        nn.SGD(nn.Dense(1, 1).parameters(), 1).step()


def check_values_of_each_ranks_own_are_not_saved_as_rank_0s():
    own, average = np.full(2, float(fd.world().rank)), fd.ExponentialMovingAverage(0.5)
    average.apply({"loss": own})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        for value in (average, own, fd.Variable(own), np.random.default_rng(fd.world().rank)):
            with pytest.raises(fd.CheckpointError, match="cannot save 'own.*differs from member 0's"):
                fd.save_checkpoint(path, {"same": np.ones(2), "own": value}, comm="auto")
        assert not path.exists()
        fd.save_checkpoint(path, {"own": own} if is_first() else {}, comm="auto")
        assert fd.load_checkpoint(path, comm="auto")["own"].tolist() == [0, 0]


class Counter(nn.Layer):
    def __init__(self, aggregation):
        self.seen = fd.Variable(0, aggregation=aggregation, synchronization="on_read")


def check_a_total_on_read_comes_back():
    strategy = fd.MultiWorkerMirroredStrategy(["cpu"] * (1 + fd.world().rank))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        for aggregation in (None, "sum"):
            with strategy.scope():
                old, new = Counter(aggregation), Counter(aggregation)
            strategy.run(lambda layer: layer.seen.assign_add(10 ** fd.get_replica_context().rank), (old,))
            for pick in (lambda layer: layer, lambda layer: layer.seen):
                new.seen.assign(0)
                fd.save_checkpoint(path, {"seen": pick(old)}, comm="auto")
                fd.load_checkpoint(path, {"seen": pick(new)}, comm="auto")
                assert strategy.gather(new.seen).tolist() == [1, 10, 100]
        assert new.seen.numpy() == 111
        with fd.MultiWorkerMirroredStrategy().scope():
            fewer, unknown = Counter("sum"), Counter(None)
        fd.load_checkpoint(path, {"seen": fewer.seen}, comm="auto")
        assert fewer.seen.numpy() == 111
        with pytest.raises(fd.CheckpointError, match="3 replicas, and there are now 2"):
            fd.load_checkpoint(path, {"seen": unknown.seen}, comm="auto")
        with pytest.raises(fd.CheckpointError, match="Save on every rank"):
            fd.save_checkpoint(path, {"seen": old.seen})


def check_dropout_resumes_from_rank_0s_place():
    strategy, layer = fd.MultiWorkerMirroredStrategy(), nn.Dropout(0.5)  # each rank has its own seed

    def masks(layer):
        return strategy.gather(strategy.run(layer, (np.ones((2, 50)),)))

    masks(layer)
    with tempfile.TemporaryDirectory() as folder:
        fd.save_checkpoint(Path(folder, "file"), {"layer": layer}, comm="auto")
        fd.load_checkpoint(Path(folder, "file"), {"layer": (resumed := nn.Dropout(0.5))}, comm="auto")
    assert_array_equal(masks(resumed), masks(layer))


def check_a_sum_of_integers_never_wraps_around():
    strategy = fd.MultiWorkerMirroredStrategy()
    for dtype in (np.int8, np.uint8, np.int32, np.int64, np.uint64):
        limits = np.iinfo(dtype)
        halves = np.array([limits.min // 2, limits.max // 2], dtype)
        assert strategy.reduce("sum", halves).tolist() == [limits.min, limits.max - 1]
        with pytest.raises(OverflowError, match=f"{limits.max + 1}, which {limits.dtype} cannot hold"):
            strategy.reduce("sum", halves + dtype(1))
        with pytest.raises(OverflowError):
            strategy.run(lambda values: fd.get_replica_context().all_reduce(values), (halves + dtype(1),))


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_on_every_rank(name, shared_memory):
    assert_check_passes(sys.modules[__name__], name, 2, env={"FASTDIST_SHARED_MEMORY": shared_memory})


def test_replicas_with_different_seeds():
    def sample():
        context = fd.get_replica_context()
        fd.ShardedSampler(10, 4, comm=context, seed=context.rank)
        context.barrier()

    with pytest.raises(fd.CollectiveError, match="Replicas 0 and 1 have ShardedSamplers that differ"):
        fd.MirroredStrategy(["cpu", "cpu"]).run(sample)
