"""The route across hosts: a host's ranks meet in shared memory, and only its first uses the network."""

import functools

import numpy as np

from fastdist._comm.transports import pieces
from fastdist._comm.transports.base import Arrival, Buffer, Shard, Transport
from fastdist._comm.transports.shared import SharedMemory


class TwoLevels(Transport):
    """Combines data within each host, then between the hosts' first ranks, and hands the result back."""

    name = "shared memory on each host, MPI between them"

    def __init__(self, host: SharedMemory, leaders: Transport | None, hosts: list[list[int]]) -> None:
        """`leaders` joins the first ranks of the `hosts`, and is None on every other rank."""
        self._host, self._leaders, self._hosts = host, leaders, hosts
        self.rank, self.size = host.ranks[host.rank], sum(map(len, hosts))
        self.shard = Shard(host.rank, host.size, counts=0 in host.ranks)

    def barrier(self, what: str) -> None:
        self._host.barrier(what)
        if self._leaders is not None:
            self._leaders.barrier(what)
        self._host.barrier(what)

    def barrier_of_shards(self, what: str) -> None:
        self._host.barrier(what)

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        self._host.reduce(source, target, op, what)
        if self._leaders is not None:
            self._leaders.reduce(target, target, op, what)
        self._host.broadcast(target.view(np.uint8), 0, what)

    def gather(self, rows: Buffer, what: str) -> Buffer:
        return self.gather_each([rows], [False], what)[0].copy()

    def broadcast(self, data: Buffer, root: int, what: str) -> None:
        if root in self._host.ranks:
            self._host.broadcast(data, self._host.ranks.index(root), what)
        else:
            self._host.barrier(what)
        if self._leaders is not None:
            root_host = next(number for number, ranks in enumerate(self._hosts) if root in ranks)
            self._leaders.broadcast(data, root_host, what)
        self._host.broadcast(data, 0, what)

    def gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> list[Buffer]:
        arrive = self.start_gather_each(matrices, tables, what)
        return arrive(what)

    def start_gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> Arrival:
        host = self._host
        wholes, lengths = host.post(matrices, what)
        if self._leaders is None:
            # The host's first rank will post everyone's rows, and this rank adds none.
            return functools.partial(host.gather_each, [matrix[:0] for matrix in matrices], tables)
        own = []
        for number, whole in enumerate(wholes):
            by_rank = np.split(whole, lengths[:-1, number].cumsum())
            for rank, rows in zip(host.ranks, by_rank, strict=True):
                own.append(pieces.Piece(rank, number, rows))
        # A copy, since the host's memory has other uses before the transfer ends.
        own = pieces.decode(pieces.encode(pieces.combined(own, tables)), matrices)
        arrive = self._leaders.start_joining(own, matrices, tables)
        return lambda what: host.gather_each(arrive(what), tables, what)

    def shared_zeros(self, size: int, what: str) -> Buffer | None:
        memory = self._host.shared_zeros(size, what)
        return memory if all(self.gather_json(memory is not None, what)) else None
