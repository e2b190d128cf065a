"""train.py across two hosts, over TCP."""

import time

import pytest
import safetensors.numpy

from tests.comm.hosts import two_hosts
from tests.comm.leftovers import wait_until
from tests.comm.transports import MESSAGES, WINDOW
from tests.support.launch import launch

pytestmark = pytest.mark.slow
on_both_mpis = pytest.mark.parametrize("mpi", ["mpich", "openmpi"])

TRAIN = ("train.py", "--dtype", "float64", "--max-steps", 20, "--batch-size", 37, "--out")
DEADLINE = 8


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def weights_on_one_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-host") / "run"
    job = launch(4, *TRAIN, folder)
    assert job.returncode == 0, job.stderr
    return safetensors.numpy.load_file(folder / "model.safetensors")


@on_both_mpis
def test_mpi_sees_two_hosts(hosts, mpi):
    program = (
        "import fastdist as fd; comm = fd.world(); from mpi4py import MPI\n"
        "assert MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size == 2\n"
        "assert len(set(MPI.COMM_WORLD.allgather(MPI.Get_processor_name()))) == 2\n"
        "assert comm._transport.name == 'shared memory on each host, MPI between them'"
    )
    job = hosts.start(mpi, "-c", program, env={})
    assert (job.communicate(timeout=60)[0], job.returncode) == ("", 0)


@on_both_mpis
@pytest.mark.parametrize(
    "env", [pytest.param(WINDOW, id="window", marks=pytest.mark.ci), pytest.param(MESSAGES, id="messages")]
)
def test_two_hosts_give_the_weights_of_one(hosts, weights_on_one_host, tmp_path, mpi, env):
    job = hosts.start(mpi, *TRAIN, tmp_path / "run", env=env)
    output = job.communicate(timeout=120)[0]
    assert job.returncode == 0, output
    weights = safetensors.numpy.load_file(tmp_path / "run" / "model.safetensors")
    assert weights.keys() == weights_on_one_host.keys()
    for name, expected in weights_on_one_host.items():
        assert weights[name].tobytes() == expected.tobytes(), name
    # In each step, the float64 x and dy of two dense layers, for at least 18 of the 37 examples.
    assert hosts.bytes_sent_by_second() > 20 * 18 * (64 + 512 + 512 + 256) * 8


@pytest.mark.parametrize("mpi", [pytest.param("mpich", marks=pytest.mark.ci), "openmpi"])
def test_cutting_the_link_ends_the_job_at_the_deadline(hosts, tmp_path, mpi):
    words = ("train.py", "--epochs", 100_000, "--out", tmp_path / "run")
    job = hosts.start(mpi, *words, env={"FASTDIST_TIMEOUT": str(DEADLINE)})
    assert wait_until((tmp_path / "run" / "checkpoint.safetensors").exists, 60)
    assert len(hosts.ranks()) == 4
    hosts.set_link("down")
    cut = time.monotonic()
    assert wait_until(lambda: not hosts.ranks(), DEADLINE + 10)
    assert time.monotonic() - cut > DEADLINE - 1
    if mpi == "openmpi":
        hosts.set_link("up")  # its mpirun waits for word from the other host's daemon
    output = job.communicate(timeout=60 if mpi == "openmpi" else 5)[0]
    assert job.returncode != 0 and "The deadline has passed" in output, output
    assert wait_until(lambda: not hosts.pids(), 5)
