"""What a communicator takes as it is made, and gives back as it is closed."""

import gc
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fastdist as fd
from fastdist._comm import failure
from tests.comm.transports import MESSAGES, ON_BOTH_MPIS, TWO_HOSTS, WINDOW
from tests.support.launch import assert_check_passes, checks_in


def mpi():
    return sys.modules["mpi4py.MPI"]


def holdings():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return np.array([pages * os.sysconf("SC_PAGE_SIZE") / 2**20, mappings, len(os.listdir("/proc/self/fd"))])


def check_what_is_made_for_a_users_communicator_goes_when_it_is_freed():
    def cycle(times):
        for _ in range(times):
            comm = mpi().COMM_WORLD.Dup()
            assert fd.moments([[comm.rank]], comm=comm).mean == (comm.size - 1) / 2
            comm.Free()
        return holdings(), len(failure._members)

    (before, members), (after, later) = cycle(5), cycle(int(os.environ["CYCLES"]))
    assert (after - before < [4, 8, 4]).all() and later == members, (before, after)


def check_a_closed_communicator_says_so_and_leaves_the_others_alone():
    world = fd.world()
    part = world.split(0)
    assert part.all_reduce(np.ones(100_000))[-1] == world.size
    part.close()
    part.close()
    with pytest.raises(fd.CollectiveError, match="It has been closed"):
        part.barrier()
    world.close()
    assert world.all_reduce(1) == world.size


def check_a_late_ranks_announcements_do_not_outlive_the_communicator():
    comm = fd.Communicator(mpi().COMM_WORLD, timeout=30)
    if stragglers := getattr(comm._transport, "_stragglers", None):
        stragglers.announce(-1)
    time.sleep(0.05 * comm.rank)
    comm.close()
    comm = fd.Communicator(mpi().COMM_WORLD)
    comm.barrier()
    assert comm._transport.gone() == []
    comm.close()


def check_only_what_holds_on_to_a_group_outlasts_the_users_communicator():
    first, second = mpi().COMM_WORLD.Dup(), mpi().COMM_WORLD.Dup()
    strategy, own = fd.MultiWorkerMirroredStrategy(comm=first), fd.Communicator(second)
    y, saved = fd.batch_norm_forward([[1.0], [2.0]], comm=second)
    first.Free()
    second.Free()
    assert strategy.reduce("sum", strategy.run(lambda: 1)) == own.all_reduce(1) == own.size
    with pytest.raises(fd.CollectiveError, match=r"was freed.*fd.Communicator\(comm\)"):
        fd.batch_norm_backward(y, saved)


def check_mpi_is_asked_about_cuda_only_where_that_is_safe_and_of_use():
    def asked_and_direct(*, imported, standard=(4, 1), setting=""):
        with (
            mock.patch("importlib.util.find_spec"),  # CuPy is installed
            mock.patch("os.path.exists", return_value=False),  # and there is no GPU
            mock.patch.dict(sys.modules, cupy=mock.Mock() if imported else None),
            mock.patch.dict(os.environ, FASTDIST_CUDA_AWARE_MPI=setting),
            mock.patch.multiple(mpi(), get_vendor=lambda: ("MPICH", ()), Get_version=lambda: standard),
            mock.patch("ctypes.CDLL") as library,
        ):
            comm = fd.Communicator(mpi().COMM_WORLD)
        comm.close()
        return library().MPIX_Query_cuda_support.called, comm._direct is not None

    assert asked_and_direct(imported=True) == (True, True)
    assert asked_and_direct(imported=False) == (False, False)
    assert asked_and_direct(imported=True, standard=(3, 1)) == (False, False)
    assert asked_and_direct(imported=True, standard=(3, 1), setting="1") == (False, True)
    assert asked_and_direct(imported=True, setting="0") == (False, False)


def check_a_rank_that_closes_alone_is_an_error_and_no_hang():
    comm = fd.world().split(0)
    with pytest.raises(fd.CollectiveError, match="rank 0: the closing of a communicator"):
        comm.close() if comm.rank == 0 else comm.barrier()


SELF = sys.modules[__name__]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="holdings are found in /proc")


@pytest.mark.parametrize("name", checks_in(SELF))
@pytest.mark.parametrize("mpi", ON_BOTH_MPIS)
@pytest.mark.parametrize(("ranks", "env"), [(2, WINDOW), (2, MESSAGES)], ids=["window", "messages"])
def test_on_one_host(name, mpi, ranks, env):
    assert_check_passes(SELF, name, ranks, mpi=mpi, env={**env, "CYCLES": "15"})


@pytest.mark.parametrize("name", checks_in(SELF))
def test_on_two_hosts(name):
    assert_check_passes(SELF, name, 3, env={**TWO_HOSTS, "CYCLES": "5"})


@pytest.mark.slow
@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_more_communicators_than_mpi_has(mpi):
    assert_check_passes(SELF, checks_in(SELF)[0], 2, mpi=mpi, env={**WINDOW, "CYCLES": "1000"})
