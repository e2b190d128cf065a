"""What the commands say and write about a model, and the flags that change how it is trained."""

import csv
import re

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._cli import augment
from fastdist._util import randomness
from tests.cli.commands import arrays_in, run_here
from tests.data.files import text_of

metrics = pytest.importorskip("sklearn.metrics")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=1500).round(1)
TABLE = {
    "id": [f"{row:05}" if row else "=1+1" for row in range(1500)],
    "x": X,
    "fraud": np.where(RANDOM.uniform(size=1500) < 0.04 * (X > 0), "yes", "no"),
    "price": (1000 + 300 * X + RANDOM.normal(0, 50, 1500)).round(2),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    (path := tmp_path_factory.mktemp("reports") / "table.csv").write_text(text_of(TABLE))
    return path


def train(table, out, target, *words):
    others = [name for name in ("fraud", "price") if name != target and name not in words]
    common = ["--epochs", 4, "--checkpoint-every", 999, "--out", out, "--ignore", "id", *others]
    return run_here("train", "--data", table, "--target", target, *common, *words)


def columns_of(path):
    with path.open(newline="") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def test_a_rare_class_that_is_never_found_is_named_with_the_flag(table, tmp_path, capsys):
    assert train(table, tmp_path / "plain", "fraud") == 0
    last = capsys.readouterr().out.splitlines()[-1]
    written = columns_of(tmp_path / "plain/test_rows.csv")
    assert list(written) == ["row", "fraud", "predicted fraud", "p(yes)"]
    rows, model = np.array(written["row"], int) - 1, fd.load_model(tmp_path / "plain/model.safetensors")
    truth, probabilities = TABLE["fraud"][rows], model.predict_proba(table)[rows, 1]
    assert (written["fraud"], written["predicted fraud"]) == (truth.tolist(), ["no"] * 300)
    np.testing.assert_allclose(np.array(written["p(yes)"], float), probabilities, 0, 1e-6)
    share, auc = np.mean(truth == "no"), metrics.roc_auc_score(truth, probabilities)
    assert last.endswith(
        f"accuracy {share:.2%} on the 300 test examples; AUC {auc:.4f}; always guessing the commonest class "
        f"gives {share:.2%}; never predicted: 'yes' (try training with --weights balanced)"
    )
    assert model.evaluate({"x": X[rows]}, truth)["auc"] == pytest.approx(auc)

    assert run_here("evaluate", tmp_path / "plain/model.safetensors", table) == 0
    output, errors = capsys.readouterr()
    assert re.search(r"; AUC 0\.\d+; always guessing .*; never predicted: 'yes'", output)
    assert "training rows are among these" in errors

    assert train(table, tmp_path / "balanced", "fraud", "--weights", "balanced") == 0
    assert "never predicted" not in capsys.readouterr().out
    written = columns_of(tmp_path / "balanced/test_rows.csv")
    assert metrics.recall_score(written["fraud"], written["predicted fraud"], pos_label="yes") > 0.5


def test_a_regression_writes_its_test_rows_and_predict_keeps_columns(table, tmp_path, capsys):
    assert train(table, tmp_path, "price") == 0
    written, model = columns_of(tmp_path / "test_rows.csv"), tmp_path / "model.safetensors"
    rows, predicted = np.array(written["row"], int) - 1, np.array(written["predicted price"], float)
    assert written["price"] == list(map(str, TABLE["price"][rows]))
    mae = metrics.mean_absolute_error(TABLE["price"][rows], predicted)
    assert capsys.readouterr().out.endswith(f"300 test examples; MAE {mae:.4g}\n")

    assert run_here("predict", model, table, "--keep", "ID", "fraud", "--out", tmp_path / "y.csv") == 0
    kept = columns_of(tmp_path / "y.csv")
    assert list(kept) == ["id", "fraud", "price"] and kept["id"] == ["'=1+1", *TABLE["id"][1:]]
    np.testing.assert_allclose(np.array(kept["price"], float)[rows], predicted, 1e-5)
    assert run_here("predict", model, table, "--keep", "id", "--out", tmp_path / "y.npy") == 2
    assert run_here("predict", model, table, "--keep", "key", "--out", tmp_path / "y.csv") == 1
    assert "no column 'key' to --keep" in capsys.readouterr().err

    (tmp_path / "new.csv").write_text(
        text_of({name: cells[rows] for name, cells in TABLE.items() if name != "id"})
    )
    assert run_here("evaluate", model, tmp_path / "new.csv") == 0
    output, errors = capsys.readouterr()
    assert f"MAE {mae:.4g}" in output and errors == ""


def test_a_column_of_weights_is_no_input(table, tmp_path, capsys):
    x = np.arange(200) % 10
    y, weights = np.where(np.arange(200) < 100, x, -x) + 0.5, np.arange(200) < 100
    data = fd.load_data({"x": x, "w": weights * 3, "y": y}, "y", weights="w", features="plain")
    network = nn.Dense(1, 1, seed=0)
    model = fd.fit(network, data, optimizer=nn.SGD(network.parameters(), 0.1), epochs=60)
    assert model.predict({"x": [8]}) == pytest.approx(8.5, abs=0.1)
    with pytest.raises(ValueError, match="given to load_data already"):
        fd.fit(network, data, weights="balanced")
    assert train(table, tmp_path, "fraud", "--weights", "x") == 1
    row = np.argmax(X < 0)
    assert f"the column 'x' has {X[row]} in row {row + 1}, but every weight" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_features_and_a_users_function_gets_rich_ones(table, tmp_path, capsys):
    for words in (["--features", "plain", "--max-steps", 1], ["--max-steps", 2]):
        assert train(table, tmp_path / "run", "price", "--resume", *words) == 0
        assert arrays_in(tmp_path / "run")["layers.1.weight"].shape == (1, 512)
    assert train(table, tmp_path / "run", "price", "--resume", "--features", "rich") == 1
    assert "is read otherwise" in capsys.readouterr().err
    (tmp_path / "mine.py").write_text(
        "from fastdist import nn\nmake = lambda shape, n: nn.Dense(*shape, n)\n"
    )
    words = "--model", f"{tmp_path}/mine.py:make", "--learning-rate", 0.1, "--epochs", "auto"
    assert train(table, tmp_path / "own", "price", *words) == 0
    assert arrays_in(tmp_path / "own")["weight"].shape[0] > 1
    assert (
        "The held-out loss stopped improving. The model has the averaged weights of"
        in capsys.readouterr().out
    )


def test_a_field_gets_its_errors():
    x = RANDOM.normal(size=(50, 4, 4, 1))
    model = fd.fit(
        nn.Conv2D(1, 2, 3), (x, y := np.tile(x, 2) + 1), validation=(x, y), loss=nn.mean_squared_error
    )
    truth, found, scores = y.ravel(), model.predict(x).ravel(), model.evaluate(x, y)
    assert [scores["r2"], scores["rmse"] ** 2, scores["mae"]] == pytest.approx(
        [
            score(truth, found)
            for score in (metrics.r2_score, metrics.mean_squared_error, metrics.mean_absolute_error)
        ]
    )
    assert model.history[-1]["ema_test_loss"] == pytest.approx(scores["loss"])


def test_flips_and_shifts_are_those_of_numpy():
    x = RANDOM.normal(size=(400, 8, 16, 2))
    flipped, shifted = (move(x, randomness.Draws(0, 0, 0, len(x))) for move in (augment.flip, augment.shift))
    mirrored = (flipped == x[:, :, ::-1]).all(axis=(1, 2, 3))
    assert 150 < mirrored.sum() < 250 and (flipped == x)[~mirrored].all()
    padded = np.pad(x, [(0, 0), (1, 1), (2, 2), (0, 0)], "edge")
    crops = [
        (shifted == padded[:, i : i + 8, j : j + 16]).all(axis=(1, 2, 3)) for i in range(3) for j in range(5)
    ]
    assert (np.sum(crops, axis=0) == 1).all() and np.sum(crops, axis=1).min() > 10


def test_augment_is_part_of_a_run_and_only_for_pictures(small_data, table, tmp_path, capsys):
    def run(out, *words):
        return run_here(
            "train", "--data", small_data, "--epochs", 2, "--resume", "--out", tmp_path / out, *words
        )

    assert run("none") == run("both", "--augment", "flip", "shift") == 0
    assert "For pictures, --model cnn" in capsys.readouterr().out
    assert (
        run("again", "--augment", "shift", "flip", "--max-steps", 1)
        == run("again", "--augment", "flip", "shift")
        == 0
    )
    none, both, again = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("none", "both", "again")
    )
    assert none != both == again
    assert run("both") == train(table, tmp_path / "table", "price", "--augment", "flip") == 1
    assert re.search(
        "--augment is None, not flip shift.*\n.*--augment is for pictures", capsys.readouterr().err
    )
