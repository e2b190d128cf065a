"""Contexts, collectives and variables."""

import copy

import numpy as np
import pytest

import fastdist as fd
from tests.strategy.scenarios.support import (
    assert_close,
    assert_everywhere,
    host,
    on_device,
    replica_id,
    the_one,
)


def check_replicas_are_numbered_across_the_ranks(strategy):
    count = strategy.num_replicas_in_sync
    ids, sizes = strategy.gather(strategy.run(lambda: (replica_id(), fd.get_replica_context().size)))
    assert ids.tolist() == list(range(count))
    assert sizes.tolist() == [count] * count
    assert the_one(strategy, strategy.run(fd.get_strategy)) is strategy
    with strategy.scope():
        assert fd.get_strategy() is strategy
        assert fd.get_replica_context() is None


def check_collectives_of_a_replica(strategy):
    count = strategy.num_replicas_in_sync
    ids = np.arange(count)

    def step():
        context = fd.get_replica_context()
        mine = on_device([context.rank, -context.rank * 0.5])
        for op in ("sum", "mean", "min", "max"):
            assert_close(context.all_reduce(mine, op), [getattr(ids, op)(), getattr(-ids * 0.5, op)()])
        assert_close(mine, [context.rank, -context.rank * 0.5])
        first, second = context.all_reduce([mine, on_device(np.ones((2, 2), np.int32))])
        assert_close(first, [ids.sum(), -ids.sum() / 2])
        assert second.dtype == np.int32 and (host(second) == count).all()
        joined = context.all_gather(on_device(np.full(context.rank, context.rank)))
        assert host(joined).tolist() == np.repeat(ids, ids).tolist()
        for root in ids:
            received = context.broadcast(mine, root)
            received += context.rank  # each replica's result is its own
            context.barrier()
            assert_close(received, [root + context.rank, context.rank - root * 0.5])

    strategy.run(step)


def check_merge_call_runs_once_on_each_rank(strategy):
    count, calls = strategy.num_replicas_in_sync, []
    with strategy.scope():
        total = fd.Variable(0)

    def merge(merging, variable, ids):
        calls.append(fd.get_replica_context())
        variable.assign_add(merging.reduce("sum", ids))
        return fd.PerReplica(-i for i in merging.local_results(ids))

    result = strategy.run(lambda: fd.get_replica_context().merge_call(merge, args=(total, replica_id() + 1)))
    assert calls == [None]
    assert strategy.gather(result).tolist() == list(range(-1, -count - 1, -1))
    assert_everywhere(strategy, total, count * (count + 1) // 2)


def check_reduce_along_an_axis_counts_rows(strategy):
    ids = np.arange(strategy.num_replicas_in_sync)
    rows = np.repeat(ids, (ids + 1) % 3)[:, None] * [1.0, -2.0] + 1
    result = strategy.run(
        lambda: {"rows": on_device(np.full(((replica_id() + 1) % 3, 1), replica_id()) * [1.0, -2.0] + 1)}
    )
    for op in ("sum", "mean", "min", "max"):
        assert_close(strategy.reduce(op, result, axis=0)["rows"], getattr(rows, op)(axis=0))
    assert_close(strategy.gather(result)["rows"], rows)


def check_a_variable_starts_from_the_value_of_replica_zero(strategy):
    inside = the_one(strategy, strategy.run(lambda: fd.Variable([7.0 + replica_id()])))
    with strategy.scope():
        across = fd.Variable([3.0 + fd.world().rank])
    assert_everywhere(strategy, inside, [7])
    assert_everywhere(strategy, across, [3])


def check_writes_in_replicas_are_aggregated_and_applied_once(strategy):
    values = np.arange(strategy.num_replicas_in_sync) + 1.0
    for aggregation, combined in {
        "sum": values.sum(),
        "mean": values.mean(),
        "only_first_replica": 1,
    }.items():
        with strategy.scope():
            v = fd.Variable([10.0, 20.0], aggregation=aggregation)
        for write, expected in [
            (v.assign_add, [10 + combined, 20 + combined]),
            (v.assign_sub, [10, 20]),
            (v.assign, [combined, combined]),
        ]:
            strategy.run(lambda write: write(replica_id() + 1), args=(write,))
            assert_everywhere(strategy, v, expected)


def check_on_read_variables_are_local_until_reduced(strategy):
    values = np.arange(strategy.num_replicas_in_sync) + 1.0
    with strategy.scope():
        seen = fd.Variable([1.0], synchronization="on_read")

    def count():
        for _ in range(replica_id()):  # no collective, so the number of writes may differ
            seen.assign_add(1)
        return seen.value

    assert_close(strategy.gather(strategy.run(count)), values)
    assert_close(strategy.reduce("sum", seen), [values.sum()])
    assert_close(strategy.reduce("mean", seen), [values.mean()])
    if len(values) > 1:
        with pytest.raises(RuntimeError, match="strategy.reduce"):
            seen.numpy()
    seen.assign(0)
    assert_close(strategy.gather(seen), 0 * values)


def check_a_deep_copy_is_independent_and_still_mirrored(strategy):
    with strategy.scope():
        original = fd.Variable([1.0], aggregation="mean")
    twin = copy.deepcopy(original)
    strategy.run(lambda: twin.assign_add(1))
    assert_everywhere(strategy, original, [1])
    assert_everywhere(strategy, twin, [2])


def check_reading_never_communicates(strategy):
    with strategy.scope():
        layer, ema = fd.nn.BatchNorm(1, epsilon=0, dtype="float64"), fd.ExponentialMovingAverage(0.5)
        optimizer = fd.nn.Adam(layer.parameters())
    ema.apply([layer.beta])
    layer.beta.assign(4)
    if fd.world().rank == 0:
        assert "[4.]" in repr(layer.beta)
        assert layer.state_dict()["beta"] == [4] and optimizer.state_dict()["steps"] == 0
        assert len(ema.state_dict()["variables"]) == 1
        assert_close(layer([[1.0]], training=False), [[5]])
        with ema.swapped():
            for y in strategy.local_results(strategy.run(layer, args=([[1.0]], False))):
                assert_close(y, [[1]])
    assert_everywhere(strategy, layer.beta, [4])
