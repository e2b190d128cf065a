"""Parquet, Arrow, workbooks and the rarer kinds of text file, with the limits of each."""

import csv
import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastdist._data.errors import DataError
from fastdist._data.readers.delimited import LONGEST_CELL
from tests.data.tables import BASE, NOISE, ROWS, cells_of, kinds, line, load, model_of, numbers, repeated

pa, parquet, pandas = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet", "pandas"))
pytestmark = [pytest.mark.usefixtures("as_flags"), pytest.mark.filterwarnings("error::UserWarning")]


def holders(table, folder):
    """An Arrow table in each form that a user may have it."""
    parquet.write_table(table, folder / "a.parquet")
    return table, table.to_pandas(), table.to_pandas(types_mapper=pandas.ArrowDtype), folder / "a.parquet"


def test_a_null_in_an_arrow_dictionary_is_missing(tmp_path):
    cells = pa.array(repeated("a", "b", None)).dictionary_encode()
    for source in holders(pa.table({"x": NOISE, "y": cells, "c": cells[::-1]}), tmp_path):
        data = load(source)
        assert (data.targets.texts(), kinds(data)["c"]) == (["a", "b"], ["", "a", "b"])
        assert len(data.train) + len(data.test) == ROWS - 33


def test_a_duration_is_the_same_in_any_unit(tmp_path):
    waits = [None, *(datetime.timedelta(seconds=round(90 + 20 * x, 1)) for x in NOISE[1:])]
    model = model_of(pa.table({"wait": pa.array(waits, pa.duration("ms")), "y": BASE["y"]}))
    expected = model.predict_proba({"wait": [wait and wait.total_seconds() for wait in waits]})
    assert np.ptp(expected[:, 0]) > 0.01
    for source in (
        *holders(pa.table({"wait": pa.array(waits, pa.duration("ns"))}), tmp_path),
        {"wait": waits},
    ):
        assert_allclose(model.predict_proba(source), expected, 1e-6)
    with pytest.raises(DataError, match="holds durations, but training had numbers"):
        model_of({"wait": NOISE, "y": BASE["y"]}).predict({"wait": waits})


def test_a_folder_of_parquet_parts(tmp_path):
    table = pa.table(BASE)
    for folder in ("parts", "splits"):
        (tmp_path / folder).mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    for part, split in enumerate(["train", "test"]):
        parquet.write_table(table.slice(50 * part, 50), tmp_path / f"parts/part-{part}.parquet")
        parquet.write_table(table, tmp_path / f"splits/{split}-0000.parquet")
    assert load(tmp_path / "parts").fingerprint == load(BASE).fingerprint
    parquet.write_to_dataset(table, tmp_path / "hive.parquet", partition_cols=["y"])
    found = cells_of(tmp_path / "hive.parquet")
    assert sorted(zip(map(float, found["x"]), found["y"], strict=True)) == sorted(
        zip(*BASE.values(), strict=True)
    )
    with pytest.raises(DataError, match="parts of several splits.* --test-data"):
        load(tmp_path / "splits")
    parquet.write_table(table.select(["y"]), tmp_path / "parts/part-2.parquet")
    with pytest.raises(DataError, match="part-2.parquet has other columns"):
        load(tmp_path / "parts")


@pytest.fixture
def book():
    openpyxl, _ = map(pytest.importorskip, ("openpyxl", "python_calamine"))
    book = openpyxl.Workbook()
    for row in (
        [],
        [None, "region", *BASE],
        *([None, "north", *row] for row in zip(*BASE.values(), strict=True)),
    ):
        book.active.append(row)
    return book


@pytest.mark.filterwarnings("error::DeprecationWarning:fastdist")  # no reliance on a changing default
def test_a_sheets_errors_and_merged_cells_are_as_it_shows_them(book, tmp_path):
    sheet = book.active
    sheet["B4"], sheet["C5"] = "south", "#N/A"
    sheet.merge_cells("B4:B6")
    book.save(path := tmp_path / "a.xlsx")
    assert cells_of(path)["region"][:5] == ["north", "south", "south", "south", "north"]
    assert "x (1 missing)" in line(load(path), "Numbers")
    sheet["C6"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(DataError, match="row 4 has '#DIV/0!'.* --missing '#DIV/0!'"):
        load(path)


def test_the_first_visible_table_of_a_workbook_is_read(book, tmp_path):
    from openpyxl.chart import BarChart

    hidden = book.create_sheet("Lookup", 0)
    hidden.append(["code"])
    hidden.append([7])
    hidden.sheet_state = "hidden"
    book.create_sheet("Cover", 0).append(["Sales"])
    book.create_sheet("Blank", 0)
    book.create_chartsheet("Chart", 0).add_chart(BarChart())
    book.save(path := tmp_path / "a.xlsx")
    assert_allclose(numbers(load(path), "x"), NOISE, atol=1e-12)
    assert cells_of(path, sheet="Lookup") == {"code": ["7"]}
    with pytest.raises(
        DataError, match="no sheet 'Other' for --sheet. Its sheets are 'Blank', 'Cover', 'Lookup'"
    ):
        load(path, sheet="Other")


@pytest.mark.parametrize(
    "form", ["{},{},{}", "{}, {}, {}", "{} {} {}", "  {:<7} {:>4}   {} ", '{:<7} {}\t"{}"']
)
def test_a_data_file_with_commas_or_spaces(write, form):
    rows = list(zip(NOISE, repeated(1, 20), BASE["y"], strict=True))
    path = write("".join(form.format(*row) + "\n" for row in rows) + "\n", "cars.data")
    assert list(zip(*cells_of(path, header=False).values(), strict=True)) == [
        tuple(map(str, r)) for r in rows
    ]
    assert f"separated by {'commas' if ',' in form else 'spaces'}" in line(
        load(path, "3", header=False), "Read"
    )


def test_the_separator_can_be_named(write):
    path = write("a;b,c\n1;2,3\n")
    assert [list(cells_of(path, separator=name)) for name in ("comma", ";")] == [["a;b", "c"], ["a", "b,c"]]


def test_a_backslash_beyond_the_first_lines_is_named_with_its_flag(write):
    path = write("a,b\n" + "1,2\n" * 2000 + '"12\\" wide",3\n')
    with pytest.raises(DataError, match="line 2002 .* --quoting backslash"):
        cells_of(path)
    assert cells_of(path, quoting="backslash")["a"][-1] == '12" wide'


@pytest.mark.parametrize("row", [0, 1500])
def test_a_long_cell_is_read_and_one_beyond_the_limit_is_too_long(write, row):
    cells, limit = ["short"] * 2000, csv.field_size_limit()
    cells[row] = "word, " * 40_000 + "end"
    assert cells_of(write({"a": cells, "b": range(2000)}))["a"] == cells
    cells[row] = "x" * (LONGEST_CELL + 1)
    with pytest.raises(DataError, match=f"line {row + 2} .* too long: the most is 1,000,000 characters"):
        cells_of(write({"a": cells, "b": range(2000)}))
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("name", ["a[1]", "a*", "a\\b", "a?"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_path_is_no_pattern(write, name, suffix):
    write({"a": [0]}, "a1" + suffix)
    assert cells_of(write({"a": [7]}, name + suffix)) == {"a": ["7"]}


def test_a_header_of_a_million_commas_is_refused(write):
    with pytest.raises(DataError, match="1,000,001 columns, and the most is 100,000"):
        load(write("," * 10**6 + "\n"))


def test_a_nul_in_a_cell_shifts_no_other(write):
    assert cells_of(write("a,b\nx\0\0,1\ny,2\n")) == {"a": ["x", "y"], "b": ["1", "2"]}


def test_a_model_takes_the_options_that_its_questions_name(write):
    model = model_of({"1": NOISE, "y": BASE["y"]})
    path = write("1,234\n".encode("utf-16"))
    found = model.predict_proba(path, encoding="utf-16", header=False, separator="tab", decimal=",")
    assert_allclose(found, model.predict_proba({"1": [1.234]}))
    with pytest.raises(TypeError, match="target is no option for a table's file"):
        model.predict(path, target="y")
