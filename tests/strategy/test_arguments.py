"""What strategies, variables and averages accept, and how they refuse the rest."""

import collections
import copy
import pickle

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn

TWO = fd.MirroredStrategy(["cpu", "cpu"])


def in_scope(function, *args, **kwargs):
    with TWO.scope():
        return function(*args, **kwargs)


def average(variables):
    fd.ExponentialMovingAverage(0.5).apply(variables)


REFUSED = {
    "devices is 'cpu'": lambda: fd.MirroredStrategy("cpu"),
    r"devices is \[\]": lambda: fd.MirroredStrategy([]),
    "comm is a replica context": lambda: fd.MultiWorkerMirroredStrategy(comm=fd.get_replica_context()),
    "fn is a int": lambda: TWO.run(3),
    "args is a ndarray": lambda: TWO.run(len, np.ones(2)),
    "kwargs is a list": lambda: TWO.run(len, (), [1]),
    "holds 3 values, but this rank has 2": lambda: TWO.run(abs, (fd.PerReplica([1, 2, 3]),)),
    "not iterable": lambda: list(TWO.run(int)),
    "neither true nor false": lambda: bool(TWO.run(int)),
    "op is 'product'": lambda: TWO.reduce("product", 1),
    r"axis is 0, .* shapes \[\(1,\), \(\)\]": lambda: TWO.reduce("sum", fd.PerReplica([[1], 2]), axis=0),
    "have no mean": lambda: TWO.reduce("mean", np.ones(0), axis=0),
    "do not match": lambda: TWO.reduce("sum", fd.PerReplica([[1, 2], [1]])),
    "nested differently": lambda: TWO.gather(fd.PerReplica([{"a": 1}, {"b": 1}])),
    "must be a fastdist.Variable": lambda: TWO.update(np.ones(1), id),
    "args is a per-replica value": lambda: TWO.update(in_scope(fd.Variable, 1), max, (TWO.run(int),)),
    "iterator is a int": lambda: TWO.run_steps(id, 3, 3),
    "ended after 1 steps": lambda: TWO.run_steps(id, [0], 2),
    "batches is a dict": lambda: TWO.distribute_dataset({"x": np.ones(2)}),
    "same number of rows": lambda: list(TWO.distribute_dataset([(np.ones(2), np.ones(3))])),
    "aggregation is 'max'": lambda: fd.Variable(1.0, aggregation="max"),
    "cannot hold a mean": lambda: fd.Variable(1, aggregation="mean"),
    "cannot hold a sum": lambda: fd.Variable(True, aggregation="sum"),
    "must be an array of numbers": lambda: fd.Variable("text"),
    r"x has shape \(3,\)": lambda: fd.Variable([1.0, 2.0]).assign(np.ones(3)),
    "float64 values .* of int64, cannot hold": lambda: fd.Variable(1).assign(0.5),
    "of int8, cannot hold": lambda: fd.Variable(np.int8(1)).assign(300),
    "of uint8, cannot hold": lambda: fd.Variable(np.uint8(1)).assign(-1),
    "read-only": lambda: fd.Variable([1.0]).value.fill(0),
    "its own grad": lambda: in_scope(fd.Variable, 1.0).grad,
    "cannot be pickled": lambda: pickle.dumps(in_scope(fd.Variable, 1.0)),
    "variables is a Variable": lambda: average(fd.Variable(1.0)),
    "variables is a list": lambda: average([np.ones(2)]),
    "has the key 0": lambda: average({0: fd.Variable(1.0)}),
    "is 'on_read'": lambda: average([in_scope(fd.Variable, 1.0, synchronization="on_read")]),
    "Pass step=": lambda: fd.assign_moving_average(np.ones(1), [1.0], 0.5),
    "ExponentialMovingAverage, which": lambda: fd.assign_moving_average(fd.Variable(np.half(1)), 1, 0.5),
    "must be under 1": lambda: fd.ExponentialMovingAverage(1, zero_debias=True),
    "outside the replicas of": lambda: in_scope(nn.BatchNorm, 1)(np.ones((2, 1))),
    "convnet=False": lambda: fd.batch_normalize(np.ones((2, 2, 2, 2)), {}, training=True),
    "its own dict": lambda: fd.batch_normalize(np.ones((2, 2)), {"beta": 0}, training=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        REFUSED[message]()


def test_a_refused_batch_normalize_leaves_its_state_empty():
    state = {}
    with pytest.raises(RuntimeError, match="across replicas"):
        in_scope(fd.batch_normalize, np.ones((2, 2)), state, training=True)
    assert state == {}


def test_per_replica_values_are_found_at_any_depth():
    pair, plain = collections.namedtuple("Pair", "a b"), {"shared": []}
    args, kwargs = (pair([fd.PerReplica("xy")], plain),), {"n": {"k": fd.PerReplica([1, 2])}}
    result = TWO.run(lambda p, n: (p.a, p.b is plain, n), args, kwargs)
    assert TWO.local_results(result) == ((["x"], True, {"k": 1}), (["y"], True, {"k": 2}))


def test_merge_call_passes_equal_strings_as_one():
    def step():
        return fd.get_replica_context().merge_call(lambda s, op: s.reduce(op, 2), args=("SUM".lower(),))

    assert TWO.local_results(TWO.run(step)) == (4, 4)


def test_integers_that_fit_are_accepted():
    assert fd.Variable(np.zeros(2, np.uint8)).assign([0, 255]).assign_sub([0, 1]).numpy().tolist() == [0, 254]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_variable_shares_no_memory_with_its_source_or_its_copies(clone):
    source = np.ones(2)
    v = fd.Variable(source, name="v")
    v.grad += 1
    twin = clone(v)
    source += 1
    v.numpy().fill(5)
    fd.get_strategy().run(twin.assign_add, args=(2,))
    assert (v.numpy().tolist(), twin.numpy().tolist(), twin.name) == ([1, 1], [3, 3], "v")
    assert (v.grad.tolist(), twin.grad.tolist()) == ([1, 1], [0, 0])
