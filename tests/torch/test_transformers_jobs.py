"""Jobs with Transformers' own models, collators, schedulers and optimizers."""

import csv
import os
import signal
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers

from tests.cli.commands import metrics_in, read_until
from tests.support.launch import ROOT, launch, started
from tests.torch import language_model
from tests.torch.fit_networks import bits_of, quietly
from tests.torch.jobs import assert_same_weights, loop

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "torch_text_classifier.py"
THINGS = ["film", "meal", "book", "hotel", "song"]
OPINIONS = {"good": ["great", "wonderful", "lovely", "fine"], "bad": ["awful", "boring", "terrible", "poor"]}


def write_reviews(path):
    """Write 80 made-up reviews, of two lengths."""
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for label, words in OPINIONS.items():
            for thing in THINGS:
                table.writerows([f"a {word} {thing}", label] for word in words)
                table.writerows([f"well, the {thing} was {word}", label] for word in words)
    return path


def write_tiny_model(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *THINGS, *OPINIONS["good"], *OPINIONS["bad"]]
    transformers.DistilBertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    config = transformers.DistilBertConfig(
        vocab_size=len(words), dim=16, n_layers=1, n_heads=2, hidden_dim=32
    )
    torch.manual_seed(0)
    transformers.DistilBertModel(config).save_pretrained(folder)
    return folder


def descendants(pid):
    children = [
        int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()
    ]
    return [each for child in children for each in descendants(child) or [child]]


@pytest.mark.skipif(sys.platform != "linux", reason="it finds a rank in /proc")
@pytest.mark.parametrize("model", [pytest.param("tiny", marks=pytest.mark.ci), "distilbert"])
def test_the_text_example_survives_a_kill_and_gives_one_ranks_model(model, tmp_path):
    pytest.importorskip("sklearn")
    table, whole, killed = write_reviews(tmp_path / "reviews.csv"), tmp_path / "whole", tmp_path / "killed"
    name = [write_tiny_model(tmp_path / "tiny")] if model == "tiny" else []
    job = launch(None, EXAMPLE, table, whole, *name, timeout=600)
    assert job.returncode == 0, job.stderr
    with started(4, EXAMPLE, table, killed, *name, env={"TRANSFORMERS_VERBOSITY": "error"}) as job:
        read_until(job, "Starting")
        rank, deadline = descendants(job.pid)[-1], time.monotonic() + 600
        while not (killed / "checkpoint.safetensors").exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        os.kill(rank, signal.SIGKILL)
        job.communicate(timeout=60)
    assert not (killed / "model.safetensors").exists()
    job = launch(4, EXAMPLE, table, killed, *name, timeout=600)
    assert job.returncode == 0 and "Resuming" in job.stdout, job.stdout + job.stderr
    assert (killed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert metrics_in(killed)[-1]["test_f1"] > (0.9 if model == "distilbert" else 0)


@pytest.mark.ci
def test_the_text_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 40


@pytest.mark.parametrize("way", language_model.WAYS)
@pytest.mark.ci
def test_gpt2_matches_a_plain_loop(way):
    def make(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.5, momentum=0.9)
        return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 1, 5)

    def loss(outputs, y):
        return language_model.next_token_losses(outputs, y).mean()

    module, examples = language_model.gpt2().double(), language_model.texts(16, [3, 7, 4])
    expected = loop(module, examples, make, loss, language_model.collate)
    optimizer, scheduler = make(module)
    options = {"optimizer": optimizer, "schedule": scheduler, "epochs": 2, "batch_size": 8}
    model = quietly(module, examples, validation=examples, **options, **language_model.WAYS[way])
    assert_same_weights(module, expected, 1e-8)
    batch = language_model.collate(examples)
    y = batch.pop("labels")
    assert model.history[-1]["test_loss"] == pytest.approx(loss(expected(**batch), y).item(), abs=1e-8)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("way", language_model.WAYS)
@pytest.mark.ci
def test_gpt2_trains_and_validates_on_2_gb_of_logits_in_700_mb(way):
    job = launch(None, "-m", "tests.torch.language_model", way, timeout=600)
    assert job.returncode == 0, job.stderr
    assert int(job.stdout.split()[-1]) < 700e6


@pytest.mark.ci
def test_labels_that_transformers_would_shift_are_refused():
    with pytest.raises(ValueError, match="Shift them"):
        quietly(language_model.gpt2(), language_model.texts(4, [5]), collate=language_model.collate)


@pytest.mark.ci
def test_adafactor_chooses_its_own_rate_and_resumes_in_bfloat16(tmp_path):
    def train(**options):
        module = language_model.gpt2().bfloat16()
        options |= {"optimizer": transformers.Adafactor(module.parameters()), "epochs": 2, "batch_size": 4}
        model = quietly(module, language_model.texts(8, [4]), **options, **language_model.WAYS["own"])
        model.network.float()
        return bits_of(model)

    train(out=tmp_path, max_steps=2)
    assert train(out=tmp_path, resume=True) == train()
