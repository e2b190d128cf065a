"""`epochs="auto"`, the examples' weights, and examples that are read batch by batch."""

import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastdist as fd
from fastdist import nn
from fastdist._data.splits import held_out_rows
from fastdist._fit import stopping
from tests.data.test_across_ranks import own_folder
from tests.support.launch import assert_check_passes, checks_in

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 6)).astype(np.float32)
Y = (X[:, 0] + RANDOM.normal(size=120) > 0.5).astype(int)
WEIGHTS = RANDOM.uniform(size=120) * (np.arange(120) % 7 > 0)


def fit(y=Y, outputs=2, **options):
    """Of a network that soon overfits."""
    layers = (
        nn.Dense(6, 32, bias=False, seed=0),
        nn.BatchNorm(32, activation="relu"),
        nn.Dense(32, outputs, seed=1),
    )
    network = nn.Sequential(*layers)
    options = {"epochs": "auto", "batch_size": 16, "optimizer": nn.Adam(network.parameters(), 0.02)} | options
    return fd.fit(network, (X, y), **options)


def test_auto_keeps_the_epoch_with_the_least_loss_on_a_tenth_that_it_never_trains_on():
    seen = set()
    model = fit(transform=lambda x, random: seen.update(x[:, 0].tolist()) or x)
    held = ~np.isin(X[:, 0], list(seen))
    losses = [line["held_out_loss"] for line in model.history]
    assert (
        held.sum() == 12 and 5 <= len(losses) - 1 - np.argmin(losses) < 30 and losses[-1] > 1.1 * min(losses)
    )
    probabilities = model.predict_proba(X[held])[np.arange(12), Y[held]]
    assert -np.log(probabilities).mean() == pytest.approx(min(losses), 1e-5)


def test_the_test_split_chooses_nothing_and_gets_the_kept_weights_score(capsys):
    models = [fit(validation=validation) for validation in (None, (X, 1 - Y), (X[:50], Y[:50]))]
    assert_equal(*(model.network.state_dict() for model in models[:2]))
    assert_equal(*(model.network.state_dict() for model in models[1:]))
    assert f"accuracy {np.mean(models[2].predict(X[:50]) == Y[:50]):.2%} on the 50" in capsys.readouterr().out


def test_auto_resumes_from_anywhere_and_a_finished_run_stays_finished(tmp_path, capsys):
    whole = fit(out=tmp_path / "whole", checkpoint_every=999)
    last, options = (
        whole.history[-1]["step"],
        {"out": tmp_path / "parts", "resume": True, "checkpoint_every": 999},
    )
    for step in (3, 7, last - 9, None, None):
        fit(max_steps=step, **options)
    assert f"has already finished, after {last} steps" in capsys.readouterr().out
    assert (tmp_path / "parts/model.safetensors").read_bytes() == (
        tmp_path / "whole/model.safetensors"
    ).read_bytes()
    with pytest.raises(ValueError, match="epochs is a number, not auto"):
        fit(epochs=500, **options)
    with pytest.raises(ValueError, match="weights is a set with the checksum .*, not None"):
        fit(weights="balanced", **options)


def test_a_loss_that_falls_for_ever_still_ends():
    history = [{"epoch": n, "step": 50 * n, "held_out_loss": 1 / n**2} for n in range(1, 100)]
    assert [stopping.has_stalled(history[:count]) for count in (0, 15, 30)] == [False, False, True]


def test_a_fixed_run_says_when_it_ended_too_late_or_too_soon(capsys):
    test = RANDOM.normal(size=(200, 6)).astype(np.float32)
    for options, words in [
        ({"epochs": 30}, "ended overfitted"),
        ({"epochs": 2, "batch_size": 120}, "still falling fast"),
    ]:
        fit(validation=(test, test[:, 0] > 0.5), **options)
        assert any(words in line and "epochs='auto'" in line for line in capsys.readouterr().out.splitlines())
    assert (
        stopping.advice([{"epoch": n, "test_loss": loss} for n, loss in enumerate([0.9, 0.5, 0.49, 0.5])])
        is None
    )


@pytest.mark.parametrize("case", ["given", "balanced", "values", "fields"])
def test_a_weighted_step_follows_its_formula(case):
    x = X.astype(float).reshape(120, 2, 3) if case == "fields" else X.astype(float)
    network = nn.Dense(x.shape[-1], 2, bias=False, seed=0, dtype="float64")
    outputs, start = x @ network.weight.numpy(), network.weight.numpy()
    weights = 120 / (2 * np.bincount(Y)[Y]) if case == "balanced" else WEIGHTS / WEIGHTS.mean()
    options = {"weights": "balanced" if case == "balanced" else 1e30 * WEIGHTS, "epochs": 1}
    if case in ("values", "fields"):
        y, options["loss"] = np.cos(outputs), nn.mean_squared_error
        gradient = 2 * (outputs - y) / y.size
    else:
        y, gradient = Y, (np.exp(outputs) / np.exp(outputs).sum(axis=1, keepdims=True) - np.eye(2)[Y]) / 120
    fd.fit(network, (x, y), optimizer=nn.SGD(network.parameters(), 1), **options)
    weighted = (gradient.T * weights).T.reshape(-1, 2)
    assert_allclose(network.weight.numpy(), start - x.reshape(len(weighted), -1).T @ weighted, 0, 1e-12)


def test_the_held_out_loss_is_weighted():
    model, held = fit(weights=WEIGHTS, max_steps=7), held_out_rows(120, Y, 10)[1]
    losses = -np.log(model.predict_proba(X[held])[np.arange(12), Y[held]])
    assert model.history[0]["held_out_loss"] == pytest.approx(np.average(losses, weights=WEIGHTS[held]), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": -WEIGHTS}, "for example 1, but every weight must be finite and at least 0"),
        ({"weights": WEIGHTS + np.inf}, "has inf for example 0"),
        ({"weights": WEIGHTS * np.nan}, "has nan for example 0"),
        ({"weights": 0 * WEIGHTS}, "is 0 for every training example"),
        ({"weights": WEIGHTS[1:]}, "a number for each of the 120 examples"),
        ({"weights": "even"}, "weights is 'even'"),
        ({"weights": np.eye(120)[0]}, "only weights of 0"),
        ({"weights": "balanced", "y": X[:, :2], "loss": nn.mean_squared_error}, "is for classes"),
        ({"weights": WEIGHTS, "loss": lambda outputs, y: (0.0, outputs)}, "A loss of your own"),
        ({"schedule": "cosine"}, "schedule needs the last step"),
        ({"epochs": "many"}, "epochs is 'many'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(out=tmp_path / "run", **options)
    assert not any(tmp_path.iterdir())


def check_auto_and_weights_give_one_ranks_bits():
    for options in (
        {"weights": WEIGHTS, "validation": (X, Y)},
        {"weights": "balanced", "batch_size": 2, "max_steps": 15},
        {"weights": WEIGHTS, "y": X[:, :3] ** 2, "outputs": 3, "loss": nn.mean_squared_error, "epochs": 2},
    ):
        with own_folder() as folder:
            saving = {"out": folder, "resume": True, "checkpoint_every": 999}
            fit(**options | saving | {"max_steps": 10})
            together, alone = fit(**options, **saving), fit(**options, comm=None)
        assert_equal(together.network.state_dict(), alone.network.state_dict())
        assert [line["train_loss"] for line in together.history] == [
            line["train_loss"] for line in alone.history
        ]


class Rows:
    """Takes one index at a time, and counts them."""

    def __init__(self, array):
        self.array, self.reads = array, 0

    def __len__(self):
        return len(self.array)

    def __getitem__(self, row):
        assert type(row) is int
        self.reads += 1
        return self.array[row]


def check_ranks_read_a_sequence_as_they_would_an_array():
    models = [fd.fit(nn.Dense(6, 2, seed=0), (x, Y), batch_size=2, epochs=1) for x in (Rows(X), X)]
    assert_array_equal(models[0].predict_proba(Rows(X)), models[1].predict_proba(X))


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_three_ranks(name):
    assert_check_passes(sys.modules[__name__], name, 3)


@pytest.mark.parametrize("kind", ["h5py", "sequence"])
def test_x_is_read_batch_by_batch(tmp_path, kind):
    x, y = np.random.default_rng(0).random((2000, 4096), np.float32), np.arange(2000) % 2

    def train(x):
        return fd.fit(
            nn.Dense(4096, 2, seed=0), (x, y), batch_size=32, max_steps=20, out=tmp_path, resume=True
        )

    expected = train(x).network.state_dict()
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        lazy = file.create_dataset("x", data=x) if kind == "h5py" else Rows(x)
        assert len(train(lazy).history) == 1  # it is the same data
        for name in ("checkpoint.safetensors", "model.safetensors"):
            (tmp_path / name).unlink()
        tracemalloc.start()
        try:
            assert_equal(train(lazy).network.state_dict(), expected)
            assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
        finally:
            tracemalloc.stop()


def test_a_sequence_of_unlike_examples_is_refused():
    with pytest.raises(ValueError, match=r"x\[2\] is float64 of shape \(1,\), but the first .* \(2,\)"):
        fd.fit(nn.Dense(2, 2), (Rows([[1.0, 2.0], [3.0, 4.0], [5.0]]), [0, 1, 0]))
