"""Hooks that keep the other ranks from waiting for ever when this one exits or raises."""

import atexit
import contextlib
import functools
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Protocol

from fastdist._comm import launcher
from fastdist._util import forks


class Member(Protocol):
    """This rank's side of a communicator."""

    def _leave(self) -> Callable[[], bool] | None:
        """Do as `Transport.leave`, or return None if the other ranks cannot be told."""

    def _gone_from(self, comm: Any) -> list[int]:
        """Return the ranks that this communicator has seen leave, by their numbers in `comm`."""


_members: list[Member] = []
_unfinished: list[str] = []
_must_finalize = False


def install_hooks() -> None:
    """Install the exit and exception hooks. This loads no MPI, and the hooks do nothing until MPI runs."""
    _register_exit()
    if getattr(sys.excepthook, "func", None) is not _on_exception:
        sys.excepthook = functools.partial(_on_exception, sys.excepthook)


def watch(member: Member) -> None:
    """Have a communicator tell its other ranks when this process ends."""
    install_hooks()
    _register_finalize()
    _members.append(member)


def forget(member: Member) -> None:
    _members.remove(member)


def finalize_at_exit() -> None:
    global _must_finalize
    _must_finalize = True


def leave_unfinished(what: str) -> None:
    """Note a collective in which other ranks may still wait, so that this rank's exit ends the job."""
    _unfinished.append(what)


def gone_from(comm: Any) -> list[int]:
    """Return the ranks of an mpi4py communicator that any of our communicators has seen leave."""
    return sorted({rank for member in tuple(_members) for rank in member._gone_from(comm)})


def unlink_mpich_files() -> None:
    """Unlink MPICH's shared memory, which needs no name once all the ranks have mapped it.

    MPICH itself removes the files only in MPI_Finalize, so a killed job would leave them behind.
    """
    with contextlib.suppress(OSError):
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        for path in set(re.findall(r" (/dev/shm/mpich_shm_\w+)$", mapped, re.MULTILINE)):
            Path(path).unlink(missing_ok=True)


def abort(reason: str, status: int = 1, cause: BaseException | None = None) -> NoReturn:
    """End every rank of the job."""
    mpi = _running_mpi() if threading.current_thread() is threading.main_thread() else None
    with contextlib.suppress(BaseException):
        rank = launcher.rank() if mpi is None else mpi.COMM_WORLD.rank
        detail = "" if cause is None else f"{type(cause).__name__}: {cause}\n"
        sys.stderr.write(f"{detail}fastdist: rank {rank} {reason}; ending the job.\n")
        _flush()
        unlink_mpich_files()
        time.sleep(0.2)  # launchers drop the output that they have not forwarded yet
    if mpi is not None:
        # MPI_Abort waits to be killed by the launcher, which may be out of reach.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(3)
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


@functools.cache
def _register_exit() -> None:
    atexit.register(_on_exit)


@functools.cache
def _register_finalize() -> None:
    """Leave every communicator in a program's MPI.Finalize(), which first deletes COMM_SELF's attributes."""
    mpi = sys.modules["mpi4py.MPI"]
    key = mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave_all())
    mpi.COMM_SELF.Set_attr(key, True)


def _running_mpi() -> Any:
    """Return mpi4py's MPI module if this process may call it now, and otherwise None."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or forks.inherited_mpi:
        return None
    return mpi if mpi.Is_initialized() and not mpi.Is_finalized() else None


def _on_exception(
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    try:
        report(kind, error, trace)
    finally:
        mpi = _running_mpi()
        if mpi is not None and mpi.COMM_WORLD.size > 1:
            abort(f"raised {kind.__name__}", 130 if issubclass(kind, KeyboardInterrupt) else 1)


def _on_exit() -> None:
    mpi = _running_mpi()
    if mpi is not None:
        _leave_all()
        if _must_finalize:
            mpi.Finalize()


def _leave_all() -> None:
    """Leave every communicator. Leaving is a collective, so a rank that waits in another one learns of it."""
    if forks.inherited_mpi:
        return
    try:
        waiting = []
        if not _unfinished:
            for member in _members:
                answered = member._leave()  # which may itself find a collective unfinished
                if answered is not None:
                    waiting.append(answered)
        _members.clear()
        if _unfinished:
            abort(f"never finished {_unfinished[0]}")
        _flush()
        while True:
            waiting = [answered for answered in waiting if not answered()]
            if not waiting:
                return
            time.sleep(0.002)
    except KeyboardInterrupt:
        abort("was interrupted", 130)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
