"""No row is lost unsaid, labels come back as written, and every guess can be overruled."""

import csv
import datetime
import unicodedata
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdist as fd
from fastdist import nn
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.errors import DataError
from fastdist._data.readers.tables import read_table
from fastdist._data.reading import ReadOptions
from tests.cli.commands import run_here
from tests.data.files import text_of
from tests.data.tables import BASE, NOISE, ROWS, cells_of, kinds, line, load, model_of, numbers, repeated

pandas, _ = map(pytest.importorskip, ("pandas", "pyarrow"))
pytestmark = [pytest.mark.usefixtures("as_flags"), pytest.mark.filterwarnings("error::UserWarning")]

CELLS = st.text(st.sampled_from("ab1é ,;|\t\n\r\"'\\#"), max_size=5)
TABLES = st.integers(1, 4).flatmap(
    lambda width: st.lists(
        st.lists(CELLS, min_size=width, max_size=width) | st.just([""] * width), max_size=8
    )
)


@settings(max_examples=80)
@given(
    TABLES,
    st.sampled_from(",;|\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_every_row_and_cell_comes_back(tmp_path, rows, separator, end, quoting, with_pandas):
    width, path = len(rows[0]) if rows else 2, tmp_path / "table.csv"
    rows = [*rows, ["last"] * width]
    if end == "\n" and quoting == csv.QUOTE_MINIMAL:  # before Python 3.13, such a return is left unquoted
        rows = [[cell.replace("\r", "") for cell in row] for row in rows]
    header, dialect = [f"c{place}" for place in range(width)], {"lineterminator": end, "quoting": quoting}
    if with_pandas:
        pandas.DataFrame(rows, columns=header).to_csv(path, sep=separator, index=False, **dialect)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator, **dialect).writerows([header, *rows])
    try:
        found = cells_of(path)
    except DataError as error:  # a cell's lines may happen to look like rows
        assert "--quoting double if they are one" in str(error)
        found = cells_of(path, quoting="double")
    assert found == {name: [row[p].strip(" \t") for row in rows] for p, name in enumerate(header)}


def test_apostrophes_are_no_quotes(write):
    towns = ["Ayr"] * 2000
    towns[300], towns[1700] = "'s-Hertogenbosch", "Forli'"
    assert cells_of(write({"town": towns, "y": [0, 1] * 1000}))["town"] == towns


def test_a_stray_quote_between_tabs_loses_no_row_unsaid(write):
    rows = [f"{row % 7}\tsize {row % 3}\t{row % 2}" for row in range(40)]
    rows[10] = '3\t"big\t0'
    assert cells_of(write("\n".join(["x\tsize\ty", *rows]), "a.tsv"))["size"][9:12] == [
        "size 0",
        '"big',
        "size 2",
    ]
    rows[20] = '6\t12"\t0'
    path = write("\n".join(["x\tsize\ty", *rows]), "a.tsv")
    with pytest.raises(DataError, match="lines 12 to 22 of .* --quoting none if .* --quoting double if"):
        load(path)
    assert cells_of(path, quoting="none")["size"][10::10] == ['"big', '12"', "size 0"]
    assert len(cells_of(path, quoting="double")["size"]) == 30


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a,b\n"12\\" wide",1\n', {"a": ['12" wide'], "b": ["1"]}),
        ("'a','b'\n'x, y','1'\n", {"a": ["x, y"], "b": ["1"]}),
        ('"a\nA",b\r\n1,2\r\n', {"a\nA": ["1"], "b": ["2"]}),
        ('Survey\n\na,b\n1,"2"\n', {"a": ["1"], "b": ["2"]}),
        ("sep=;\na;b;c\n1;2;3\n", {"a": ["1"], "b": ["2"], "c": ["3"]}),
        ("a,b\n1,2\r\n   \n3,4\r5,6\n", {"a": ["1", "3", "5"], "b": ["2", "4", "6"]}),
        ("a\n1\n\n3\n\n", {"a": ["1", "", "3"]}),
        ("a\n2,6\n3,1\n", {"a": ["2,6", "3,1"]}),
    ],
    ids=[
        "backslash",
        "apostrophes",
        "two-line header",
        "title",
        "sep",
        "spaces and mixed ends",
        "one column",
        "one column with commas",
    ],
)
def test_other_layouts(write, content, expected):
    assert cells_of(write(content)) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1", "has 1 cell, but the table's first line has 3"),
        ("1,2,3,4", "has 4 cells"),
        ('1,"2,3', "has a quote"),
    ],
)
@pytest.mark.parametrize("place", [1, 400, 500])
def test_a_broken_row_is_named_by_its_line(write, row, message, place):
    lines = ["a,b,y", *(f"{n},{n % 5},{n % 2}" for n in range(500))]
    lines[place] = row
    with pytest.raises(DataError, match=f"line {place + 1} of .*table.csv {message}"):
        load(write("\n".join(lines) + "\n"))


def test_lines_count_the_empty_ones_and_those_within_cells(write):
    with pytest.raises(DataError, match="line 6 of"):
        load(write('a,y\n\n"two\nlines",1\n2,0\n3\n4,1\n'))


def test_predict_answers_every_row_but_empty_ones_at_a_csvs_end(write):
    x = np.array(NOISE)
    model = model_of({"a": x, "b": repeated(1, 2), "y": x > 0})
    rows = {"a": [-3, None, 3, -3], "b": [1, None, 2, 1]}
    expected = model.predict(rows).tolist()
    assert [expected[0], *expected[2:]] == [False, True, False]
    for path in (write("a,b\n-3,1\n,\n3,2\n-3,1\n,\n\n"), write(rows, "new.parquet")):
        assert model.predict(path).tolist() == expected
    assert len(model.predict(write({"a": [1, None], "b": [1, None]}, "new.parquet"))) == 2


def test_the_log_counts_the_rows(write):
    data = load(write("A title\n" + text_of(BASE) + "1,\n2,no\n,\n,\n"))
    assert line(data, "Read").split("; ")[1:] == [
        "1 row without a target left out",
        "separated by commas (or pass --separator)",
        "1 line above the header skipped",
        "2 empty rows at the end left out",
    ]
    assert line(data, "Read").startswith("Read 102 rows of ")


@pytest.mark.parametrize("name", ["rowid", "RowID"])
@pytest.mark.parametrize("file", ["table.csv", "table.parquet"])
def test_a_column_named_rowid_is_as_any_other(write, name, file):
    table = {name: [None, *repeated(5, 7, 9)[1:]], "x": [None, *NOISE[1:]], "y": [None, *BASE["y"][1:]]}
    data = load(write(table, file))
    assert sorted([*data.train.examples.rows, *data.test.examples.rows]) == list(range(1, ROWS))
    np.testing.assert_allclose(numbers(data, name)[1:], table[name][1:])


@pytest.mark.parametrize(
    ("name", "file"), [("__index_level_0__", "a.parquet"), ("", "a.csv"), ("Unnamed: 0", "a.csv")]
)
def test_pandas_index_is_left_out(write, name, file):
    index = np.random.default_rng(0).integers(ROWS, size=ROWS)  # as after sampling, with repeats
    data = load(write({name: index, "x": NOISE, "y": index < 50}, file))
    assert kinds(data) == {"x": "numbers"} and line(data, "Left out").endswith("(an index)")


def test_text_that_starts_with_a_digit_is_text(write):
    table = {
        "home": [*repeated("1Bed", "Loft", "3Bed")[:-2], "2.5Bed", "2.5Bed"],
        "status": repeated("1. Never", "2. Married"),
        "key": [f"{900 + row}-FF{chr(65 + row % 26)}{chr(65 + row // 26)}GC" for row in range(ROWS)],
        "code": repeated("1_1", "1_2", "2_1"),
        "y": ["<=50K", ">50K"] * (ROWS // 2),
    }
    data = load(write(table))
    assert kinds(data) == {name: sorted(set(table[name])) for name in ("home", "status", "code")}
    assert line(data, "Left out").endswith("key (identifiers)")
    assert data.targets.texts() == ["<=50K", ">50K"]


@pytest.mark.parametrize(
    ("texts", "separator", "decimal", "values"),
    [
        (["2,6", "-0,5", "3"], ";", None, [2.6, -0.5, 3]),
        (["2,6", "1,234"], ",", None, [2.6, 1.234]),
        (["1.234,5", "12"], ";", None, [1234.5, 12]),
        (["１２．５", "3"], ",", None, [12.5, 3]),
        (["1 234,5", "−2"], ";", None, [1234.5, -2]),
        (["0,234", "1,234"], ";", None, [0.234, 1.234]),
        (["1,234.5", "1,234"], ",", None, [1234.5, 1234]),
        (["1,234,567", "1,234"], ",", None, [1234567, 1234]),
        (["1.234", "5.678"], ";", None, [1.234, 5.678]),
        (["1,234", "5,678"], ";", ",", [1.234, 5.678]),
        (["1,234", "5,678"], ";", ".", [1234, 5678]),
        (["1.234", "5.678"], ";", ",", [1234, 5678]),
    ],
)
def test_decimal_marks(write, texts, separator, decimal, values):
    path = write({"a": repeated(*texts), "y": BASE["y"]}, delimiter=separator)
    np.testing.assert_allclose(numbers(load(path, decimal=decimal), "a"), repeated(*values))


def test_only_a_comma_that_nothing_explains_is_ambiguous(write):
    table = {"a": repeated("1,234", "5,678", "12"), "y": BASE["y"]}
    with pytest.raises(DataError, match=r"'a' .* has '\d,\d{3}'.* --decimal , or --decimal \."):
        load(write(table, delimiter=";"))
    data = load(write({**table, "b": repeated("2,6", "3")}, delimiter=";"))
    np.testing.assert_allclose(numbers(data, "a"), repeated(1.234, 5.678, 12))
    assert line(data, "Decimal") == "Decimal commas (or pass --decimal .): a, b"


@pytest.mark.parametrize("cell", ["1e5", "+.5", "5.", " 7 ", "1_1", "0x1F", "1d", "--1", "None", "nan", "1e"])
def test_a_cell_is_the_same_number_early_and_late_in_a_file(write, cell):
    """The first rows choose between two ways of reading a column."""
    found = []
    for cells in (["1"] * 200 + [cell], ["one"] * 200 + [cell]):
        table = read_table(write({"a": cells, "b": cells}), "", ReadOptions())
        read = NumberParser(table, ()).numbers(table.columns[0])
        found.append((read.values[-1], read.strays()[-1:].any()))
    np.testing.assert_equal(*found)


def test_a_first_line_of_numbers(write):
    path = write("5.1,3.5,a\n" + "".join(f"{x},{x * x},{'ab'[row % 2]}\n" for row, x in enumerate(NOISE)))
    with pytest.raises(DataError, match="has 'a', which looks like the cells below.* --no-header"):
        load(path, "a")
    data = load(path, 3, header=False)
    np.testing.assert_allclose(numbers(data, "1"), [5.1, *NOISE], atol=1e-12)
    assert kinds(load(write({"0": NOISE, "1": NOISE[::-1], "y": BASE["y"]}))).keys() == {"0", "1"}


def test_headers_that_are_alike(write, tmp_path):
    body = "".join(f"{x},{x * x},{row % 2}\n" for row, x in enumerate(NOISE))
    with pytest.raises(DataError, match="several columns 'churn'.* --ignore 'churn_1'"):
        load(write("churn,x,churn\n" + body), "churn")
    assert list(kinds(load(write("a,a,y\n" + body)))) == ["a", "a_1"]
    data = load(path := write("T,t,y\n" + body))
    assert list(kinds(data)) == ["T", "t"]
    np.testing.assert_allclose(numbers(data, "t"), np.square(NOISE), atol=1e-12)
    assert (
        read_table(path, "", ReadOptions()).column("t_1", "").name == "t"
    )  # as a model of format 2 knows it
    with pytest.raises(DataError, match="two columns 'é', whose accents"):
        load(write(f"é,{unicodedata.normalize('NFD', 'é')},y\n" + body))


def test_na_is_a_class_where_there_are_real_nulls_and_otherwise_a_question(write):
    table = {"x": NOISE, "y": repeated("NA", "EU", "AS")}
    for source in (write(table, "a.parquet"), table):
        data = load(source)
        assert (data.targets.texts(), len(data.train) + len(data.test)) == (["AS", "EU", "NA"], ROWS)
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC):
        with pytest.raises(DataError, match="'NA' in 34 rows.* --missing 'NA' if .* --missing '' if"):
            load(write(table, quoting=quoting))
    assert load(write(table), missing="").targets.texts() == ["AS", "EU", "NA"]
    assert load(write(table), missing="NA").targets.texts() == ["AS", "EU"]


def test_na_among_the_inputs(write):
    table = {"zone": repeated("NA", "EU", "AS", None), "size": repeated("1", "2", "NA"), **BASE}
    assert kinds(load(write(table, "a.parquet"))) == {
        "size": "numbers",
        "x": "numbers",
        "zone": ["", "AS", "EU", "NA"],
    }
    data = load(write(table))
    assert kinds(data)["zone"] == ["", "AS", "EU"]
    assert line(data, "Missing") == "Missing among text (or name others in --missing): 'NA'"
    assert kinds(load(write(table), missing="EU"))["zone"] == ["", "AS", "NA"]


@pytest.mark.parametrize(
    ("labels", "file", "expected"),
    [
        (["01", "02"], "a.csv", ["01", "02"]),
        (["4.1", "4.10"], "a.parquet", ["4.1", "4.10"]),
        (["1_1", "1_2"], "a.csv", ["1_1", "1_2"]),
        (["False", "True"], "a.csv", ["False", "True"]),
        (["1", "2"], "a.csv", [1, 2]),
        (["1.0", "2.0"], "a.csv", [1.0, 2.0]),
        ([False, True], "a.parquet", [False, True]),
    ],
)
def test_labels_come_back_as_written(write, tmp_path, labels, file, expected):
    path = write({"x": NOISE, "y": [labels[x > 0] for x in NOISE]}, file)
    model = model_of(path)
    assert repr(model.predict({"x": [-3, 3]}).tolist()) == repr(expected)
    assert model.evaluate({"x": [-3, 3]}, expected)["accuracy"] == 1
    model.save(tmp_path / "model")
    assert (
        run_here("predict", tmp_path / "model", write("x\n-3\n3\n", "new.csv"), "--out", tmp_path / "y.csv")
        == 0
    )
    assert (tmp_path / "y.csv").read_text().split() == ["y", *map(str, labels)]
    warnings.filterwarnings("default", ".*is the data that the model was trained on")
    assert run_here("evaluate", tmp_path / "model", path) == 0


def test_other_spellings_at_prediction_are_understood_or_reported(write):
    paid, way = repeated(True, False), ["road", "rail", "sea", "air"] * 25
    y = np.array(paid) | (np.array(NOISE) > 1)
    model = model_of(write({"paid": paid, "way": way, "x": NOISE, "y": y}))
    rows = {"paid": [True, False], "way": ["road", "rail"], "x": [0, 0]}
    assert (
        model.predict({**rows, "paid": [1, 0]}).tolist() == model.predict(rows).tolist() == ["True", "False"]
    )
    with pytest.warns(UserWarning, match="'way' .* in 50% of the rows, such as 'path'") as caught:
        model.predict({**rows, "way": ["path", "rail"]})
    assert len(caught) == 1


def test_each_guess_names_the_flag_that_overrules_it(write):
    table = {
        "year": range(1900, 2000),
        "zip": repeated("01234", "98125", "7"),
        "t": repeated(-200, 1, 2, -200, 3, 4),
        **BASE,
    }
    data = load(path := write(table))
    assert line(data, "Left out").startswith("Left out (unless named in --numbers")
    assert line(data, "Left out").endswith("year (a year for each row)")
    assert line(data, "Numbers") == "Numbers (or name them in --categories): zip, t, x"
    assert line(data, "-200 is").endswith("pass --missing '-200'): t")
    data = load(path, numbers="year", categories=["zip"], missing=-200)
    assert kinds(data) == {"year": "numbers", "t": "numbers", "x": "numbers", "zip": ["01234", "7", "98125"]}
    assert "t (34 missing)" in line(data, "Numbers")
    with pytest.raises(DataError, match="--categories and --numbers both name 'zip'"):
        load(path, numbers="zip", categories="zip")


def test_a_model_remembers_what_is_missing_and_knows_codes_that_pandas_has_read(write):
    model = model_of(
        write({"zip": repeated("01234", "7"), "t": repeated(-200, 1, 2), **BASE}),
        categories="zip",
        missing="-200",
    )
    np.testing.assert_array_equal(
        model.predict_proba({"zip": [1234.0], "t": [-200.0], "x": [0]}),
        model.predict_proba({"zip": ["01234"], "t": [None], "x": [0]}),
    )


def test_compact_dates_are_dates(write):
    data = load(write({"day": repeated(*(f"201410{day}T000000" for day in range(10, 30))), **BASE}))
    assert line(data, "Left out").endswith("day (dates or times)")


@pytest.mark.parametrize("last_bit", [np.nextafter(0.19, 1), float(np.float32(0.19))])
def test_rounding_is_no_variation(last_bit, tmp_path):
    rate, seconds = repeated(0.19, last_bit), repeated(1.7e9, 1.7e9 + 1)
    data = load({"rate": rate, "seconds": seconds, **BASE})
    assert list(kinds(data)) == ["seconds", "x"] and line(data, "Left out").endswith("rate (one value)")
    np.savez(tmp_path / "a.npz", x_train=np.transpose([rate, NOISE]), y_train=BASE["y"])
    data = load(tmp_path / "a.npz", None)
    given = data.inputs.examples(np.float32([[0.19, 0]]), "x")
    assert abs(data.inputs.batch(given, slice(1))[0, 0]) < 1e-6


def test_every_class_is_trained_on(write, tmp_path):
    table = {"x": NOISE * 2, "y": [f"kind {row // 2}" for row in range(200)]}
    np.savez(tmp_path / "a.npz", x_train=table["x"], y_train=table["y"])
    for data in (load(write(table)), load(tmp_path / "a.npz", None)):
        assert len(set(data.train.targets)) == 100 and len(data.test) > 30
        assert sorted([*data.train.examples.rows, *data.test.examples.rows]) == list(range(200))


@pytest.mark.parametrize(
    ("y", "twin"),
    [
        (BASE["y"], ["stays", "leaves"] * 50),
        (BASE["y"], [0, 1] * 50),
        (BASE["y"], ["", "price", "", "moved"] * 25),
        (np.exp(NOISE[::-1]), NOISE[::-1]),
    ],
    ids=["words", "numbers", "a reason", "a logarithm"],
)
def test_the_target_in_other_words_gets_a_warning(y, twin):
    with pytest.warns(UserWarning, match="'twin' alone gives the target.* --ignore 'twin'"):
        load({"twin": twin, "x": NOISE, "y": y})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac-roman"])
def test_an_encoding_is_the_users_to_name(write, encoding):
    path = write(text_of({"île": repeated("Rêve", "€"), **BASE}).encode(encoding))
    with pytest.raises(DataError, match="not text in utf-8.* --encoding cp1252"):
        load(path)
    assert kinds(load(path, encoding=encoding))["île"] == ["Rêve", "€"]


def test_a_workbook_and_a_dataframe_give_what_the_csv_gives(write, tmp_path):
    openpyxl, _ = map(pytest.importorskip, ("openpyxl", "python_calamine"))
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(row) for row in range(ROWS)]
    table = {"size": repeated(1, 2.5, None), "town": repeated("Ayr", "Île", None), "day": days, **BASE}
    book = openpyxl.Workbook()
    for row in (["Sales"], [], list(table), *zip(*table.values(), strict=True)):
        book.active.append(row)
    book.create_sheet("Notes")
    book.save(tmp_path / "a.xlsx")
    clean, workbook = load(write(table)), load(tmp_path / "a.xlsx")
    assert "the sheet 'Sheet', of 2" in line(workbook, "Read")
    for data in (workbook, load(pandas.DataFrame(table)), load(pandas.DataFrame(table).convert_dtypes())):
        assert (data.fingerprint, kinds(data)) == (clean.fingerprint, kinds(clean))
        assert data.inputs.columns[0].scale == clean.inputs.columns[0].scale
    with pytest.raises(DataError, match="cannot read .*b.xlsx as a workbook"):
        load(write(table, "b.xlsx"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": np.ones((3, 2))}, "source is a ndarray"),
        ({"source": None}, "--target is for a table, which the built-in digits is not"),
        ({"encoding": "runes"}, "--encoding runes is no encoding"),
        ({"source": {**BASE, "x": np.ma.masked_less(NOISE, 0)}}, "column 'x' of source .*masked"),
        ({"groups": ["a"]}, "groups is a list"),
        ({"groups": "z"}, "no column 'z' for --groups"),
        ({"date_format": "%q"}, "is no format of strptime"),
        ({"first_year": 26}, "first_year"),
        ({"separator": ":"}, "separator is ':'"),
        ({"decimal": ";"}, "decimal is ';'"),
        ({"task": "ranking"}, "task is 'ranking'"),
        ({"ignore": [["x"]]}, "ignore is .* must be a text or a list"),
        ({"target": BASE["y"]}, "holds values"),
        ({"test": "a.npz"}, "must both be tables"),
        ({"numbers": "z"}, "no column 'z' for --numbers"),
        ({"source": {**BASE, "t": repeated("a", "b")}, "numbers": "t"}, "'t' .* row 1 has"),
    ],
)
def test_bad_arguments_of_load_data(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fd.load_data(**{"source": BASE, "target": "y"} | arguments)


def test_fit_on_loaded_data_is_the_command(write, tmp_path):
    from fastdist._cli.networks import build_network

    path = write({"town": repeated("Ayr", "Bath"), **BASE})
    assert run_here("train", "--data", path, "--target", "y", "--epochs", 2, "--out", tmp_path / "run") == 0
    data = fd.load_data(path, "y")
    fd.fit(build_network("mlp", data.example_shape, data.outputs), data, epochs=2).save(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == (tmp_path / "run/model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="validation is for"):
        fd.fit(nn.Dense(3, 2), data, validation=(NOISE, NOISE))


def test_the_default_loss_follows_the_task():
    x = np.array(NOISE)
    with warnings.catch_warnings(action="ignore"):
        data = fd.load_data({"x": x, "y": 100 + 20 * x}, "y", test={"x": [1.5], "y": [130]})
    network = nn.Dense(*data.example_shape, data.outputs, seed=0)
    model = fd.fit(network, data, optimizer=nn.SGD(network.parameters(), 0.05), epochs=100)
    assert model.predict({"x": [1.5]}) == pytest.approx(130, abs=1)
    assert model.history[-1]["ema_test_rmse"] < 1
