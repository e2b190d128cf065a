"""The transport between the ranks of one host: a window of shared memory, and a gate of atomics in it."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastdist import _core
from fastdist._backend.arrays import in_pieces
from fastdist._comm import memory
from fastdist._comm.errors import (
    LEAVING,
    Deadline,
    agreed_rows,
    departure,
    header,
    naming,
)
from fastdist._comm.group import UFUNCS
from fastdist._comm.transports.base import LINGER_SECONDS, Buffer, Shard, Transport

# Longer messages go through in pieces, which stay in the cache and need little shared memory.
SLOT_BYTES = 1 << 18
_MOST_LAYOUTS = 64


def window_bytes(ranks: int) -> int:
    """Return the size of the window: a mailbox, two slots and a flag for each rank."""
    return ranks * (_core.MAILBOX_BYTES + 2 * SLOT_BYTES + 1)


def _combine(rows: Buffer, op: str) -> Buffer:
    with np.errstate(all="ignore"):
        return UFUNCS[op].reduce(rows, axis=0, dtype=rows.dtype)


class _PostedMatrices(NamedTuple):
    """Where `post` puts some matrices in shared memory."""

    wholes: list[Buffer]  # each matrix, with the rows of all the ranks
    own_rows: list[Buffer]  # the part of each that this rank writes


class SharedMemory(Transport):
    """The transport within a host: each rank writes to its own slot, meets the others, and reads theirs.

    There are two sets of slots, used by alternate meetings: a rank cannot come round to writing a slot
    again until everyone has reached the meeting in between, and so has finished reading it.
    """

    name = "shared memory"

    def __init__(
        self,
        window: Buffer,
        ranks: list[int],
        me: int,
        crowded: bool,
        timeout: float,
        poll: Callable[[], object],
    ) -> None:
        """`window` is zeroed memory that the `ranks` share. `poll` is called repeatedly while one is late."""
        self.ranks, self.rank, self.size = ranks, ranks.index(me), len(ranks)
        self.shard = Shard(self.rank, self.size)
        self._timeout, self._poll = timeout, poll
        self._matrices: Buffer = np.empty(0, np.uint8)  # where `post` lays them out
        self._layouts: dict[tuple[Any, ...], _PostedMatrices] = {}
        mailboxes, slots, self._has_left = np.split(window, [self.size * _core.MAILBOX_BYTES, -self.size])
        self._slots = slots.reshape(2, self.size, SLOT_BYTES)
        self._slots[:, self.rank] = 0  # the first write decides which memory node a page is on
        self._gate = _core.Gate(mailboxes, self.rank, self.size, crowded)
        settle = functools.partial(SharedMemory._settle, weakref.proxy(self))  # a cycle would keep the window
        self._compiled = _core.Slots(self._gate, self._slots, settle, _combine)

    def barrier(self, what: str) -> None:
        if not self._gate.meet(header(what)):
            self._settle(what)

    barrier_of_shards = barrier

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        if self.size == 1:  # the compiled sum starts from two rows
            target[...] = source
        else:
            self._compiled.reduce(source, target, op, header(what), what)

    def gather(self, rows: Buffer, what: str) -> Buffer:
        return self._compiled.gather(rows, header(what), what)

    def broadcast(self, data: Buffer, root: int, what: str) -> None:
        for piece in in_pieces(data, SLOT_BYTES) or [data]:
            slot = self._slots[self._gate.meetings % 2, root, : piece.size]
            if self.rank == root:
                slot[...] = piece
            self.barrier(what)
            if self.rank != root:
                piece[...] = slot

    def total(self, table: Buffer, statistics: bool, what: str) -> Buffer:
        return _core.total(self._compiled.gather(table, header(what), what), statistics)

    def gather_each(self, matrices: list[Buffer], tables: list[bool], what: str) -> list[Buffer]:
        return self.post(matrices, what)[0]

    def post(self, matrices: list[Buffer], what: str) -> tuple[list[Buffer], Buffer]:
        """Do `gather_each` by writing each rank's rows in place. Also return the ranks' numbers of rows."""
        own = np.array([list(map(len, matrices))], np.int64)
        # After this meeting, nobody is still reading the last matrices.
        lengths = self.gather(own, what)
        forms = [(matrix.shape[1], matrix.dtype) for matrix in matrices]
        key = (lengths.tobytes(), *forms)
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._lay_out(forms, lengths, what)
            if layout is None:
                return super().gather_each(matrices, [], what), lengths
            self._layouts[key] = layout
        for part, matrix in zip(layout.own_rows, matrices, strict=True):
            part[...] = matrix
        self.barrier(what)
        return layout.wholes, lengths

    def _lay_out(
        self, forms: list[tuple[int, np.dtype[Any]]], lengths: Buffer, what: str
    ) -> _PostedMatrices | None:
        """Place matrices in shared memory, or return None if there is none to be had.

        `forms` has each matrix's width and dtype, and `lengths[rank, matrix]` a rank's number of rows.
        """
        heights = lengths.sum(axis=0).tolist()
        starts = []
        size = 0
        for height, (width, dtype) in zip(heights, forms, strict=True):
            starts.append(size)
            cache_lines = (height * width * dtype.itemsize + 63) // 64
            size += 64 * cache_lines

        if size > len(self._matrices) or len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        if size > len(self._matrices):
            larger = self.shared_zeros(size, what)
            if larger is None:
                return None
            self._matrices = larger

        layout = _PostedMatrices([], [])
        rows_before = lengths[: self.rank].sum(axis=0)
        for number, (width, dtype) in enumerate(forms):
            whole: Buffer = np.ndarray((heights[number], width), dtype, self._matrices, starts[number])
            first = rows_before[number]
            layout.wholes.append(whole)
            layout.own_rows.append(whole[first : first + lengths[self.rank, number]])
        return layout

    def shared_zeros(self, size: int, what: str) -> Buffer | None:
        return memory.shared_zeros(size, self.rank, 0, lambda value: self.gather_json(value, what))

    def leave(self) -> Callable[[], bool]:
        self._gate.arrive(header(LEAVING))
        self._has_left[self.rank] = 1

        def answered() -> bool:
            self._poll()
            if None in self._gate.headers():
                return False
            if not self._gate.unanimous():
                time.sleep(LINGER_SECONDS)
            return True

        return answered

    def gone(self) -> list[int]:
        return [self.ranks[rank] for rank in np.flatnonzero(self._has_left)]

    def _settle(self, what: str) -> None:
        """End a meeting at which someone is late, or the headers differ."""

        def those_with(item: bytes | None) -> list[int]:
            return [rank for rank, got in zip(self.ranks, self._gate.headers(), strict=True) if got == item]

        me = self.ranks[self.rank]
        deadline = Deadline(what, self._timeout, f"rank {me}", lambda: naming("rank", those_with(None)))
        while None in self._gate.headers():
            gone = those_with(header(LEAVING))
            if gone:
                raise departure(me, what, gone)
            deadline.check()
            self._poll()
            time.sleep(2e-4)
        # On one host of several, a place in the window is not a rank.
        is_one_of_several = self.ranks[-1] != self.size - 1
        headers = [item or b"" for item in self._gate.headers()]
        agreed_rows(headers, self.ranks if is_one_of_several else None)
