"""The rich encoding and dates, against their formulas and against ONNX Runtime."""

import datetime
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from fastdist import nn
from fastdist._data.data import dataset_of
from fastdist._data.errors import DataError
from tests.cli.commands import metrics_in, run_here
from tests.data.files import text_of

pytestmark = pytest.mark.usefixtures("as_flags")


def load(table, **options):
    """Every row is trained on."""
    return dataset_of(fd.load_data(table, "y", test=table, **options))


def inputs_of(data):
    return data.inputs.batch(data.train.examples, slice(None))


def mixed_table(rows=2000):
    random = np.random.default_rng(0)
    skewed = random.lognormal(size=rows).astype(np.float32).astype(float)
    start = datetime.datetime(1969, 11, 1)
    return {
        "skewed": np.where(np.arange(rows) % 10 == 0, np.nan, skewed),
        "rooms": random.integers(1, 6, rows),
        "town": [f"t{number}" for number in random.geometric(0.3, rows)],
        "seen": [str(start + datetime.timedelta(seconds=int(s))) for s in random.integers(10**7, size=rows)],
        "y": skewed + random.normal(size=rows),
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
def test_the_inputs_follow_their_formulas(dtype, tolerance):
    table = mixed_table()
    data, expected = load(table, dtype=dtype, ignore="seen"), []
    assert data.train.examples.stored.shape == (2000, 3)
    for column in data.inputs.columns[:2]:
        x, feature = np.array(table[column.name], float), column.scale
        low, median, high = np.nanquantile(x, [0.1, 0.5, 0.9])
        assert_allclose([feature.mean, feature.deviation], [median, (high - low) / 2.563], 1e-2)
        z, edges = (x - feature.mean) / feature.deviation, feature.edges
        bins = [np.interp(z, edges[k : k + 2], [0, 1]) for k in range(len(edges) - 1)]
        parts = np.transpose([z / np.sqrt(1 + z**2 / 9), *bins])
        expected += [np.nan_to_num(parts - np.nanmean(parts, axis=0))]
        expected += [np.isnan(x)[:, None]] * bool(np.isnan(x).any())
    towns, counts = np.unique(table["town"], return_counts=True)
    assert counts.min() < 5
    expected.append(np.array(table["town"])[:, None] == towns[counts >= 5])
    assert_allclose(inputs_of(data), np.hstack(expected), 0, tolerance)
    skewed, rooms = (column.scale for column in data.inputs.columns[:2])
    assert_allclose(np.array(rooms.edges) * rooms.deviation + rooms.mean, [1, 2, 3, 4, 5], 1e-6)
    shares = np.histogram((table["skewed"] - skewed.mean) / skewed.deviation, skewed.edges)[0] / 1800
    assert 17 <= len(shares) <= 35 and shares.max() < 1.1 / 17


@pytest.mark.parametrize(
    ("rows", "columns", "most"), [(500, 1, 0), (1000, 1, 10), (9000, 1, 128), (3000, 200, 10)]
)
def test_small_and_wide_tables_get_fewer_bins(rows, columns, most):
    values = np.random.default_rng(0).normal(size=(columns + 1, rows))
    data = load({"y" if place == 0 else f"x{place}": column for place, column in enumerate(values)})
    assert most / 2 <= len(data.inputs.columns[0].scale.edges) - 1 <= most


def test_no_value_overflows_the_inputs():
    x = np.concatenate([np.linspace(0, 1e-20, 997), [1e149, -1e149, 5e-324]])
    assert np.abs(inputs_of(load({"x": x, "y": np.arange(1000) % 2}))).max() < 6


def test_a_rare_category_is_no_unseen_one():
    table = mixed_table()
    data = fd.load_data(table, "y", test=table, ignore="seen")
    model = fd.fit(nn.Dense(*data.example_shape, 1), data, epochs=1)
    assert min(np.unique(table["town"], return_counts=True)[1]) == 1
    with warnings.catch_warnings(action="error"):
        model.predict(table)
    with pytest.warns(UserWarning, match="never had"):
        model.predict(table | {"town": ["new", "t1"] * 1000})


def trained_score(tmp_path, table):
    (tmp_path / "a.csv").write_text(text_of(table))
    assert (
        run_here(
            "train", "--data", tmp_path / "a.csv", "--target", "y", "--epochs", 10, "--out", tmp_path / "run"
        )
        == 0
    )
    last = metrics_in(tmp_path / "run")[-1]
    return last.get("ema_test_accuracy", last.get("ema_test_r2"))


@pytest.mark.parametrize("case", ["huge ages", "one placeholder", "log-normal", "tick box"])
def test_awkward_columns_are_learnt(tmp_path, case):
    random = np.random.default_rng(0)
    x = random.normal(size=1500 if case == "one placeholder" else 2000)
    y = x > 0
    if case == "huge ages":
        x = (45 + 12 * x).round(1)
        x[[5, 600, 1500]] = 999999
    elif case == "one placeholder":
        y, x = 3 * x, np.where(np.arange(len(x)) == 7, -9999, x)
    elif case == "log-normal":
        x = np.exp(4 * x)
    else:
        x = np.where(y, "1", "")
    assert trained_score(tmp_path, {"x": x, "noise": random.normal(size=len(x)), "y": y}) > 0.96


MOMENTS = [
    datetime.datetime(2014, 10, 13, 18, 30),
    datetime.datetime(1969, 2, 1, 6),
    datetime.datetime(2020, 3, 4),
]


@pytest.mark.parametrize(
    "write",
    [
        str,
        lambda moment: moment,
        lambda moment: f"{moment:%Y%m%dT%H%M%S}",
        lambda moment: f"{moment:%d.%m.%Y %H:%M}",
        lambda moment: f"{moment:%m/%d/%Y %I:%M %p}",
        lambda moment: f"{moment + datetime.timedelta(hours=2):%Y-%m-%dT%H:%M}+02:00",
        lambda moment: np.datetime64(moment, "ns"),
    ],
)
def test_a_date_gives_its_days_its_weekday_and_its_hour(write):
    table = {"when": [write(moment) for moment in MOMENTS], "y": [0, 1, 0]}
    data = load(table, dates="when", features="plain", dtype="float64")
    epoch, day = datetime.datetime(1970, 1, 1), datetime.timedelta(1)
    expected = np.array([[(m - epoch) / day, m.weekday(), m.hour + m.minute / 60] for m in MOMENTS])
    assert_allclose(inputs_of(data), (expected - expected.mean(axis=0)) / expected.std(axis=0), 0, 1e-12)


def test_dates_are_used_only_when_named_and_never_guessed():
    table = {"when": ["01/02/2024", "03/04/2024", "", "13/02/2024"], "x": [1, 2, 4, 3], "y": [0, 1, 0, 1]}
    assert any("--dates): when (dates or times)" in note for note in load(table).notes)
    data = fd.load_data(table, "y", test=table, dates="when")
    model = fd.fit(nn.Dense(*data.example_shape, 2), data, epochs=1)
    both = model.predict_proba({"when": ["05/06/2024", "2024-06-05", "2024-05-06"], "x": [1, 1, 1]})[:, 0]
    assert both[0] == both[1] != both[2]
    with pytest.raises(DataError, match="'01/02/2024', and none shows the order of the day"):
        load({**table, "when": ["01/02/2024", "03/04/2024"] * 2}, dates="when")
    with pytest.raises(DataError, match="'when' of source is to hold dates, but row 3 has 'soon'"):
        load({**table, "when": ["2024-01-01", "2024-01-02", "soon", ""]}, dates="when")


def exported(tmp_path, capsys, table, **options):
    """The model, a function that runs its graph, and what `export` has printed."""
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    data = fd.load_data(table, "y", **options)
    model = fd.fit(nn.Dense(*data.example_shape, data.outputs, seed=0), data, epochs=1)
    model.save(tmp_path / "model")
    capsys.readouterr()
    assert run_here("export", tmp_path / "model", "--out", tmp_path / "model.onnx") == 0
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    return model, lambda feed: session.run(None, feed)[-1], capsys.readouterr().out


@pytest.mark.parametrize("features", ["rich", "plain"])
def test_the_graph_holds_the_encoding(tmp_path, capsys, features):
    table = mixed_table()
    table["skewed"] = 47.6 + table["skewed"] / 30  # like a latitude, whose bins are few float32s wide
    table["seen"][3], table["rooms"][4] = "", -1
    model, run, said = exported(tmp_path, capsys, table, dates="seen", missing=-1, features=features)
    seconds = (np.array(table["seen"], "datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    numbers = {name: np.float32(table[name]) for name in ("skewed", "rooms")}
    assert_allclose(
        run({**numbers, "town": np.array(table["town"]), "seen": seconds}), model.predict(table), 0, 1e-4
    )
    assert "seconds since 1970: seen\n" in said and "are strings, spelled as" in said and ": town\n" in said


@pytest.mark.parametrize("features", ["rich", "plain"])
def test_seconds_within_ten_minutes_are_a_float64_input(tmp_path, capsys, features):
    table = {
        "time": 1.7e9 + np.arange(1200) * 7 % 600,
        "year": 2007 + np.arange(1200) % 3,
        "y": np.arange(1200) % 2,
    }
    model, run, said = exported(tmp_path, capsys, table, features=features)
    assert_allclose(
        run({"time": table["time"], "year": np.float32(table["year"])}), model.predict_proba(table), 0, 1e-5
    )
    assert "float64, because float32 cannot tell their values apart: time\n" in said
    with pytest.warns(UserWarning, match="float64.*: time$"):
        model.export_onnx(tmp_path / "again.onnx")


def test_so_is_an_array_of_them(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    x = np.transpose([1.7e9 + np.arange(600), np.arange(600) % 7])
    np.savez(tmp_path / "a.npz", x_train=x, y_train=np.arange(600) // 300)
    model = fd.fit(nn.Dense(2, 2), fd.load_data(tmp_path / "a.npz"), epochs=1)
    with pytest.warns(UserWarning, match="float64.*: x$"):
        model.export_onnx(tmp_path / "a.onnx")
    found = runtime.InferenceSession(tmp_path / "a.onnx").run(["probabilities"], {"x": x})[0]
    assert_allclose(found, model.predict_proba(x), 0, 1e-5)


def test_any_names_of_columns_give_a_valid_graph(tmp_path, capsys):
    names = ["label", "label_input", "/0/Reshape", "/_constant/0", "probabilities"]
    table = dict(zip(names, np.random.default_rng(0).normal(size=(5, 50)).astype(np.float32), strict=True))
    model, run, said = exported(tmp_path, capsys, {**table, "y": np.arange(50) % 2})
    renamed = {"label": "label_input_input", "probabilities": "probabilities_input"}
    assert_allclose(
        run({renamed.get(name, name): x for name, x in table.items()}), model.predict_proba(table), 0, 1e-5
    )
    assert "label_input_input for label, probabilities_input for probabilities" in said
