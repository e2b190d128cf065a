"""A torch process group as a fastdist group."""

import contextlib
import math
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from fastdist._backend import Array, backend_for
from fastdist._comm import CollectiveError, Group
from fastdist._comm.errors import Deadline, agreed_rows, default_timeout, header
from fastdist._comm.group import UFUNCS
from fastdist._core import HEADER_BYTES

Bytes = NDArray[np.uint8]

# A round trip costs far more than these bytes, so a message this small travels with its header.
_INLINE_BYTES = 1 << 13
_NOTHING = np.empty(0, np.uint8)
_LONGEST_TIMEOUT = 1e8  # seconds; torch's clocks overflow not far beyond


class TorchGroup(Group):
    """The ranks of a process group, whose collectives check that the ranks agree, and have a deadline."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.rank, self.size = group.rank(), group.size()
        backends = dist.get_backend_config(group)
        self._device = "cpu" if "cpu" in backends else "cuda"
        # Nothing here may keep gloo's threads running after destroy_process_group().
        self._group = weakref.ref(group)
        self._own_connection: list[Any] = []
        weakref.finalize(group, self._own_connection.clear)
        self._must_connect = "cpu:gloo" in backends and self.size > 1
        self._timeout = min(default_timeout(), _LONGEST_TIMEOUT)
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._failure: str | None = None

    def __repr__(self) -> str:
        return f"<fastdist.torch communicator, rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: Any) -> "TorchGroup":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A communicator belongs to its process and cannot be pickled.")

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        backend = backend_for(source)
        values = backend.to_host(source)
        with self._turn(what):
            if op == "sum" and values.dtype.kind == "f" and values.nbytes > _INLINE_BYTES:
                self._agree(what)
                summed = torch.tensor(values, device=self._device)
                self._run(what, dist.AllreduceOptions(), lambda group, how: group.allreduce([summed], how))
                total = summed.cpu().numpy()
            else:  # gloo lacks several dtypes, and its min and max may drop a NaN
                parts = self._join(values[None], what)
                with np.errstate(all="ignore"):
                    total = UFUNCS[op].reduce(parts, dtype=values.dtype)
        with backend.activate():
            target[...] = backend.put(total)

    def _gather(self, array: Array, what: str) -> Array:
        backend = backend_for(array)
        with self._turn(what):
            return backend.put(self._join(backend.to_host(array), what))

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        backend = backend_for(array)
        data = _bytes_of(backend.to_host(array))
        with self._turn(what):
            if len(data) <= _INLINE_BYTES:
                received = self._agree(what, data)[1][root, : len(data)].copy()
            else:
                self._agree(what)
                shared, options = torch.tensor(data, device=self._device), dist.BroadcastOptions()
                options.rootRank = root
                self._run(what, options, lambda group, how: group.broadcast([shared], how))
                received = shared.cpu().numpy()
        return backend.put(received.view(array.dtype).reshape(array.shape))

    def _barrier(self, what: str) -> None:
        with self._turn(what):
            self._agree(what)

    def _join(self, array: NDArray[Any], what: str) -> NDArray[Any]:
        data, row_bytes = _bytes_of(array), math.prod(array.shape[1:]) * array.itemsize
        rows, parts = self._agree(what, data if len(data) <= _INLINE_BYTES else _NOTHING, len(array))
        if max(rows) * row_bytes > _INLINE_BYTES:
            parts = self._exchange(what, data, max(rows) * row_bytes)
        joined = np.concatenate([part[: count * row_bytes] for part, count in zip(parts, rows, strict=True)])
        return joined.view(array.dtype).reshape(sum(rows), *array.shape[1:])

    def _agree(self, what: str, inline: Bytes = _NOTHING, rows: int = 0) -> tuple[list[int], Bytes]:
        """Every collective starts with this message of one size, as gloo aborts when sizes differ."""
        message = np.concatenate([np.frombuffer(header(self._with_claim(what), rows), np.uint8), inline])
        messages = self._exchange(what, message, HEADER_BYTES + _INLINE_BYTES)
        return agreed_rows([item[:HEADER_BYTES].tobytes() for item in messages]), messages[:, HEADER_BYTES:]

    def _exchange(self, what: str, data: Bytes, length: int) -> Bytes:
        """Every rank's data, padded to (ranks, length)."""
        padded = np.zeros(length, np.uint8)
        padded[: len(data)] = data
        mine = torch.from_numpy(padded).to(self._device)
        everyone = mine.new_empty((self.size, length))
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        self._run(what, options, lambda group, how: group.allgather([list(everyone)], [mine], how))
        return everyone.cpu().numpy()

    def _connect(self, what: str) -> None:
        """Open our own connection between the group's ranks.

        gloo matches collectives by their order, and DistributedDataParallel's come in the middle of backward,
        at moments that differ between ranks when a parameter is unused on some.
        """
        self._must_connect = False
        # On the group itself, so that a rank that has left is noticed, and all connect at the same time.
        name = self._exchange(what, np.frombuffer(uuid.uuid4().bytes, np.uint8), 16)[0].tobytes().hex()
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore(f"fastdist/{name}", c10d._get_process_group_store(self._group()))
        patience = timedelta(seconds=max(self._timeout, 60))
        with self._reporting_failure(what):
            self._own_connection.append(c10d.ProcessGroupGloo(store, self.rank, self.size, patience))

    def _run(self, what: str, options: Any, start: Callable[[Any, Any], Any]) -> None:
        group = self._own_connection[0] if self._own_connection else self._group()
        if group is None:
            raise CollectiveError(f"Rank {self.rank} called {what}, but its process group was destroyed.")
        deadline = Deadline(what, self._timeout, f"rank {self.rank}")
        # gloo has to give up soon after we do, or its thread would keep the process from ending.
        options.timeout = timedelta(seconds=self._timeout + 2)
        with self._reporting_failure(what):
            work = start(group, options)
            # Short waits let Ctrl-C through. NCCL would take the end of one for a failure.
            while self._device == "cpu" and not work.is_completed():
                with contextlib.suppress(RuntimeError):
                    work.wait(timedelta(seconds=0.5))
                deadline.check()
            work.wait()

    @contextlib.contextmanager
    def _reporting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except CollectiveError:
            raise
        except RuntimeError as error:
            raise CollectiveError(
                f"Rank {self.rank} cannot finish {what}, most likely because another rank has left or "
                f"failed; see that rank's output. torch said: {error}"
            ) from error

    @contextlib.contextmanager
    def _turn(self, what: str) -> Iterator[None]:
        """One collective at a time, and none after one has failed."""
        if os.getpid() != self._pid:
            raise CollectiveError(
                f"A forked child of rank {self.rank}, such as a DataLoader's worker, called {what}. "
                "Only the rank itself can communicate."
            )
        with self._lock:
            if self._failure is not None:
                raise CollectiveError(
                    f"This process group is unusable after an earlier error: {self._failure}"
                )
            try:
                if self._must_connect:
                    self._connect(what)
                yield
            except BaseException as error:
                self._failure = str(error) or type(error).__name__
                raise


def _bytes_of(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)
