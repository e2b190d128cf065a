"""Whole jobs of `fd.fit` on modules, with a pretrained network."""

import hashlib
import os
import re
import shutil
import signal

import pytest

pytest.importorskip("torch")

import numpy as np

from tests.support.launch import ROOT, launch, started
from tests.torch.launch import LAUNCHERS, run
from tests.torch.test_distributed import require

pytestmark = pytest.mark.slow
MATRIX = "-m", "tests.torch.fit_matrix"
# One job stops a further run that a later one resumes, and some compare float64 with a plain loop.
TASKS = {("mpirun", 1): ["oracle"], ("mpirun", 2): ["stop"], ("mpirun", 5): ["oracle"]}
TASKS |= {("torchrun", 2): ["oracle"], ("torchrun", 3): ["resume"]}


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_three_networks_give_one_model_file_on_any_ranks_and_when_resumed(tmp_path):
    require("timm")
    found = {"resnet": {}, "unet": {}, "transformer": {}}

    def record(name):
        for network, digests in found.items():
            digests[name] = digest(tmp_path / name / network / "model.safetensors")
        shutil.rmtree(tmp_path / name)

    for launcher in sorted(LAUNCHERS):
        for ranks in 1, 2, 3, 5:
            name = f"{launcher}-{ranks}"
            job = run(launcher, ranks, *MATRIX, tmp_path, name, *TASKS.get((launcher, ranks), ()))
            assert job.returncode == 0, job.stdout + job.stderr
            record(name)
    record("resumed")
    assert [len(set(digests.values())) for digests in found.values()] == [1, 1, 1], found


def test_the_example_learns_and_survives_a_kill(tmp_path):
    require("timm", "PIL")
    from PIL import Image

    random, script = np.random.default_rng(0), ROOT / "examples" / "torch_fine_tune.py"
    for place in range(40):  # noisy stripes, one way or the other
        stripes = np.sin(np.arange(32) * random.uniform(0.5, 1) + random.uniform(0, 6))[:, None, None]
        pixels = (128 + 80 * stripes + random.uniform(-40, 40, (32, 32, 3))).astype(np.uint8)
        (folder := tmp_path / "pictures" / ["across", "down"][place % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.swapaxes(0, place % 2)).save(folder / f"{place}.png")
    command = *MATRIX, script, tmp_path / "pictures"
    with started(4, *command, tmp_path / "killed", env={"PYTHONUNBUFFERED": "1"}) as job:
        next(line for line in job.stdout if line.startswith("epoch 2/5"))
        (proxy,) = children_of(job.pid)
        os.kill(children_of(proxy)[0], signal.SIGKILL)
        assert job.wait(60) != 0
    resumed = launch(4, *command, tmp_path / "killed", timeout=300)
    assert re.search("Resuming the run .* at step [234] of 5", resumed.stdout), (
        resumed.stdout + resumed.stderr
    )
    whole = launch(None, *command, tmp_path / "whole", timeout=300)
    assert "accuracy 100.00% on the 8 test examples" in whole.stdout, whole.stdout + whole.stderr
    assert digest(tmp_path / "killed/model.safetensors") == digest(tmp_path / "whole/model.safetensors")
    assert len(script.read_text().splitlines()) < 30


def children_of(pid):
    with open(f"/proc/{pid}/task/{pid}/children") as file:
        return list(map(int, file.read().split()))


FAULTY = """
import torch, fastdist as fd

class Faulty(torch.nn.BatchNorm1d):
    def forward(self, x):
        if self.training and (x == 20).any():
            raise KeyError("example twenty")
        return super().forward(x)

fd.fit(Faulty(2), (torch.arange(48.0).repeat(2, 1).T, torch.arange(48) % 2))
"""


@pytest.mark.ci
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_exception_on_one_rank_ends_the_job_with_its_traceback(launcher, tmp_path):
    (script := tmp_path / "job.py").write_text(FAULTY)
    job = run(launcher, 2, script, timeout=80)  # less than the deadline
    assert job.returncode != 0
    assert 'raise KeyError("example twenty")' in job.stderr, job.stderr
