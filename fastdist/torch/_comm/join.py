"""`DistributedDataParallel.join`: a rank that is out of inputs answers DDP's collectives, but not ours.

It says so in the store, where a rank that is kept waiting looks.
"""

import functools
import time
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from fastdist._comm import CollectiveError
from fastdist._comm.errors import naming

_next_look = float("inf")  # never, in a program that has no join


def _count(rank: int, change: int = 0) -> int:
    """Add `change` to a rank's number of joins in the store, and return that number."""
    return dist.distributed_c10d._get_default_store().add(f"fastdist/joined/{rank}", change)


class _AnnouncingJoinHook(JoinHook):
    """Wraps DDP's own hook, and says in the store for how long this rank is out of inputs."""

    def __init__(self, hook: JoinHook) -> None:
        self._hook, self._joined = hook, False

    def main_hook(self) -> None:
        if not self._joined:
            self._joined = True
            _count(dist.get_rank(), 1)
        self._hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        if self._joined:  # first, since no rank leaves DDP's own hook before all have entered it
            self._joined = False
            _count(dist.get_rank(), -1)
        self._hook.post_hook(is_last_joiner)


def announce_joins() -> None:
    """Wrap `DistributedDataParallel.join_hook`, which is the only way to add a hook to every join."""
    original = DistributedDataParallel.join_hook

    @functools.wraps(original)
    def join_hook(self: DistributedDataParallel, **options: Any) -> JoinHook:
        global _next_look
        _next_look = 0
        return _AnnouncingJoinHook(original(self, **options))  # type: ignore[no-untyped-call]

    DistributedDataParallel.join_hook = join_hook  # type: ignore[method-assign]


def check_none_joined(group: Any, what: str) -> None:
    """Raise if a rank of the group is out of inputs. It looks in the store at most twice a second."""
    global _next_look
    if time.monotonic() < _next_look:
        return
    _next_look = time.monotonic() + 0.5
    joined = [rank for rank in dist.get_process_group_ranks(group) if _count(rank)]
    if joined:
        raise CollectiveError(
            f"{what} cannot finish, because {naming('rank', joined)} ran out of inputs inside "
            "DistributedDataParallel's join(), which stands in only for DDP's own collectives. Give every "
            "rank the same number of steps, with empty batches if need be, as fd.ShardedSampler does; or "
            "pass throw_on_early_termination=True."
        )
