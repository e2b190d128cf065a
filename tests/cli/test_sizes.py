"""Time and memory grow with the job and no faster, and users' text reaches a terminal escaped."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._checkpoint import container
from tests.cli.commands import run_here
from tests.data.files import clean_arrays, text_of, write_pictures
from tests.support.launch import launch
from tests.support.memory import needs_rlimits, room_for  # noqa: F401


def run_capped(function, megabytes, folder, *arguments):
    """In a process of its own, with two minutes and so much more address space than importing takes."""
    code = (
        f"import os, tests.cli.test_sizes as t; os.chdir({str(folder)!r})\n"
        f"with t.room_for({megabytes} << 20): t.{function.__name__}(*{arguments})"
    )
    job = launch(None, "-c", code, env={"MALLOC_ARENA_MAX": "1"})
    assert job.returncode == 0, job.stdout + job.stderr
    return job


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def sizes(usual):
    return [usual, pytest.param(10 * usual, marks=pytest.mark.slow)]


def refuse_classes(count):
    np.savez("a.npz", x_train=np.ones((count, 1), np.uint8), y_train=np.arange(count))
    assert run_here("train", "--data", "a.npz") == 1


@needs_rlimits
@pytest.mark.parametrize("count", sizes(10**6))
def test_a_million_classes_in_an_array_are_refused_at_once(tmp_path, count):
    job = run_capped(refuse_classes, 100 + 80 * count // 10**6, tmp_path, count)
    assert job.stderr.count("\n") == 1 and f"{count:,} classes, and the most is 100,000" in job.stderr


def score_many_classes(count):
    x, y = np.ones((count, 1), np.float32), np.arange(count)
    network = nn.Sequential(nn.BatchNorm(1), nn.Dense(1, count))
    model = fd.fit(network, (x, y), validation=(x[:1024], y[:1024]), batch_size=8, max_steps=1)
    scores = model.evaluate(x[:1024], y[:1024])
    assert len(scores["recall"]) == count and "confusion_matrix" not in scores
    model.save("model")
    np.savez("a.npz", x_test=x[:64], y_test=y[:64])
    assert run_here("evaluate", "model", "a.npz") == 0


@needs_rlimits
@pytest.mark.parametrize(
    "count",
    [20_000, pytest.param(100_000, marks=pytest.mark.slow), pytest.param(10**6, marks=pytest.mark.slow)],
)
def test_validation_and_evaluate_are_bounded_by_the_outputs(tmp_path, count):
    job = run_capped(score_many_classes, 300 + count // 1500, tmp_path, count)
    assert job.stdout.count("%") > 2 * count


def use_a_long_label(rows):
    labels = ["c" * 999] * 2 + [*"ab" * (rows // 2)]
    Path("a.csv").write_text(text_of({"x": np.arange(len(labels)) % 7, "y": labels}))

    def use():
        data = fd.load_data("a.csv", "y")
        model = fd.fit(nn.Dense(*data.example_shape, 3), data, max_steps=1)
        assert labels[0] in model.classes and len(model.predict("a.csv")) == len(labels)
        assert model.evaluate("a.csv", labels)["accuracy"] < 1
        model.save("model")
        assert run_here("predict", "model", "a.csv", "--out", "y.csv") == 0
        fd.fit(nn.Dense(1, 3), (np.ones((len(labels), 1)), labels), max_steps=1)

    use()  # for its imports
    assert peak_of(use) < 1e6 + 300 * rows  # padded to the longest, a label alone would take 3,996 bytes


@needs_rlimits
@pytest.mark.parametrize("rows", sizes(20_000))
def test_one_long_label_takes_no_more_memory(tmp_path, rows):
    run_capped(use_a_long_label, 700, tmp_path, rows)


def read_wide_tables(narrow):
    calls = []

    def count(*_):
        calls[-1] += 1

    for width in (3, narrow, 10 * narrow):  # the first is for the imports
        values = np.random.default_rng(0).integers(5, size=(width, 12)).tolist()
        table = {
            f"c{p}": cells if p % 2 else [f"k{cell}" for cell in cells] for p, cells in enumerate(values)
        }
        Path("a.csv").write_text(text_of({**table, "y": [*"ab" * 6]}))
        calls.append(0)
        sys.setprofile(count)
        data = fd.load_data("a.csv", "y")
        sys.setprofile(None)
        assert data.example_shape[0] > width
    assert calls[2] < 11 * calls[1]


@needs_rlimits
@pytest.mark.parametrize("narrow", sizes(40))
def test_the_work_on_a_wide_table_grows_with_its_columns(tmp_path, narrow):
    run_capped(read_wide_tables, 2000, tmp_path, narrow)


def test_escape_characters_never_reach_the_terminal(tmp_path, capsys, monkeypatch):
    pytest.importorskip("PIL")
    name = "a\x1b[2J\x07\n\u202eb"
    (folder := tmp_path / name).mkdir()
    cells = [name, f"{name}2", "c"] * 10
    (table := folder / "t.csv").write_text(text_of({name: cells, f"x{name}": cells, "z": [1, 2] * 15}))
    pictures, model = write_pictures(folder / "pictures", clean_arrays()), folder / "run/model.safetensors"
    (pictures / "train/0").rename(pictures / "train" / name)
    assert run_here("train", "--data", table, "--target", name, "--epochs", 1, "--out", folder / "run") == 0
    assert run_here("evaluate", model, table) == 0
    assert run_here("predict", model, table, "--out", folder / "y.csv") == 0
    assert run_here("train", "--data", pictures / "train", "--epochs", 1, "--out", folder / "other") == 0
    (pictures / "train/1" / f"{name}.png").write_text("no picture")
    assert run_here("train", "--data", pictures, "--out", folder / "third") == 1
    weights, fields = container.parse(container.read(model, container.MODEL), model)
    container.write(model, container.MODEL, weights, fields | {"network": {"own_layer": name}})
    assert run_here("evaluate", model, table) == 1
    output = "".join(capsys.readouterr())
    assert output.count(r"a\x1b[2J\x07\n\u202eb") > 10 and output.replace("\n", "").isprintable()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    table = table.rename(table.with_suffix(".parquet"))
    for read in (lambda: fd.load_model(model), lambda: fd.load_data(pictures), lambda: fd.load_data(table)):
        with pytest.raises((fd.CheckpointError, ValueError, ImportError), match=r"a\\x1b") as caught:
            read()
        assert "\x1b" not in str(caught.value)
