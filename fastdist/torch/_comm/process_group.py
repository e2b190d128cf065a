"""Ranks that torch joins, as a fastdist group."""

import abc
import atexit
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from fastdist._comm import ALONE, CollectiveError, Group, launcher
from fastdist._comm.claims import claims_among
from fastdist._comm.errors import CLAIMS_MARK, default_timeout
from fastdist._comm.group import Route
from fastdist._comm.transports.process_group import ProcessGroup
from fastdist._util import forks
from fastdist._util.arguments import integer
from fastdist.torch._comm.host import RankLeftError
from fastdist.torch._comm.join import check_none_joined
from fastdist.torch._comm.topology import ProcessGroupConnection, connect, connect_through

_c10d: Any = dist  # whose stubs leave out the stores
# The start of the hook's `what`. A rank that is out of inputs inside DDP's join takes part only in the hook.
HOOK = "all_reduce_hook"
_SETUP = "the first collective of a process group"  # the ranks compare `what` once they are connected
_LONGEST_TIMEOUT = 1e8  # seconds; torch's clocks overflow not far beyond


class _TorchRanks(ProcessGroup):
    """Ranks whose collectives check that they agree, and have a deadline. They connect at the first."""

    gpu: int | None = None  # from which it sends, as a program need not make its GPU the current one

    def __init__(self, rank: int, members: tuple[int, ...]) -> None:
        """Create the group without communicating. `members` has the ranks' numbers in the whole launch."""
        self.rank, self.size, self._members = rank, len(members), members
        self._timeout = min(default_timeout(), _LONGEST_TIMEOUT)
        self._lock = threading.Lock()
        self._generation = forks.generation
        self._connection: ProcessGroupConnection | None = None
        self._doing = ""
        self._claims = claims_among(members)
        self._failure: str | None = None
        launcher.end_with_torchrun()

    @abc.abstractmethod
    def _connect(self, what: str) -> ProcessGroupConnection: ...

    @abc.abstractmethod
    def _store(self) -> Any: ...

    def split(self, color: int) -> Group:
        """Return the group of the ranks that pass the same `color`, in their order. A collective."""
        color = integer("color", color, -(2**63))
        colors, names = self._gather(np.array([[color, secrets.randbits(62)]]), "split").T.tolist()
        ranks = [rank for rank in range(self.size) if colors[rank] == color]
        if len(ranks) == 1:
            return ALONE
        store = _c10d.PrefixStore(f"fastdist/{names[ranks[0]]}", self._store())
        members = tuple(self._members[rank] for rank in ranks)
        return StoreGroup(ranks.index(self.rank), members, lambda: store)

    def close(self) -> None:
        """Do nothing, as for `fd.world()`: its connections last as long as the process or torch's group."""

    def __repr__(self) -> str:
        return f"<fastdist.torch communicator, rank {self.rank} of {self.size}>"

    def _route(self, what: str) -> Route:
        connection = self._connection or self._call(self._connect, what, sends=False)
        if self.gpu is not None:
            connection.messages.send_from(self.gpu)
        return connection.transport, self._call

    def _call(self, collective: Callable[..., Any], *args: Any, sends: bool = True) -> Any:
        """Run one collective at a time, and none after one has failed. The last argument is `what`."""
        what = args[-1]
        self._refuse_forked_child(what)
        with self._lock:
            if self._failure is not None:
                raise CollectiveError(
                    f"This process group is unusable after an earlier error: {self._failure}"
                )
            self._doing = what
            if sends and self._claims.topics:
                args = *args[:-1], what + CLAIMS_MARK + self._claims.take()
            try:
                return collective(*args)
            except RankLeftError as ranks:
                story = f"Rank {self.rank} cannot finish {what}, because another rank has left or failed"
                self._fail(f"{story}; see the output of {ranks}.")
                raise CollectiveError(self._failure) from None
            except BaseException as error:
                self._fail(str(error) or type(error).__name__)
                raise

    def _fail(self, reason: str) -> None:
        self._failure = reason
        self._leave_host()

    def _disconnect(self) -> None:
        self._leave_host()
        self._connection = None

    def _leave_host(self) -> None:
        if self._connection is not None and self._connection.presence is not None:
            self._connection.presence.leave()


class TorchGroup(_TorchRanks):
    """The ranks of one of torch's process groups."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        super().__init__(group.rank(), tuple(dist.get_process_group_ranks(group)))
        self.process_group = weakref.ref(group)
        self.gpu = getattr(getattr(group, "bound_device_id", None), "index", None)
        # Nothing here may keep gloo's threads running after destroy_process_group().
        weakref.finalize(group, self._disconnect)

    def _connect(self, what: str) -> ProcessGroupConnection:
        group = self.process_group()
        if group is None:
            raise CollectiveError(f"Rank {self.rank} called {what}, but its process group was destroyed.")
        self._connection = self._connection or connect(group, self._timeout, _SETUP, self._while_waiting)
        return self._connection

    def _store(self) -> Any:
        group: Any = self.process_group()
        return dist.distributed_c10d._get_process_group_store(group)

    def _while_waiting(self) -> None:
        if not self._doing.startswith(HOOK):
            check_none_joined(self.process_group(), self._doing)


class StoreGroup(_TorchRanks):
    """Ranks with a gloo connection of their own, which leaves the default process group to the program."""

    def __init__(self, rank: int, members: tuple[int, ...], open_store: Callable[[], Any]) -> None:
        super().__init__(rank, members)
        self._open_store = functools.cache(open_store)
        atexit.register(self._end)

    def _end(self) -> None:
        if self._generation == forks.generation:
            self._disconnect()

    def _connect(self, what: str) -> ProcessGroupConnection:
        if self._connection is None:
            self._connection = connect_through(self._store(), self.rank, self.size, self._timeout, _SETUP)
        return self._connection

    def _store(self) -> Any:
        return self._open_store()


@functools.cache
def group_from_environment() -> StoreGroup:
    """Return the ranks that torchrun has started, without communicating."""
    for name in launcher.TORCH_VARIABLES:
        if name not in os.environ:
            raise RuntimeError(f"torchrun's variable {name} is not set. {launcher.RUN_ALONE}")
    launcher.claim_rank()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def open_store() -> Any:
        patience = timedelta(seconds=min(max(default_timeout(), 60), _LONGEST_TIMEOUT))
        store, _, _ = next(_c10d.rendezvous("env://", rank, size, timeout=patience))
        # The launcher's store outlasts a restart, and a worker may run several programs in turn.
        attempt = f"fastdist/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        program = store.add(f"{attempt}/programs/{rank}", 1)
        return _c10d.PrefixStore(f"{attempt}/{program}", store)

    return StoreGroup(rank, tuple(range(size)), open_store)
