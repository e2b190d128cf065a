"""A group of MPI ranks."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fastdist._backend import Array
from fastdist._backend.arrays import copy_of, overwrite
from fastdist._comm import failure, launcher, thread_level
from fastdist._comm.claims import Claims, claims_among
from fastdist._comm.errors import CLAIMS_MARK, CLOSING, CollectiveError
from fastdist._comm.group import Route
from fastdist._comm.transports.base import Transport
from fastdist._comm.transports.process_group import ProcessGroup
from fastdist._util import forks
from fastdist._util.arguments import integer, real

if TYPE_CHECKING:
    from fastdist._comm.transports.topology import MpiConnection

_T = TypeVar("_T")

# Reasons why a communicator cannot be used.
_ENDED = "MPI has been finalized, or the program is ending."
_CLOSED = (
    "It has been closed, or the mpi4py communicator behind it was freed. To outlast that one, pass "
    "fd.Communicator(comm)."
)
_BUSY = "This rank is inside another collective. A signal handler should only set a flag."


def is_mpi_communicator(candidate: Any) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(candidate, mpi.Intracomm) and bool(candidate)


def check_not_finalized() -> None:
    """Raise if MPI has been finalized. An MPI call would then end the process with no traceback."""
    if sys.modules["mpi4py.MPI"].Is_finalized():
        raise CollectiveError(f"A communicator cannot be used now. {_ENDED}")


class Communicator(ProcessGroup):
    """MPI ranks whose collectives check that the ranks agree, and have a deadline.

    Creating one is a collective. It lasts until `close`, or as long as the process. From then on, an
    uncaught exception on any rank ends the whole job.

    Parameters
    ----------
    mpi4py_comm : mpi4py.MPI.Intracomm or None
        None is this process alone, and needs no MPI.
    timeout : float, optional
        Seconds that a collective may wait. The default is ``FASTDIST_TIMEOUT``, or 1800.

    Attributes
    ----------
    rank, size : int

    Examples
    --------
    >>> comm = fd.Communicator(None)
    >>> comm.rank, comm.size
    (0, 1)
    """

    def __init__(self, mpi4py_comm: Any, timeout: float | None = None) -> None:
        if mpi4py_comm is not None and not is_mpi_communicator(mpi4py_comm):
            raise TypeError(
                f"mpi4py_comm is {mpi4py_comm!r}, but must be an intracommunicator such as MPI.COMM_WORLD."
            )
        self._timeout = None if timeout is None else real("timeout", timeout, positive=True)
        self.rank, self.size = 0, 1
        if mpi4py_comm is not None:
            check_not_finalized()
            launcher.check_library(sys.modules["mpi4py.MPI"])
            self.rank, self.size = mpi4py_comm.rank, mpi4py_comm.size
        self._lock = threading.RLock()
        self._generation = forks.generation
        self._obstacle: str | None = None  # why no collective can start now
        self._is_world = False
        self._kept = False  # whether it outlasts the mpi4py communicator that it was made for
        self._claims = Claims()
        if self.size > 1:
            from fastdist._comm.transports import topology

            self._thread_level = thread_level.provided(sys.modules["mpi4py.MPI"])
            with self._calling_mpi("Communicator"):
                self._connection: MpiConnection = topology.connect(mpi4py_comm, self._timeout)
            self._transport, self._direct = self._connection.transport, self._connection.direct
            self._claims = claims_among(self._connection.world_ranks)
            failure.watch(self)
            launcher.claim_rank()

    def __repr__(self) -> str:
        return f"<fastdist.Communicator rank {self.rank} of {self.size}>"

    def split(self, color: int) -> "Communicator":
        """Return the communicator of the ranks that pass the same `color`, in their order. A collective.

        Examples
        --------
        >>> comm = fd.world()
        >>> comm.split(comm.rank % 2).rank
        0
        """
        color = integer("color", color, -(2**63))
        colors = self._gather(np.array([color]), "split").tolist()
        if self.size == 1:
            return Communicator(None, self._timeout)
        with self._calling_mpi("split"):
            part = self._connection.comm.Split(colors.index(color), self.rank)
            try:
                return Communicator(part, self._timeout)
            finally:
                part.Free()

    def close(self) -> None:
        """Free the communicator's MPI resources and shared memory. A collective.

        The communicator cannot be used afterwards. Closing does nothing to `fd.world()`, to a communicator
        of one rank, or to one that is already unusable.

        Examples
        --------
        >>> part = fd.world().split(0)
        >>> part.close()
        """
        if self.size == 1 or self._is_world or self._generation != forks.generation:
            return
        with self._lock:
            if self._obstacle in (None, _BUSY):
                self._barrier(CLOSING)  # so that the blocking calls below are safe
                self._call(lambda _: self._connection.resources.close(), CLOSING)
                self._obstacle = _CLOSED
                self._transport = self._connection.transport = Transport()  # its memory goes with it
                failure.forget(self)

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        if self.size == 1:
            overwrite(target, source)
        elif self._direct is None and type(source) is np.ndarray:  # the usual case, spared two calls
            self._call(self._transport.reduce, source, target, op, what)
        else:
            if self._direct is not None:
                is_done = self._call(self._direct.reduce, self._transport, source, target, op, what)
                if is_done:
                    return
            super()._reduce(source, target, op, what)

    def _gather(self, array: Array, what: str) -> Array:
        if self.size == 1:
            return copy_of(array)
        if self._direct is not None:
            joined = self._call(self._direct.gather, self._transport, array, what)
            if joined is not None:
                return joined
        return super()._gather(array, what)

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        if self.size == 1:
            return copy_of(array)
        if self._direct is not None:
            result = self._call(self._direct.broadcast, self._transport, array, root, what)
            if result is not None:
                return result
        return super()._broadcast(array, root, what)

    def _barrier(self, what: str) -> None:
        if self.size > 1:
            self._call(self._transport.barrier, what)

    def _route(self, what: str) -> Route:
        return self._transport, self._call

    def _call(self, collective: Callable[..., _T], *args: Any) -> _T:
        """Run one collective at a time, and none after one has failed. The last argument is `what`."""
        what = args[-1]
        if self._generation != forks.generation:
            self._refuse_forked_child(what)
        with self._lock:
            if self._obstacle is not None:
                raise CollectiveError(f"The communicator is unusable for {what}. {self._obstacle}")
            # The usual level needs no guard, and taking the lock again is the cheapest way to do nothing.
            thread_guard = self._lock if self._thread_level == "multiple" else self._calling_mpi(what)
            with thread_guard:
                try:
                    self._obstacle = _BUSY
                    if self._claims.topics:
                        with_claims = what + CLAIMS_MARK + self._claims.take()
                        args = (*args[:-1], with_claims)
                    result = collective(*args)
                    self._obstacle = None
                except BaseException as error:
                    self._abandon(error, what)
                    raise
        return result

    def _calling_mpi(self, what: str) -> AbstractContextManager[None]:
        return thread_level.respecting(self._thread_level, sys.modules["mpi4py.MPI"], what)

    def _abandon(self, error: BaseException, what: str) -> None:
        """Make the communicator unusable, because an error has put this rank out of step with the others."""
        if self.size > 1 and self._obstacle in (None, _BUSY):
            self._obstacle = f"It had an earlier error: {str(error) or type(error).__name__}"
            if not getattr(error, "_shared", False):
                failure.leave_unfinished(what)

    def _leave(self) -> Callable[[], bool] | None:
        """See `failure.Member`."""
        if not self._lock.acquire(timeout=0.5):
            failure.leave_unfinished("a collective in another thread")
            return None
        try:
            obstacle, self._obstacle = self._obstacle, _ENDED
            if obstacle is _BUSY:
                failure.leave_unfinished("an interrupted collective")
            return self._transport.leave() if obstacle is None else None
        finally:
            self._lock.release()

    def _gone_from(self, comm: Any) -> list[int]:
        """See `failure.Member`."""
        if not self._lock.acquire(blocking=False):
            return []
        try:
            gone = self._transport.gone()
            if not gone:
                return []
            ranks = self._connection.comm.group.Translate_ranks(gone, comm.group)
        finally:
            self._lock.release()
        return [rank for rank in ranks if rank >= 0]  # the others are MPI_UNDEFINED
