"""A column with one sensible reading gets it. One with two is an error that names the flag for each."""

import csv
import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from fastdist import nn
from fastdist._data.errors import DataError
from fastdist._data.targets import Classes, Values
from tests.cli.commands import arguments_for, metrics_in, run_here, run_on
from tests.data.tables import BASE, NOISE, ROWS, kinds, line, load, model_of, numbers, repeated
from tests.support.launch import launch

pytestmark = [pytest.mark.usefixtures("as_flags"), pytest.mark.filterwarnings("error::UserWarning")]

AMOUNTS = (np.random.default_rng(2).permutation(ROWS) * 37.5 + 100).tolist()


def targets_of(data):
    """In the rows' order and the file's units."""
    rows = np.concatenate([data.train.examples.rows, data.test.examples.rows])
    return data.targets.decode(np.concatenate([data.train.targets, data.test.targets]))[rows.argsort()]


def with_cells(cells, changes):
    return [changes.get(row, cell) for row, cell in enumerate(cells)]


@pytest.mark.parametrize(
    "form", ["{} kg", "{}%", "€{:,.2f}", "US$ {}", "{}m²", "{} km/h", "{}°C", "{} sq ft"]
)
def test_numbers_with_a_unit_are_numbers(write, form):
    cells = [form.format(amount) for amount in AMOUNTS]
    assert_allclose(numbers(load(write({"a": cells, **BASE})), "a"), AMOUNTS)
    assert_allclose(targets_of(load(write({"x": NOISE, "y": cells}))), AMOUNTS)


def test_units_with_signs_decimal_commas_and_plurals(write):
    table = {
        "a": [
            f"{'-' * (row % 2)}{amount:_.2f} €".replace(".", ",").replace("_", ".")
            for row, amount in enumerate(AMOUNTS)
        ],
        "b": [f"{row % 20} year{'s' * (row % 20 != 1)}" for row in range(ROWS)],
        "c": [f"-${amount}" if row else "0" for row, amount in enumerate(AMOUNTS)],
    }
    data = load(write(table | BASE, delimiter=";"))
    assert_allclose(numbers(data, "a"), AMOUNTS * (-1) ** np.arange(ROWS))
    assert_allclose(numbers(data, "b"), np.arange(ROWS) % 20, atol=1e-9)
    assert_allclose(numbers(data, "c"), [0, *np.negative(AMOUNTS[1:])], atol=1e-9)


def test_dollars_have_thousands_and_debts_in_brackets(write):
    cells = [f"(${n:,})" if n % 3 else f"${n:,}" for n in range(1000, 1000 + 7 * ROWS, 7)]
    expected = [-n if n % 3 else n for n in range(1000, 1000 + 7 * ROWS, 7)]
    assert_allclose(numbers(load(write({"a": cells, "y": BASE["y"]})), "a"), expected)


def test_mixed_units_are_a_question(write):
    kilos = [f"{amount} kg" for amount in AMOUNTS]
    for table in (
        {"a": with_cells(kilos, {6: "3 lb"}), **BASE},
        {"x": NOISE, "y": with_cells(kilos, {6: "3 lb"})},
    ):
        with pytest.raises(DataError, match="mixes units: it has '.* kg', but row 7 has '3 lb'.* pass --"):
            load(write(table))
    path = write({"a": with_cells(kilos, {6: "3"}), **BASE})
    with pytest.raises(DataError, match="row 7 has '3', without a unit. Pass --numbers 'a' if"):
        load(path)
    assert_allclose(numbers(load(path, numbers="a"), "a"), with_cells(AMOUNTS, {6: 3}))


@pytest.mark.parametrize(
    "cells",
    [
        ["4G", "5G"],
        ["1st", "2nd", "3rd"],
        [f"{n}{seat}" for n in range(1, 15) for seat in "AB"],
        [f"{n} {street}" for n in range(1, 15) for street in ("Main", "Oak")],
        ["2", "3", "5more"],
    ],
)
def test_labels_that_hold_a_number_are_categories(write, cells):
    assert kinds(load(write({"a": repeated(*cells), **BASE})))["a"] == sorted(cells)


def test_later_files_are_read_in_trainings_unit(write):
    model = model_of(write({"a": [f"{a} kg" for a in AMOUNTS], "y": np.add(AMOUNTS, NOISE) > 2000}))
    assert_allclose(model.predict_proba({"a": ["150 KG", "3000kg"]}), model.predict_proba({"a": [150, 3000]}))
    with pytest.raises(DataError, match="holds numbers in 'kg', but row 1 has '150 lb'"):
        model.predict({"a": ["150 lb"]})


@pytest.mark.parametrize("step", [6, 2, -3])
def test_a_word_among_numbers_is_a_question(write, step):
    is_word = (np.arange(ROWS) % abs(step) == 0) == (step > 0)
    cells = np.where(is_word, "tbc", AMOUNTS)
    for name, table in {"a": {"a": cells, **BASE}, "y": {"x": NOISE, "y": cells}}.items():
        with pytest.raises(DataError, match=rf"'{name}' .* row \d has 'tbc'.* --missing 'tbc' or --"):
            load(write(table))
    assert_allclose(targets_of(load(write(table), missing="tbc")), np.array(AMOUNTS)[~is_word])


@pytest.mark.parametrize(
    ("values", "times", "in_table", "in_array"),
    [
        (np.arange(1, 41), 15, None, Classes),
        (np.arange(1, 41), 5, Values, Classes),
        (np.arange(25) * 37 + 1001, 15, None, None),
        (np.arange(150) * 37 + 1001, 10, Values, None),
        (np.arange(300) * 170 + 21_000, 1, Values, Values),
        (np.arange(20) * 37, 1, None, None),
        (np.arange(20) * 37, 5, Classes, Classes),
    ],
    ids=["ages", "few ages", "codes", "many", "salaries", "all different", "twenty"],
)
def test_a_target_of_whole_numbers(write, tmp_path, values, times, in_table, in_array):
    random = np.random.default_rng(0)
    y = random.permutation(np.repeat(values, times))
    x = random.normal(size=len(y))
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y)
    for source, target, kind in (
        (write({"x": x, "y": y}), "y", in_table),
        (tmp_path / "a.npz", None, in_array),
    ):
        if kind:
            assert isinstance(load(source, target).targets, kind)
            continue
        with pytest.raises(DataError, match="(?=.*--task classification)(?=.*--task regression)"):
            load(source, target)
        for task, kind in {"classification": Classes, "regression": Values}.items():
            assert isinstance(load(source, target, task=task).targets, kind)


@pytest.mark.parametrize(
    ("placeholder", "rows"), [(-999, [4, 9, 50]), (-999, [4]), (9999, [4, 9]), (-200, [4, 5, 6])]
)
def test_a_placeholder_in_the_target_is_a_question(write, placeholder, rows):
    y = with_cells((np.array(AMOUNTS) / 80).round(1), dict.fromkeys(rows, placeholder))
    path = write({"x": NOISE, "y": y})
    with pytest.raises(DataError, match=f"row 5.* --missing '{placeholder}' if .* --numbers 'y' if"):
        load(path)
    assert_allclose(targets_of(load(path, missing=placeholder)), np.delete(y, rows))
    assert_allclose(targets_of(load(path, numbers="y")), y)


def test_a_negative_class_is_no_placeholder():
    assert load({"x": NOISE, "y": repeated(-10, 0, 10)}).targets.labels.tolist() == [-10, 0, 10]


@pytest.mark.parametrize("word", ["Total", ""])
def test_a_last_row_of_totals_is_left_out(write, word):
    table = {"n": [*repeated(1, 2, 3), word], "x": [*NOISE, sum(NOISE)], "y": [*AMOUNTS, sum(AMOUNTS)]}
    data = load(path := write(table))
    assert_allclose(targets_of(data), AMOUNTS)
    assert "row 101 left out as totals (or pass --no-totals)" in line(data, "Read")
    assert len(load(path, test=path).test) == ROWS
    assert_allclose(targets_of(load(path, totals=False, ignore="n")), table["y"])


def test_totals_that_do_not_look_so_can_be_named(write):
    assert_allclose(targets_of(load(write({"x": [*NOISE, 0], "y": [*AMOUNTS, 7]}), totals=True)), AMOUNTS)


def test_none_beside_numbers_is_a_question(write):
    path = write({"x": NOISE, "y": repeated("None", "1", "2")})
    with pytest.raises(DataError, match="has 'None'. Pass --missing 'None' if .* --task classification if"):
        load(path)
    assert targets_of(load(path, task="classification")).tolist() == repeated("None", "1", "2")
    assert load(path, missing="None").targets.labels.tolist() == [1, 2]
    assert load(write({"x": NOISE, "y": repeated("NA", "1", "2")})).targets.labels.tolist() == [1, 2]


def test_letter_case_makes_no_class_and_no_category(write):
    table = {
        "city": repeated("Paris", "Paris", "paris", "Rome"),
        "x": NOISE,
        "y": [*["Spam", "ham"] * 48, *["spam", "Spam."] * 2],
    }
    data = load(path := write(table))
    assert (data.targets.texts(), kinds(data)["city"]) == (["Spam", "ham"], ["Paris", "Rome"])
    assert line(data, "Letter case").endswith("y ('spam' is 'Spam'), city ('paris' is 'Paris')")
    assert load(path, categories="y").targets.texts() == ["Spam", "Spam.", "ham", "spam"]
    assert kinds(load({"gene": repeated("AA", "Aa", "aa"), **BASE}))["gene"] == ["AA", "Aa", "aa"]
    model = model_of(path)
    paris, shouted, rome = model.predict_proba({"city": ["Paris", "PARIS", "Rome"], "x": [0] * 3})[:, 0]
    assert paris == shouted != rome
    assert model.evaluate({"city": ["Rome"], "x": [0]}, ["SPAM"])["baseline_accuracy"] == 1


def test_points_that_may_be_thousands(write):
    table = {"a": repeated("820", "1.340", "12.075"), "y": BASE["y"]}
    with pytest.raises(DataError, match=r"has '1\d?\.\d{3}'.* --decimal , or --decimal \."):
        load(path := write(table, delimiter=";"))
    assert_allclose(numbers(load(path, decimal=","), "a"), repeated(820, 1340, 12075))
    for other, values in {"2,5": (820, 1340, 12075), "2.5": (820, 1.34, 12.075)}.items():
        data = load(write({**table, "b": repeated(other, "3")}, delimiter=";"))
        assert_allclose(numbers(data, "a"), repeated(*values))


def test_a_later_file_has_trainings_decimal_mark_unless_it_shows_another(write):
    cells = [f"{amount * 5:_.1f}".replace(".", ",").replace("_", ".") for amount in AMOUNTS]
    model = model_of(write({"a": cells, "y": [f"{x:.2f}".replace(".", ",") for x in NOISE]}, delimiter=";"))
    for cell, value in {"12.500": 12_500, "12500.5": 12_500.5, "1,500": 1.5}.items():
        assert model.predict(write(f"a;b\n{cell};0\n", "new.csv")) == model.predict({"a": [value]})


@pytest.mark.parametrize(
    ("row", "target"), [("{x},{n},{kind}", "no"), ("{x},{n},{kind}", "0"), ("name{n},town{n},{kind}", "no")]
)
def test_a_target_that_is_a_cell_of_the_first_line_is_a_question(write, row, target):
    path = write("".join(row.format(x=x, n=n % 7, kind=BASE["y"][n]) + "\n" for n, x in enumerate(NOISE)))
    with pytest.raises(DataError, match=f"first line .* has '{target}'.* --no-header.* --header"):
        load(path, target)
    assert targets_of(load(path, "3", header=False)).tolist() == BASE["y"]
    assert len(targets_of(load(path, target, header=True))) == ROWS - 1


def test_a_header_of_years_or_with_a_classs_name_is_no_question(write):
    years = {str(year): np.roll(NOISE, year) for year in (2020, 2021, 2022)}
    assert list(kinds(load(write(years), "2022"))) == ["2020", "2021"]
    assert load(write({"x": NOISE, "spam": repeated("spam", "ham")}), "spam").targets.texts() == [
        "ham",
        "spam",
    ]


def test_a_depth_that_rises_by_one_is_an_input_and_a_rows_number_is_none(write):
    table = {"#": range(1, ROWS + 1), "depth": range(150, 150 + ROWS), **BASE}
    assert list(kinds(load(write(table)))) == ["depth", "x"]
    path = write(table | {"y": sorted(BASE["y"])})
    with pytest.raises(DataError, match="'depth' .* from 150.* --ignore 'depth' if .* --numbers 'depth' if"):
        load(path)
    assert "depth" in kinds(load(path, numbers="depth"))


def days_in(cells, **options):
    table = {"day": cells, "y": np.arange(len(cells)) % 2}
    data = load(table, dates="day", test=table, **options)
    scale = data.inputs.columns[0].parts[0].scale
    days = data.train.examples.stored[:, 0] * scale.deviation + scale.mean
    return [str(datetime.date(1970, 1, 1) + datetime.timedelta(round(day))) for day in days]


def test_years_of_two_digits():
    cells = ["24-03-09", "23-11-28", "24-01-15"]
    with pytest.raises(DataError, match="'24-03-09'.* --date-format '%d-%m-%y' or --date-format '%y-%m-%d'"):
        days_in(cells)
    assert days_in(cells, date_format="%y-%m-%d") == ["2024-03-09", "2023-11-28", "2024-01-15"]
    births = ["07/11/52", "12/25/87", "02/14/03"]
    with pytest.raises(DataError, match="'07/11/52', whose year may be 1952 or 2052.* --first-year"):
        days_in(births)
    assert days_in(births, first_year=1926) == ["1952-07-11", "1987-12-25", "2003-02-14"]
    assert days_in(births[1:] * 2) == ["1987-12-25", "2003-02-14"] * 2
    model = model_of({"day": births * 4, "y": [0, 1] * 6}, dates="day", first_year=1926)
    assert_allclose(*model.predict_proba({"day": ["03/04/45", "1945-03-04"]}))


def test_a_table_of_only_new_categories_is_a_question(write, tmp_path, capsys):
    model = model_of({"site": repeated("north", "south"), **BASE})
    new = {"site": ["east"] * 50, "x": NOISE[:50]}
    with pytest.raises(DataError, match="'site' .* 100% of the rows, such as 'east'.* --as-is"):
        model.predict(new)
    assert len(model.predict(new, as_is=True)) == 50
    model.save(tmp_path / "model")
    words = "predict", tmp_path / "model", write(new), "--out", tmp_path / "y.csv"
    assert (run_here(*words), (tmp_path / "y.csv").exists(), run_here(*words, "--as-is")) == (1, False, 0)


@pytest.mark.slow
def test_a_small_table_with_little_noise_is_learnt_as_boosting_learns_it(write, tmp_path):
    ensemble, random = pytest.importorskip("sklearn.ensemble"), np.random.default_rng(0)
    x = random.uniform(0, 10, (700, 3)).round(2)
    y = x[:, 0] * x[:, 1] + 5 * np.sin(x[:, 2]) + 0.1 * random.normal(size=700)
    path = write({"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "y": y})
    assert (
        run_here(
            "train", "--data", path, "--target", "y", "--checkpoint-every", 999, "--out", tmp_path / "run"
        )
        == 0
    )
    rows, truth, predicted = np.loadtxt(tmp_path / "run/test_rows.csv", delimiter=",", skiprows=1).T
    is_tested = np.isin(np.arange(700) + 1, rows)
    peer = ensemble.HistGradientBoostingRegressor().fit(x[~is_tested], y[~is_tested]).predict(x[is_tested])
    assert np.std(predicted - truth) < 1.2 * np.std(peer - truth)
    assert "held_out_loss" in metrics_in(tmp_path / "run")[-1]


def test_a_small_table_gets_thirty_epochs_to_improve(write, tmp_path):
    words = "--target", "y", "--checkpoint-every", 999, "--out", tmp_path / "run"
    assert run_here("train", "--data", write(BASE), *words) == 0
    losses = [line["held_out_loss"] for line in metrics_in(tmp_path / "run")]
    assert 30 < len(losses) < 1000 and min(losses[-30:]) > min(losses[:-30]) - 1e-3


def test_a_table_gets_weight_decay_unless_the_optimizer_is_the_users(write, tmp_path):
    def weights(name, *flags):
        words = "train", "--data", write(BASE), "--target", "y", "--resume", "--out", tmp_path / name
        assert run_here(*words, "--max-steps", 2, *flags) == 0
        assert run_here(*words, "--max-steps", 4) == 0  # a resumed run keeps the one that it began with
        return metrics_in(tmp_path / name)[-1]["weights"]

    assert weights("default") == weights("named", "--optimizer", "adamw", "--weight-decay", 1)
    assert (
        weights("rate", "--learning-rate", 0.001)
        == weights("adam", "--optimizer", "adam")
        != weights("again")
    )


def test_a_table_with_a_schedule_has_a_fixed_length(write, tmp_path):
    words = "--target", "y", "--schedule", "cosine", "--checkpoint-every", 999, "--out", tmp_path / "run"
    assert run_here("train", "--data", write(BASE), *words) == 0
    assert len(metrics_in(tmp_path / "run")) == 10


@pytest.mark.parametrize("form", ["signals", None])
def test_each_channel_of_a_signal_has_its_own_scale(tmp_path, form):
    from fastdist._comm import ALONE
    from fastdist._data.data import data_of
    from fastdist._data.loading import load_dataset

    noise = np.random.default_rng(0).normal(size=(200, 32, 2))
    x = (noise * [0.001, 500] + [0, 1e5]).astype(np.float32)
    np.savez(tmp_path / "a.npz", x_train=x, y_train=np.arange(200) % 2)
    data = load_dataset(tmp_path / "a.npz", ALONE, form=form)
    scaled = data.inputs.batch(data.test.examples, slice(None)).reshape(-1, 32, 2)
    assert_allclose(scaled, noise[data.test.examples.rows], atol=0.1)
    model = fd.fit(nn.Sequential(nn.Flatten(), nn.Dense(64, 2)), data_of(data), epochs=1)
    model.export_onnx(tmp_path / "a.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "a.onnx")
    assert_allclose(session.run(["probabilities"], {"x": x})[0], model.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize("kind", ["layer", "module"])
def test_the_graph_takes_padded_cells_and_other_cases(write, tmp_path, kind):
    runtime = pytest.importorskip("onnxruntime")
    table = {"work": repeated(" Private", " Self emp", " ?", "PriVate"), "y": BASE["y"]}
    data = fd.load_data(write(table), "y")
    network = nn.Dense(3, 2, seed=0) if kind == "layer" else pytest.importorskip("torch").nn.Linear(3, 2)
    model = fd.fit(network, data, epochs=1)
    model.export_onnx(tmp_path / "a.onnx")
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    for cells in ([" Private", "Self emp   ", " ?", "PRIVATE", "PriVate", " self emp"], ["", " "]):
        found = session.run(["probabilities"], {"work": np.array(cells)})[0]
        assert_allclose(found, model.predict_proba({"work": cells}), atol=1e-6)


def test_signs_as_labels_are_written_as_they_are_in_the_format_that_is_named(write, tmp_path, capsys):
    parquet = pytest.importorskip("pyarrow.parquet")
    model_of({"x": NOISE, "y": np.where(np.array(NOISE) > 0, "+", "-")}).save(tmp_path / "model")
    words = "predict", tmp_path / "model", write("x,key\n-2,=a\n2,b\n"), "--keep", "key", "--out"
    for name, separator in {"p.csv": ",", "p.tsv": "\t"}.items():
        assert run_here(*words, tmp_path / name) == 0
        rows = csv.reader((tmp_path / name).read_text().splitlines(), delimiter=separator)
        assert list(rows) == [["key", "y"], ["'=a", "-"], ["b", "+"]]
    assert run_here(*words, tmp_path / "p.parquet") == 0
    assert parquet.read_table(tmp_path / "p.parquet").to_pydict() == {"key": ["=a", "b"], "y": ["-", "+"]}
    assert run_here(*words, tmp_path / "p.xlsx") == 2
    assert "--out ends in .xlsx" in capsys.readouterr().err


def test_a_negative_zero_gives_one_model_on_any_ranks(tmp_path):
    x = np.abs(np.random.default_rng(0).normal(size=(40, 4, 4)))
    x[:, 0, 0] = -0.0
    np.savez(tmp_path / "a.npz", x_train=x, y_train=np.arange(40) % 2)
    words = "train", "--data", tmp_path / "a.npz", "--epochs", 1, "--out"
    assert run_here(*words, tmp_path / "one") == 0
    run_on(2, [*words, tmp_path / "two"])
    assert (tmp_path / "one/model.safetensors").read_bytes() == (
        tmp_path / "two/model.safetensors"
    ).read_bytes()


def test_a_regression_trains_in_an_ascii_locale(write, tmp_path):
    path = write({"x": NOISE, "y": AMOUNTS})
    train = ["train", "--data", path, "--target", "y", "--epochs", 1, "--out", tmp_path / "run"]
    commands = arguments_for(train, ["evaluate", tmp_path / "run/model.safetensors", path])
    job = launch(None, *commands, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert job.returncode == 0 and r"R\xb2" in job.stdout, job.stderr
