"""Variables and their averages give the value that was meant."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from fastdist import nn


def test_a_variable_is_tested_and_compared_by_its_value():
    flag, step = fd.Variable(False), fd.Variable(0)
    assert not flag and flag.assign(True)
    assert (step == 0, 0 == step, step != 0, step == 1, step != 1) == (True, True, False, False, True)  # noqa: SIM300
    assert (step == fd.Variable(0), step == fd.Variable(1), step == None) == (True, False, False)  # noqa: E711
    assert (fd.Variable([1.0, 2.0]) != [1, 3]).tolist() == [False, True]
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(fd.Variable([1.0, 2.0]))


def test_equal_parameters_stay_apart_in_lists_and_dicts():
    first, second = fd.Variable(np.zeros(2)), fd.Variable(np.zeros(2))
    assert ([first, second].index(second), second in [first], len({first, second})) == (1, False, 2)


def test_an_integer_variable_never_wraps_around():
    strategy = fd.MirroredStrategy(["cpu", "cpu"])
    with strategy.scope():
        count = fd.Variable(np.int8(0), aggregation="sum")
    strategy.run(lambda: count.assign_add(50))
    for amount in (14, 100):
        with pytest.raises(OverflowError, match="int8 cannot hold"):
            strategy.run(count.assign_add, (amount,))
    assert count.numpy() == 100


@pytest.mark.parametrize(("aggregation", "expected"), [("sum", 3), ("mean", 1.5), ("only_first_replica", 1)])
def test_an_on_read_variable_is_read_and_written_by_its_aggregation(aggregation, expected):
    strategy = fd.MirroredStrategy(["cpu", "cpu"])
    with strategy.scope():
        variable = fd.Variable(0.0, aggregation=aggregation, synchronization="on_read")
    strategy.run(lambda: variable.assign_add(fd.get_replica_context().rank + 1))
    assert variable.numpy() == expected
    assert variable.assign(7).assign_add(1).numpy() == 8


def stepped_towards_5001(step, read):
    for _ in range(2000):
        step()
    assert_allclose(read(), 5001 - 0.9999**2000, rtol=0, atol=5e-4)  # a unit in the last place


def test_a_float32_average_moves_at_a_high_decay():
    variable, array = fd.Variable(np.float32([5000])), np.full((2, 4), 5000, np.float32)
    goal = np.float32([5001])
    stepped_towards_5001(lambda: fd.assign_moving_average(variable, goal, 0.9999, False), variable.numpy)
    view = np.s_[:1, 2]
    stepped_towards_5001(
        lambda: fd.assign_moving_average(array[view], goal, 0.9999, False), lambda: array[view]
    )
    layer = nn.BatchNorm(1, decay=0.9999)
    layer.moving_mean.assign(5000)
    stepped_towards_5001(lambda: layer(np.float32([[5000], [5002]])), layer.moving_mean.numpy)


def test_what_rounding_has_left_out_is_saved(tmp_path):
    def step(layer, steps):
        for _ in range(steps):
            fd.assign_moving_average(layer.bias, np.float32([5001]), 0.9999, False)
        return layer.bias.numpy()

    for pick in (lambda layer: layer, lambda layer: layer.bias):
        unbroken, resumed = nn.Dense(1, 1), nn.Dense(1, 1)
        unbroken.bias.assign(5000)
        assert step(unbroken, 2) == 5000
        fd.save_checkpoint(tmp_path / "file", {"it": pick(unbroken)})
        fd.load_checkpoint(tmp_path / "file", {"it": pick(resumed)})
        assert step(resumed, 1) == step(unbroken, 1) > 5000


def test_the_mean_of_equal_values_has_their_bits_on_any_number_of_replicas():
    values = np.random.default_rng(0).normal(size=200).astype("f")

    def averages(replicas):
        strategy = fd.MirroredStrategy(["cpu"] * replicas, reproducible=True)
        with strategy.scope():
            source, *targets = (fd.Variable(v) for v in (values, 0 * values, 0 * values))
        plain = 0 * values

        def step():
            fd.assign_moving_average(targets[0], source, 0.5)
            fd.assign_moving_average(targets[1], source.value, 0.5)
            fd.assign_moving_average(plain, source, 0.5, step=1, comm=fd.get_replica_context())

        strategy.run(step)
        return {np.asarray(average).tobytes() for average in (*targets, plain)}

    assert averages(1) == averages(3) == {values.tobytes()}


def test_the_decay_of_an_average_can_be_set():
    average, value = fd.ExponentialMovingAverage(0.5), np.float32([0])
    expected = 0.0
    for decay in (0.5, 0.25, 0.9999, 0.5, 0.9999):
        average.decay = decay
        average.apply({"value": value})
        expected += (value.item() - expected) * (1 - decay)
        assert_allclose(average.average("value"), [expected], 1e-6)
        value += 8
    with pytest.raises(ValueError, match="decay is 2.0"):
        average.decay = 2


@pytest.mark.parametrize("applied_first", [False, True])
def test_loaded_averages_find_their_variables_by_name(applied_first):
    a, b, saved = fd.Variable([1.0], name="a"), fd.Variable([2.0], name="b"), fd.ExponentialMovingAverage(0.5)
    saved.apply([a, b])
    loaded = fd.ExponentialMovingAverage(0.5)
    if applied_first:
        loaded.apply([b, a])
    loaded.load_state_dict(saved.state_dict())
    loaded.apply([b.assign(4)])
    loaded.apply([a.assign(5)])
    assert (loaded.average(a).numpy(), loaded.average(b).numpy()) == (3, 3)


def test_a_variable_of_another_name_takes_no_loaded_average():
    saved, loaded = fd.ExponentialMovingAverage(0.5), fd.ExponentialMovingAverage(0.5)
    a, new = fd.Variable([1.0], name="a"), fd.Variable([2.0], name="new")
    saved.apply([a])
    loaded.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=r"has 'new', but the loaded averages are those of \['a'\]"):
        loaded.apply([new])
    loaded.apply([new, a])
    assert (loaded.average(a).numpy(), loaded.average(new).numpy()) == (1, 2)
