"""A run resumes as itself or not at all, and overwrites nothing of the user's."""

import io
import json
import signal
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fastdist as fd
from fastdist import nn
from fastdist._fit import run
from tests.cli.commands import metrics_in, run_here
from tests.fit.kills import Patience, X, Y
from tests.support.launch import assert_check_passes, checks_in, launch

DATA = X, Y


def network(rate=0.2, *more):
    return nn.Sequential(nn.Dense(4, 8, seed=0), *more, nn.Dropout(rate), nn.Dense(8, 3, seed=1))


def train(made=None, **options):
    return fd.fit(made or network(), DATA, **{"epochs": 4, "batch_size": 10} | options)


def without_speeds(history):
    return [{name: value for name, value in line.items() if name != "samples_per_second"} for line in history]


def result(model):
    return model.network.state_dict(), without_speeds(model.history)


def files_in(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


# The user's files.


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize("name", ["test_rows.csv", "curves.png", "metrics.jsonl", "model.safetensors"])
def test_a_file_of_the_users_with_one_of_our_names_is_not_overwritten(
    name, flags, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text("size,kind\n" + "".join(f"{n * 7 % 40},{n % 2}\n" for n in range(40)))
    (tmp_path / name).write_text('{"mine": 1}\n')
    before = files_in(tmp_path)
    assert run_here("train", "--data", "table.csv", "--target", "kind", "--out", ".", *flags) == 1
    assert f"holds {name} but no checkpoint" in capsys.readouterr().err
    assert files_in(tmp_path) == before


def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path):
    def die(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, checkpoint_every=100, on_epoch=die)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]
    assert train(out=tmp_path, resume=True).history == metrics_in(tmp_path)


@pytest.mark.parametrize("ending", [{}, {"max_steps": 5}, {"on_step": lambda progress: progress["step"] < 5}])
def test_a_finished_runs_files_never_change_by_asking_again(ending, tmp_path):
    def again():
        made = network(0.2, nn.BatchNorm(8))
        freeze = {"on_epoch": lambda _: setattr(made.layers[1], "trainable", False)}
        return result(train(made, validation=DATA, out=tmp_path, resume=True, **ending, **freeze))

    first, files = again(), files_in(tmp_path)
    assert_equal((again(), files_in(tmp_path)), (first, files))
    for name in "model.safetensors", "metrics.jsonl":
        (tmp_path / name).unlink()
        again()
        assert (tmp_path / name).read_bytes() == files[name][0]


# What a resume refuses.


class Gate(nn.Layer):
    """Its code is in a class attribute, of which no description knows."""

    function = np.positive

    def forward(self, x, training):
        return self.function(x)

    def backward(self, dy):
        return dy


def job(made=None, **settings):
    made = made or network(0.2, Gate())
    return {"made": made, "optimizer": nn.SGD(made.parameters(), 0.1, **{"momentum": 0.9} | settings)}


def partly_frozen():
    made = network(0.2, Gate())
    made.layers[0].trainable = False
    return job(made)


OTHER_JOBS = {
    "its layers.2 is ReLU, but was Dropout": lambda: job(network(0.2, Gate(), nn.ReLU())),
    "momentum is 0.5, not 0.9": lambda: job(momentum=0.5),
    "max_grad_norm is 1.0, not None": lambda: job(max_grad_norm=1.0),
    "weight_decay is 0.1, not 0.0": lambda: job(weight_decay=0.1),
    "layers.2.rate is 0.5, not 0.2": lambda: job(network(0.5, Gate())),
    "layers.0.trainable is False, not True": partly_frozen,
    "transform is a function, not None": lambda: job() | {"transform": lambda x, random: x},
    r"state is \['patience'\], not \[\]": lambda: job() | {"state": {"patience": Patience()}},
    "code gives other outputs": job,
}


@pytest.mark.parametrize("message", OTHER_JOBS)
def test_a_resume_that_differs_is_refused_by_name_and_changes_nothing(message, tmp_path, monkeypatch):
    train(**job(), out=tmp_path)
    if "code" in message:
        monkeypatch.setattr(Gate, "function", np.tanh)
    files, other = files_in(tmp_path), OTHER_JOBS[message]()
    before = other["made"].state_dict(), other["optimizer"].state_dict()
    with pytest.raises(ValueError, match=f"cannot resume the run.*{message}"):
        train(**other, out=tmp_path, resume=True)
    assert_equal((other["made"].state_dict(), other["optimizer"].state_dict()), before)
    assert files_in(tmp_path) == files


def test_one_flipped_bit_in_a_version_is_damage(tmp_path):
    train(out=tmp_path, epochs=1)
    for name, load in ("model", fd.load_model), ("checkpoint", fd.load_checkpoint):
        path, key = tmp_path / f"{name}.safetensors", b'"format_version":"'
        content = path.read_bytes()
        place = content.index(key) + len(key)
        for bit in range(8):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :])
            with pytest.raises(fd.CheckpointError, match="damaged"):
                load(path)


# What a resume keeps.


@pytest.mark.parametrize("same_objects", [False, True])
def test_what_on_epoch_changed_holds_after_a_resume(same_objects, tmp_path):
    def changing():
        made = nn.Sequential(network(0.2, nn.BatchNorm(8)), nn.Dense(3, 3, seed=2))
        optimizer = nn.SGD(made.parameters(), 0.1, momentum=0.9)

        def change(metrics):
            if metrics["epoch"] == 1:
                made.layers[0].trainable = False
                made.layers[0].layers[-1].trainable = True
                made.layers[0].layers[2].rate = optimizer.momentum = 0.5

        return {"made": made, "optimizer": optimizer, "on_epoch": change}

    first = changing()
    train(**first, out=tmp_path, max_steps=5)
    resumed = train(**(first if same_objects else changing()), out=tmp_path, resume=True)
    assert_equal(result(resumed), result(train(**changing())))


@pytest.mark.parametrize(("name", "key", "last"), [("on_epoch", "epoch", 6), ("on_step", "step", 2)])
def test_a_run_that_a_callback_stopped_stays_stopped(name, key, last, tmp_path):
    calls = []

    def stop_once(report):
        calls.append(report[key])
        return len(calls) != 2

    options = {"out": tmp_path, "resume": True, name: stop_once}
    stopped = train(**options)
    (tmp_path / "model.safetensors").unlink()  # as if it had been killed before that was written
    assert_equal(result(train(**options, max_steps=100)), result(stopped))
    assert (calls, stopped.history[-1]["step"]) == ([1, 2], last)
    assert_equal(result(train(**options, epochs=5)), result(train(epochs=5)))


def test_on_step_gets_each_steps_loss_and_rate():
    made, reports = network(), []
    options = {"optimizer": nn.SGD(made.parameters(), 0.5), "schedule": lambda step, steps: 1 / (1 + step)}
    model = train(made, epochs=1, on_step=reports.append, **options)
    assert [(each["step"], each["learning_rate"]) for each in reports] == [(1, 0.5), (2, 0.25), (3, 0.5 / 3)]
    assert_allclose(np.mean([each["loss"] for each in reports]), model.history[0]["train_loss"])


def test_metrics_and_the_keys_that_on_epoch_adds_are_recorded(tmp_path, capsys):
    def margin(outputs, y):
        return (outputs[np.arange(len(y)), y] - outputs.mean(axis=1)).mean()

    def add(metrics):
        metrics.update(twice=np.float32(2) * metrics["epoch"], note="fine", train_loss=0)

    made, metrics = network(), {"margin": margin, "undefined": lambda outputs, y: np.nan}
    model = train(made, validation=DATA, metrics=metrics, on_epoch=add, out=tmp_path)
    last = model.history[-1]
    assert_allclose(last["test_margin"], margin(made(X, training=False), Y), 1e-6)
    assert (last["test_undefined"], last["twice"], last["note"]) == (None, 8, "fine") and last[
        "train_loss"
    ] > 0
    assert metrics_in(tmp_path) == model.history
    assert fd.load_model(tmp_path / "model.safetensors").history == without_speeds(model.history)
    assert f"margin {last['test_margin']:.4g}" in capsys.readouterr().out


def test_a_metric_of_a_regression_gets_the_datas_units():
    table = {"a": X[:, 0], "b": X[:, 1], "price": 1000 + 300 * X.sum(axis=1, dtype=float)}
    data = fd.load_data(table, target="price", features="plain")
    metrics = {"own": lambda outputs, y: np.sqrt(np.mean((outputs - y) ** 2))}
    (line,) = fd.fit(nn.Dense(*data.example_shape, 1), data, metrics=metrics, epochs=1).history
    assert_allclose(line["test_own"], line["test_rmse"])


def test_a_regression_trains_where_the_output_is_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    fd.fit(nn.Dense(4, 4), (X, X), validation=(X, X), loss=nn.mean_squared_error, epochs=1)
    assert b"R\\xb2" in sys.stdout.buffer.getvalue()


def test_a_classifiers_own_loss_is_the_one_that_is_scored():
    def loss(outputs, y):
        return 7 + 0 * outputs.sum(), outputs / len(y)

    data = fd.load_data({"a": X[:, 0], "kind": np.where(Y, "b", "a")}, target="kind")
    (line,) = fd.fit(nn.Dense(*data.example_shape, 2), data, loss=loss, epochs="auto", max_steps=1).history
    assert (line["held_out_loss"], line["test_loss"]) == (7, 7)


class Unsaveable(Patience):
    def state_dict(self):
        return {"seen": {1, 2}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [len]}, "metrics is .*must be a dict"),
        ({"metrics": {"f1": 1}}, r"metrics\['f1'\] is 1"),
        ({"metrics": {"f1": lambda outputs: 0}}, r"cannot be called as f\(outputs, y\)"),
        ({"metrics": {"f1": lambda outputs, y: y}}, r"returns a ndarray of shape \(30,\)"),
        ({"metrics": {"f1": lambda outputs, y: None}}, "returns None"),
        ({"metrics": {"f1": lambda outputs, y: 1 / 0}}, "fails on the validation set.*ZeroDivisionError"),
        ({"metrics": {"loss": lambda outputs, y: 0}}, "the run's own"),
        ({"metrics": {"f1": lambda outputs, y: 0}, "validation": None}, "Pass validation"),
        ({"state": Patience()}, "state is .*must be a dict"),
        ({"state": {"count": 3}}, "must have the methods"),
        ({"state": {"seen": Unsaveable()}}, r"state\['seen'\] cannot be saved.*a set"),
        ({"on_step": lambda: None}, r"on_step cannot be called as f\(progress\)"),
        ({"schedule": lambda step: 1}, r"schedule cannot be called as f\(step, steps\)"),
        ({"schedule": lambda step, steps: None}, r"schedule\(0, 12\) is"),
        ({"collate": list}, "collate is for a PyTorch module"),
    ],
)
def test_a_wrong_part_is_an_error_before_the_first_step(options, message, tmp_path):
    made = network()
    with pytest.raises((TypeError, ValueError), match=message):
        train(made, **{"validation": DATA, "out": tmp_path / "new" / "run"} | options)
    assert_equal(made.state_dict(), network().state_dict())
    assert not any(tmp_path.iterdir())


# Signals and kills.

TWO_CALLS = """
import os, sys
sys.modules["matplotlib"] = None
import fastdist as fd
from tests.fit.test_runs import train

def send(progress):
    if progress["step"] == int(sys.argv[3]) and fd.world().rank == fd.world().size - 1:
        os.kill(os.getpid(), int(sys.argv[2]))

model = train(out=sys.argv[1] + "/first", resume=True, on_step=send)
train(model.network, out=sys.argv[1] + "/second", resume=True)
"""


@pytest.mark.parametrize(("ranks", "number", "step"), [(None, signal.SIGTERM, 12), (2, signal.SIGUSR1, 1)])
def test_a_signal_during_the_first_of_two_calls_saves_the_run_and_ends_the_script(
    ranks, number, step, tmp_path
):
    job = launch(ranks, "-c", TWO_CALLS, tmp_path, int(number), step)
    assert (job.returncode, job.stderr) == (0, "")
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
    assert fd.load_checkpoint(tmp_path / "first" / "checkpoint.safetensors")["step"] == step
    assert_equal(result(train(out=tmp_path / "first", resume=True)), result(train()))


def contents_of(folder):
    """Return all that is in a run's files but the times."""
    saved = fd.load_checkpoint(folder / "checkpoint.safetensors")
    saved["history"] = without_speeds(saved["history"])
    names = sorted(path.name for path in folder.iterdir())
    return names, (folder / "model.safetensors").read_bytes(), without_speeds(metrics_in(folder)), saved


@pytest.mark.parametrize(
    ("kind", "runs"),
    [("layers", 3), *(pytest.param(kind, 12, marks=pytest.mark.slow) for kind in ("layers", "module"))],
)
def test_a_run_that_is_killed_at_any_moment_resumes_to_the_unbroken_runs_files(kind, runs, tmp_path):
    if kind == "module":
        pytest.importorskip("torch")
    job = launch(None, "-m", "tests.fit.kills", kind, tmp_path, runs, timeout=600)
    assert job.returncode == 0, job.stderr
    assert all(json.loads(job.stdout).values()), job.stdout
    expected = contents_of(tmp_path / "unbroken")
    assert len(expected[2]) == 3  # where on_epoch stopped it
    for number in range(runs):
        found = contents_of(tmp_path / f"killed-{number}")
        assert found[:3] == expected[:3]
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            assert repr(plainly(found[3])) == repr(plainly(expected[3]))


def plainly(value):
    if isinstance(value, dict):
        return sorted((str(key), plainly(item)) for key, item in value.items())
    return value.tolist() if hasattr(value, "tolist") else value


# Long runs and many classes.


def test_a_checkpoint_on_the_way_encodes_only_the_last_few_epochs(tmp_path, monkeypatch):
    lengths, save = [], run.save_checkpoint

    def counting(path, state, comm):
        lengths.append(len(state["history"]))
        save(path, state, comm=comm)
        if len(lengths) == 47:
            raise KeyboardInterrupt

    monkeypatch.setattr(run, "save_checkpoint", counting)
    options = {"epochs": 60, "batch_size": 30, "out": tmp_path, "resume": True, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        train(**options)
    (tmp_path / "metrics.jsonl").unlink()
    assert_equal(result(train(**options)), result(train(epochs=60, batch_size=30)))
    assert (max(lengths[:-1]), lengths[-1], len(metrics_in(tmp_path))) == (10, 60, 60)


def test_evaluating_many_classes_takes_a_batchs_memory():
    x, y = np.random.default_rng(0).normal(size=(16_000, 2)).astype(np.float32), np.arange(16_000)
    model = fd.fit(nn.Dense(2, 16_000), (x, y), max_steps=1)
    tracemalloc.start()
    try:
        scores = model.evaluate(x[:600], y[:600])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 150e6 and len(scores["recall"]) == 16_000


# Several ranks.


def check_metrics_and_callbacks_give_one_history_on_any_ranks():
    def history(comm):
        rank = fd.world().rank if comm else 0
        options = {"validation": (X.repeat(40, 0), Y.repeat(40)), "comm": comm}
        options |= {"metrics": {"sum": lambda outputs, y: outputs[np.arange(len(y)), y].sum()}}
        options |= {"on_epoch": lambda metrics: metrics.update(rank=rank)}
        last = not comm or rank == fd.world().size - 1
        return result(train(**options, on_step=lambda progress: not (last and progress["step"] == 8)))

    assert_equal(history("auto"), history(None))


class Counter(nn.Layer):
    def __init__(self):
        self.seen = fd.Variable(0.0, trainable=False, synchronization="on_read", aggregation="sum")

    def forward(self, x, training):
        self.seen.assign_add(float(len(x) * training))
        return x

    def backward(self, dy):
        return dy


def check_a_sum_of_the_ranks_shares_is_saved_and_returned_whole():
    with tempfile.TemporaryDirectory() as folder:  # only rank 0's is used
        for epochs in 1, 2:
            made = network(0.2, Counter())
            model = train(made, epochs=epochs, out=folder, resume=True, checkpoint_every=2)
    assert [each.layers[1].seen.numpy() for each in (made, model.network)] == [2 * len(X)] * 2


def check_ranks_whose_weights_have_parted_are_an_error():
    made = network(0.2, nn.BatchNorm(8))

    def part(metrics):
        made.layers[1].decay = 0.5 if fd.world().rank else 0.9

    with pytest.raises(RuntimeError, match="differs between ranks 0 and 1 after step 6.*batch"):
        train(made, on_epoch=part)


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_three_ranks(name):
    assert_check_passes(sys.modules[__name__], name, 3)
