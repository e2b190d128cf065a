"""ExponentialMovingAverage in one process: its state, its swap and its fast path."""

import copy
import gc
import pickle
import sys

import numpy as np
import pytest

import fastdist as fd
from tests.strategy.scenarios.support import assert_close


def as_mapping(arrays):
    return {f"w{i}": array for i, array in enumerate(arrays)}


def as_variables(arrays):
    return [fd.Variable(array) for array in arrays]


def python_lines_run_by(function, *args):
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    before = sys.gettrace()
    gc.disable()  # a collection may run Python code of its own
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(before)
        gc.enable()
    return len(lines)


@pytest.mark.parametrize("collect", [as_mapping, as_variables])
@pytest.mark.parametrize("dtypes", ["f", "fde"])
@pytest.mark.parametrize("zero_debias", [False, True])
def test_a_repeated_apply_has_no_python_loop_over_the_arrays(collect, dtypes, zero_debias):
    def lines(count):
        ema = fd.ExponentialMovingAverage(0.5, zero_debias=zero_debias)
        items = collect(np.ones(3, dtype) for dtype in dtypes * count)
        for _ in range(2):
            ema.apply(items)
        return python_lines_run_by(ema.apply, items)

    assert lines(1) == lines(20)


def test_each_average_is_debiased_by_its_own_count():
    ema = fd.ExponentialMovingAverage(0.5, zero_debias=True)
    ema.apply({"old": np.array(1.0)})
    for value in (2.0, 4.0):
        ema.apply({"old": np.array(value), "new": np.float32([value])})
    assert_close(ema.average("old"), np.average([1, 2, 4], weights=[1, 2, 4]))
    assert_close(ema.average("new"), np.average([2, 4], weights=[2, 4]), 1e-6)


def test_a_repeat_with_other_layouts_and_dtypes_moves_each_average_once():
    ema, values = fd.ExponentialMovingAverage(0.5), np.arange(6.0).reshape(2, 3)
    ema.apply({"a": np.zeros((2, 3), np.float32), "b": np.zeros((2, 3))})
    laid_out = [values, np.asfortranarray(values), values.astype(">f8"), values.astype("e"), values.tolist()]
    for step, b in enumerate(laid_out, 1):
        ema.apply({"a": values.astype(np.float32), "b": b})
        assert_close([ema.average(name).numpy() for name in "ab"], [values * (1 - 0.5**step)] * 2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [(np.ones(3), "has shape"), (np.ones(2, int), "only floats"), (fd.PerReplica([1.0]), "per-replica")],
)
def test_a_refused_apply_changes_nothing(bad, message):
    ema = fd.ExponentialMovingAverage(0.5, zero_debias=True)
    ema.apply({"a": np.zeros(2, np.float32), "b": np.zeros(2)})
    before = ema.state_dict()
    with pytest.raises((TypeError, ValueError), match=rf"variables\['b'\].*{message}"):
        ema.apply({"a": np.ones(2, np.float32), "b": bad})
    np.testing.assert_equal(ema.state_dict(), before)


def test_a_variable_listed_twice_moves_once():
    w, ema = fd.Variable(0.0), fd.ExponentialMovingAverage(0.5)
    ema.apply([w, w])
    ema.apply(iter([w.assign(8), w]))
    assert ema.average(w).numpy() == 4


def test_num_updates_lowers_the_decay():
    w, ema = fd.Variable(0.0), fd.ExponentialMovingAverage(0.5)
    ema.apply([w])
    ema.apply([w.assign(1)], num_updates=fd.Variable(0))
    ema.apply([w], num_updates=1000)
    assert_close(ema.average(w), 1 - 0.1 * 0.5)


def test_averages_are_found_by_variable_or_by_name():
    a, b, twin = (fd.Variable(float(i), name=name) for i, name in enumerate("abb"))
    ema = fd.ExponentialMovingAverage(0.5)
    ema.apply([a, b])
    assert ema.average("b") is ema.average(b) and ema.average(twin) is None
    ema.apply([twin])
    with pytest.raises(ValueError, match="Several variables"):
        ema.average("b")


@pytest.mark.parametrize("debiased", [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize("applied_first", [False, True])
def test_state_loads_before_or_after_apply(debiased, applied_first):
    old, new = (fd.ExponentialMovingAverage(0.5, zero_debias=flag) for flag in debiased)
    w = fd.Variable([0.0])

    def apply(ema, value):
        ema.apply([w.assign(value)])
        ema.apply({"array": np.array([value], np.float16)})

    apply(old, 6)
    if applied_first:
        apply(new, 100)
    state = old.state_dict()
    new.load_state_dict(state)
    apply(new, 12)
    assert_close([new.average(w).numpy(), new.average("array").numpy()], 10 if debiased[0] else 9, 1e-6)
    np.testing.assert_equal(state, old.state_dict())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.pop("variables"),
        lambda state: state["arrays"].pop("b"),
        lambda state: state["arrays"].update({0: state["arrays"]["a"]}),
        lambda state: state["variables"].update({"3": state["arrays"]["a"]}),
        lambda state: state["arrays"]["b"].update(average=np.ones(3)),
        lambda state: state["arrays"]["b"].update(average="text"),
        lambda state: state["arrays"]["b"].update(debias_weight=2),
    ],
)
def test_a_state_that_does_not_match_changes_nothing(spoil):
    ema = fd.ExponentialMovingAverage(0.5)
    ema.apply({"a": np.zeros(2), "b": np.zeros(2)})
    before, state = ema.state_dict(), ema.state_dict()
    state["arrays"]["a"]["average"] += 1
    spoil(state)
    with pytest.raises(ValueError):
        ema.load_state_dict(state)
    np.testing.assert_equal(ema.state_dict(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda objects: pickle.loads(pickle.dumps(objects))])
def test_a_copy_follows_the_copied_variables(clone):
    w, ema = fd.Variable([0.0]), fd.ExponentialMovingAverage(0.5)
    ema.apply([w])
    twin, twins_ema = clone((w, ema))
    twins_ema.apply([twin.assign(8)])
    assert [twins_ema.average(twin).numpy(), ema.average(w).numpy(), w.numpy()] == [4, 0, 0]


def test_swapped_restores_the_latest_arrays_bit_for_bit_even_after_an_exception():
    ema, latest = fd.ExponentialMovingAverage(0.5), np.array([-0.0, 1 / 3], np.float16)
    ema.apply({"w": np.ones(2, np.float16)})
    ema.apply({"w": latest})
    bits = latest.tobytes()
    with pytest.raises(KeyError), ema.swapped():
        assert_close(latest, [0.5, 2 / 3], 1e-3)
        raise KeyError
    assert latest.tobytes() == bits


def test_swapped_is_undone_when_a_replica_fails():
    strategy = fd.MirroredStrategy(["cpu", "cpu"])
    with strategy.scope():
        w, ema = fd.Variable(1.0), fd.ExponentialMovingAverage(0.5)
    ema.apply([w])
    w.assign(3)

    def evaluate():
        with ema.swapped():
            return 1 // fd.get_replica_context().rank

    with pytest.raises(ZeroDivisionError):
        strategy.run(evaluate)
    ema.apply([w])
    assert (w.numpy(), ema.average(w).numpy()) == (3, 2)


def test_what_swapped_refuses():
    ema, loaded = fd.ExponentialMovingAverage(0.5), fd.ExponentialMovingAverage(0.5)
    arrays = {"a": np.zeros(1), "b": np.zeros(1)}
    ema.apply(arrays)
    with ema.swapped():
        with pytest.raises(RuntimeError, match="inside swapped"):
            ema.apply(arrays)
        with pytest.raises(RuntimeError, match="nested"), ema.swapped():
            pass
    loaded.load_state_dict(ema.state_dict())
    with pytest.raises(RuntimeError, match="apply once before load_state_dict"), loaded.swapped():
        pass
    arrays["a"] += 1
    arrays["b"].flags.writeable = False
    with pytest.raises(ValueError, match=r"variables\['b'\] is read-only"), ema.swapped():
        pass
    assert arrays["a"] == 1
