"""A torch process group as a fastdist group."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from fastdist import _forks
from fastdist._comm import CollectiveError
from fastdist._comm.claims import claims_among
from fastdist._comm.errors import CLAIMS_MARK, default_timeout
from fastdist._comm.group import Route
from fastdist._comm.process_group import ProcessGroup
from fastdist.torch._host import RankLeftError
from fastdist.torch._join import check_none_joined
from fastdist.torch._topology import Connection, connect

HOOK = "all_reduce_hook"  # how the one collective starts in which a rank that has joined takes part
_SETUP = "the first collective of a process group"  # the ranks compare `what` once they are connected
_LONGEST_TIMEOUT = 1e8  # seconds; torch's clocks overflow not far beyond


class TorchGroup(ProcessGroup):
    """The ranks of a process group, whose collectives check that the ranks agree, and have a deadline."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.rank, self.size = group.rank(), group.size()
        self.process_group = weakref.ref(group)
        self._timeout = min(default_timeout(), _LONGEST_TIMEOUT)
        self._lock = threading.Lock()
        self._generation = _forks.generation
        self._connection: Connection | None = None
        self._doing = ""
        self._claims = claims_among(tuple(dist.get_process_group_ranks(group)))
        # Of the latest tensor, as a program need not make its GPU the current one.
        self.gpu: int | None = getattr(getattr(group, "bound_device_id", None), "index", None)
        self._failure: str | None = None
        # Nothing here may keep gloo's threads running after destroy_process_group().
        weakref.finalize(group, self._disconnect)

    def __repr__(self) -> str:
        return f"<fastdist.torch communicator, rank {self.rank} of {self.size}>"

    def _route(self, what: str) -> Route:
        connection = self._connection or self._call(self._connect, what, sends=False)
        if self.gpu is not None:
            connection.messages.send_from(self.gpu)
        return connection.transport, self._call

    def _call(self, collective: Callable[..., Any], *args: Any, sends: bool = True) -> Any:
        """Run one collective at a time, and none after one has failed. The last argument is `what`."""
        self._refuse_forked_child(what := args[-1])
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

    def _connect(self, what: str) -> Connection:
        if (group := self.process_group()) is None:
            raise CollectiveError(f"Rank {self.rank} called {what}, but its process group was destroyed.")
        self._connection = self._connection or connect(group, self._timeout, _SETUP, self._while_waiting)
        return self._connection

    def _while_waiting(self) -> None:
        if not self._doing.startswith(HOOK):
            check_none_joined(self.process_group(), self._doing)

    def _fail(self, reason: str) -> None:
        self._failure = reason
        self._leave_host()

    def _disconnect(self) -> None:
        self._leave_host()
        self._connection = None

    def _leave_host(self) -> None:
        if self._connection is not None and self._connection.presence is not None:
            self._connection.presence.leave()
