"""Whether this process is a forked child, in which neither the parent's threads nor its MPI may be used."""

import os
import sys

# The number of forks between the first process and this one. Asking for the pid would cost a system call.
generation = 0
inherited_mpi = False  # whether MPI was running in an ancestor when it forked


def _after_fork() -> None:
    global generation, inherited_mpi
    generation += 1
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        inherited_mpi = True


os.register_at_fork(after_in_child=_after_fork)
