"""Misuse is an error, never a hang."""

import contextlib

import numpy as np
import pytest

import fastdist as fd
from tests.strategy.scenarios.support import assert_everywhere, replica_id


def _assert_still_works(strategy):
    total = strategy.run(lambda: fd.get_replica_context().all_reduce(1))
    assert set(map(int, strategy.local_results(total))) == {strategy.num_replicas_in_sync}


def _all_reduce():
    return fd.get_replica_context().all_reduce(np.ones(2))


def _error_when_the_last_replica(strategy, deviates, usual=_all_reduce):
    """What this rank sees when the others call `usual`, and every rank then goes on to a reduce."""

    def step():
        return deviates() if replica_id() == strategy.num_replicas_in_sync - 1 else usual()

    with pytest.raises(Exception) as caught:
        try:
            strategy.run(step)
        except Exception:
            with contextlib.suppress(fd.CollectiveError):
                strategy.reduce("max", 0)
            raise
        strategy.reduce("max", 0)
    if fd.world().size == 1:
        _assert_still_works(strategy)
    return caught.value


def check_fault_a_replica_raises(strategy):
    original = KeyError("the original")

    def fail():
        raise original

    error = _error_when_the_last_replica(strategy, fail)
    if fd.world().rank == fd.world().size - 1:
        assert error is original
    else:
        assert isinstance(error, fd.CollectiveError)


def _assert_disagreement(strategy, deviates):
    if strategy.num_replicas_in_sync == 1:
        strategy.run(deviates)  # there is nobody to disagree with
        return
    error = _error_when_the_last_replica(strategy, deviates)
    assert isinstance(error, fd.CollectiveError)
    assert "all_reduce(sum) of float64 (2,)" in str(error)


def check_fault_a_replica_returns_early(strategy):
    _assert_disagreement(strategy, lambda: None)


def check_fault_a_replica_reaches_another_collective(strategy):
    _assert_disagreement(strategy, lambda: fd.get_replica_context().all_gather(np.ones(2)))


def check_fault_a_replica_passes_another_shape(strategy):
    _assert_disagreement(strategy, lambda: fd.get_replica_context().all_reduce(np.ones((2, 1))))


def check_fault_a_replica_creates_a_variable_alone(strategy):
    _assert_disagreement(strategy, lambda: fd.Variable(1.0))


def check_fault_a_replica_averages_with_another_decay(strategy):
    with strategy.scope():
        v = fd.Variable(1.0)
    if strategy.num_replicas_in_sync > 1:
        error = _error_when_the_last_replica(
            strategy, lambda: fd.assign_moving_average(v, 2, 0.5), lambda: fd.assign_moving_average(v, 2, 0.9)
        )
        assert isinstance(error, fd.CollectiveError) and "decay=0.9" in str(error)


def _assert_other_keys_are_refused(strategy, combine):
    def metrics():
        return 1.0, {"hits" if replica_id() == 0 else "loss": 1.0}

    if strategy.num_replicas_in_sync > 1:
        with pytest.raises((ValueError, fd.CollectiveError), match="(?s)hits.*loss|loss.*hits"):
            combine(strategy.run(metrics))


def check_fault_replicas_reduce_dicts_with_other_keys(strategy):
    _assert_other_keys_are_refused(strategy, lambda result: strategy.reduce("sum", result))


def check_fault_replicas_gather_dicts_with_other_keys(strategy):
    _assert_other_keys_are_refused(strategy, strategy.gather)


def check_a_context_is_not_for_use_outside_its_replica(strategy):
    context = strategy.local_results(strategy.run(fd.get_replica_context))[0]
    for collective in (context.all_reduce, context.all_gather, context.broadcast):
        if context.size == 1:
            assert collective(np.ones(1)) == 1
        else:
            with pytest.raises(RuntimeError, match="outside that replica"):
                collective(np.ones(1))


def check_an_exception_in_merge_call_reaches_the_caller(strategy):
    with pytest.raises(ZeroDivisionError):
        strategy.run(lambda: fd.get_replica_context().merge_call(lambda _: 1 / 0))
    _assert_still_works(strategy)


def check_run_cannot_be_nested(strategy):
    with strategy.scope():
        v = fd.Variable(0.0)
    for nested in (
        lambda: strategy.run(strategy.run, args=(replica_id,)),
        lambda: strategy.run(lambda: fd.get_replica_context().merge_call(lambda s: s.run(replica_id))),
        lambda: strategy.update(v, lambda _: strategy.run(replica_id)),
    ):
        with pytest.raises(RuntimeError, match="cannot be nested"):
            nested()
    with pytest.raises(RuntimeError, match="inside a replica"):
        strategy.run(lambda: strategy.reduce("sum", 1))
    _assert_still_works(strategy)


def check_a_write_without_aggregation(strategy):
    with strategy.scope():
        v = fd.Variable(1.0, name="v")
    several = strategy.num_replicas_in_sync > 1
    with pytest.raises(RuntimeError, match="'v'.*no aggregation") if several else contextlib.nullcontext():
        strategy.run(v.assign, args=(2.0,))
    assert_everywhere(strategy, v, 1 if several else 2)


def check_a_variable_of_another_strategy(strategy):
    other = fd.OneDeviceStrategy()
    with other.scope():
        v, ema = fd.Variable(1.0, name="v", aggregation="sum"), fd.ExponentialMovingAverage(0.5)
    ema.apply([v])
    for use in (
        lambda: strategy.run(v.numpy),
        lambda: strategy.run(v.assign, args=(2.0,)),
        lambda: strategy.run(lambda: v.grad),
        lambda: strategy.run(fd.assign_moving_average, args=(v, 2.0, 0.5)),
        lambda: strategy.run(ema.apply, args=([v],)),
        lambda: strategy.update(v, lambda v: v.assign(2.0)),
        lambda: strategy.reduce("sum", v),
    ):
        with pytest.raises(RuntimeError, match="'v' belongs to .* another strategy"):
            use()
    with strategy.scope(), pytest.raises(RuntimeError, match="Leave that scope"):
        other.run(replica_id)
    assert v.numpy() == 1
    _assert_still_works(strategy)


def check_an_unknown_device(strategy):
    for create in (
        lambda: fd.OneDeviceStrategy("tpu"),
        lambda: fd.MirroredStrategy(["cpu", "tpu"]),
        lambda: fd.CentralStorageStrategy(["cpu"], "tpu"),
        lambda: fd.MultiWorkerMirroredStrategy(["tpu"]),
    ):
        with pytest.raises(ValueError, match="'tpu' is unknown"):
            create()
    _assert_still_works(strategy)
