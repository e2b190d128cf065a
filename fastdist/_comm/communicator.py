"""A group of MPI ranks."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from fastdist._arguments import integer, real
from fastdist._backend import Array, backend_for
from fastdist._backend.arrays import copy_of
from fastdist._comm.errors import CollectiveError, default_timeout
from fastdist._comm.group import Group

if TYPE_CHECKING:
    from fastdist._comm.topology import Connection

_T = TypeVar("_T")


def is_mpi_communicator(candidate: Any) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(candidate, mpi.Intracomm) and bool(candidate)


class Communicator(Group):
    """MPI ranks whose collectives check that the ranks agree, and have a deadline.

    Creating one is a collective. It lasts as long as the process, so create it once. From then on, an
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
        self.rank, self.size = (0, 1) if mpi4py_comm is None else (mpi4py_comm.rank, mpi4py_comm.size)
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._failure: str | None = None
        if self.size > 1:
            from fastdist._comm import failure, topology

            self._connection: Connection = topology.connect(mpi4py_comm, self._timeout or default_timeout())
            self._transport, self._buffers = self._connection.transport, self._connection.buffers
            failure.watch(self._transport)

    def __repr__(self) -> str:
        return f"<fastdist.Communicator rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: Any) -> "Communicator":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Communicator belongs to its process and cannot be pickled.")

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
        part = self._connection.comm.Split(colors.index(color), self.rank)
        try:
            return Communicator(part, self._timeout)
        finally:
            part.Free()

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        if self.size == 1:
            with backend_for(source).activate():
                target[...] = source
        elif type(source) is np.ndarray and self._buffers.direct is None:
            self._call(self._transport.reduce, source, target, op, what)
        else:
            self._call(self._buffers.reduce, source, target, op, what)

    def _gather(self, array: Array, what: str) -> Array:
        if self.size == 1:
            return copy_of(array)
        return self._call(self._buffers.gather, array, what)

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        if self.size == 1:
            return copy_of(array)
        return self._call(self._buffers.broadcast, array, root, self.rank == root, what)

    def _barrier(self, what: str) -> None:
        if self.size > 1:
            self._call(self._transport.barrier, what)

    def _call(self, collective: Callable[..., _T], *args: Any) -> _T:
        """The last argument is `what`."""
        if os.getpid() != self._pid:
            raise CollectiveError(
                f"A forked child of rank {self.rank} called {args[-1]}. Only the rank itself can communicate; "
                "pass comm=None in the child."
            )
        with self._lock:
            if self._failure is not None:
                raise CollectiveError(
                    f"This communicator is unusable after an earlier error: {self._failure}"
                )
            try:
                return collective(*args)
            except BaseException as error:
                self._abandon(error, args[-1])
                raise

    def _abandon(self, error: BaseException, what: str) -> None:
        """This rank has fallen out of step with the others, for good."""
        if self.size > 1 and self._failure is None:
            from fastdist._comm import failure

            self._failure = str(error) or type(error).__name__
            failure.give_up(self._transport, None if getattr(error, "_shared", False) else what)
