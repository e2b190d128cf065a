"""The transport over MPI's messages and collectives. They are non-blocking, so that a wait can end."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

from fastdist._backend.arrays import in_pieces
from fastdist._comm import tree
from fastdist._comm.errors import CLAIMS_MARK, LEAVING, Deadline, agreed_rows, departure, header
from fastdist._comm.group import UFUNCS
from fastdist._comm.transports import pieces
from fastdist._comm.transports.base import LINGER_SECONDS, Arrival, Buffer, Shard, Transport
from fastdist._comm.transports.exchange import INLINE_BYTES, MAX_COUNT, Combiner, Exchange, Transfer
from fastdist._comm.transports.stragglers import Stragglers
from fastdist._core import HEADER_BYTES, sum_of_two

# Two ranks cannot do better than to swap their arrays, but that takes memory for two more.
_PAIR_BYTES = 1 << 22
_QUICK_TESTS = 200  # how often a request is tested before the deadline's clock is started
# Most ranks end together, and then have no need to tell each other.
_QUIET_LEAVE_SECONDS = 0.5


def finish(
    request: MPI.Request | Transfer, deadline: Deadline, meanwhile: Callable[[float], None] | None = None
) -> None:
    """Poll a request until it is done. Between polls, `meanwhile` is called with the seconds waited."""
    while not request.Test():
        waited = deadline.check()
        if meanwhile is not None:
            meanwhile(waited)
        # Another rank may need this core.
        if waited < 0.05 or meanwhile is None:
            os.sched_yield()
        else:
            time.sleep(2e-4)


@functools.cache
def _reduction(op: str, dtype: np.dtype[Any]) -> Combiner:
    def combine(first: Buffer, second: Buffer) -> Buffer:
        with np.errstate(all="ignore"):
            return UFUNCS[op](first, second)

    quick = op == "sum" and dtype.char in "fd"
    return Combiner(np.asarray, lambda data: data.view(dtype), sum_of_two if quick else combine)


@functools.lru_cache(maxsize=256)
def _subtrees(width: int, statistics: bool) -> Combiner:
    return Combiner(
        np.asarray,
        lambda data: data.view(np.float64).reshape(-1, width),
        lambda *tables: tree.roots(np.concatenate(tables), statistics),
    )


_NOTHING = np.empty(0, np.uint8)
_MEETING = Combiner(np.asarray, np.asarray, lambda *_: _NOTHING)
_CONCATENATION = Combiner(np.asarray, np.asarray, lambda *parts: np.concatenate(parts))


class Messages(Transport):
    """The transport that uses MPI alone.

    Small data travels with the header. For large data the ranks agree first, and then call one of MPI's
    non-blocking collectives.
    """

    name = "MPI"
    sends_in_background = True

    def __init__(self, comm: MPI.Intracomm, hosts: list[list[int]], timeout: float) -> None:
        self.comm, self._timeout = comm, timeout
        self.rank, self.size = comm.rank, comm.size
        self.shard = Shard(0, 1, counts=comm.rank == 0)  # every rank does all the work
        self._who = f"rank {comm.rank}"
        self._exchange, self._stragglers = Exchange(comm, hosts), Stragglers(comm)
        self.background = Exchange(comm, hosts, eager=True)
        self._transfer: Transfer | None = None
        self._headers = bytearray(HEADER_BYTES * comm.size)
        self._meetings = 0
        # An abandoned request may still use its buffers, so they must outlive the exception.
        self._pending: object = None

    def barrier(self, what: str) -> None:
        self._agree(what, _NOTHING, _MEETING)

    def barrier_of_shards(self, what: str) -> None:
        pass

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        if source.nbytes <= (_PAIR_BYTES if self.size == 2 else INLINE_BYTES):
            target[...] = self._agree(what, source, _reduction(op, source.dtype))
        else:
            self.barrier(what)
            self.reduce_over(self.comm, source, target, op, what)

    def total(self, table: Buffer, statistics: bool, what: str) -> Buffer:
        whole = self._agree(what, table, _subtrees(table.shape[1], statistics))
        return tree.total(whole.copy(), statistics)

    def gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> list[Buffer]:
        own = pieces.of_member(self.rank, matrices)
        everyones = self._agree(what, own, self._joining(matrices, tables))
        return pieces.joined(everyones, len(matrices))

    def start_gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> Arrival:
        self.meet_for_transfer(what)
        return self.start_joining(pieces.of_member(self.rank, matrices), matrices, tables)

    def meet_for_transfer(self, what: str) -> None:
        """Agree on a new transfer, and finish the previous one."""
        self.barrier(what)  # so that a rank that is late or astray is named by all
        if self._transfer is not None:
            self._finish(self._transfer, what)

    def start_joining(self, own: list[pieces.Piece], like: list[Buffer], tables: list[bool]) -> Arrival:
        self._transfer = transfer = Transfer(self.background, own, self._joining(like, tables))

        def arrive(what: str) -> list[Buffer]:
            self._finish(transfer, what)
            joined = pieces.joined(transfer.result, len(like))
            transfer.result = None
            if self._transfer is transfer:
                self._transfer = self._pending = None
            return joined

        return arrive

    def reduce_over(self, comm: MPI.Intracomm, source: Buffer, target: Buffer, op: str, what: str) -> None:
        """Reduce with MPI's own collective, among ranks that have agreed, and give NumPy's result."""
        if op != "sum" and source.dtype.kind == "f":
            keys = _ordered_integers(source, op)
            self.reduce_over(comm, keys, keys, op, what)
            target[...] = _flip_negatives(keys).view(source.dtype)
            return
        if op != "sum" and source.dtype.kind == "u":
            # Open MPI 4.1 compares unsigned 64-bit integers as signed ones.
            top_bit = source.dtype.type(1 << (8 * source.itemsize - 1))
            keys = (source ^ top_bit).view(f"i{source.itemsize}")
            self.reduce_over(comm, keys, keys, op, what)
            target[...] = keys.view(source.dtype) ^ top_bit
            return
        if source.itemsize < 4 and op == "sum":
            # Open MPI's vectorised sums of small integers saturate, where NumPy's wrap round.
            wide = source.astype(np.int32)
            self.reduce_over(comm, wide, wide, op, what)
            target[...] = wide
            return
        if source.dtype.kind == "b":
            source, target = source.view(np.uint8), target.view(np.uint8)
        # MPI_IN_PLACE is for all ranks or none, and only some may have passed `out`.
        if not np.may_share_memory(source, target):
            target[...] = source
        for piece in in_pieces(target, MAX_COUNT):
            self._finish(comm.Iallreduce(MPI.IN_PLACE, piece, getattr(MPI, op.upper())), what)

    def gather(self, rows: Buffer, what: str) -> Buffer:
        if rows.dtype != np.uint8:
            return self.gather(rows.view(np.uint8), what).view(rows.dtype)
        # The numbers of rows travel with the header, and so do the rows if they are few.
        small = rows.nbytes <= INLINE_BYTES // self.size
        own = [np.array([[len(rows)]]), rows if small else rows[:0]]
        message = self._agree(what, pieces.encode(pieces.of_member(self.rank, own)), _CONCATENATION)
        lengths, joined = pieces.joined(pieces.decode(message, own), 2)
        counts = lengths[:, 0].tolist()
        if len(joined) == sum(counts):
            return joined
        return self._gather_agreed(rows, counts, what)

    def _gather_agreed(self, rows: Buffer, counts: list[int], what: str) -> Buffer:
        """Gather rows of bytes with MPI's own collectives, once every rank's number of rows is known."""
        joined = np.empty((sum(counts), rows.shape[1]), np.uint8)
        sizes = [count * rows.shape[1] for count in counts]
        starts = list(itertools.accumulate(sizes, initial=0))[:-1]
        flat = joined.reshape(-1)
        if flat.size <= MAX_COUNT:
            self._finish(self.comm.Iallgatherv(rows.reshape(-1), [flat, (sizes, starts), MPI.BYTE]), what)
            return joined
        for rank, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            if rank == self.rank:
                flat[start : start + size] = rows.reshape(-1)
            self._broadcast_agreed(flat[start : start + size], rank, what)
        return joined

    def broadcast(self, data: Buffer, root: int, what: str) -> None:
        if data.nbytes <= INLINE_BYTES:
            own = data if self.rank == root else _NOTHING
            data[...] = self._agree(what, own, _CONCATENATION)
        else:
            self.barrier(what)
            self._broadcast_agreed(data, root, what)

    def shared_zeros(self, size: int, what: str) -> Buffer | None:
        return np.zeros(size, np.uint8)  # each rank has the only shard, so nobody shares them

    def leave(self) -> Callable[[], bool]:
        steps = self._leaving()
        next(steps, None)  # the others may be waiting already

        def answered() -> bool:
            self._stragglers.listen()
            return next(steps, True)

        return answered

    def gone(self) -> list[int]:
        return self._stragglers.gone(self._meetings + 1)

    def drain(self, what: str) -> None:
        """Wait until no message is on its way, since it would reach whatever reuses `comm`. A collective."""
        deadline = Deadline(what, self._timeout, self._who)
        while not self._is_quiet():
            self._stragglers.listen()
            deadline.check()
        finish(self.comm.Ibarrier(), deadline, lambda _: self._stragglers.listen())

    def _leaving(self) -> Iterator[bool]:
        """Take part in the last meeting without blocking: yield False for as long as it is unfinished."""
        start = time.monotonic()

        def requests() -> Iterator[MPI.Request]:
            yield from self._exchange.run(header(LEAVING), _NOTHING, _MEETING)
            if not self._exchange.agreed:
                yield self.comm.Iallgather(header(LEAVING), self._headers)

        for request in requests():
            while not request.Test():
                if time.monotonic() - start > _QUIET_LEAVE_SECONDS:
                    self._stragglers.announce(-(self._meetings + 1))
                yield False
        if self._exchange.agreed:
            # MPI must not be finalized with an announcement still on its way.
            while not self._is_quiet():
                yield False
            request = self.comm.Ibarrier()
            while not request.Test():
                yield False
        else:
            start = time.monotonic()
            while time.monotonic() - start < LINGER_SECONDS:
                yield False

    def _is_quiet(self) -> bool:
        """Return whether all that this rank sent has arrived. An exception may have left a transfer going."""
        return self._stragglers.all_delivered() and (self._transfer is None or self._transfer.Test())

    def _broadcast_agreed(self, data: Buffer, root: int, what: str) -> None:
        for piece in in_pieces(data, MAX_COUNT):
            self._finish(self.comm.Ibcast(piece, root), what)

    def _joining(self, matrices: list[Buffer], tables: list[bool]) -> Combiner:
        return Combiner(
            pieces.encode,
            lambda data: pieces.decode(data if data.flags.owndata else data.copy(), matrices),
            lambda first, second: pieces.combined(first + second, tables),
        )

    def _agree(self, what: str, value: Any, operation: Combiner) -> Any:
        """Check that the ranks agree on `what`, and return the combined value, valid until the next call."""
        self._meetings += 1
        self._run(value, operation, what)
        if self._exchange.agreed:
            if self._transfer is not None:
                self._transfer.Test()  # its next round may be due
            return self._exchange.take_result()
        # Only now are all the headers needed. They may differ just in claims that only some ranks made.
        self._finish(self.comm.Iallgather(header(what), self._headers), what)
        starts = range(0, len(self._headers), HEADER_BYTES)
        headers = [bytes(self._headers[start : start + HEADER_BYTES]) for start in starts]
        agreed_rows(headers)  # raises if the ranks really disagree
        return self._agree(what.partition(CLAIMS_MARK)[0], value, operation)

    def _run(self, value: Any, operation: Combiner, what: str) -> None:
        """Run one exchange. The deadline is set up only if a request is slow, which few are."""
        wait = None
        self._pending = requests = self._exchange.run(header(what), value, operation)
        for request in requests:
            for _ in range(_QUICK_TESTS):
                if request.Test():
                    break
                os.sched_yield()  # another rank may need this core
            else:
                self._pending = request, requests
                wait = wait or self._waiting_for_all(what)
                wait(request)

    def _waiting_for_all(self, what: str) -> Callable[[MPI.Request], None]:
        """Return a function that waits for a request, and meanwhile finds out who is late or has left."""
        deadline = Deadline(what, self._timeout, self._who, lambda: self._stragglers.absent(self._meetings))

        def meanwhile(waited: float) -> None:
            if waited > deadline.warning_time / 2:
                self._stragglers.announce(self._meetings)
            if waited > _QUIET_LEAVE_SECONDS:
                gone = self._stragglers.gone(self._meetings)
                if gone:
                    raise departure(self.rank, what, gone)

        return functools.partial(finish, deadline=deadline, meanwhile=meanwhile)

    def _finish(self, request: MPI.Request | Transfer, what: str) -> None:
        self._pending = request
        finish(request, Deadline(what, self._timeout, self._who))


def _ordered_integers(values: Buffer, op: str) -> Buffer:
    """Return integers that sort as the floats do, except that NaN wins.

    MPI's own minimum or maximum of a NaN differs between ranks.
    """
    keys = _flip_negatives(values.view(f"i{values.itemsize}"))
    limits = np.iinfo(keys.dtype)
    keys[np.isnan(values)] = limits.max if op == "max" else limits.min
    return keys


def _flip_negatives(bits: Any) -> Buffer:
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
