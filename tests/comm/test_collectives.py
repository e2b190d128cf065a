import pickle

import numpy as np
import pytest

import fastdist as fd
from tests.comm import collective_checks
from tests.comm.transports import MESSAGES, ON_BOTH_PATHS, TWO_HOSTS, WINDOW
from tests.support.launch import assert_check_passes, checks_in, launch

slow = pytest.mark.slow


@pytest.mark.parametrize("name", checks_in(collective_checks))
@pytest.mark.parametrize(
    ("mpi", "ranks", "env"),
    [
        pytest.param("mpich", 3, WINDOW, id="window"),
        pytest.param("mpich", 3, MESSAGES, id="messages"),
        pytest.param("mpich", 3, TWO_HOSTS, id="hosts-of-2-and-1"),
        pytest.param("mpich", 5, TWO_HOSTS, id="hosts-of-3-and-2", marks=slow),
        pytest.param("openmpi", 4, WINDOW, id="openmpi-window", marks=slow),
        pytest.param("openmpi", 4, MESSAGES, id="openmpi-messages", marks=[slow, pytest.mark.ci]),
    ],
)
def test_collectives(name, mpi, ranks, env):
    assert_check_passes(collective_checks, name, ranks, mpi=mpi, env=env)


def test_one_process_alone_gets_copies():
    comm, x = fd.Communicator(None), np.arange(6.0).reshape(2, 3).T
    for result in (comm.all_reduce(x, "mean"), comm.all_gather(x), comm.split(3).broadcast(x)):
        np.testing.assert_array_equal(result, x, strict=True)
        assert not np.shares_memory(result, x)


def test_bad_arguments_to_a_communicator():
    with pytest.raises(TypeError, match="mpi4py_comm is 'auto'"):
        fd.Communicator("auto")
    with pytest.raises(ValueError, match="timeout is 0"):
        fd.Communicator(None, timeout=0)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(fd.world())


PAST_32_BITS = """
import numpy as np, fastdist as fd

comm, size = fd.world(), 2**31 + 9
places = [0, 2**31 - 1, 2**31, size - 1]
x = np.zeros(size, np.uint8)
x[places] = np.array([1, 2, 3, 4]) * (comm.rank + 1)

def check(result, values):
    assert (result[places].tolist(), np.count_nonzero(result[:size])) == (values, 4)

check(comm.all_reduce(x), [3, 6, 9, 12])
check(comm.broadcast(x, 1), [2, 4, 6, 8])
joined = comm.all_gather(x[: 1 if comm.rank else size])
check(joined, [1, 2, 3, 4])
assert joined[size:].tolist() == [2]
"""


@slow
@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
@pytest.mark.parametrize("env", ON_BOTH_PATHS)
def test_more_than_2_to_the_31_elements(mpi, env):
    """Needs about 6 GB."""
    job = launch(2, "-c", PAST_32_BITS, mpi=mpi, env=env, timeout=300)
    assert job.returncode == 0, job.stdout + job.stderr
