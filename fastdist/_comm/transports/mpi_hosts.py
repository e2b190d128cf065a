"""Two levels under MPI, whose messages carry all that is small, and name a late rank on every host."""

from collections.abc import Callable

from mpi4py import MPI

from fastdist._comm.transports import pieces
from fastdist._comm.transports.base import Arrival, Buffer, Transport
from fastdist._comm.transports.exchange import INLINE_BYTES, Exchange
from fastdist._comm.transports.mpi import Messages
from fastdist._comm.transports.shared import SharedMemory
from fastdist._comm.transports.two_levels import TwoLevels


class _Leaders(Transport):
    """The hosts' first ranks. All the ranks have agreed before they are called, so they only move data."""

    def __init__(self, everyone: Messages, comm: MPI.Intracomm) -> None:
        self._everyone, self._comm = everyone, comm

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        self._everyone.reduce_over(self._comm, source, target, op, what)

    def start_joining(self, own: list[pieces.Piece], like: list[Buffer], tables: list[bool]) -> Arrival:
        return self._everyone.start_joining(own, like, tables)


class MpiHosts(TwoLevels):
    """Sends small data as messages among `everyone`, and combines large data within each host first."""

    sends_in_background = True

    def __init__(
        self, everyone: Messages, host: SharedMemory, leaders: MPI.Intracomm, hosts: list[list[int]]
    ) -> None:
        super().__init__(host, _Leaders(everyone, leaders) if leaders else None, hosts)
        self.everyone = everyone
        if leaders:
            everyone.background = Exchange(everyone.comm, [ranks[:1] for ranks in hosts], eager=True)

    def barrier(self, what: str) -> None:
        self.everyone.barrier(what)

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        if source.nbytes <= INLINE_BYTES:
            self.everyone.reduce(source, target, op, what)
        else:
            self.everyone.barrier(what)
            super().reduce(source, target, op, what)

    def gather(self, rows: Buffer, what: str) -> Buffer:
        return self.everyone.gather(rows, what)

    def broadcast(self, data: Buffer, root: int, what: str) -> None:
        self.everyone.broadcast(data, root, what)

    def total(self, table: Buffer, statistics: bool, what: str) -> Buffer:
        return self.everyone.total(table, statistics, what)

    def start_gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> Arrival:
        self.everyone.meet_for_transfer(what)
        return super().start_gather_each(matrices, tables, what)

    def leave(self) -> Callable[[], bool]:
        return self.everyone.leave()

    def gone(self) -> list[int]:
        return self.everyone.gone()
