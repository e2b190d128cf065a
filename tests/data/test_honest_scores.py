"""Copies and groups stay on one side of every split, and a model file keeps no text that it does not need."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdist as fd
from fastdist import nn
from fastdist._data import splits
from fastdist._data.errors import DataError
from tests.cli.commands import metrics_in, run_here
from tests.data.tables import BASE, kinds, line, load, model_of, repeated

pytestmark = [pytest.mark.usefixtures("as_flags"), pytest.mark.filterwarnings("error::UserWarning")]


def coin_flips(families, times, jitter=0.0):
    """Each family has one label, and `times` rows that differ by the `jitter`. Also each row's family."""
    random = np.random.default_rng(0)
    family = random.permutation(np.repeat(np.arange(families), times))
    x = random.normal(size=(families, 8))[family] + jitter * random.normal(size=(len(family), 8))
    y = random.choice(["heads", "tails"], families)[family]
    return {f"x{place}": column.round(3) for place, column in enumerate(x.T)} | {"y": y}, family


def assert_apart(data, family):
    data = data.with_held_out()
    sides = [family[split.examples.rows] for split in (data.train, data.held_out, data.test)]
    assert sum(len(set(side)) for side in sides) == len(set(family))
    assert [len(side) / len(family) for side in sides] == pytest.approx([0.72, 0.08, 0.2], abs=0.02)


def accuracy_of(path, folder):
    words = "--target", "y", "--epochs", 15, "--checkpoint-every", 999, "--learning-rate", 0.003
    assert run_here("train", "--data", path, *words, "--out", folder) == 0
    last = metrics_in(folder)[-1]
    assert last["train_loss"] < 0.2  # it has learnt its own rows by heart
    return last["ema_test_accuracy"]


def test_copied_rows_of_coin_flips_score_a_half(write, tmp_path):
    table, family = coin_flips(400, 3)
    path = write({"id": range(1200), **table})
    assert_apart(data := load(path), family)
    assert line(data, "Copies").endswith(": 800")
    assert accuracy_of(path, tmp_path / "run") == pytest.approx(0.5, abs=0.15)


def test_copies_in_arrays_stay_together_too(tmp_path):
    table, family = coin_flips(300, 3)
    y = table.pop("y")
    np.savez(tmp_path / "a.npz", x_train=(x := np.transpose(list(table.values()))), y_train=y)
    assert_apart(load(tmp_path / "a.npz", None), family)
    seen = []
    fd.fit(nn.Dense(8, 2), (x, y), epochs="auto", max_steps=4, transform=lambda x, _: seen.append(x) or x)
    assert len(np.unique(np.concatenate(seen), axis=0)) == 270  # none of the other tenth has a copy here


def test_equal_rows_that_chance_explains_are_no_copies():
    random = np.random.default_rng(0)
    few = {"a": random.integers(20, size=1000), "b": random.integers(20, size=1000)}
    mostly_zero = {name: random.normal(size=1000) * (np.arange(1000) % 10 > 0) for name in "ab"}
    for table in (few, mostly_zero):
        data = load({**table, "y": random.integers(2, size=1000)})
        np.testing.assert_array_equal(data.test.examples.rows, splits.held_out_rows(1000)[1])


@pytest.mark.parametrize("spelling", ["C-{}x", "{}"])
def test_a_customers_orders_score_a_half_and_the_model_names_no_customer(write, tmp_path, spelling):
    table, family = coin_flips(300, 5, jitter=0.05)
    path = write({"customer_id": [spelling.format(770_000 + n) for n in family], **table})
    assert_apart(data := load(path), family)
    assert line(data, "Keys").endswith("--categories): customer_id") and "customer_id" not in kinds(data)
    if spelling != "{}":
        assert accuracy_of(path, tmp_path / "run") == pytest.approx(0.5, abs=0.15)
        assert b"C-770" not in (tmp_path / "run/model.safetensors").read_bytes()
    assert len(kinds(load(path, categories="customer_id"))["customer_id"]) > 250


def test_groups_names_any_column(write):
    table, family = coin_flips(50, 30, jitter=1)
    path = write({"site": [f"s{n}" for n in family], **table})
    with pytest.warns(UserWarning, match="'site' alone gives the target"):
        assert "site" in kinds(load(path))
    assert_apart(data := load(path, groups="site"), family)
    assert "site" not in kinds(data)
    with pytest.raises(DataError, match="--groups and --categories both name 'site'"):
        load(path, groups="site", categories="site")
    with pytest.raises(DataError, match="cannot be split"):
        load({**BASE, "site": ["a"] * 100}, groups="site")


def test_keys_that_tie_all_rows_together_are_a_question():
    random = np.random.default_rng(0)
    table = {name: random.integers(100, size=600) for name in ("user_id", "item_id")}
    table |= {"x": random.normal(size=600), "y": random.integers(2, size=600)}
    with pytest.raises(DataError, match="tied together by 'user_id', 'item_id'.* --groups"):
        load(table)
    assert_apart(load(table, groups="user_id"), table["user_id"])


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(-1, 12), st.integers(-1, 12)), min_size=1, max_size=20))
def test_kin_is_every_chain_of_shared_keys(pairs):
    keys = np.array(pairs).T
    linked = ((keys[:, :, None] == keys[:, None]) & (keys[:, None] >= 0)).any(axis=0) | np.eye(
        len(pairs), dtype=bool
    )
    for _ in range(5):
        linked = linked @ linked
    row_groups = splits.merged_groups(*keys)
    np.testing.assert_array_equal(row_groups[:, None] == row_groups, linked)


def test_the_log_gives_the_share_of_test_rows_that_training_has():
    table, _ = coin_flips(100, 1)
    train, test = (
        {name: cells[rows] for name, cells in table.items()} for rows in (slice(70), slice(60, 100))
    )
    assert line(load(train, test=test), "Test rows").endswith("25%")


@pytest.mark.parametrize("remarks", [4, 30])
def test_text_that_sets_no_input_is_in_no_file(write, tmp_path, remarks):
    pytest.importorskip("onnx")
    cells = repeated("fine", "late", "broken")
    cells[:remarks] = [f"secret remark {row}" for row in range(remarks)]
    cells[-2:] = ["Secret", "SECRET"] if remarks > 12 else cells[-2:]
    data = fd.load_data(write({"note": cells, **BASE}), "y")
    model = fd.fit(nn.Dense(*data.example_shape, 2), data, epochs=1, out=tmp_path / "run")
    model.export_onnx(tmp_path / "run/model.onnx")
    for name in ("model.safetensors", "checkpoint.safetensors", "model.onnx"):
        content = (tmp_path / "run" / name).read_bytes().lower()
        assert b"broken" in content and b"secret" not in content


def test_a_resumed_run_guesses_nothing_again(write, tmp_path, monkeypatch):
    table, family = coin_flips(40, 3, jitter=0.1)
    path = write({"customer_id": family, **table})

    def fit(out, steps):
        data = fd.load_data(path, "y")
        network = nn.Dense(8, 2, seed=0)
        fd.fit(network, data, epochs="auto", batch_size=32, max_steps=steps, out=tmp_path / out, resume=True)

    def train(out, steps):
        words = "--target", "y", "--batch-size", 32, "--max-steps", steps, "--resume", "--out", tmp_path / out
        assert run_here("train", "--data", path, *words) == 0

    for run in (fit, train):
        run(f"whole {run.__name__}", 6)
        run(f"parts {run.__name__}", 2)
    monkeypatch.setattr(splits, "permutation", lambda count, *_: np.arange(count))  # as if the rules changed
    for run in (fit, train):
        run(f"parts {run.__name__}", 6)
        for name in ("model.safetensors", "test_rows.csv"):
            whole, parts = (tmp_path / f"{out} {run.__name__}" / name for out in ("whole", "parts"))
            assert whole.read_bytes() == parts.read_bytes()


def test_a_row_that_has_gained_its_label_is_other_data(write, tmp_path, capsys):
    words = "--target", "y", "--max-steps", 1, "--resume", "--out", tmp_path / "run"
    assert run_here("train", "--data", write(BASE | {"y": ["", *BASE["y"][1:]]}), *words) == 0
    assert run_here("train", "--data", write(BASE), *words) == 1
    assert "holds other examples or labels" in capsys.readouterr().err


def test_a_model_of_groups_needs_no_such_column_later():
    model = model_of({"site": repeated(*"abcdefghij"), **BASE}, groups="site")
    assert len(model.predict({"x": [0.5]})) == 1
