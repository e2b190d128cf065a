"""The end of a rank, by exception or by exit, never leaves the others waiting."""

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
        """As `Transport.leave`; None if there is nobody to tell."""

    def _gone_from(self, comm: Any) -> list[int]:
        """The ranks of another mpi4py communicator that this one has seen leave."""


_members: list[Member] = []
_unfinished: list[str] = []
_must_finalize = False


def install_hooks() -> None:
    """Loads no MPI, and the hooks do nothing until it runs."""
    _register_exit()
    if getattr(sys.excepthook, "func", None) is not _on_exception:
        sys.excepthook = functools.partial(_on_exception, sys.excepthook)


def watch(member: Member) -> None:
    install_hooks()
    _register_finalize()
    _members.append(member)


def forget(member: Member) -> None:
    _members.remove(member)


def finalize_at_exit() -> None:
    global _must_finalize
    _must_finalize = True


def leave_unfinished(what: str) -> None:
    """Other ranks may wait in this collective for good, so this rank's exit must end the job."""
    _unfinished.append(what)


def gone_from(comm: Any) -> list[int]:
    return sorted({rank for member in tuple(_members) for rank in member._gone_from(comm)})


def unlink_mpich_files() -> None:
    """MPICH removes its shared memory only in MPI_Finalize. Once all ranks map it, it needs no name."""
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
    """MPI deletes COMM_SELF's attributes first thing in a program's own MPI.Finalize()."""
    mpi = sys.modules["mpi4py.MPI"]
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave_all()), True)


def _running_mpi() -> Any:
    mpi = None if forks.inherited_mpi else sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _on_exception(
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    try:
        report(kind, error, trace)
    finally:
        if (mpi := _running_mpi()) is not None and mpi.COMM_WORLD.size > 1:
            abort(f"raised {kind.__name__}", 130 if issubclass(kind, KeyboardInterrupt) else 1)


def _on_exit() -> None:
    if (mpi := _running_mpi()) is not None:
        _leave_all()
        if _must_finalize:
            mpi.Finalize()


def _leave_all() -> None:
    """Leaving is each communicator's last collective, so a rank that waits in another one learns of it."""
    if forks.inherited_mpi:
        return
    try:
        waiting = [] if _unfinished else [answered for member in _members if (answered := member._leave())]
        _members.clear()
        if _unfinished:
            abort(f"never finished {_unfinished[0]}")
        _flush()
        while waiting := [answered for answered in waiting if not answered()]:
            time.sleep(0.002)
    except KeyboardInterrupt:
        abort("was interrupted", 130)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
