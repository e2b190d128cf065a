"""Starting MPI, which by itself would wait forever for a rank that has already ended."""

import contextlib
import ctypes
import os
import sys
import threading
from typing import Any

from fastdist._comm import failure, launcher, thread_level
from fastdist._comm.errors import CollectiveError, Deadline, default_timeout
from fastdist._util.arguments import choice

_POLL_SECONDS = 0.25
# A launcher that is still starting its ranks also has too few, but not the same few for this long.
_POLLS_TO_BE_SURE = 6
_YIELD = "OMPI_MCA_mpi_yield_when_idle"  # or it spins for whole time slices when ranks outnumber cores


def start_mpi() -> Any:
    """Return mpi4py's MPI module, initialized. A collective, unless the program has done it."""
    timeout = default_timeout()
    with contextlib.ExitStack() as undo:
        if _YIELD not in os.environ:
            os.environ[_YIELD] = "1"
            undo.callback(os.environ.pop, _YIELD, None)
        mpi = sys.modules.get("mpi4py.MPI") or _load()
        if mpi.Is_initialized():
            return mpi
        launcher.check_library(mpi)
        launcher.warn_of_a_step_without_pmi(mpi)
        level, started = _wanted_level(mpi), threading.Event()
        watchdog = threading.Thread(target=_watch, args=(started, timeout), daemon=True)
        watchdog.start()
        try:
            _initialize(mpi, level)
        finally:
            started.set()
        watchdog.join()
    failure.finalize_at_exit()
    return mpi


def library_for_jobs() -> str:
    """Name the MPI library that a job would load, for a process that will not start it itself."""
    try:
        return launcher.library_name(sys.modules.get("mpi4py.MPI") or _load())
    except RuntimeError:
        return "none that mpi4py can load; load your cluster's MPI module, or run `pip install mpich`"


def _load() -> Any:
    """Import mpi4py's MPI module without starting MPI."""
    try:
        import mpi4py

        # Left to itself, mpi4py starts MPI unwatched, and finalizes it in forked children too.
        before, mpi4py.rc.initialize = mpi4py.rc.initialize, False
        try:
            from mpi4py import MPI
        finally:
            mpi4py.rc.initialize = before
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "This process was started by an MPI launcher, but mpi4py cannot load an MPI library. Load your "
            "cluster's MPI module or, on one machine, run `pip install mpich` and use the mpirun that it "
            f"brings. {launcher.RUN_ALONE} mpi4py said: {error}"
        ) from None
    return MPI


def _wanted_level(mpi: Any) -> int:
    """Return the thread level to ask for. mpi4py has copied its environment variables to `rc` by now."""
    rc = sys.modules["mpi4py"].rc
    level = choice("MPI4PY_RC_THREAD_LEVEL", rc.thread_level, thread_level.LEVELS)
    if not rc.threads:
        level = "single"
    return getattr(mpi, f"THREAD_{level.upper()}")


def _initialize(mpi: Any, level: int) -> None:
    """Start MPI through ctypes. mpi4py's Init_thread would hold the GIL, and so stop the watchdog."""
    try:
        init_thread = ctypes.CDLL(mpi.__file__).MPI_Init_thread
    except (OSError, AttributeError):
        mpi.Init_thread(level)
        return
    provided = ctypes.c_int()
    code = init_thread(None, None, level, ctypes.byref(provided))
    if code:
        raise mpi.Exception(code)
    if sys.modules["mpi4py"].rc.errors == "exception":
        for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
            comm.Set_errhandler(mpi.ERRORS_RETURN)


def _watch(started: threading.Event, timeout: float) -> None:
    """End the job if a rank has left or the deadline passes. No exception can make MPI_Init return."""
    deadline = Deadline("the start of MPI", timeout, f"rank {launcher.rank()}")
    ended, polls = "", 0
    while not started.wait(_POLL_SECONDS):
        before, ended = ended, launcher.ended_neighbours()
        polls = polls + 1 if ended and ended == before else 0
        if polls == _POLLS_TO_BE_SURE:
            failure.abort(f"cannot start MPI, because {ended} left early")
        try:
            deadline.check()
        except CollectiveError as error:
            failure.abort("cannot start MPI", cause=error)
