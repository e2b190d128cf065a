"""Moving averages inside replicas, across them, and in an update."""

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


def _average_in_replicas(strategy, start, zero_debias, value_is_a_variable=False):
    def step():
        variable, value = fd.Variable(start), [1.0 + replica_id(), 2.0 - replica_id()]
        if value_is_a_variable:
            value = fd.Variable([0.0, 0.0], synchronization="on_read").assign(value)
        return fd.assign_moving_average(variable, value, 0.25, zero_debias)

    return the_one(strategy, strategy.run(step))


def _mean_value(strategy):
    middle = (strategy.num_replicas_in_sync - 1) / 2
    return np.array([1 + middle, 2 - middle])


def check_average_in_a_replica(strategy):
    expected = 0.25 * np.array([10, 11]) + 0.75 * _mean_value(strategy)
    assert_everywhere(strategy, _average_in_replicas(strategy, [10.0, 11.0], False), expected)


def check_debiased_average_in_a_replica(strategy):
    assert_everywhere(strategy, _average_in_replicas(strategy, [0.0, 0.0], True), _mean_value(strategy))


def check_the_value_may_be_a_variable(strategy):
    assert_everywhere(strategy, _average_in_replicas(strategy, [0.0, 0.0], True, True), _mean_value(strategy))

    def from_a_mirrored_variable():
        return fd.assign_moving_average(fd.Variable([10.0, 11.0]), fd.Variable([1.0, 2.0]), 0.25, False)

    assert_everywhere(strategy, the_one(strategy, strategy.run(from_a_mirrored_variable)), [3.25, 4.25])


def check_average_across_replicas(strategy):
    with strategy.scope():
        plain, debiased = fd.Variable([10.0, 11.0]), fd.Variable([0.0, 0.0])
        for _ in range(2):
            fd.assign_moving_average(plain, [1.0, 2.0], 0.25, zero_debias=False)
        fd.assign_moving_average(debiased, [1.0, 2.0], 0.25)
        with pytest.raises(ValueError, match="value is a per-replica value"):
            fd.assign_moving_average(debiased, strategy.run(lambda: np.ones(2)), 0.25)
    assert_everywhere(strategy, plain, 0.25**2 * np.array([10, 11]) + (1 - 0.25**2) * np.array([1, 2]))
    assert_everywhere(strategy, debiased, [1, 2])


def check_average_inside_update_happens_once(strategy):
    with strategy.scope():
        source, debiased, plain = fd.Variable([2.0, 4.0]), fd.Variable([0.0, 0.0]), fd.Variable([0.0, 0.0])

    def update(variable, decay):
        fd.assign_moving_average(debiased, variable, decay)
        fd.assign_moving_average(plain, variable, decay, zero_debias=False)

    strategy.update(source, update, args=(0.25,))
    assert_everywhere(strategy, debiased, [2, 4])
    assert_everywhere(strategy, plain, [1.5, 3])


def check_plain_arrays_are_averaged_over_comm(strategy):
    def step():
        value, context = [1.0 + replica_id(), 2.0 - replica_id()], fd.get_replica_context()
        return fd.assign_moving_average(on_device([5.0, 5.0]), value, 0.25, step=1, comm=context)

    for result in strategy.local_results(strategy.run(step)):
        assert_close(result, _mean_value(strategy))


def check_an_array_that_replicas_share_moves_once(strategy):
    shared, value = np.zeros(2), np.array([4.0, 8.0])
    strategy.run(
        lambda: fd.assign_moving_average(shared[:], value, 0.5, False, comm=fd.get_replica_context())
    )
    assert_close(shared, [2, 4])


def check_a_mean_of_half_precision_values_is_not_rounded(strategy):
    values = 1 + np.arange(strategy.num_replicas_in_sync) % 2 / 1024  # neighbours in float16
    with strategy.scope():
        v, ema = fd.Variable(np.float32(0)), fd.ExponentialMovingAverage(0.5)

    def step():
        value = on_device(np.float16(values[replica_id()]))
        fd.assign_moving_average(v, value, 0.5)
        ema.apply({"value": value})

    strategy.run(step)
    assert_close([v.numpy(), ema.average("value").numpy()], values.mean(), 1e-7)


def _create():
    return fd.Variable([1.0], name="w", aggregation="mean"), fd.ExponentialMovingAverage(0.8)


def _apply_subtract_apply(w, ema):
    ema.apply([w])
    w.assign_sub([0.5])
    ema.apply([w])
    return ema.average(w)


def _assert_shadow(strategy, shadow):
    assert shadow.name == "w/ExponentialMovingAverage"
    assert_everywhere(strategy, shadow, [0.9])


def check_ema_across_replicas(strategy):
    with strategy.scope():
        _assert_shadow(strategy, _apply_subtract_apply(*_create()))


def check_ema_inside_replicas(strategy):
    with strategy.scope():
        objects = _create()
    _assert_shadow(strategy, the_one(strategy, strategy.run(_apply_subtract_apply, args=objects)))


def check_ema_created_inside_replicas(strategy):
    _assert_shadow(strategy, the_one(strategy, strategy.run(lambda: _apply_subtract_apply(*_create()))))


def check_ema_of_values_that_differ_follows_their_mean(strategy):
    with strategy.scope():
        ema, local = fd.ExponentialMovingAverage(0.5), fd.Variable([0.0, 0.0], synchronization="on_read")

    def step(scale):
        value = scale * np.array([1.0 + replica_id(), 2.0 - replica_id()])
        ema.apply({"array": on_device(value)})
        ema.apply([local.assign(value)])

    for scale in (1, 3):
        strategy.run(step, args=(scale,))
    assert_close(ema.average("array"), 2 * _mean_value(strategy))
    assert_everywhere(strategy, ema.average(local), 2 * _mean_value(strategy))


def check_swapped_inside_and_across_replicas(strategy):
    with strategy.scope():
        w, ema = _create()
        _apply_subtract_apply(w, ema)

    def read():
        with ema.swapped():
            inside = w.numpy()
        return inside, w.numpy()

    for inside, after in strategy.local_results(strategy.run(read)):
        assert_close([inside, after], [[0.9], [0.5]])
    with ema.swapped():
        assert_everywhere(strategy, w, [0.9])
    assert_everywhere(strategy, w, [0.5], 0)


def check_swapped_reaches_each_replicas_own_array(strategy):
    def step():
        ema, mine = fd.ExponentialMovingAverage(0.5), on_device([1.0 + replica_id(), 2.0 - replica_id()])
        ema.apply({"mine": mine})
        with ema.swapped():
            assert_close(mine, _mean_value(strategy))
        assert_close(mine, [1 + replica_id(), 2 - replica_id()], 0)

    strategy.run(step)


def check_ema_resumes_from_state_loaded_before_apply(strategy):
    def create():
        return fd.Variable([1.0], aggregation="mean"), fd.ExponentialMovingAverage(0.5, zero_debias=True)

    with strategy.scope():
        (old_w, old), (w, ema) = create(), create()
    old.apply([old_w])
    old.apply([old_w.assign(2)])
    strategy.run(ema.load_state_dict, args=(old.state_dict(),))
    strategy.run(lambda: ema.apply([w.assign(4)]))
    assert_everywhere(strategy, ema.average(w), [np.average([1, 2, 4], weights=[0.25, 0.5, 1])])


def check_half_precision_has_a_float32_shadow(strategy):
    with strategy.scope():
        w, ema = fd.Variable(np.ones(3, np.float16)), fd.ExponentialMovingAverage(0.9999)
    ema.apply([w])
    w.assign(2)
    for _ in range(10):
        strategy.run(ema.apply, args=([w],))
    assert host(ema.average(w)).dtype == np.float32
    assert_everywhere(strategy, ema.average(w), 2 - 0.9999**10, 1e-6)
