import csv

import numpy as np
import pytest

import fastdist as fd
from tests.cli.commands import run_here, run_on
from tests.data.files import changed, clean_arrays, write_npz

DATA = clean_arrays()
X, Y = DATA["x_test"], DATA["y_test"]


def trained(folder, data, *words):
    assert (
        run_here(
            "train",
            "--data",
            data,
            "--batch-size",
            8,
            "--epochs",
            5,
            "--checkpoint-every",
            99,
            "--out",
            folder / "run",
            *words,
        )
        == 0
    )
    return folder / "run" / "model.safetensors"


def command_for(model, examples, folder):
    np.save(folder / "x.npy", examples)
    return "predict", model, folder / "x.npy", "--out", folder / "labels.npy"


@pytest.fixture(scope="module")
def model(tmp_path_factory, small_data):
    return trained(tmp_path_factory.mktemp("model"), small_data, "--model", "cnn", "--epochs", 15)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([7, 1, -3, 100], np.int8),
        np.array([1.0, 2.0, 3.0, 4.0], np.float32),
        np.array(["zèbre", 'a "b"', "=1+1", "\n"]),
        np.array([b"\xff", b"b", b"10", b"9"]),
    ],
    ids=lambda classes: classes.dtype.name,
)
def test_predictions_are_in_the_user_s_own_labels(tmp_path, classes):
    model = trained(tmp_path, write_npz(tmp_path / "data", changed(DATA, y=lambda y: classes[y])))
    assert run_here(*command_for(model, X, tmp_path)) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), classes[Y], strict=True)


@pytest.mark.parametrize(
    "examples",
    [X.astype(">f8"), X[..., 0], X.reshape(len(X), -1), X.transpose(0, 3, 1, 2), X[:1], X[:0]],
    ids=["floats", "no channel axis", "flat", "channels first", "one", "none"],
)
def test_examples_may_come_in_another_form_than_in_training(tmp_path, model, examples):
    assert run_here(*command_for(model, examples, tmp_path)) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), Y[: len(examples)], strict=True)


def test_ranks_share_the_examples_and_keep_their_order(tmp_path, model):
    (few := tmp_path / "few").mkdir()
    order = np.random.default_rng(0).integers(len(X), size=500)
    run_on(3, command_for(model, X[order], tmp_path), command_for(model, X[:2], few))
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), Y[order])
    np.testing.assert_array_equal(np.load(few / "labels.npy"), Y[:2])


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (X[:, :5], "the model takes examples of shape (6, 6, 1)"),
        (X[0], "the model takes examples of shape (6, 6, 1)"),
        (np.where(np.arange(12)[:, None, None, None] == 4, np.nan, X), "NaN in example 4"),
        (X * 1e300, "overflows the model"),
    ],
    ids=["shape", "no batch axis", "nan", "huge"],
)
def test_unusable_examples_are_refused(tmp_path, capsys, model, examples, message):
    assert run_here(*command_for(model, examples, tmp_path), "--as-is") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "labels.npy").exists()


def test_mixed_up_files_are_refused(tmp_path, capsys, model):
    assert run_here(*command_for(model.with_stem("checkpoint"), X, tmp_path)) == 1
    assert "is a fastdist checkpoint, not a fastdist model" in capsys.readouterr().err
    assert run_here("predict", model, tmp_path / "x.npy", "--out", tmp_path / "x.npy") == 1
    assert "is one of the inputs" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), X)


def test_examples_in_other_units_are_a_question_with_both_ranges(tmp_path, capsys, model):
    largest = DATA["x_train"].max()
    for examples in (X / 255, X * 255.0):
        assert run_here(*command_for(model, examples, tmp_path)) == 1
        ranges = f"to {examples.max():g}, but the model was trained on values from 0 to {largest}"
        message = capsys.readouterr().err
        assert ranges in message and "--as-is" in message and not (tmp_path / "labels.npy").exists()
    assert run_here(*command_for(model, X / 255, tmp_path), "--as-is") == 0
    assert run_here(*command_for(model, X // 100, tmp_path)) == 0  # bytes that are only dark
    assert "warning" in capsys.readouterr().err


def test_a_csv_is_text_that_a_spreadsheet_will_not_run(tmp_path):
    classes = np.array(["-2", "=1+1", "@a,b", "zèbre"])
    model = trained(tmp_path, write_npz(tmp_path / "data", changed(DATA, y=lambda y: classes[y])))
    words, out = command_for(model, X, tmp_path)[:-1], tmp_path / "p.csv"
    cells = np.array(["-2", "'=1+1", "'@a,b", "zèbre"])[Y].tolist()
    assert run_here(*words, out) == 0
    assert list(csv.reader(out.read_text().splitlines())) == [["label"], *([cell] for cell in cells)]
    assert run_here(*words, out, "--probabilities") == 0
    header, *rows = csv.reader(out.read_text().splitlines())
    assert (header, [row[0] for row in rows]) == (["label", *(f"p({name})" for name in classes)], cells)
    probabilities = np.array([row[1:] for row in rows], float)
    np.testing.assert_allclose(probabilities, fd.load_model(model).predict_proba(X), 1e-6)


def test_evaluate_prints_the_scores_on_any_number_of_ranks(tmp_path, model):
    wrong = np.where(np.arange(len(Y)) < 3, (Y + 1) % 4, Y)
    data = write_npz(tmp_path / "data", {"x_test": X, "y_test": wrong})
    score, header, *rows = run_on(2, ["evaluate", model, data]).stdout.splitlines()[2:]
    assert score.startswith("accuracy 75.00%, loss ") and header.split()[:3] == [
        "class",
        "precision",
        "recall",
    ]
    confusion = [[np.sum((wrong == true) & (found == Y)) for found in range(4)] for true in range(4)]
    assert [list(map(int, row.split()[3:])) for row in rows] == confusion
