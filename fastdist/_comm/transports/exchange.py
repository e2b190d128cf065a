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
    """How an exchange turns values into bytes and back, and combines two of them.

    The bytes that `decode` is given last only until the next message, so `combine` must not keep them.
    """

    encode: Callable[[Any], Buffer]
    decode: Callable[[Buffer], Any]
    combine: Callable[[Any, Any], Any]


class Exchange:
    """Combines one value from every rank, by point-to-point messages in the order of `schedule`.

    A message is a header, the value's size, and the value itself if that is short. An `eager` exchange is for
    a `Transfer`. It has a tag of its own, so its messages never meet those of the other kind.
    """

    def __init__(self, comm: MPI.Intracomm, hosts: Sequence[Sequence[int]], *, eager: bool = False) -> None:
        self._comm, self._eager = comm, eager
        self._hops = schedule(comm.rank, hosts)
        self._inbox = bytearray(_VALUE_START + INLINE_BYTES)
        self._inline = np.frombuffer(self._inbox, np.uint8)[_VALUE_START:]
        self.agreed = True
        self._result: Any = None

    def take_result(self) -> Any:
        """Return the last run's combined value, and let go of it."""
        result, self._result = self._result, None
        return result

    def run(self, header: bytes, value: Any, operation: Combiner) -> Iterator[MPI.Request]:
        """Yield MPI requests, each of which the caller must complete before it asks for the next.

        Afterwards every rank has the same `agreed` and, if that is True, the same result.
        """
        comm, inbox = self._comm, self._inbox
        encode, decode, combine = operation
        tag = _EAGER_TAG if self._eager else _TAG
        piece_bytes = _EAGER_BYTES if self._eager else MAX_COUNT
        for peer, sends, place in self._hops:
            requests = []
            long_value = None
            if sends:
                data = self._inline[:0] if header is _DISSENT else encode(value)
                message = header + data.nbytes.to_bytes(8, "little")
                if data.nbytes > INLINE_BYTES:
                    long_value = data
                else:
                    message += data.tobytes()
                requests.append(comm.Isend(message, peer, tag))

            arrival = [] if place is None else [comm.Irecv(inbox, peer, tag)]
            if not self._eager:  # long values start together, or one's handshake would queue behind the other
                yield from arrival
            if long_value is not None:
                parts = in_pieces(as_bytes(long_value), piece_bytes)
                requests += [comm.Isend(part, peer, tag) for part in parts]
            if self._eager:
                yield from arrival

            if place is not None:
                size = int.from_bytes(inbox[HEADER_BYTES:_VALUE_START], "little")
                if size <= INLINE_BYTES:
                    data = self._inline[:size]
                else:
                    data = np.empty(size, np.uint8)
                    requests += [comm.Irecv(part, peer, tag) for part in in_pieces(data, piece_bytes)]
            yield from requests

            if place is None:
                continue
            if header is _DISSENT or not inbox.startswith(header):
                header = _DISSENT
            elif place == "instead":
                value = decode(data)
            elif place == "after":
                value = combine(value, decode(data))
            else:
                value = combine(decode(data), value)
        self.agreed = header is not _DISSENT
        self._result = value


class Transfer:
    """An exchange that goes on while the ranks compute. They have agreed on it, and have one at a time."""

    def __init__(self, exchange: Exchange, value: Any, operation: Combiner) -> None:
        self._exchange = exchange
        self._requests = exchange.run(header(""), value, operation)
        self.result: Any = None
        self._take_next()

    def Test(self) -> bool:
        """Make what progress is possible and return whether all is done, as `MPI.Request.Test` does."""
        while self._request is not None and self._request.Test():
            self._take_next()
        return self._request is None

    def _take_next(self) -> None:
        self._request = next(self._requests, None)
        if self._request is None:
            self.result = self._exchange.take_result()
