"""A strategy's replicas as the rest of fastdist sees them, and which of them the current thread is."""

import bisect
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fastdist._backend import CPU, Array, Backend, backend_for, move
from fastdist._backend.arrays import copy_of
from fastdist._comm import Group, tree
from fastdist._comm.claims import Claims
from fastdist._comm.errors import check_claims
from fastdist._comm.group import UFUNCS
from fastdist._ops.partitioning import rows_of
from fastdist._strategy import rendezvous
from fastdist._strategy.arrays import narrowed

_T = TypeVar("_T")
_LOW_BITS = 0xFFFFFFFF


class Cluster:
    """Replicas on this rank's devices, in step with those of the other ranks. Creating one is a collective.

    Each variable has one array at `home`, where it is updated. If `mirrored`, every other device keeps a
    copy; otherwise it fetches one at each read.
    """

    def __init__(
        self,
        strategy: Any,
        backends: list[Backend],
        comm: Group,
        home: Backend,
        mirrored: bool,
        reproducible: bool,
    ) -> None:
        self.strategy = strategy  # what users know it by
        self.backends, self.comm, self.home, self.mirrored = backends, comm, home, mirrored
        self.reproducible = reproducible
        what = "the creation of a reproducible strategy" if reproducible else "the creation of a strategy"
        counts, on_cpu = comm._gather(np.array([[len(backends), home is CPU]]), what).T
        self.rounds_alike = len(set(on_cpu)) == 1  # whether an update gives every rank the same bits
        self.counts: list[int] = counts.tolist()  # each rank's number of replicas
        self._starts = list(itertools.accumulate(self.counts, initial=0))
        self.size = self._starts[-1]
        self.ranks = range(self._starts[comm.rank], self._starts[comm.rank + 1])  # of the local replicas
        # The storages of the variables that the ranks created together, by the order of their creation.
        self.variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.creations = itertools.count()
        self.writes = 0  # how often anything but an optimizer's step has written to a parameter
        self.replicas = [Replica(self, index) for index in range(len(backends))]

    def locate(self, rank: int) -> tuple[int, int]:
        """Return the member of `comm` that holds a replica, and the replica's index there."""
        worker = bisect.bisect_right(self._starts, rank) - 1
        return worker, rank - self._starts[worker]

    def combine(self, arrays: list[Array], op: str, what: str, *, in_place: bool = False) -> Array:
        """Reduce the local replicas' flat arrays in order, and then over the ranks. A collective."""
        total = arrays[0] if in_place else copy_of(arrays[0])
        backend = backend_for(total)
        for array in arrays[1:]:
            with backend.activate(), np.errstate(all="ignore"):
                UFUNCS[op](total, move(array, backend), out=total)
        if self.comm.size > 1:
            self.comm._reduce(total, total, op, what)
        return total

    def sum_integers(self, arrays: list[Array], what: str) -> Array:
        """Do as `combine` for a sum of integers, but raise where it would wrap around."""
        dtype = arrays[0].dtype
        wide = dtype if dtype == np.uint64 else np.dtype(np.int64)
        # The high and the low 32 bits are summed apart, so that neither sum can overflow.
        halves = []
        for array in arrays:
            values = move(array, CPU).astype(wide)
            halves.append(np.concatenate([values >> 32, values & _LOW_BITS]).astype(np.int64))
        high, low = self.combine(halves, "sum", what, in_place=True).reshape(2, arrays[0].size)
        if np.abs(high).max(initial=0) >= 1 << 30:  # near the end of int64, where only Python's are exact
            high, low = high.astype(object), low.astype(object)
        return move(narrowed((high << 32) + low, dtype), backend_for(arrays[0]))

    def join(self, arrays: list[Array], what: str) -> Array:
        """Return the rows of all the replicas of all the ranks, given the local ones. A collective."""
        if len(arrays) == 1:
            return self.comm._gather(arrays[0], what)
        backend = backend_for(arrays[0])
        with backend.activate():
            rows = backend.xp.concatenate([move(array, backend) for array in arrays])
            return self.comm._gather(rows, what)


class Replica:
    """One of this rank's replicas. `index` is its place on this rank, and `rank` its place in the job."""

    group: Group  # its ReplicaContext, which the strategy supplies

    def __init__(self, cluster: Cluster, index: int) -> None:
        self.cluster, self.index, self.backend = cluster, index, cluster.backends[index]
        self.rank, self.size = cluster.ranks[index], cluster.size
        self.has_neighbours = len(cluster.backends) > 1
        self.claims = Claims()  # until it next meets its neighbours
        self._frame = Frame(cluster, self, "strategy.run")

    def rows_of(self, examples: int) -> slice:
        return rows_of(self.rank, self.size, examples, self.cluster.reproducible)

    def find_grains(self, rows: int, *, strictly: bool) -> tree.Grains | None:
        """Return this replica's part of the global batch, if all have whole grains. A collective.

        Otherwise return None or, if `strictly`, raise.
        """
        found = self.group._gather(np.array([rows]), "a forward pass in training").tolist()
        parts = [tree.grains_of(sum(found), member, self.size) for member in range(self.size)]
        wanted = [part.rows.stop - part.rows.start for part in parts]
        if found == wanted:
            return parts[self.rank]
        if strictly:
            raise ValueError(
                f"The replicas have {found} examples, but reproducible=True needs them split as {wanted}. "
                "Use strategy.distribute_dataset, or ShardedSampler(..., reproducible=True)."
            )
        return None

    def call(self, fn: Callable[..., _T], args: Sequence[Any], kwargs: dict[str, Any]) -> _T:
        """Call `fn` as this replica. Using `entered` would double the cost of a run."""
        before, current.frame = current.frame, self._frame
        try:
            with self.backend.activate():
                return fn(*args, **kwargs)
        finally:
            current.frame = before

    def once(self, what: str, subject: object, action: Callable[[list[Any]], _T], payload: Any = None) -> _T:
        """Meet the rank's other replicas, and run `action` on their payloads while all are paused."""
        if current.frame is not self._frame:
            self.require_inside(what)
        if not self.has_neighbours:
            return action([payload])

        def act(payloads: list[Any]) -> _T:
            digests = [(one.rank, one.claims.take()) for one in self.cluster.replicas if one.claims.topics]
            if digests:
                check_claims("replica", digests)
            return action(payloads)

        return rendezvous.meet(rendezvous.Meeting(what, subject, act, payload))

    def require_inside(self, what: str) -> None:
        if current.frame is not self._frame and self.size > 1:
            raise RuntimeError(
                f"{what} was called on replica {self.rank}'s context from outside that replica. "
                "Use fd.get_replica_context() inside strategy.run."
            )


@dataclass(frozen=True, slots=True)
class Frame:
    """Where a thread is: in which strategy's scope, and in which of its replicas."""

    cluster: Cluster
    replica: Replica | None = None  # None across replicas
    busy_in: str | None = None  # the call inside which `run` cannot start


class _Current(threading.local):
    frame: Frame | None = None  # None outside every scope
    steps: tuple[Any, ...] = ()  # see `current_step`


current = _Current()


@contextlib.contextmanager
def entered(frame: Frame | None) -> Iterator[None]:
    before, current.frame = current.frame, frame
    try:
        yield
    finally:
        current.frame = before


def current_replica() -> Replica | None:
    """Return the replica that this thread is running, or None outside `strategy.run`."""
    frame = current.frame
    return None if frame is None else frame.replica


def once_per_rank(what: str, subject: object, action: Callable[[], _T]) -> _T:
    """Call `action` once on this rank. Inside `run`, every local replica gets the first one's result."""
    replica = current_replica()
    return action() if replica is None else replica.once(what, subject, lambda _: action())


def created_once(what: str, create: Callable[[], _T]) -> _T:
    return once_per_rank(f"the creation of {what}", None, create)
