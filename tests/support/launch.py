"""Real `mpirun` launches, always with a timeout."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OPEN_MPI = Path("/usr/bin/mpirun.openmpi")


def launcher(mpi="mpich"):
    """The start of the command line, and the environment that makes mpi4py load the matching library."""
    if mpi == "mpich":
        mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
        if mpirun is None:
            pytest.skip("there is no mpirun")
        return [mpirun], {}
    if not OPEN_MPI.exists():
        pytest.skip("Debian's openmpi-bin is not installed")
    command = [str(OPEN_MPI), "--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]
    settings = {"OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}
    return command, {"MPI4PY_LIBMPI": "libmpi.so.40", **settings}


@contextlib.contextmanager
def started(ranks, *args, env=None, cwd=ROOT, mpi="mpich"):
    """A running `mpirun -n ranks python *args` (plain `python` if ranks is None), ended on the way out."""
    command, settings = ([], {}) if ranks is None else launcher(mpi)
    command += [] if ranks is None else ["-n", str(ranks)]
    process = subprocess.Popen(
        [*command, sys.executable, *map(str, args)],
        env={**os.environ, **settings, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # a launcher passes this on to its ranks, which it cannot do for a kill
            try:
                process.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()


def launch(ranks, *args, timeout=120, **options):
    with started(ranks, *args, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def checks_in(module):
    return [name for name in vars(module) if name.startswith("check_")]


@functools.cache
def _launch_checks(module_name, ranks, mpi, env):
    with tempfile.TemporaryDirectory() as folder:
        job = launch(ranks, "-m", "tests.support.checks", module_name, folder, mpi=mpi, env=dict(env))
        passed = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    return job, passed


def assert_check_passes(module, name, ranks, *, mpi="mpich", env=None):
    """One launch runs every `check_*` function of the module on every rank; each test reads its result."""
    job, passed = _launch_checks(module.__name__, ranks, mpi, tuple(sorted((env or {}).items())))
    assert sum(name in names for names in passed) == ranks, job.stdout + job.stderr
    if name == checks_in(module)[-1]:
        assert job.returncode == 0, job.stdout + job.stderr
