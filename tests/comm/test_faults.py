"""A fault on one rank ends the job promptly, says why, and leaves nothing behind."""

import json
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.comm.leftovers import is_running, wait_until
from tests.comm.transports import MESSAGES, ON_BOTH_MPIS, ON_BOTH_PATHS, TWO_HOSTS, WINDOW
from tests.support.launch import started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="leftovers are found through /proc")

TRACEBACK = r"in divide\n.*ZeroDivisionError"
LEFT = "rank 1 left early"
UNMET = "deadline has passed.*the creation of a communicator"
LATE = r"rank [02] has waited [\d.]+ s in all_reduce\(sum\) of float64 \(3,\) for rank 1"


def assert_job_fails(fault, patterns, folder, mpi, env, *, seconds=5, interrupt=False):
    with started(3, "-m", "tests.comm.faults", fault, folder, mpi=mpi, env=env) as job:
        wait_until(lambda: (folder / "fault").exists() or job.poll() is not None, 60)
        if interrupt:
            job.send_signal(signal.SIGINT)
        output = "".join(job.communicate(timeout=30))
        ended = time.time()
    assert job.returncode != 0, output
    for pattern in patterns:
        assert re.search(pattern, output, re.DOTALL), output
    assert ended - float((folder / "fault").read_text()) < seconds, output
    ranks = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    assert len(ranks) == 3
    assert wait_until(lambda: not any(is_running(rank["pid"]) for rank in ranks), 2)
    assert not [name for rank in ranks for name in rank["files"] if Path(name).exists()]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def ci(*values):
    """Mark a case whose slow variants, such as those under Open MPI, are run by CI."""
    return pytest.param(*values, marks=pytest.mark.ci)


def name_of(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize("env", ON_BOTH_PATHS)
@pytest.mark.parametrize(
    ("fault", "patterns"),
    [
        ci("raises", [TRACEBACK, "rank 1 raised ZeroDivisionError"]),
        ci("is_killed", ["(?i)killed"]),
        ("exits", [LEFT, r"all_reduce\(sum\)"]),
        ci("disagrees", [r"ranks 0, 2: all_reduce\(sum\) of float32", r"rank 1: all_reduce\(sum\) of int32"]),
        ("exits_before_another_communicator", [LEFT, "the creation of a communicator"]),
        slow("exits_while_another_is_busy", [LEFT]),
        slow("exits_without_cleanup", []),
        slow("finalizes", [LEFT]),
        slow("exits_with_a_thread_in_a_collective", ["rank 1 never finished a collective in|" + LEFT]),
        slow("communicates_in_a_signal_handler", ["A signal handler should only set a flag"]),
    ],
    ids=name_of,
)
def test_a_rank_that(fault, patterns, tmp_path, mpi, env):
    assert_job_fails(fault, patterns, tmp_path, mpi, env)


@pytest.mark.parametrize(
    ("fault", "patterns"),
    [slow("raises", [TRACEBACK]), ("exits", [LEFT]), slow("stalls", [LATE])],
    ids=name_of,
)
def test_a_rank_on_another_host_that(fault, patterns, tmp_path):
    assert_job_fails(fault, patterns, tmp_path, "mpich", TWO_HOSTS, seconds=5 + 2 * (fault == "stalls"))


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize("env", ON_BOTH_PATHS)
@pytest.mark.parametrize(
    ("fault", "patterns"),
    [
        ("stalls", [f"warning: {LATE}.*CollectiveError: The deadline has passed: {LATE}"]),
        slow("stalls_and_the_error_is_caught", [r"rank [02] never finished all_reduce\(sum\)"]),
    ],
    ids=name_of,
)
def test_the_deadline_ends_a_job_whose_rank(fault, patterns, tmp_path, mpi, env):
    assert_job_fails(fault, patterns, tmp_path, mpi, env, seconds=2 + 5)


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize(
    ("fault", "patterns"),
    [
        ("raises_before_mpi_starts", [TRACEBACK]),
        ("raises_before_the_first_communicator", [TRACEBACK, "rank 1 raised"]),
        pytest.param(
            "exits_before_mpi_starts",
            [LEFT + "|process rank 1 .*exiting improperly"],
            marks=[pytest.mark.slow, pytest.mark.ci],
        ),
        slow("exits_while_mpi_starts", [LEFT + "|process rank 1 .*exiting improperly"]),
    ],
    ids=name_of,
)
def test_at_the_start_a_rank_that(fault, patterns, tmp_path, mpi):
    waits_a_second = fault == "exits_while_mpi_starts"
    assert_job_fails(fault, patterns, tmp_path, mpi, WINDOW, seconds=5 + waits_a_second)


@pytest.mark.slow
def test_a_rank_that_exits_before_the_first_communicator_ends_the_job(tmp_path):
    assert_job_fails("exits_before_the_first_communicator", [UNMET], tmp_path, "mpich", WINDOW, seconds=1 + 5)


@pytest.mark.slow
def test_under_open_mpi_it_ends_every_rank(tmp_path):
    """The launcher is not waited for: it can deadlock if a rank is killed in MPI_Finalize, as this one is."""
    program = "-m", "tests.comm.faults", "exits_before_the_first_communicator", tmp_path
    with started(3, *program, mpi="openmpi", env=WINDOW) as job:
        assert wait_until((tmp_path / "fault").exists, 60)
        pids = [json.loads(path.read_text())["pid"] for path in tmp_path.glob("*.json")]
        assert len(pids) == 3
        assert wait_until(lambda: not any(map(is_running, pids)), 1 + 5)
        wait_until(lambda: job.poll() is not None, 3)
        job.kill()
        output = "".join(job.communicate(timeout=30))
    assert re.search(UNMET, output, re.DOTALL), output


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_the_start_of_mpi_has_a_deadline(tmp_path, mpi):
    patterns, env = ["deadline has passed.*the start of MPI"], {**MESSAGES, "FASTDIST_TIMEOUT": "1"}
    assert_job_fails("stalls_before_mpi_starts", patterns, tmp_path, mpi, env, seconds=1 + 5)


@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize("env", ON_BOTH_PATHS)
def test_ctrl_c_ends_every_rank(tmp_path, mpi, env):
    assert_job_fails("waits_for_ctrl_c", [], tmp_path, mpi, env, interrupt=True)
