import re

import pytest

pytest.importorskip("torch")

from tests.support.launch import ROOT, checks_in
from tests.torch import checks
from tests.torch.launch import LAUNCHERS, run, run_checks

RANKS = [pytest.param(1, marks=pytest.mark.slow), 2, 3, pytest.param(4, marks=pytest.mark.slow)]


@pytest.mark.parametrize("check", checks_in(checks))
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_on_every_rank(launcher, ranks, check):
    job, passed = run_checks(launcher, ranks, checks.__name__)
    assert sum(check in names for names in passed) == ranks, job.stdout + job.stderr
    if check == checks_in(checks)[-1]:
        assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_compiled_training_with_uneven_and_empty_shards(launcher):
    job, passed = run_checks(launcher, 2, "tests.torch.compiled_checks")
    assert (job.returncode, [len(names) for names in passed]) == (0, [1, 1]), job.stdout + job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_example_learns(launcher):
    script = ROOT / "examples" / f"torch_{launcher}.py"
    job = run(launcher, 3, script)
    assert job.returncode == 0, job.stdout + job.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]
    assert len(losses) == 3
    assert losses[-1] < losses[0] / 2
    assert len(script.read_text().splitlines()) < 60
