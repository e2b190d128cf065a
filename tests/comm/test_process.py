"""A rank's life from launch to exit: what is no fault, and launches that cannot work."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from fastdist._util import limits
from fastdist._util.threads import cores_per_rank, usable_cores
from tests.comm.transports import ON_BOTH_MPIS, ON_BOTH_PATHS, TWO_HOSTS
from tests.support.launch import ROOT, launch, launcher

WITH_CHILDREN = """
import atexit, os, subprocess, sys, unittest
import numpy as np, fastdist as fd

atexit.register(lambda rank=os.getpid(): os.getpid() == rank and fd.world().barrier())
comm = fd.world()
x = np.arange(2e6).reshape(-1, 2)
fd.set_num_threads(2)
fd.moments(x)

for end, status in [(lambda: sys.exit(7), 7), (lambda: 1 / 0, 1)]:
    if (child := os.fork()) == 0:
        np.testing.assert_allclose(fd.moments(x).mean, [999_999, 1_000_000])
        with unittest.TestCase().assertRaisesRegex(fd.CollectiveError, "forked child"):
            comm.barrier()
        sys.stderr = open(os.devnull, "w")
        end()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status

if comm.rank == 0:
    subprocess.run([sys.executable, "-c", "import fastdist as fd; assert fd.world().size == 1"], check=True)
assert comm.all_reduce(1) == comm.size
"""

ENDS_APART = """
import time, fastdist as fd
comm = fd.world()
comm.split(comm.rank % 2).barrier()
comm._transport._timeout = 0.1
time.sleep(0.8 * (comm.rank == 1))
"""

FINALIZES = """
import unittest, fastdist as fd
from mpi4py import MPI

comm = fd.world()
assert fd.moments([[comm.rank]], comm=MPI.COMM_WORLD).mean == 0.5
MPI.Finalize()
for call in (
    comm.barrier, lambda: fd.Communicator(MPI.COMM_WORLD), lambda: fd.moments([[1]], comm=MPI.COMM_WORLD)
):
    with unittest.TestCase().assertRaisesRegex(fd.CollectiveError, "MPI has been finalized"):
        call()
"""


def assert_silent_success(job):
    assert (job.returncode, job.stdout + job.stderr) == (0, "")


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
def test_children_and_exit_handlers_of_a_rank_do_no_harm(mpi):
    assert_silent_success(
        launch(2, "-c", WITH_CHILDREN, mpi=mpi, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    )


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize("env", ON_BOTH_PATHS)
def test_ranks_may_end_further_apart_than_the_deadline(mpi, env):
    assert_silent_success(launch(3, "-c", ENDS_APART, mpi=mpi, env=env))


def test_ranks_on_several_hosts_end_silently():
    assert_silent_success(launch(3, "-c", ENDS_APART, env=TWO_HOSTS))


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize("env", ON_BOTH_PATHS)
def test_a_program_may_finalize_mpi_itself(mpi, env):
    assert_silent_success(launch(2, "-c", FINALIZES, mpi=mpi, env=env))


@pytest.mark.parametrize(("ranks", "use"), [(None, "fd.world().barrier()"), (2, "fd.moments([[1]])")])
def test_mpi_is_loaded_only_when_needed(ranks, use):
    program = f"import sys, fastdist as fd; {use}; assert 'mpi4py' not in sys.modules"
    assert_silent_success(launch(ranks, "-c", program))


@pytest.mark.parametrize("use", ["fd.world()", "from mpi4py import MPI; fd.Communicator(MPI.COMM_WORLD)"])
def test_a_launcher_that_promises_more_ranks_than_mpi_sees(use):
    job = launch(None, "-c", f"import fastdist as fd; {use}", env={"SLURM_STEP_NUM_TASKS": "4"})
    assert job.returncode == 1
    assert "started 4 ranks" in job.stderr and "no MPI job" in job.stderr and "--mpi=pmix" in job.stderr
    assert "FASTDIST_MPI=0" in job.stderr


@pytest.mark.parametrize("setting", ["FASTDIST_MPI=0", "TORCHELASTIC_RUN_ID=none"])
def test_a_slurm_step_need_not_be_an_mpi_job(setting):
    program = (
        "import sys, fastdist as fd; assert fd.world().size == 1 and 'mpi4py' not in sys.modules;"
        "assert sys.excepthook is sys.__excepthook__;"
        "from mpi4py import MPI; assert fd.Communicator(MPI.COMM_WORLD).size == 1"
    )
    env = dict([setting.split("=")], SLURM_STEP_NUM_TASKS="4")
    assert_silent_success(launch(None, "-c", program, env=env))


THREAD_LEVEL = """
import concurrent.futures, os, sys, time, unittest, mpi4py, threadpoolctl, fastdist as fd
before = set(os.environ)
comm, level = fd.world(), os.environ["MPI4PY_RC_THREAD_LEVEL"]
assert set(os.environ) - before == {"_FASTDIST_RANK_PID"} and mpi4py.rc.initialize

from mpi4py import MPI
assert MPI.Query_thread() == getattr(MPI, f"THREAD_{level.upper()}")
other, refused = comm.split(0), unittest.TestCase().assertRaisesRegex(RuntimeError, f"thread level '{level}'")
with concurrent.futures.ThreadPoolExecutor(1) as thread:
    if level == "funneled":
        with refused:
            thread.submit(other.barrier).result()
    elif comm.rank == 0:
        waiting = thread.submit(comm.barrier)
        while comm._transport._gate.headers()[1] is not None:  # until it waits for rank 1
            time.sleep(0.01)
        with refused:
            other.barrier()
        open(sys.argv[1], "w").close()
        waiting.result()
    else:
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.01)
        comm.barrier()
assert other.all_reduce(1) == 2
"""


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize("level", ["serialized", "funneled"])
def test_the_thread_level_is_honoured_and_kept_to(mpi, level, tmp_path):
    env = {"MPI4PY_RC_THREAD_LEVEL": level, "FASTDIST_SHARED_MEMORY": "1"}
    assert_silent_success(launch(2, "-c", THREAD_LEVEL, tmp_path / "refused", mpi=mpi, env=env, timeout=60))


@pytest.mark.parametrize(
    ("options", "threads", "hinted"),
    [
        ("-n 1", "", True),
        pytest.param("-n 1", "1", False, marks=pytest.mark.slow),
        pytest.param("-n 1 --bind-to none", "", False, marks=pytest.mark.slow),
        ("-n 1 --bind-to core", "", False),
        pytest.param("-n 2", "", True, marks=pytest.mark.slow),
    ],
)
def test_cores_that_open_mpi_leaves_unused_are_pointed_out(options, threads, hinted):
    if min([len(usable_cores()), *limits.cpu_quotas().values()]) < 2:
        pytest.skip("there is only one core")
    (mpirun, *_), env = launcher("openmpi")
    program = "import os, fastdist as fd; fd.world(); print(len(os.sched_getaffinity(0)))"
    job = subprocess.run(
        ["timeout", "60", mpirun, "--allow-run-as-root", *options.split(), sys.executable, "-c", program],
        env={**os.environ, **env, "FASTDIST_NUM_THREADS": threads, "OMP_NUM_THREADS": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    unused = sum(map(int, job.stdout.split())) < len(usable_cores())  # two may be one core's
    assert job.stderr.count("--bind-to none") == (hinted and unused)


@pytest.mark.slow
@pytest.mark.parametrize(("mpi", "library"), [("mpich", "libmpi.so.40"), ("openmpi", "")])
def test_the_launcher_of_another_mpi(mpi, library):
    env = {**launcher("openmpi")[1], "MPI4PY_LIBMPI": library or f"{sys.prefix}/lib/libmpi.so.12"}
    job = launch(2, "-c", "import fastdist as fd; fd.world()", mpi=mpi, env=env)
    assert job.returncode != 0
    assert "another MPI" in job.stderr and "MPI4PY_LIBMPI" in job.stderr, job.stderr


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
def test_no_mpi_library(mpi, tmp_path):
    env = {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    job = launch(2, "-c", "import fastdist as fd; fd.world()", mpi=mpi, env=env)
    assert job.returncode != 0
    assert "cannot load an MPI library" in job.stderr and "pip install mpich" in job.stderr


@pytest.mark.parametrize(
    "setting",
    [
        "FASTDIST_TIMEOUT=soon",
        "FASTDIST_SHARED_MEMORY=no",
        pytest.param("FASTDIST_MPI=no", marks=pytest.mark.slow),
        pytest.param("FASTDIST_CUDA_AWARE_MPI=no", marks=pytest.mark.slow),
    ],
)
def test_a_bad_setting_on_one_rank_is_named_and_ends_the_job(setting):
    name, value = setting.split("=")
    program = f"import os, fastdist as fd\nif os.environ['PMI_RANK'] == '1': os.environ[{name!r}] = {value!r}"
    job = launch(2, "-c", program + "\nfd.world()", timeout=30)
    assert job.returncode != 0 and f"{name} is {value!r}" in job.stderr


LITTLE_SHARED_MEMORY = """
import os, shutil, numpy as np, fastdist as fd
from mpi4py import MPI

if MPI.COMM_WORLD.rank == 0:
    with open("/dev/shm/ballast", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage("/dev/shm").free - 1_000_000)
MPI.COMM_WORLD.Barrier()
comm = fd.world()
assert comm._transport.name == "shared memory"
assert (comm.all_reduce(np.ones(1_000_000)) == 2).all()
"""


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
def test_a_full_dev_shm_is_no_obstacle(mpi):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a private /dev/shm needs root and unshare")
    command, env = launcher(mpi)
    private = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=64m shm /dev/shm; exec "$@"', "sh"]
    words = [*private, "timeout", "60", *command, "-n", "2", sys.executable, "-c", LITTLE_SHARED_MEMORY]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "cwd": ROOT}
    assert_silent_success(subprocess.run(words, env={**os.environ, **env}, **options))


NO_SHARING = """
import os, numpy as np, fastdist as fd
from unittest import mock

with mock.patch("os.readlink", return_value="a file of another container's process"):
    comm = fd.world()
assert comm._transport.name == "MPI"
assert (comm.all_reduce(np.ones(1_000_000)) == 3).all()
"""


def test_ranks_that_cannot_share_memory_use_messages_with_one_note():
    job = launch(3, "-c", NO_SHARING)
    assert (job.returncode, job.stderr.count("cannot share memory"), job.stderr.count("\n")) == (0, 1, 1), (
        job.stderr
    )


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("component", ["pt2pt", "ucx"])
def test_an_mpi_without_shared_windows(component):
    code = "import fastdist as fd; assert fd.world().all_reduce(1) == 2"
    assert_silent_success(launch(2, "-c", code, mpi="openmpi", env={"OMPI_MCA_osc": component}))


THREADS = """
import json, fastdist as fd, threadpoolctl
before = fd.get_num_threads()
if fd.world().rank == 0:
    pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    print(json.dumps([before, fd.get_num_threads(), max(pools, default=1)]))
"""


@pytest.mark.parametrize("chosen", ["", "3"])
def test_kernels_and_blas_share_the_hosts_cores(chosen):
    job = launch(2, "-c", THREADS, env={"FASTDIST_NUM_THREADS": chosen, "OMP_NUM_THREADS": ""})
    before, after, blas = json.loads(job.stdout)
    share = max(1, int(min([len(usable_cores()), *limits.cpu_quotas().values()]) / 2))
    assert before == after == int(chosen or share)
    assert blas <= after


@pytest.mark.parametrize(
    ("cores", "quota", "share"),
    [([range(8)] * 4, 64, 2), ([range(4), range(4, 8)], 64, 4), ([range(64)] * 2, 6, 3)],
    ids=["unbound", "bound by the launcher", "in a container"],
)
def test_a_ranks_part_of_the_host(monkeypatch, cores, quota, share):
    monkeypatch.setattr("fastdist._util.threads.usable_cores", lambda: frozenset(cores[0]))
    monkeypatch.setattr(limits, "cpu_quotas", lambda: {1: quota})
    assert cores_per_rank([frozenset(item) for item in cores]) == share


def test_the_mpi4py_example_learns_its_scale_and_offset():
    job = launch(3, ROOT / "examples" / "mpi4py_batch_norm.py")
    assert (job.returncode, job.stderr) == (0, "")
    assert job.stdout == "100 rows on 3 ranks: gamma [3. 3. 3. 3.], beta [-1. -1. -1. -1.]\n"
