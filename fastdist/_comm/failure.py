"""The end of a rank, by exception or by exit, never leaves the others waiting."""

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from mpi4py import MPI

from fastdist._comm.transport import Transport

_pid = os.getpid()
_healthy: list[Transport] = []
_abandoned: list[str] = []


def watch(transport: Transport) -> None:
    _install_hooks()
    _healthy.append(transport)


def give_up(transport: Transport, unfinished: str | None) -> None:
    """`unfinished` names a collective in which other ranks may still be waiting."""
    _healthy.remove(transport)
    if unfinished is not None:
        _abandoned.append(unfinished)


@functools.cache
def _install_hooks() -> None:
    sys.excepthook = functools.partial(_on_exception, sys.excepthook)
    atexit.register(_on_exit)
    # MPI deletes COMM_SELF's attributes first thing in a program's own MPI.Finalize().
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _on_exit()), True)


def _is_running_rank() -> bool:
    return os.getpid() == _pid and not MPI.Is_finalized()


def _on_exception(
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    try:
        report(kind, error, trace)
    finally:
        if _is_running_rank():
            _abort(f"raised {kind.__name__}", 130 if issubclass(kind, KeyboardInterrupt) else 1)


def _on_exit() -> None:
    if not _is_running_rank():
        return
    if _abandoned:
        _abort(f"never finished {_abandoned[0]}", 1)
    # Leaving is each transport's last collective, so a rank that waits in another one learns of it.
    waiting = [transport.leave() for transport in _healthy]
    _healthy.clear()
    _flush()
    try:
        while waiting := [answered for answered in waiting if not answered()]:
            time.sleep(0.002)
    except KeyboardInterrupt:
        _abort("was interrupted", 130)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _abort(reason: str, status: int) -> NoReturn:
    with contextlib.suppress(BaseException):
        sys.stderr.write(f"fastdist: rank {MPI.COMM_WORLD.rank} {reason}; ending the job.\n")
        _flush()
        time.sleep(0.2)  # launchers drop the output that they have not forwarded yet
    MPI.COMM_WORLD.Abort(status)
    os._exit(status)
