"""The transport over torch's own collectives."""

import contextlib
import ctypes
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fastdist._backend.arrays import as_bytes
from fastdist._comm import CollectiveError
from fastdist._comm.errors import Deadline, agreed_rows, header
from fastdist._comm.group import UFUNCS
from fastdist._comm.transports.base import Buffer, Shard, Transport
from fastdist._core import HEADER_BYTES

# A round trip costs far more than these bytes, so a message this small travels with its header.
_INLINE_BYTES = 1 << 13
_NOTHING = np.empty(0, np.uint8)


class C10d(Transport):
    """The transport among the members of a c10d process group or back end."""

    def __init__(
        self, backend: Any, device: str, me: int, members: list[int], timeout: float, poll: Callable[[], None]
    ) -> None:
        """Wrap a back end for rank `me`.

        `members` has, for each rank, the member of the back end that speaks for it. `poll` is called while a
        member is late.
        """
        self.rank = members[me]
        self.size = max(members) + 1
        self.shard = Shard(self.rank, self.size)
        self._backend = backend
        self._device = device
        self._me = me
        self._members = members
        self._timeout = timeout
        self._poll = poll

    def send_from(self, gpu: int) -> None:
        """Choose the GPU for a back end such as NCCL, which takes no host tensors."""
        if self._device != "cpu":
            self._device = f"cuda:{gpu}"

    def over_new_connection(self, store: Any, members: list[int], what: str) -> "C10d | None":
        """Connect the first rank of each of `members` to the others over gloo. A collective.

        Return the new transport on those ranks, and None on the rest.
        """
        name = np.frombuffer(uuid.uuid4().bytes, np.uint8)
        # Over the old connection, so that a rank that has left is noticed, and all connect at the same time.
        name = self._exchange(what, name, len(name))[0]
        if members.index(members[self._me]) != self._me:
            return None
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore(f"fastdist/{name.tobytes().hex()}", store)
        patience = timedelta(seconds=max(self._timeout, 60))
        with self._reporting_failure(what):
            backend = c10d.ProcessGroupGloo(store, members[self._me], max(members) + 1, patience)
        return C10d(backend, "cpu", self._me, members, self._timeout, self._poll)

    def barrier(self, what: str) -> None:
        self._agree(what)

    def reduce(self, source: Buffer, target: Buffer, op: str, what: str) -> None:
        if op == "sum" and source.dtype.kind == "f" and source.nbytes > _INLINE_BYTES:
            self._agree(what)
            summed = torch.tensor(source, device=self._device)
            self._run(what, dist.AllreduceOptions(), lambda how: self._backend.allreduce([summed], how))
            target[...] = summed.cpu().numpy()
        else:  # gloo lacks several dtypes, and its min and max may drop a NaN
            parts = self.gather(source[None], what)
            with np.errstate(all="ignore"):
                target[...] = UFUNCS[op].reduce(parts, dtype=source.dtype)

    def gather(self, rows: Buffer, what: str) -> Buffer:
        data = as_bytes(rows)
        width = rows.shape[1] * rows.itemsize
        inline = data if len(data) <= _INLINE_BYTES else _NOTHING
        counts, parts = self._agree(what, inline, len(rows))
        if max(counts) * width > _INLINE_BYTES:
            parts = self._exchange(what, data, max(counts) * width)
        joined = np.concatenate([part[: count * width] for part, count in zip(parts, counts, strict=True)])
        return joined.view(rows.dtype).reshape(sum(counts), rows.shape[1])

    def broadcast(self, data: Buffer, root: int, what: str) -> None:
        if len(data) <= _INLINE_BYTES:
            data[...] = self._agree(what, data)[1][root, : len(data)]
            return
        self._agree(what)
        shared = torch.tensor(data, device=self._device)
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._run(what, options, lambda how: self._backend.broadcast([shared], how))
        data[...] = shared.cpu().numpy()

    def _agree(self, what: str, inline: Buffer = _NOTHING, rows: int = 0) -> tuple[list[int], Buffer]:
        """Check that all members are doing `what`. Return each one's number of rows and its inline data.

        Every collective starts with this message, which has a fixed size because gloo aborts when sizes
        differ.
        """
        message = np.concatenate([np.frombuffer(header(what, rows), np.uint8), inline])
        messages = self._exchange(what, message, HEADER_BYTES + _INLINE_BYTES)
        # By rank, so that an error names ranks.
        counts = agreed_rows([messages[member, :HEADER_BYTES].tobytes() for member in self._members])
        counts_by_member = dict(zip(self._members, counts, strict=True))
        return list(counts_by_member.values()), messages[:, HEADER_BYTES:]

    def _exchange(self, what: str, data: Buffer, length: int) -> Buffer:
        """Return every member's data, padded to the shape (members, length)."""
        padded = np.zeros(length, np.uint8)
        padded[: len(data)] = data
        mine = torch.from_numpy(padded).to(self._device)
        everyone = mine.new_empty((self.size, length))
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        self._run(what, options, lambda how: self._backend.allgather([list(everyone)], [mine], how))
        return everyone.cpu().numpy()

    def _run(self, what: str, options: Any, start: Callable[[Any], Any]) -> None:
        """Start one of torch's collectives, and wait for it until the deadline."""
        deadline = Deadline(what, self._timeout, f"rank {self._me}")
        # gloo has to give up soon after we do, or its thread would keep the process from ending.
        options.timeout = timedelta(seconds=self._timeout + 2)
        with self._reporting_failure(what):
            work = start(options)
            # Short waits let Ctrl-C through. NCCL would take the end of one for a failure.
            while self._device == "cpu" and not work.is_completed():
                with contextlib.suppress(RuntimeError):
                    work.wait(timedelta(seconds=0.5))
                if not work.is_completed():
                    self._poll_or_abandon()
                deadline.check()
            work.wait()

    def _poll_or_abandon(self) -> None:
        try:
            self._poll()
        except CollectiveError:
            # gloo cannot cancel, and its destructor would hold up the exit until the deadline. So leak it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend.allgather.__self__))
            raise

    @contextlib.contextmanager
    def _reporting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except CollectiveError:
            raise
        except RuntimeError as error:
            raise CollectiveError(
                f"Rank {self._me} cannot finish {what}, most likely because another rank has left or "
                f"failed; see that rank's output. torch said: {error}"
            ) from error
