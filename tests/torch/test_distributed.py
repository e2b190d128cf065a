import importlib.util
import re
import sys

import pytest

pytest.importorskip("torch")

from tests.support.launch import ROOT, checks_in, started
from tests.torch import checks, fit_checks, framework_checks, timm_checks, training_checks, transport_checks
from tests.torch.launch import LAUNCHERS, run, run_checks

MODULES = {"mpirun": [checks, training_checks, fit_checks]}
MODULES["torchrun"] = [*MODULES["mpirun"], transport_checks]
CHECKS = {launcher: [name for m in modules for name in checks_in(m)] for launcher, modules in MODULES.items()}
MARKS = {("torchrun", 3): [], ("mpirun", 2): [pytest.mark.slow, pytest.mark.ci]}
JOBS = [
    pytest.param(launcher, ranks, check, marks=MARKS.get((launcher, ranks), pytest.mark.slow))
    for launcher in CHECKS
    for ranks in (1, 2, 3, 4)
    for check in CHECKS[launcher]
]


@pytest.mark.parametrize(("launcher", "ranks", "check"), JOBS)
def test_on_every_rank(launcher, ranks, check):
    job, passed = run_checks(launcher, ranks, *(module.__name__ for module in MODULES[launcher]))
    assert sum(check in names for names in passed) == ranks, job.stdout + job.stderr
    if check == CHECKS[launcher][-1]:
        assert job.returncode == 0, job.stdout + job.stderr


KILLED = """
import os, signal, sys, time, torch.distributed as dist, fastdist.torch as fdt
rank = int(sys.argv[1])
dist.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
fdt.communicator().barrier()
print(*[line.split(None, 5)[5] for line in open("/proc/self/maps") if "memfd:fastdist" in line], flush=True)
if rank == 1:
    if os.fork() == 0:  # outlives its rank, as a DataLoader's worker may
        time.sleep(5)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)
start = time.monotonic()
try:
    fdt.communicator().barrier()
finally:
    print(time.monotonic() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this shared memory")
def test_a_killed_rank_ends_the_other_and_leaves_no_file(tmp_path):
    """With no launcher, which would end the other itself."""
    store, env = (tmp_path / "store").as_uri(), {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        started(None, "-c", KILLED, 0, store, env=env) as first,
        started(None, "-c", KILLED, 1, store, env=env),
    ):
        output, errors = first.communicate(timeout=120)
    assert re.search("CollectiveError: .* barrier, because another rank has left.* rank 1", errors), errors
    mapped, *_, seconds = output.splitlines()
    assert re.fullmatch(r"/memfd:\S+ \(deleted\)", mapped)
    assert float(seconds) < 4


NO_INPUTS = """
import torch, fastdist.torch as fdt
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(fdt.convert(torch.nn.BatchNorm1d(2)))
with model.join():
    for _ in range(torch.distributed.get_rank()):
        model(torch.ones(4, 2)).sum().backward()
"""


@pytest.mark.slow
def test_a_rank_that_joins_before_its_first_step_ends_the_job_at_once(tmp_path):
    (script := tmp_path / "job.py").write_text(NO_INPUTS)
    job = run("torchrun", 2, script, timeout=80)  # less than the deadline
    assert (job.returncode, "rank 0 ran out of inputs" in job.stderr) == (1, True), job.stderr


def require(*packages):
    """Without importing them here."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        pytest.skip(f"not installed: {', '.join(missing)}")


def timm_job(launcher, ranks, check):
    is_in_ci = (launcher, ranks) == ("mpirun", 2) and "mobilenet" in check
    return pytest.param(launcher, ranks, check, marks=pytest.mark.ci if is_in_ci else ())


TIMM_JOBS = [
    timm_job(launcher, ranks, check)
    for launcher in LAUNCHERS
    for ranks in (2, 3)
    for check in checks_in(timm_checks)
]


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "ranks", "check"), TIMM_JOBS)
def test_timms_models_match_one_process(launcher, ranks, check):
    require("timm")
    # MobileNet's checks have a launch of their own, since CI has time only for them.
    group = [name for name in checks_in(timm_checks) if ("mobilenet" in name) == ("mobilenet" in check)]
    job, passed = run_checks(launcher, ranks, ":".join([timm_checks.__name__, *group]))
    assert sum(check in names for names in passed) == ranks, job.stdout + job.stderr


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("check", checks_in(framework_checks))
def test_a_frameworks_example_matches_one_process(check):
    require("accelerate", "lightning", "transformers")
    job, passed = run_checks("torchrun", 2, framework_checks.__name__)
    assert sum(check in names for names in passed) == 2, job.stdout + job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_compiled_training_with_uneven_and_empty_shards(launcher):
    job, passed = run_checks(launcher, 2, "tests.torch.compiled_checks")
    assert (job.returncode, [len(names) for names in passed]) == (0, [1, 1]), job.stdout + job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_example_learns(launcher, tmp_path):
    script = ROOT / "examples" / f"torch_{launcher}.py"
    job = run(launcher, 3, script, cwd=tmp_path)
    assert job.returncode == 0, job.stdout + job.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]
    assert len(losses) == 3
    assert losses[-1] < losses[0] / 2
    assert len(script.read_text().splitlines()) < 60
