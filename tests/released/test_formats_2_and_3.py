"""Files written by the second and third releases. Never regenerate them: users hold files like these."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from tests.cli.commands import metrics_in, run_here, run_on
from tests.released import former_rules, objects, runs, third_release

SECOND, THIRD = Path(__file__).with_name("format_2"), Path(__file__).with_name("format_3")


@pytest.fixture(params=[SECOND, THIRD], ids=lambda path: path.name)
def folder(request):
    return request.param


def assert_resumed_as_then(name, run, folder):
    then = map(json.loads, (folder / f"{name}_resumed.jsonl").read_text().splitlines())
    for found, wanted in zip(metrics_in(run), then, strict=True):
        for key in wanted.keys() - {"weights", "samples_per_second"}:
            assert found[key] == pytest.approx(wanted[key], rel=1e-3, abs=1e-5), key


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_commands_runs_resume_as_they_did_then(folder, tmp_path, ranks):
    copies = {name: shutil.copytree(folder / name, tmp_path / name) for name in runs.COMMANDS}
    run_on(ranks, *(runs.command(name, folder, run) for name, run in copies.items()))
    for name, run in copies.items():
        assert_resumed_as_then(name, run, folder)


@pytest.mark.parametrize("name", former_rules.COMMANDS)
def test_a_run_keeps_the_rules_that_it_began_with_through_every_resume(tmp_path, name):
    folder = SECOND / "former_rules"
    run = shutil.copytree(folder / f"{name}_run", tmp_path / "run")
    for more in (["--max-steps", 2], []):
        assert run_here(*former_rules.command(name, folder, run, *more)) == 0
    assert_resumed_as_then(name, run, folder)


@pytest.mark.filterwarnings("ignore:.*training never had")
@pytest.mark.parametrize("name", ["codes", "answers", "deep"])
def test_its_model_reads_the_data_as_it_did_then(name):
    folder = SECOND / "former_rules"
    model, data = folder / f"{name}_run/model.safetensors", folder / former_rules.COMMANDS[name][0]
    found = fd.load_model(model).predict_proba(data)
    answered = found if name == "deep" else np.delete(found, 21, axis=0)  # an empty row then got no answer
    assert_allclose(answered, np.load(folder / f"{name}_predicted.npy"), 1e-4, 1e-6)
    assert run_here("evaluate", model, data) == 0


def test_a_run_of_fit_resumes_as_it_did_then(folder, tmp_path):
    runs.fit(run := shutil.copytree(folder / "fit", tmp_path / "fit"))
    assert_resumed_as_then("fit", run, folder)


@pytest.mark.parametrize("name", runs.COMMANDS)
def test_the_commands_models_predict_what_they_did_then(folder, tmp_path, name):
    model, data = folder / name / "model.safetensors", folder / runs.COMMANDS[name][0]
    flags = ["--probabilities"] * (name != "prices")
    assert run_here("predict", model, data, *flags, "--out", tmp_path / "y.npy") == 0
    assert_allclose(np.load(tmp_path / "y.npy"), np.load(folder / f"{name}_predicted.npy"), 1e-4, 1e-6)


def test_the_model_of_fit_predicts_from_its_file_and_from_a_pickle(folder):
    pickled, network, optimizer = pickle.loads((folder / "fitted.pickle").read_bytes())
    for model in (pickled, fd.load_model(folder / "fit" / "model.safetensors")):
        assert_allclose(model.predict_proba(runs.X), np.load(folder / "fit_predicted.npy"), 1e-4, 1e-6)
    fd.fit(network, (runs.X, runs.Y), optimizer=optimizer, epochs=1)
    assert optimizer.state_dict()["steps"] == 6


def test_pickles_load_and_go_on_training(folder):
    job = pickle.loads((folder / "numpy.pickle").read_bytes())
    objects.step(job)
    with np.load(folder / "next_step.npz") as wanted:
        for found, array in zip(objects.outcome(job), wanted.values(), strict=True):
            assert_allclose(found, array, 1e-7, 1e-9)


def test_a_checkpoint_of_complex_arrays_loads(folder):
    assert fd.load_checkpoint(folder / "complex.safetensors")["z"].tolist() == [1 + 2j]


def test_converted_torch_models_load(folder):
    torch = pytest.importorskip("torch")
    from tests.released import torch_objects

    model, ema, fused = torch.load(folder / "torch.pickle", weights_only=False)
    plain, x = torch_objects.model(), torch_objects.X
    plain(x)
    with ema.swapped():
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model(x), plain(x))
    torch.testing.assert_close(fused(x), torch_objects.rectified()(x))


@pytest.mark.parametrize("name", third_release.MODULES)
def test_a_modules_run_resumes_as_it_did_then(tmp_path, name):
    pytest.importorskip("torch")
    third_release.fit_module(name, THIRD, run := shutil.copytree(THIRD / f"module_{name}", tmp_path / "run"))
    assert_resumed_as_then(f"module_{name}", run, THIRD)


@pytest.mark.parametrize("name", third_release.MODULES)
def test_a_modules_model_predicts_from_its_file_and_from_a_pickle(name):
    pytest.importorskip("torch")
    pickled = pickle.loads((THIRD / f"module_{name}.pickle").read_bytes())
    network = third_release.module(name, pickled.network[0].weight.shape[1])
    x = THIRD / "table.csv" if name == "table" else third_release.PICTURES
    for model in (pickled, fd.load_model(THIRD / f"module_{name}/model.safetensors", network=network)):
        assert_allclose(model.predict_proba(x), np.load(THIRD / f"module_{name}_predicted.npy"), 1e-4, 1e-6)


def test_a_run_that_chooses_its_epochs_resumes_as_it_did_then(tmp_path):
    run = shutil.copytree(THIRD / "auto", tmp_path / "run")
    assert run_here(*third_release.auto_command(THIRD, run, "--max-steps", 16)) == 0
    assert_resumed_as_then("auto", run, THIRD)


def test_a_pickled_model_of_a_table_predicts():
    model = pickle.loads((THIRD / "table_model.pickle").read_bytes())
    wanted = np.load(THIRD / "prices_predicted.npy")
    assert_allclose(model.predict(THIRD / "table.csv"), wanted, 1e-4, 1e-6)


@pytest.mark.parametrize("name", ["tuple", "auto", "pixels"])
def test_a_modules_job_resumes_and_its_pickled_model_scores_as_then(tmp_path, name):
    pytest.importorskip("torch")
    from tests.released import module_jobs

    run = shutil.copytree(THIRD / f"job_{name}", tmp_path / "run")
    if name != "pixels":
        with pytest.raises(ValueError, match="data holds other examples"):
            module_jobs.fit(name, run, labels=1 - module_jobs.LABELS)
    module_jobs.fit(name, run, max_steps=9)
    _, x, y = module_jobs.fit(name, run)
    assert_resumed_as_then(f"job_{name}", run, THIRD)
    model, loss = pickle.loads((THIRD / f"job_{name}.pickle").read_bytes())
    assert model.evaluate(x, y)["loss"] == pytest.approx(loss, 1e-5)


def test_a_finished_run_of_an_earlier_release_stays_as_it_is(tmp_path):
    run = shutil.copytree(THIRD / "fit", tmp_path / "run")
    before = {path: path.read_bytes() for path in run.iterdir()}
    runs.fit(run, max_steps=5)
    assert {path: path.read_bytes() for path in before} == before
