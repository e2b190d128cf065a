import copy
import os
import pickle
import resource
import stat

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fastdist as fd
from fastdist import nn

DTYPES = ["?", "i1", "u2", ">i4", "u8", "f2", "f4", ">f8"]
leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters())
    | hnp.arrays(st.sampled_from(DTYPES), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
    | st.floats(width=32).map(np.float32)
)
keys = st.sampled_from(["a", "b", "a/b", "array", "dict", "__metadata__", "", "0", 0, 1])
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)
        assert actual.tobytes() == expected.astype(actual.dtype).tobytes()
    else:
        assert repr(actual) == repr(expected)


class Training:
    """Every kind of fastdist's own state."""

    def __init__(self, seed, width=3):
        self.model = nn.Sequential(nn.Dense(2, width, seed=seed), nn.BatchNorm(width))
        self.optimizer = nn.Adam(self.model.parameters(), 0.1)
        self.ema = fd.ExponentialMovingAverage(0.9, zero_debias=True)
        self.smoothed = fd.Variable(np.zeros(()))
        self.objects = {name: getattr(self, name) for name in ("model", "optimizer", "ema", "smoothed")}

    def steps(self, *numbers):
        for number in numbers:
            y = self.model(np.random.default_rng(number).normal(size=(5, 2)).astype("f4"), training=True)
            loss, dy = nn.mean_squared_error(y, np.ones_like(y).cumsum(axis=0))
            self.model.backward(dy)
            self.optimizer.step()
            self.ema.apply(self.model.parameters())
            fd.assign_moving_average(self.smoothed, loss, 0.9)
        return self

    def state(self):
        return [
            self.model.state_dict(),
            self.optimizer.state_dict(),
            self.ema.state_dict(),
            self.smoothed.numpy(),
        ]


@given(st.dictionaries(keys.filter(lambda key: isinstance(key, str)), trees))
def test_any_nest_of_values_comes_back_exactly(path, values):
    fd.save_checkpoint(path, values)
    assert_same(fd.load_checkpoint(path), values)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "view", [np.asfortranarray, np.transpose, lambda a: a[::-1, ::2], lambda a: a[0, 1, ...]]
)
def test_memory_order_does_not_scramble_an_array(path, dtype, view):
    array = view(np.arange(12).reshape(3, 4).astype(dtype))
    fd.save_checkpoint(path, {"a": array, "b": array})
    target = view(np.zeros((3, 4), dtype))
    assert_same(fd.load_checkpoint(path, {"a": target}), {"b": array})
    assert_same(target, array)


def test_restored_training_goes_on_as_if_unbroken(path):
    fd.save_checkpoint(path, {**Training(seed=0).steps(0, 1).objects, "epoch": 1, "step": 2})
    resumed = Training(seed=1)
    assert fd.load_checkpoint(path, resumed.objects) == {"epoch": 1, "step": 2}
    assert_same(resumed.steps(2, 3).state(), Training(seed=0).steps(0, 1, 2, 3).state())


def test_containers_are_restored_in_place_and_plain_values_returned(path):
    fd.save_checkpoint(path, {"state": {"v": [fd.Variable(np.ones(2))], "count": 3}, "step": 5})
    variable = fd.Variable(np.zeros(2))
    state = {"v": [variable], "count": 0}
    assert fd.load_checkpoint(path, {"state": state, "step": 0}) == {"step": 5}
    assert (variable.numpy().tolist(), state["count"]) == ([1, 1], 3)


def test_other_programs_can_read_the_arrays(path):
    fd.save_checkpoint(path, {"model": {"weight": np.eye(2, 3).T}})
    assert_same(safetensors.numpy.load_file(path), {"model/weight": np.eye(3, 2)})


def test_every_truncation_and_every_altered_byte_is_refused(path):
    fd.save_checkpoint(path, {"a": np.arange(3.0), "b": np.arange(3), "step": 12})
    content, target = path.read_bytes(), np.full(3, -1.0)
    for at in range(len(content)):
        altered = [content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :] for bit in (1, 128)]
        for damaged in (content[:at], *altered, content + b"\0"):
            path.write_bytes(damaged)
            with pytest.raises(fd.CheckpointError, match=path.name):
                fd.load_checkpoint(path, {"a": target})
    assert target.tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors.numpy.save({"a": np.ones(3)}), "from another program"),
        (safetensors.numpy.save({}, {"kind": "fastdist model"}), "is a fastdist model, not a"),
        (
            safetensors.numpy.save({}, {"kind": "fastdist checkpoint", "format_version": "4"}),
            "newer fastdist",
        ),
        (pickle.dumps({"a": 1}), "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0[]", "not a safetensors file"),
    ],
    ids=["foreign", "model", "newer", "pickle", "list"],
)
def test_another_kind_of_file_is_refused_by_name(path, content, message):
    path.write_bytes(content)
    with pytest.raises(fd.CheckpointError, match=message):
        fd.load_checkpoint(path)


class FailsHalfway:
    def __init__(self, first):
        self.state = {"first": np.array([first]), "second": "fine"}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state["first"][:] = state["first"]
        if state["second"] != "fine":
            raise KeyError("second")


@pytest.mark.parametrize("steps", [(), (5,)], ids=["fresh", "trained"])
@pytest.mark.parametrize(
    ("misfit", "message"),
    [
        ({"absent": np.zeros(2)}, r"but not \['absent'\]"),
        ({"array": np.zeros(3)}, r"'array' is float64 of shape \(3,\), but float64 of shape \(2,\)"),
        ({"array": np.zeros(2, np.float32)}, "'array' is float32"),
        ({"array": np.broadcast_to(0.0, 2)}, "read-only"),
        ({"array": object()}, "no load_state_dict"),
        ({"step": np.zeros(())}, "'step' is an array"),
        ({"custom": {"first": np.zeros(1, int)}}, "has the entries"),
        ({"other": nn.Dense(2, 4)}, "does not fit 'other'"),
        ({"custom": FailsHalfway(0)}, "does not fit 'custom'"),
    ],
)
def test_one_misfit_leaves_every_object_as_it_was(path, steps, misfit, message):
    extras = {"array": np.ones(2), "step": 1, "other": nn.Dense(2, 3)}
    custom = {"first": np.array([9]), "second": "broken"}
    fd.save_checkpoint(path, {**Training(seed=0).steps(0, 1).objects, **extras, "custom": custom})
    training = Training(seed=1).steps(*steps)
    states = [value.state_dict for value in misfit.values() if hasattr(value, "state_dict")]
    before = copy.deepcopy([state() for state in states])
    with pytest.raises(fd.CheckpointError, match=message):
        fd.load_checkpoint(path, training.objects | misfit)
    assert_same([state() for state in states], before)
    assert_same(training.steps(6).state(), Training(seed=1).steps(*steps, 6).state())


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"a": {"b": [object()]}}, "'a/b/0', a object"),
        ({"a": np.array(["text"])}, "save strings as a list"),
        ({"a": np.ma.array([1, 2], mask=[0, 1])}, "MaskedArray"),
        ({1: 2}, r"the keys \[1\]"),
        ([np.ones(2)], "got a list"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_file_kept(path, objects, message):
    fd.save_checkpoint(path, {"step": 1})
    with pytest.raises(TypeError, match=message):
        fd.save_checkpoint(path, objects)
    assert fd.load_checkpoint(path) == {"step": 1}


def test_a_write_that_is_cut_short_leaves_the_earlier_file_and_nothing_else(path):
    fd.save_checkpoint(path, {"step": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(fd.CheckpointError, match="cannot write .*too large"):
            fd.save_checkpoint(path, {"step": 2, "a": np.ones(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert fd.load_checkpoint(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


def test_the_data_is_flushed_before_the_rename_and_the_folder_after(path, monkeypatch):
    flushes = []
    monkeypatch.setattr(os, "fsync", lambda file: flushes.append((os.fstat(file).st_ino, path.exists())))
    fd.save_checkpoint(path, {"step": 1})
    assert flushes == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


def test_links_permissions_and_special_files_are_respected(tmp_path):
    real, link, plain = tmp_path / "new" / "real", tmp_path / "link", tmp_path / "plain"
    fd.save_checkpoint(real, {"step": 1})
    plain.touch()
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    link.symlink_to(real)
    fd.save_checkpoint(link, {"step": 2})
    assert (fd.load_checkpoint(real), stat.S_IMODE(real.stat().st_mode)) == ({"step": 2}, 0o640)
    os.mkfifo(tmp_path / "pipe")
    for special in (tmp_path / "pipe", tmp_path):
        with pytest.raises(fd.CheckpointError, match="not a regular file"):
            fd.save_checkpoint(special, {})


def test_replicas_on_one_rank_can_save_and_load_as_a_group(path):
    strategy = fd.MirroredStrategy(["cpu", "cpu"])
    with strategy.scope():
        variable = fd.Variable(np.ones(2))

    def replica(function):
        return function(path, {"v": variable, "step": 3}, comm=fd.get_replica_context())

    strategy.run(replica, (fd.save_checkpoint,))
    variable.assign(np.zeros(2))
    assert strategy.local_results(strategy.run(replica, (fd.load_checkpoint,))) == ({"step": 3}, {"step": 3})
    assert variable.numpy().tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_arrays_come_back_and_alone_raise_the_version(path, dtype):
    def version():
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata()["format_version"]

    matrix = (np.arange(6) * (1 - 2j)).reshape(2, 3).astype(dtype)
    values = {"matrix": matrix.T, "0-d": matrix[1, 1, ...], "empty": matrix[:0], "scalar": matrix[1, 2]}
    fd.save_checkpoint(path, values)
    for name, found in fd.load_checkpoint(path).items():
        np.testing.assert_array_equal(found, values[name], strict=True)
    assert version() == "2"
    fd.save_checkpoint(path, {"matrix": matrix.real})
    assert version() == "1"
