"""Which ranks of a process group share a host, and the transport that follows from that."""

import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fastdist._backend import compiled
from fastdist._comm import launcher
from fastdist._comm.errors import Deadline, naming
from fastdist._comm.memory import shared_zeros
from fastdist._comm.transports.base import Transport
from fastdist._comm.transports.shared import SharedMemory, window_bytes
from fastdist._comm.transports.two_levels import TwoLevels
from fastdist._util import threads
from fastdist.torch._comm.host import Presence, host_name
from fastdist.torch._comm.messages import C10d


@dataclass(frozen=True)
class ProcessGroupConnection:
    """The transport that a group's collectives use, with all that must live as long as it does."""

    transport: Transport
    messages: C10d  # kept open, since closing it could fail a slower rank's last read
    presence: Presence | None = None


def connect(group: Any, timeout: float, what: str, poll: Callable[[], None]) -> ProcessGroupConnection:
    """Connect the ranks of a process group. A collective.

    Nothing in the result keeps `group` alive, or its threads would outlast `destroy_process_group`.
    """
    backends = dist.get_backend_config(group)
    me = group.rank()
    everyone = list(range(group.size()))
    device = "cpu" if "cpu" in backends else "cuda"
    borrowed = C10d(weakref.proxy(group), device, me, everyone, timeout, poll)
    if "cpu:gloo" not in backends or len(everyone) == 1:
        return ProcessGroupConnection(borrowed, borrowed)
    # gloo matches collectives by their order, and DistributedDataParallel's come in the middle of backward,
    # at moments that differ between ranks when a parameter is unused on some.
    store = dist.distributed_c10d._get_process_group_store(group)
    messages = borrowed.over_new_connection(store, everyone, what)
    assert messages is not None
    return _choose_transport(messages, store, timeout, what, poll)


def connect_through(store: Any, me: int, size: int, timeout: float, what: str) -> ProcessGroupConnection:
    """Do as `connect` for ranks that have no process group, but only a store of their own."""
    keys = [f"here/{rank}" for rank in range(size)]

    def late() -> str:
        return naming("rank", [rank for rank, key in enumerate(keys) if not store.check([key])])

    # gloo would wait for a late rank too, but without naming it, and without letting Ctrl-C through.
    store.set(keys[me], "")
    deadline = Deadline(what, timeout, f"rank {me}", late)
    while not store.check(keys):
        time.sleep(min(0.002 + deadline.check() / 10, 0.1))
    gloo = dist.ProcessGroupGloo(store, me, size, timedelta(seconds=max(timeout, 60)))
    messages = C10d(gloo, "cpu", me, list(range(size)), timeout, _do_nothing)
    return _choose_transport(messages, store, timeout, what, _do_nothing)


def _do_nothing() -> None:
    pass


def _choose_transport(
    messages: C10d, store: Any, timeout: float, what: str, poll: Callable[[], None]
) -> ProcessGroupConnection:
    """Return shared memory on one host, two levels on several, or else `messages` alone. A collective."""
    me = messages.rank
    everyone = list(range(messages.size))
    wants_shared_memory = launcher.switch("FASTDIST_SHARED_MEMORY") is not False
    mine = (
        host_name() if wants_shared_memory else None,
        sorted(threads.usable_cores()),
        compiled.fuses_multiply_add(),
    )
    names, cores, fusing = zip(*messages.gather_json(mine, what), strict=True)
    if not all(fusing):
        compiled.use_baseline()

    distinct = list(dict.fromkeys(names))
    if None in names or len(distinct) == len(names):
        return ProcessGroupConnection(messages, messages)

    hosts = [distinct.index(name) for name in names]
    neighbours = [rank for rank in everyone if hosts[rank] == hosts[me]]
    crowded = threads.cores_per_rank([frozenset(cores[rank]) for rank in neighbours]) < 1
    presence = Presence(neighbours, me, poll)
    gather = functools.partial(messages.gather_json, what=what)
    window = shared_zeros(window_bytes(len(neighbours)), me, neighbours[0], gather, presence.enter)
    if window is None:
        return ProcessGroupConnection(messages, messages)
    host = SharedMemory(window, neighbours, me, crowded, timeout, presence.poll)
    if len(distinct) == 1:
        return ProcessGroupConnection(host, messages, presence)

    leaders = messages.over_new_connection(store, hosts, what)
    by_host = [[rank for rank in everyone if hosts[rank] == number] for number in range(len(distinct))]
    return ProcessGroupConnection(TwoLevels(host, leaders, by_host), messages, presence)
