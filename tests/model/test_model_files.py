"""A model file may be anyone's: whatever it claims under a valid checksum, it works or is refused."""

import copy
import functools
import itertools
import json
import operator
import tracemalloc
import warnings

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdist as fd
from fastdist import nn
from fastdist._checkpoint import container
from fastdist._data.errors import DataError
from tests.cli.commands import run_here
from tests.support.launch import ROOT
from tests.support.memory import needs_rlimits, room_for

RANDOM = np.random.default_rng(0)
IMAGES, ROWS = RANDOM.normal(size=(8, 4, 4, 1)), RANDOM.normal(size=(8, 2)) * [1, 1000]
TABLE = {
    "x": np.where(np.arange(900) % 9, RANDOM.normal(size=900), np.nan),
    "town": ["a", "b", "c"] * 300,
    "day": ["2024-01-31", "2024-02-15"] * 450,
    "y": RANDOM.normal(size=900),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name: a file's arrays and fields, and examples that its model takes."""
    folder, first = tmp_path_factory.mktemp("models"), ROOT / "tests/released/format_1"
    block = nn.Residual(nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm(2), nn.ReLU()), nn.Conv2D(1, 2, 1))
    head = nn.MaxPool2D(2), nn.GlobalAveragePool(), nn.Dropout(0.5), nn.Dense(2, 2)
    fd.fit(nn.Sequential(block, *head), (IMAGES, np.array([b"a", b"b"] * 4)), epochs=1).save(
        folder / "images"
    )
    np.savez(folder / "rows.npz", x_train=ROWS, y_train=np.arange(8) % 2)
    fd.fit(nn.Dense(2, 2), fd.load_data(folder / "rows.npz"), epochs=1).save(folder / "rows")
    older = ROOT / "tests/released/format_3/classes/model.safetensors"
    row = {"x": [0], "year": [1950], "size": [9], "rooms": [1], "town": ["Ayr"], "ticked": [1], "price": [9]}
    data = fd.load_data(TABLE, "y", dates="day")
    fd.fit(nn.Dense(*data.example_shape, 1), data, epochs=1).save(folder / "table")
    cases = {
        "images": (folder / "images", IMAGES),
        "rows": (folder / "rows", ROWS),
        "table": (folder / "table", {name: cells[:9] for name, cells in TABLE.items()}),
        "format 3": (older, row),
        "format 1": (first / "model.safetensors", np.load(first / "data.npz")["x_train"][:4]),
    }
    return {
        name: (*container.parse(container.read(path, container.MODEL), path), x)
        for name, (path, x) in cases.items()
    }


def forge(path, arrays, texts):
    metadata = {"kind": container.MODEL, "format_version": "3", **texts}
    safetensors.numpy.save_file(arrays, path, metadata | {"checksum": container._checksum(arrays, metadata)})
    return path


def changed(fields, place, value):
    """As JSON. The value `...` removes what is there."""
    fields = copy.deepcopy(fields)
    parent = functools.reduce(operator.getitem, place[:-1], fields)
    if value is ...:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return {name: json.dumps(field) for name, field in fields.items()}


def nested(depth):
    return '{"layer": "Sequential", "layers": [' * depth + '{"layer": "Flatten"}' + "]}" * depth


BLOCK = ("network", "layers", 0, "body", "layers")


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("rows", ("network", "in_features"), 10**8, r"network claims .*100000000.* 'weight' is .*\[2, 2\]"),
        ("rows", ("network", "in_features"), 10**9, "network claims"),
        ("images", (*BLOCK, 0, "kernel_size"), 10**4, "network.layers.0.body.layers.0 claims"),
        ("images", (*BLOCK, 1, "channels"), 10**8, "claims"),
        ("images", (*BLOCK, 2), {"layer": "BatchNorm", "channels": 10**8}, "no array '.*2.moving_mean'"),
        ("images", (*BLOCK, 2, "layer"), "os.system\x1b", r"'os.system\\x1b', which is no built-in layer"),
        ("images", (*BLOCK, 2, "slope"), 1, "wrong argument"),
        ("images", BLOCK, [{"layer": "ReLU"}] * 10_000, "more than 10,000 layers"),
        ("images", ("targets", "dtype"), "|S400000000", "under 100,000 characters"),
        ("images", ("targets", "dtype"), "(100000000,)f8", "labels are numbers or texts"),
        ("images", ("targets", "labels"), ["a", "a"], "a label twice"),
        ("images", ("targets", "labels"), [*"abc"], r"shape \(2,\), and its targets \(3,\)"),
        ("images", ("inputs", "shape"), [10**5, 10**5, 1], "1 to 268,435,456 values"),
        ("rows", ("inputs", "scaling", "means"), [0], "neither for its columns nor for its channels"),
        ("rows", ("inputs", "scaling", "deviations"), [1], "a mean and a positive deviation for each"),
        ("table", ("inputs", "columns", 0, "scale", "edges", 0), 9, "rising edges"),
        (
            "table",
            ("inputs", "columns", 0, "scale", "mean"),
            "0",
            r"columns\[0\].scale.mean is '0', which is no finite",
        ),
        ("table", ("inputs", "columns", -1, "categories"), ["a"], "must be in_features"),
        ("table", ("history",), ..., "it has no 'history'"),
    ],
)
def test_a_false_claim_is_refused_before_it_takes_memory(models, tmp_path, name, place, value, message):
    arrays, fields, _ = models[name]
    path = forge(tmp_path / "model", arrays, changed(fields, place, value))
    tracemalloc.start()
    try:
        with pytest.raises(fd.CheckpointError, match=f"is not a valid model: .*{message}"):
            fd.load_model(path)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()


@needs_rlimits
def test_the_largest_example_takes_no_memory_to_check(models, tmp_path):
    arrays, fields, _ = models["images"]
    inputs = fields["inputs"] | dict.fromkeys(["shape", "stored_shape"], (2**14, 2**14, 1))
    with room_for(1 << 28):
        model = fd.load_model(forge(tmp_path / "model", arrays, changed(fields, ["inputs"], inputs)))
    assert "(16384, 16384, 1)" in repr(model)


@pytest.mark.parametrize("depth", [99, 100, 2000, 20_000])
def test_layers_nest_up_to_a_hundred_deep(models, tmp_path, capsys, depth):
    path = forge(
        tmp_path / "model", {}, changed(models["rows"][1], ["loss"], None) | {"network": nested(depth)}
    )
    np.save(tmp_path / "x.npy", ROWS)
    assert run_here("predict", path, tmp_path / "x.npy", "--out", tmp_path / "y.npy") == (depth >= 100)
    lines = capsys.readouterr().err.splitlines()
    assert ["is not a valid model" in line for line in lines] == [True] * (depth >= 100)


def places_in(node, above=()):
    for key in node if isinstance(node, dict) else range(min(len(node), 6)) if isinstance(node, list) else ():
        yield (*above, key)
        yield from places_in(node[key], (*above, key)) if above != ("history",) else ()


WORDS = "Dense Conv1D Residual Flatten valid table array values classes float64 float16 hour %d%d |O <U0 <f2"
SCALARS = [
    None,
    True,
    -1,
    0,
    1,
    3,
    0.5,
    1e-320,
    1e300,
    np.nan,
    10**5,
    10**9,
    10**400,
    "",
    "\x1b",
    *WORDS.split(),
]
VALUES = st.just(...) | st.recursive(
    st.sampled_from(SCALARS),
    lambda part: st.lists(part, max_size=3) | st.fixed_dictionaries({"layer": part}),
    max_leaves=3,
)


@pytest.fixture
def capped():
    with room_for(2 << 30), warnings.catch_warnings(action="ignore"):
        yield


def load_and_use(model, folder, place, value):
    arrays, fields, x = model
    try:
        loaded = fd.load_model(forge(folder / "model", arrays, changed(fields, place, value)))
        assert len(loaded.predict(x)) == len(x["x"] if isinstance(x, dict) else x)
        return loaded
    except (fd.CheckpointError, DataError) as error:
        assert str(error).isprintable() and len(str(error)) < 1000


@needs_rlimits
@settings(max_examples=200)
@given(st.data())
def test_any_change_to_a_field_gives_a_model_or_a_message(models, capped, tmp_path, data):
    model = models[data.draw(st.sampled_from(list(models)))]
    load_and_use(model, tmp_path, data.draw(st.sampled_from(list(places_in(model[1])))), data.draw(VALUES))


@needs_rlimits
@pytest.mark.slow
@pytest.mark.parametrize("name", ["images", "rows", "table", "format 1", "format 3"])
def test_so_does_each_odd_value_in_each_place_and_the_model_exports(models, capped, tmp_path, name):
    pytest.importorskip("onnx")
    for place, value in itertools.product(places_in(models[name][1]), [..., [], [1], {}, *SCALARS]):
        if loaded := load_and_use(models[name], tmp_path, place, value):
            loaded.export_onnx(tmp_path / "model.onnx")
