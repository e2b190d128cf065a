import csv
import datetime
import decimal
import gzip
import unicodedata
import uuid

import numpy as np
import pytest

from fastdist._comm import ALONE
from fastdist._data.columns.learning import MOST_CATEGORIES
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset
from fastdist._data.targets import MOST_CLASSES, Classes, Values
from tests.data.files import text_of

pytestmark = pytest.mark.usefixtures("as_flags")

ROWS = 60
RANDOM = np.random.default_rng(0)
CLEAN = {
    "length": [f"{value:.1f}" for value in RANDOM.normal(40, 5, ROWS)],
    "island": RANDOM.choice(["Biscoe", "Île Rêve", "North, East"], ROWS).tolist(),
    "mass": RANDOM.choice(np.arange(3000, 5000, 50), ROWS).astype(str).tolist(),
    "species": ["Adelie", "Gentoo"] * (ROWS // 2),
}
CLEAN["length"][7] = CLEAN["island"][9] = ""


def each_cell(change):
    return {name: [change(cell) for cell in cells] for name, cells in CLEAN.items()}


def with_cell(name, cell, row=4):
    return {**CLEAN, name: [*CLEAN[name][:row], cell, *CLEAN[name][row + 1 :]]}


@pytest.fixture
def load(tmp_path):
    def load(content, name="table.csv", **flags):
        content = text_of(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(
            tmp_path / name,
            ALONE,
            **{"target": ["species"], "dtype": "float64", "features": "plain", **flags},
        )

    return load


def assert_is_the_clean_table(data):
    """Encoded by hand, from the training rows alone."""
    used = np.sort([*data.train.examples.rows, *data.test.examples.rows])  # empty rows have no target
    training = np.searchsorted(used, data.train.examples.rows)
    assert len(set(used)) == len(used) == ROWS
    numbers = np.array([[float(cell or "nan") for cell in CLEAN[name]] for name in ("length", "mass")]).T
    numbers = (numbers - np.nanmean(numbers[training], 0)) / np.nanstd(numbers[training], 0)
    islands = np.array(CLEAN["island"])
    expected = np.hstack([np.nan_to_num(numbers), islands[:, None] == np.unique(islands[training])])
    for split in (data.train, data.test):
        rows = np.searchsorted(used, split.examples.rows)
        np.testing.assert_allclose(data.inputs.batch(split.examples, slice(None)), expected[rows], 0, 1e-12)
        assert data.targets.decode(split.targets).tolist() == np.array(CLEAN["species"])[rows].tolist()


FORMS = {
    "clean": text_of(CLEAN),
    "semicolons": text_of(CLEAN, delimiter=";"),
    "tabs": text_of(CLEAN, delimiter="\t"),
    "bars": text_of(CLEAN, delimiter="|"),
    "all quoted": text_of(CLEAN, quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + text_of(CLEAN),
    "CRLF": text_of(CLEAN, lineterminator="\r\n"),
    "no last line end": text_of(CLEAN).rstrip(),
    "empty lines": text_of(CLEAN).replace("Gentoo\n", "Gentoo\n\n"),
    "rows of empty cells": text_of(CLEAN).replace("Gentoo\n", "Gentoo\n,,,\n"),
    "NA": each_cell(lambda cell: cell or "NA"),
    "#N/A": each_cell(lambda cell: cell or "#N/A"),
    "padded cells": each_cell(lambda cell: f" {cell}\xa0 "),
    "padded headers in capitals": {f" {name.upper()} ": cells for name, cells in CLEAN.items()},
    "decomposed accents": unicodedata.normalize("NFD", text_of(CLEAN)),
    "a title": "Penguins of 2008\n" + text_of(CLEAN),
    "a title as wide as the table": "Penguins,,,\n" + text_of(CLEAN),
    "decimal commas": text_of(each_cell(lambda cell: cell.replace(".", ",")), delimiter=";"),
    "a separator at each line's end": text_of(CLEAN).replace("\n", ",\n"),
    "pandas' index": {"": list(range(ROWS)), **CLEAN},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_table(load, form):
    assert_is_the_clean_table(load(FORMS[form]))


@pytest.mark.parametrize("name", ["TABLE.CSV", "it's [1] *.csv", "table.tsv", "table.csv.gz"])
def test_the_files_name_is_only_a_name(load, tmp_path, name):
    (tmp_path / "it's 1 other.csv").write_text(text_of(CLEAN))
    content = text_of(CLEAN).encode()
    assert_is_the_clean_table(load(gzip.compress(content) if name.endswith("gz") else content, name))


def test_parquet_gives_the_clean_table(load, tmp_path):
    parquet, arrow_csv = map(pytest.importorskip, ("pyarrow.parquet", "pyarrow.csv"))
    (tmp_path / "typed.csv").write_text(text_of(CLEAN))
    parquet.write_table(arrow_csv.read_csv(tmp_path / "typed.csv"), tmp_path / "typed.parquet")
    assert_is_the_clean_table(load((tmp_path / "typed.parquet").read_bytes(), "table.parquet"))


def test_parquets_other_types_are_categories_or_are_left_out(load, tmp_path):
    pa, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    rows = [
        {
            "flag": row % 2 == 0,
            "price": decimal.Decimal(row % 7),
            "day": datetime.date(2020, 1, 1) + datetime.timedelta(row),
            "pair": [row, row],
            "record": {"a": row},
            "token": uuid.UUID(int=row).bytes,
            "species": row % 3,
        }
        for row in range(60)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "typed.parquet")
    content = (tmp_path / "typed.parquet").read_bytes()
    data = load(content, "table.parquet")
    features = [(column.name, getattr(column, "categories", None)) for column in data.inputs.columns]
    assert features == [("price", None), ("flag", ["false", "true"])]


REFUSED = {
    "a unit": (with_cell("mass", "3200 g"), r"'mass' .* row 5 has '3200 g'.* --ignore 'mass'"),
    "a word": (with_cell("length", "broken"), r"'length' .* row 5 has 'broken'"),
    "a spreadsheet's error": (with_cell("length", "#DIV/0!"), r"row 5 has '#DIV/0!'"),
    "a slip among few numbers": ({**CLEAN, "legs": ["2", "4"] * 29 + ["2", "for"]}, r"row 60 has 'for'"),
    "infinity": (with_cell("length", "inf"), r"'length' .* has inf in row 5"),
    "no header": (text_of(CLEAN).partition("\n")[2], "the first line .* --no-header"),
    "a short row": (text_of(CLEAN) + "1,2\n" + text_of(CLEAN).partition("\n")[2], "as many cells"),
    "Windows-1252": (text_of(CLEAN).encode("cp1252"), "Save it as UTF-8"),
    "UTF-16": (text_of(CLEAN).encode("utf-16"), "Save it as UTF-8"),
    "a workbook": (b"PK\x03\x04" + bytes(range(256)), "Save it as UTF-8"),
    "an empty file": ("", "is empty"),
    "a header alone": ("length,species\n", "0 rows below its header"),
    "one class": ({**CLEAN, "species": ["Adelie"] * ROWS}, "needs two classes"),
    "nothing to learn from": ({"id": list(range(ROWS)), "species": CLEAN["species"]}, r"id \(identifiers\)"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_any_other_file_gets_one_line_with_the_cause(load, form):
    content, message = REFUSED[form]
    with pytest.raises(DataError, match=message) as caught:
        load(content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"target": ["kind"]},
            "no column 'kind' for --target. Its columns are 'length', 'island', 'mass', 'sp",
        ),
        ({"target": []}, "with --target. Its columns are 'length'"),
        ({"ignore": ["kind"]}, "no column 'kind' to --ignore"),
        ({"task": "regression"}, "'species' .* row 1 has 'Adelie'"),
        ({"target": ["length", "mass"], "task": "classification"}, "classification has one"),
        ({"image_size": 8}, "--image-size is for a folder of pictures"),
        ({"form": "images"}, "Use --model mlp"),
        ({"name": "table.parquet"}, "cannot read .*table.parquet"),
    ],
)
def test_flags_that_do_not_fit_the_table_are_refused(load, flags, message):
    with pytest.raises(DataError, match=message):
        load(CLEAN, **flags)


def test_columns_that_cannot_generalise_are_left_out_with_a_note(load):
    useless = {
        "customer_id": RANDOM.permutation(10_000)[:ROWS].tolist(),
        "code": [f"N{row}A" for row in range(ROWS)],
        "remark": [f"seen near nest {row} in the rain" for row in range(ROWS)],
        "day": [f"2008-{1 + row % 12:02}-{1 + row % 28:02}" for row in range(ROWS)],
        "study": ["PAL"] * ROWS,
        "'); drop table rows; --": CLEAN["mass"],
    }
    data = load({**useless, **CLEAN}, ignore=["'); drop table rows; --"])
    assert_is_the_clean_table(data)
    assert [note.split("): ", 1)[1] for note in data.notes[1:]] == [
        "length (1 missing), mass",
        "island (4)",
        "customer_id (identifiers), code (identifiers), remark (free text), day (dates or times), "
        "study (one value)",
    ]


def test_rows_without_a_target_are_left_out_with_a_note(load):
    data = load(with_cell("species", "NA"), missing="NA")
    assert 4 not in [*data.train.examples.rows, *data.test.examples.rows]
    assert "; 1 row without a target left out;" in data.notes[0]


def test_a_class_of_one_row_gets_a_warning(load):
    with pytest.warns(UserWarning, match="'Gento' only once"):
        load(with_cell("species", "Gento"))


@pytest.mark.parametrize(
    ("cells", "task", "kind"),
    [
        ([0, 1, 2] * 20, None, Classes),
        ([0, 1, 2] * 20, "regression", Values),
        (["TRUE", "FALSE"] * 30, None, Classes),
        (np.arange(60) * 7 + 25, None, Values),
        (np.arange(60) / 7, None, Values),
        ([0.5, 1.5] * 30, "classification", Classes),
    ],
)
def test_the_task_is_inferred_and_told(load, cells, task, kind):
    data = load({**CLEAN, "species": cells}, task=task)
    assert isinstance(data.targets, kind)
    assert ("regression" if kind is Values else "classification") in data.log()[0]


def test_a_test_file_is_matched_by_name_and_teaches_nothing(load, tmp_path):
    other = {
        "SPECIES": ["Gentoo", ""],
        "Mass": [1e6, 0],
        "more": [1, 2],
        "island": ["New", ""],
        "length": [""] * 2,
    }
    (tmp_path / "test.tsv").write_text(text_of(other, delimiter="\t"))
    with pytest.warns(UserWarning, match="'island' .* never had in 50% of the rows"):
        data = load(CLEAN, test=tmp_path / "test.tsv")
    mass = np.array(CLEAN["mass"], float)
    assert (len(data.train), data.test.targets.tolist()) == (ROWS, [1])
    np.testing.assert_allclose(
        data.inputs.batch(data.test.examples, slice(None)),
        [[0, (1e6 - mass.mean()) / mass.std(), 0, 0, 0, 0]],
    )


def test_the_limits_on_categories_and_classes(load):
    count = MOST_CATEGORIES + 1000
    rows = "".join(f"c{row % count}x,{row % 2}\n" for row in range(4 * count))
    with pytest.raises(DataError, match=r"the most is 50,000.* --ignore 'city'"):
        load("city,species\n" + rows.replace("c", "city of "))
    rows = "".join(f"{row % 3},kind {row}\n" for row in range(MOST_CLASSES + 1))
    with pytest.raises(DataError, match=r"100,001 classes, and the most is 100,000"):
        load("legs,species\n" + rows)
