"""The transport between the ranks of one host: an MPI shared window, and a gate of atomics in it."""

import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from fastdist import _core
from fastdist._comm.errors import LEAVING, Deadline, agreed_rows, departure, header, naming
from fastdist._comm.transport import LINGER_SECONDS, Buffer

# Longer messages go through in pieces, which stay in the cache and need little shared memory.
SLOT_BYTES = 1 << 18
# Up to here, a second meeting costs more than every rank adding up everything itself.
_DIRECT_BYTES = 1 << 15
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def window_bytes(ranks: int) -> int:
    return ranks * (_core.SEAT_BYTES + 2 * SLOT_BYTES + 1) + 64


def has_room(ranks: int) -> bool:
    """Too little shared memory shows only later, as a bus error, so ask first and leave some for MPI."""
    try:
        space = os.statvfs("/dev/shm")
    except OSError:
        return True  # MPI keeps its windows elsewhere on this system
    return space.f_bavail * space.f_frsize >= 2 * window_bytes(ranks)


def combine(rows: list[Buffer], target: Buffer, op: str) -> None:
    """In rank order, so that every rank gets the same bits. `target` may be one of the rows."""
    if op != "sum" or not _core.add_rows(rows, target):
        with np.errstate(all="ignore"):
            _UFUNCS[op].reduce(np.stack(rows), axis=0, dtype=target.dtype, out=target)


class SharedMemory:
    """Each rank writes to its own slot, meets the others, and reads theirs.

    There are two sets of slots, used by alternate meetings: a rank cannot come round to writing a slot
    again until everyone has reached the meeting in between, and so has finished reading it.
    """

    name = "shared memory"

    def __init__(self, host: MPI.Intracomm, ranks: list[int], crowded: bool, timeout: float) -> None:
        """`ranks` are the members' numbers in messages."""
        self.rank, self.size = host.rank, host.size
        self._host, self._ranks, self._timeout = host, ranks, timeout
        self._window = MPI.Win.Allocate_shared(window_bytes(self.size) * (self.rank == 0), comm=host)
        memory = np.asarray(self._window.Shared_query(0)[0], np.uint8)
        memory = memory[-memory.ctypes.data % 64 :][: window_bytes(self.size) - 64]
        seats, slots, self._has_left = np.split(memory, [self.size * _core.SEAT_BYTES, -self.size])
        self._slots = slots.reshape(2, self.size, SLOT_BYTES)
        self._typed_slots: dict[np.dtype[Any], list[list[Buffer]]] = {}
        seats.reshape(self.size, -1)[self.rank] = self._has_left[self.rank] = 0
        self._slots[:, self.rank] = 0  # the first write decides which memory node a page is on
        host.Barrier()
        self._gate = _core.Gate(seats, self._slots, self.rank, crowded)

    def barrier(self, what: str) -> None:
        self._meet(what)

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        if source.nbytes <= _DIRECT_BYTES:
            # One compiled call, because on a crowded host each line of Python runs with cold caches.
            finished = self._gate.sum(header(what), source, target) if op == "sum" else None
            if not finished:
                self._reduce_whole(source, target, op, what, posted=finished is not None)
            return
        step = SLOT_BYTES // source.itemsize
        for start in range(0, source.size, step):
            self._reduce_by_parts(source[start : start + step], target[start : start + step], op, what)

    def gather(self, rows: Buffer, what: str) -> Buffer:
        mine = rows.reshape(-1)
        slots = self._post(mine[:SLOT_BYTES])
        counts = self._meet(what, len(rows))
        if counts is None and mine.size <= SLOT_BYTES:
            joined = np.concatenate([slot[: mine.size] for slot in slots])
            return joined.reshape(self.size * len(rows), rows.shape[1])
        counts = counts or [len(rows)] * self.size
        joined = np.empty((sum(counts), rows.shape[1]), np.uint8)
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        parts = [joined[start:stop].reshape(-1) for start, stop in edges]
        for start in range(0, max(counts) * rows.shape[1], SLOT_BYTES):
            if start > 0:
                slots = self._post(mine[start : start + SLOT_BYTES])
                self._meet(what)
            for part, slot in zip(parts, slots, strict=True):
                piece = part[start : start + SLOT_BYTES]
                piece[...] = slot[: piece.size]
        return joined

    def broadcast(self, data: Buffer, root: int, what: str) -> None:
        for start in range(0, max(data.size, 1), SLOT_BYTES):
            piece = data[start : start + SLOT_BYTES]
            slots = self._post(piece if self.rank == root else piece[:0])
            self._meet(what)
            if self.rank != root:
                piece[...] = slots[root][: piece.size]

    def leave(self) -> Callable[[], bool]:
        self._gate.arrive(header(LEAVING))
        self._has_left[self.rank] = 1

        def answered() -> bool:
            self._let_mpi_progress()
            if None in self._gate.headers():
                return False
            if not self._gate.unanimous():
                time.sleep(LINGER_SECONDS)
            return True

        return answered

    def gone(self) -> list[int]:
        return [self._ranks[rank] for rank in np.flatnonzero(self._has_left)]

    def _let_mpi_progress(self) -> None:
        """A late rank may be waiting for a message of this one's, which moves only inside MPI calls."""
        self._host.Iprobe()

    def _reduce_whole(self, source: Buffer, target: Buffer, op: str, what: str, posted: bool) -> None:
        if posted:
            self._settle(what)
        else:
            self._post(source)
            self._meet(what)
        slots = self._slots[(self._gate.meetings - 1) % 2].view(source.dtype)
        combine(list(slots[:, : source.size]), target, op)

    def _reduce_by_parts(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        """Each rank combines one part, and then collects the others."""
        step = -(-source.size // (16 * self.size)) * 16
        start, stop = min(self.rank * step, source.size), min((self.rank + 1) * step, source.size)
        slots = self._next_slots(source.dtype)
        slots[self.rank][:start] = source[:start]
        slots[self.rank][stop : source.size] = source[stop:]
        self._meet(what)
        rows = [slot[start:stop] for slot in slots]
        rows[self.rank] = source[start:stop]
        # The parts lie side by side in one slot, so that one copy collects them.
        result = self._next_slots(source.dtype)[0]
        combine(rows, result[start:stop], op)
        self._meet(what)
        target[...] = result[: source.size]

    def _next_slots(self, dtype: np.dtype[Any]) -> list[Buffer]:
        if dtype not in self._typed_slots:
            self._typed_slots[dtype] = [list(side) for side in self._slots.view(dtype)]
        return self._typed_slots[dtype][self._gate.meetings % 2]

    def _post(self, data: Buffer) -> list[Buffer]:
        slots = self._next_slots(data.dtype)
        slots[self.rank][: data.size] = data
        return slots

    def _meet(self, what: str, rows: int = 0) -> list[int] | None:
        """Return the ranks' numbers of rows, or None if they are known to be the same."""
        return None if self._gate.meet(header(what, rows)) else self._settle(what)

    def _settle(self, what: str) -> list[int]:
        """End a meeting at which someone is late, or the headers differ."""

        def those_with(item: bytes | None) -> list[int]:
            return [rank for rank, got in zip(self._ranks, self._gate.headers(), strict=True) if got == item]

        me = self._ranks[self.rank]
        deadline = Deadline(what, self._timeout, f"rank {me}", lambda: naming("rank", those_with(None)))
        while None in self._gate.headers():
            if gone := those_with(header(LEAVING)):
                raise departure(me, what, gone)
            deadline.check()
            self._let_mpi_progress()
            time.sleep(2e-4)
        return agreed_rows([item or b"" for item in self._gate.headers()])
