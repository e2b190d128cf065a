"""Programs in which something goes wrong: `python -m tests.comm.faults NAME FOLDER`, on three ranks."""

import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import fastdist as fd

RANK = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
FOLDER = Path(sys.argv[2])


def introduce():
    """What the test needs to find leftovers."""
    files = re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text())
    (FOLDER / f"{RANK}.tmp").write_text(json.dumps({"pid": os.getpid(), "files": files}))
    (FOLDER / f"{RANK}.tmp").rename(FOLDER / f"{RANK}.json")


def strike(fault):
    """Rank 1 notes the time and fails. It waits for the others, so that no launch time is counted."""
    introduce()
    if RANK == 1:
        while len(list(FOLDER.glob("*.json"))) < 3:
            time.sleep(0.01)
        (FOLDER / "fault").write_text(str(time.time()))
        fault()


def during_a_collective(fault):
    comm = fd.world()
    strike(fault)
    comm.all_reduce(np.ones(100_000))


def divide():
    return 1 / 0


def raises():
    during_a_collective(divide)


def is_killed():
    during_a_collective(lambda: os.kill(os.getpid(), signal.SIGKILL))


def exits():
    during_a_collective(lambda: sys.exit(0))


def exits_without_cleanup():
    during_a_collective(lambda: os._exit(3))


def exits_while_another_is_busy():
    comm = fd.world()
    strike(lambda: sys.exit(3))
    time.sleep(600 * (RANK == 2))
    comm.barrier()


def finalizes():
    during_a_collective(lambda: (sys.modules["mpi4py.MPI"].Finalize(), sys.exit(0)))


def exits_with_a_thread_in_a_collective():
    def leave_a_thread_behind():
        threading.Thread(target=other.barrier, daemon=True).start()
        time.sleep(0.2)
        sys.exit(0)

    other = fd.world().split(0)
    during_a_collective(leave_a_thread_behind)


def raises_before_mpi_starts():
    strike(divide)
    fd.world()


def exits_before_mpi_starts():
    strike(lambda: sys.exit(0))
    fd.world()


def exits_while_mpi_starts():
    strike(lambda: (time.sleep(1), sys.exit(0)))
    fd.world()


def stalls_before_mpi_starts():
    strike(lambda: time.sleep(600))
    fd.world()


def raises_before_the_first_communicator():
    from mpi4py import MPI

    strike(divide)
    fd.Communicator(MPI.COMM_WORLD)


def exits_before_the_first_communicator():
    from mpi4py import MPI

    strike(lambda: sys.exit(0))
    fd.Communicator(MPI.COMM_WORLD, timeout=1)


def exits_before_another_communicator():
    fd.world()
    from mpi4py import MPI

    strike(lambda: sys.exit(0))
    fd.Communicator(MPI.COMM_WORLD)


def hurried():
    fd.world()
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    return fd.Communicator(MPI.COMM_WORLD, timeout=2)


def stalls():
    comm = hurried()
    strike(lambda: time.sleep(600))
    comm.all_reduce(np.ones(3))


def stalls_and_the_error_is_caught():
    try:
        stalls()
    except fd.CollectiveError:
        sys.exit(0)


def disagrees():
    comm = fd.world()
    strike(lambda: comm.all_reduce(np.ones(3, np.int32)))
    comm.all_reduce(np.ones(3, np.float32))


def communicates_in_a_signal_handler():
    comm = fd.world()
    signal.signal(signal.SIGALRM, lambda *_: comm.barrier())
    strike(lambda: (signal.setitimer(signal.ITIMER_REAL, 0.3), comm.barrier()))
    time.sleep(600)


def waits_for_ctrl_c():
    during_a_collective(lambda: time.sleep(600))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
