"""Combining one value from every rank, in messages that carry the header, and so are the agreement check."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from fastdist._backend.arrays import as_bytes, in_pieces
from fastdist._comm.errors import header
from fastdist._comm.transports.base import Buffer
from fastdist._comm.transports.schedule import schedule
from fastdist._core import HEADER_BYTES

# MPI before version 4 counts in 32 bits.
MAX_COUNT = 1 << 28
# A longer value follows its header in messages of its own.
INLINE_BYTES = 1 << 16
# MPICH and Open MPI send this much over TCP with no handshake, so the system delivers it while we compute.
_EAGER_BYTES = 60_000

_TAG, _EAGER_TAG = 1, 2
_DISSENT = bytes(HEADER_BYTES)  # in place of the header, from a rank that has seen two
_VALUE_START = HEADER_BYTES + 8


class Combiner(NamedTuple):
    """What `decode` is given lasts only until the next message, so `combine` must not keep it."""

    encode: Callable[[Any], Buffer]
    decode: Callable[[Buffer], Any]
    combine: Callable[[Any, Any], Any]


class Exchange:
    def __init__(self, comm: MPI.Intracomm, hosts: Sequence[Sequence[int]], *, eager: bool = False) -> None:
        """An `eager` one is for a `Transfer`. Its messages never meet those of the other kind."""
        self._comm, self._steps, self._eager = comm, schedule(comm.rank, hosts), eager
        self._inbox = bytearray(_VALUE_START + INLINE_BYTES)
        self._inline = np.frombuffer(self._inbox, np.uint8)[_VALUE_START:]
        self.agreed = True
        self._result: Any = None

    def take_result(self) -> Any:
        result, self._result = self._result, None
        return result

    def run(self, header: bytes, value: Any, operation: Combiner) -> Iterator[MPI.Request]:
        """Wait for each request in turn. Then all ranks have the same `agreed` and, if so, result."""
        comm, inbox, (encode, decode, combine) = self._comm, self._inbox, operation
        tag, most = (_EAGER_TAG, _EAGER_BYTES) if self._eager else (_TAG, MAX_COUNT)
        for peer, sends, place in self._steps:
            requests, rest = [], None
            if sends:
                data = self._inline[:0] if header is _DISSENT else encode(value)
                start = header + data.nbytes.to_bytes(8, "little")
                rest = data if data.nbytes > INLINE_BYTES else None
                requests.append(comm.Isend(start + data.tobytes() if rest is None else start, peer, tag))
            arrival = [] if place is None else [comm.Irecv(inbox, peer, tag)]
            if not self._eager:  # long values start together, or one's handshake would queue behind the other
                yield from arrival
            if rest is not None:
                requests += [comm.Isend(part, peer, tag) for part in in_pieces(as_bytes(rest), most)]
            if self._eager:
                yield from arrival
            if place is not None:
                size = int.from_bytes(inbox[HEADER_BYTES:_VALUE_START], "little")
                data = self._inline[:size] if size <= INLINE_BYTES else np.empty(size, np.uint8)
                if size > INLINE_BYTES:
                    requests += [comm.Irecv(part, peer, tag) for part in in_pieces(data, most)]
            yield from requests
            if place is None:
                continue
            if header is _DISSENT or not inbox.startswith(header):
                header = _DISSENT
            elif place == "instead":
                value = decode(data)
            else:
                value = combine(value, decode(data)) if place == "after" else combine(decode(data), value)
        self.agreed, self._result = header is not _DISSENT, value


class Transfer:
    """An exchange on which the ranks have agreed, and which goes on while they compute. One at a time."""

    def __init__(self, exchange: Exchange, value: Any, operation: Combiner) -> None:
        self._exchange, self._requests = exchange, exchange.run(header(""), value, operation)
        self.result: Any = None
        self._take_next()

    def Test(self) -> bool:
        """As a request's: it makes what progress it can, and says whether all is done."""
        while self._request is not None and self._request.Test():
            self._take_next()
        return self._request is None

    def _take_next(self) -> None:
        self._request = next(self._requests, None)
        if self._request is None:
            self.result = self._exchange.take_result()
