import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import fastdist as fd
from tests.cli.commands import arrays_in, assert_same_run, metrics_in, run_here, run_on
from tests.data.files import changed, clean_arrays, write_npy
from tests.support.launch import ROOT, launch

FIELDS = "epoch step train_loss test_loss test_accuracy ema_test_accuracy weights samples_per_second"
CASES = {
    f"{model}-{name}": ["train", "--dtype", "float64", "--max-steps", 20, "--model", model, *words]
    for model in ("mlp", "cnn")
    for name, words in {
        "256": [],
        "37": ["--batch-size", 37],
        "3": ["--batch-size", 3, "--optimizer", "sgd"],
    }.items()
}


def test_the_main_job_learns_the_digits_and_writes_a_readable_log(tmp_path):
    job = launch(4, ROOT / "train.py", cwd=tmp_path)
    assert (job.returncode, job.stderr) == (0, ""), job.stdout + job.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    metrics = metrics_in(folder)
    assert [list(line) for line in metrics] == [FIELDS.split()] * 10
    assert [(line["epoch"], line["step"]) for line in metrics] == [(n, 6 * n) for n in range(1, 11)]
    assert min(metrics[-1]["test_accuracy"], metrics[-1]["ema_test_accuracy"]) >= 0.95
    assert sorted(path.stem for path in folder.iterdir()) == ["checkpoint", "curves", "metrics", "model"]
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    lines = job.stdout.splitlines()
    assert sum(line.startswith("epoch") for line in lines) == 10
    assert len(set(lines)) == len(lines) < 20
    assert all(line.isprintable() and line for line in lines)
    assert "held out" in job.stdout


def run_cases(ranks, folder):
    run_on(ranks, *([*words, "--out", folder / f"{case}-on-{ranks}"] for case, words in CASES.items()))


@pytest.fixture(scope="module")
def runs_by_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_cases(1, folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("ranks", [3, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (2, 4))])
def test_the_number_of_ranks_changes_only_the_speed(runs_by_ranks, ranks):
    run_cases(ranks, runs_by_ranks)
    for case in CASES:
        assert metrics_in(runs_by_ranks / f"{case}-on-{ranks}")[-1]["step"] == 20
        assert_same_run(runs_by_ranks / f"{case}-on-{ranks}", runs_by_ranks / f"{case}-on-1", 1e-8)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        ("mlp", [(64, 512), (512, 256), (256, 10)]),
        ("cnn", [(3, 3, 1, 32), (3, 3, 32, 64), (256, 128), (128, 10)]),
    ],
)
def test_the_models_have_the_documented_layers(runs_by_ranks, model, shapes):
    weights = arrays_in(runs_by_ranks / f"{model}-37-on-1")
    assert sorted(array.shape for array in weights.values() if array.ndim > 1) == sorted(shapes)
    assert [array.shape for name, array in weights.items() if name.endswith("bias")] == [(10,)]
    assert {array.dtype.name for array in weights.values()} == {"float64"}


def mlp_logits(weights, x, x_train):
    """With the statistics of the whole training set, which are returned too."""
    x, statistics = np.concatenate([x_train, x]).reshape(len(x_train) + len(x), -1), {}
    weights = {name.removeprefix("layers."): array for name, array in weights.items()}
    for dense, norm in ((1, 2), (3, 4)):
        x = x @ weights[f"{dense}.weight"]
        mean, variance = x[: len(x_train)].mean(axis=0), x[: len(x_train)].var(axis=0)
        statistics |= {f"layers.{norm}.moving_mean": mean, f"layers.{norm}.moving_variance": variance}
        x = (x - mean) / np.sqrt(variance + 1e-5)
        x = np.maximum(x * weights[f"{norm}.gamma"] + weights[f"{norm}.beta"], 0)
    return x[len(x_train) :] @ weights["5.weight"] + weights["5.bias"], statistics


def test_the_average_and_the_metrics_follow_their_formulas(tmp_path, small_data):
    command = ["train", "--data", small_data, "--batch-size", 8, "--dtype", "float64", "--out", tmp_path]
    for step in (1, 2, 3):
        assert run_here(*command, "--resume", "--max-steps", step) == 0
        latest = fd.load_checkpoint(tmp_path / "checkpoint.safetensors")["model"]
        decay = step / (9 + step)
        if step == 1:
            average = arrays_in(tmp_path)
            continue
        average = {name: decay * average[name] + (1 - decay) * latest[name] for name in latest}
    data, (metrics,) = clean_arrays(), metrics_in(tmp_path)
    x, x_train, y = *(data[key] / data["x_train"].max() for key in ("x_test", "x_train")), data["y_test"]
    averaged_logits, statistics = mlp_logits(average, x, x_train)
    for name, array in arrays_in(tmp_path).items():
        np.testing.assert_allclose(array, (average | statistics)[name], rtol=0, atol=1e-12)

    logits, _ = mlp_logits(latest, x, x_train)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]
    assert metrics["test_loss"] == pytest.approx(losses.mean(), abs=1e-12)
    assert metrics["test_accuracy"] == np.mean(logits.argmax(axis=1) == y)
    assert metrics["ema_test_accuracy"] == np.mean(averaged_logits.argmax(axis=1) == y)


def test_the_training_loss_weighs_a_short_batch_by_its_size(tmp_path, small_data, monkeypatch):
    monkeypatch.setattr(
        "fastdist._fit.learner.LayerLearner.step", lambda self, indices, *_: float(len(indices))
    )
    assert run_here("train", "--data", small_data, "--batch-size", 30, "--epochs", 2, "--out", tmp_path) == 0
    assert [line["train_loss"] for line in metrics_in(tmp_path)] == [(30 * 30 + 10 * 10) / 40] * 2


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_untidy_data_trains_to_the_bits_of_the_clean_file(tmp_path, small_data, model):
    untidy = changed(
        clean_arrays(),
        x=lambda x: np.asfortranarray(x.reshape(len(x), -1) / 128, ">f8"),
        y=lambda y: np.array(list("abcd"))[y, None],
    )
    for name, data in (("clean", small_data), ("untidy", write_npy(tmp_path / "data", untidy))):
        assert (
            run_here("train", "--data", data, "--model", model, "--epochs", 2, "--out", tmp_path / name) == 0
        )
    assert_same_run(tmp_path / "untidy", tmp_path / "clean")


def test_each_optimizer_seed_and_rate_gives_another_model(tmp_path, small_data):
    choices = [["--optimizer", name] for name in ("adam", "adamw", "adagrad", "sgd")]
    choices += [["--seed", 2**63 - 1], ["--learning-rate", 0.01]]
    for number, words in enumerate(choices):
        assert (
            run_here("train", "--data", small_data, "--epochs", 2, "--out", tmp_path / str(number), *words)
            == 0
        )
    assert len({arrays_in(folder)["layers.1.weight"].tobytes() for folder in tmp_path.iterdir()}) == len(
        choices
    )


def test_runs_started_in_the_same_second_get_their_own_folders(tmp_path, small_data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda pattern: "now")
    assert [run_here("train", "--data", small_data, "--epochs", 1) for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["now", "now-2"]


def test_train_py_passes_over_sources_that_shadow_the_installed_package(tmp_path):
    checkout, installed = tmp_path / "checkout", tmp_path / "installed"
    for folder, source in ((checkout, "raise ImportError('not compiled')"), (installed, "main = print")):
        (folder / "fastdist").mkdir(parents=True)
        (folder / "fastdist" / "__init__.py").touch()
        (folder / "fastdist" / "_cli.py").write_text(source)
    shutil.copy(ROOT / "train.py", checkout)
    # -S keeps the real installation out of it.
    job = launch(None, "-S", "train.py", "--resume", cwd=checkout, env={"PYTHONPATH": str(installed)})
    assert (job.stdout, job.stderr) == ("['train', '--resume']\n", "")
    job = launch(None, "-S", "train.py", cwd=checkout, env={"PYTHONPATH": ""})
    assert job.returncode == 1
    assert "lacks fastdist. Run `make train`" in job.stderr


def test_info_reports_every_rank_once():
    job = launch(3, Path(sysconfig.get_path("scripts"), "fastdist"), "info")
    assert job.returncode == 0, job.stderr
    assert [job.stdout.count(f"rank {rank}:") for rank in range(3)] == [1, 1, 1]
    assert job.stdout.count("transport") == 1
    assert "All 3 ranks answered" in job.stdout
