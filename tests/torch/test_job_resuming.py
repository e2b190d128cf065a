"""A module's run resumes as itself, and refuses to resume as another."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import default_collate

import fastdist as fd
from tests.torch.fit_networks import bits_of, quietly
from tests.torch.job_parts import (
    PAIRS,
    SHORT,
    X,
    assert_resumes_as_unbroken,
    linear,
)
from tests.torch.job_parts import no_curves as no_curves  # a fixture of every test here
from tests.torch.jobs import assert_same_weights


class Annealed(nn.Module):
    """Its state is in a number, in a buffer that is not persistent, and in one that starts as None."""

    def __init__(self):
        super().__init__()
        self.body, self.calls = linear(), 0
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.register_buffer("shift", None)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.scale = self.scale * 0.9
            self.shift = torch.arange(3.0) if self.shift is None else self.shift / 2
        return self.body(x) * self.scale * (1 + self.calls) + (0 if self.shift is None else self.shift)


def test_what_forward_changes_survives_a_resume_and_the_model_file(tmp_path):
    model = assert_resumes_as_unbroken(lambda **more: quietly(Annealed(), PAIRS, **SHORT, **more), tmp_path)
    assert model.network.calls == 6
    loaded = fd.load_model(tmp_path / "model.safetensors", Annealed())
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


class Activated(nn.Module):
    activation = nn.Identity  # a class, so that nothing but the code differs

    def __init__(self):
        super().__init__()
        self.body = linear()

    def forward(self, x):
        return self.body(self.activation()(x))


def changed_job(change, monkeypatch):
    module, options = Activated(), {}
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.5 if change == "momentum" else 0.9)
    limit = 2.0 if change == "clipping" else 1.0
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(module.parameters(), limit) * 0 or None
    )
    module.body[2].p = 0.5 if change == "body.2.p" else 0.0
    module.body[0].bias.requires_grad_(change != "requires_grad")
    if change == "body.1 is ReLU":
        module.body[1] = nn.ReLU()
    if change == "code gives other outputs":
        monkeypatch.setattr(Activated, "activation", nn.ReLU)
    options |= {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)} if change == "label_smoothing" else {}
    options |= {"collate": default_collate} if change == "collate" else {}
    options |= {"schedule": lr_scheduler.StepLR(optimizer, 1)} if change == "StepLR" else {}
    return {"network": module, "data": PAIRS, "optimizer": optimizer, **options}


CHANGES = ["momentum", "clipping", "body.2.p", "requires_grad", "body.1 is ReLU", "code gives other outputs"]


@pytest.mark.parametrize("change", [*CHANGES, "label_smoothing", "collate", "StepLR"])
def test_a_resume_that_differs_is_refused_by_name_and_changes_nothing(change, tmp_path, monkeypatch):
    quietly(**changed_job(None, monkeypatch), epochs=1, out=tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    job = changed_job(change, monkeypatch)
    with pytest.raises(ValueError, match=f"cannot resume the run.*{change}"):
        quietly(**job, epochs=2, out=tmp_path, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert_same_weights(job["network"], Activated(), 0)
    assert not job["optimizer"].state


def test_a_finished_run_whose_on_epoch_changed_a_mode_gives_its_model_again(tmp_path):
    def train():
        module = nn.Sequential(nn.BatchNorm1d(4).double(), linear())
        options = {"on_epoch": lambda _: module[0].eval(), "out": tmp_path, "resume": True}
        return bits_of(quietly(module, PAIRS, epochs=1, batch_size=8, **options))

    first, path = train(), tmp_path / "model.safetensors"
    content = path.read_bytes()
    path.unlink()
    assert (train(), path.read_bytes()) == (first, content)
