"""Users' layers behave alike with no strategy, on one replica and on several."""

import copy
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from threadpoolctl import threadpool_info, threadpool_limits

import fastdist as fd
from fastdist import nn

SHARDS = [[1.0], [100.0]]


@pytest.fixture(params=[1, 2])
def strategy(request):
    return fd.MirroredStrategy(["cpu"] * request.param)


def on_shards(strategy, function):
    shards = [np.array(shard) for shard in SHARDS[: strategy.num_replicas_in_sync]]
    return list(strategy.local_results(strategy.run(function, (fd.PerReplica(shards),))))


def meet():
    fd.get_replica_context().barrier()


class Caching(nn.Layer):
    def __init__(self):
        self.weight = fd.Variable(2.0)

    def forward(self, x, training):
        self.cache = (x, self.weight, self)
        meet()
        return x * self.weight.value

    def backward(self, dy):
        x, weight, _ = self.cache
        del self.cache
        meet()
        assert not hasattr(self, "cache")
        weight.grad += (dy * x).sum()
        return dy * weight.value


def test_a_saved_tuple_with_a_weight_in_it_is_the_replicas_own_and_can_be_deleted(strategy):
    with strategy.scope():
        layer = Caching()

    def step(x):
        layer(x)
        assert list(layer.state_dict()) == ["weight"]
        layer.backward(np.ones(1))
        with pytest.raises(AttributeError, match="cache"):
            del layer.cache
        return layer.weight.grad.item()

    assert on_shards(strategy, step) == [1, 100][: strategy.num_replicas_in_sync]


def test_it_is_no_member_without_a_strategy_either():
    model = nn.Sequential(Caching())
    model(np.ones(1))
    assert list(model.state_dict()) == list(copy.deepcopy(model).state_dict()) == ["layers.0.weight"]
    model.tied = model.layers[0].weight  # not in a forward pass
    assert list(model.state_dict()) == ["layers.0.weight", "tied"]


class Summing(nn.Layer):
    def forward(self, x, training):
        for turn in range(2):  # the replicas go one after the other
            if turn == fd.get_replica_context().rank:
                self.total = getattr(self, "total", 0) + x.sum()
            meet()
        return self.total


class SummingFromADefault(Summing):
    total = 0


@pytest.mark.parametrize("kind", [Summing, SummingFromADefault])
def test_a_replica_never_sees_anothers_value(strategy, kind):
    layer, count = kind(), strategy.num_replicas_in_sync
    assert on_shards(strategy, layer) == [1, 100][:count]
    assert on_shards(strategy, layer) == [2, 200][:count]
    assert layer.total == 2
    layer.total = 5
    assert on_shards(strategy, layer) == [6, 105][:count]


class Lazy(nn.Layer):
    def __init__(self):
        self.first, self.last = None, fd.Variable(1.0, name="last")

    def forward(self, x, training):
        if self.first is None:
            self.first = {"size": len(x), "weight": fd.Variable(3.0, name="first")}
            self.inner = nn.Dense(1, 1, bias=False, seed=0)
        return self.inner(x * self.first["weight"].value)


def test_what_forward_creates_is_a_member_in_its_place(strategy):
    with strategy.scope():
        layer = Lazy()
    outputs = on_shards(strategy, layer)
    assert list(layer.state_dict()) == ["first.weight", "last", "inner.weight"]
    assert_allclose(outputs, 3 * layer.inner.weight.numpy() * SHARDS[: len(outputs)], 1e-6)


def test_a_layer_that_one_replica_built_serves_all(strategy):
    layer = strategy.local_results(strategy.run(lambda: nn.Dense(1, 1, dtype="float64")))[-1]

    def gradient(x):
        layer(x)
        meet()
        layer.backward(np.ones(1))
        return layer.weight.grad.item()

    assert on_shards(strategy, gradient) == [1, 100][: strategy.num_replicas_in_sync]


class Counting(nn.Layer):
    def __init__(self):
        self.seen = fd.Variable(0.0, trainable=False, synchronization="on_read")

    def forward(self, x, training):
        self.seen.assign_add(x.sum())


def test_an_on_read_variable_gives_each_replica_its_own_value_back(strategy, tmp_path):
    with strategy.scope():
        layer, fresh, bare = Counting(), Counting(), Counting().seen
    on_shards(strategy, layer)
    fd.save_checkpoint(tmp_path / "state", {"layer": layer, "bare": layer.seen})
    fd.load_checkpoint(tmp_path / "state", {"layer": fresh, "bare": bare})
    for variable in (fresh.seen, bare):
        assert_equal(strategy.local_results(variable), strategy.local_results(layer.seen))
    assert_equal(strategy.local_results(copy.deepcopy(layer).seen), strategy.local_results(layer.seen))


def test_a_container_leaves_its_layers_as_they_were():
    dense, x = nn.Dense(700, 90, seed=0), np.random.default_rng(0).standard_normal((9, 1, 1, 700), np.float32)
    before = dense(x)
    nn.Sequential(nn.Conv2D(700, 700, 1), dense)(x)
    assert_array_equal(dense(x), before)


def test_a_constant_channel_stays_constant_over_shards():
    strategy = fd.MirroredStrategy(["cpu"] * 3)
    with strategy.scope():
        layer = nn.BatchNorm(1, epsilon=0, dtype="float64")
        layer.beta.assign(0.25)
    y, dx = strategy.gather(strategy.run(lambda: (layer(np.full((2, 1), 7.0)), layer.backward([[1], [2]]))))
    assert (y.ravel().tolist(), dx.ravel().tolist()) == ([0.25] * 6, [0] * 6)


def test_blas_gets_its_threads_back_after_runs_that_overlap():
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first, second = (fd.MirroredStrategy(["cpu"] * 64) for _ in range(2))
    first_began, second_began = threading.Event(), threading.Event()
    thread = threading.Thread(target=first.run, args=(lambda: (first_began.set(), second_began.wait(30)),))
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        thread.start()
        first_began.wait(30)
        inside = second.run(lambda: (second_began.set(), thread.join(30), blas_threads())[-1])
        assert second.local_results(inside)[0] == {1}
        assert blas_threads() == before
