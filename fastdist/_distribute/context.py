"""Where the current thread is: in which strategy, and in which replica or across them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from fastdist._backend import Array, Backend, backend_for, move
from fastdist._backend.arrays import copy_of
from fastdist._comm import Group
from fastdist._distribute import rendezvous
from fastdist._distribute.arrays import overwrite
from fastdist._distribute.values import PerReplica, select

if TYPE_CHECKING:
    from fastdist._distribute.strategy import Strategy

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Frame:
    strategy: "Strategy"
    replica: "ReplicaContext | None" = None
    busy_in: str | None = None  # the call inside which `run` cannot start


class _Current(threading.local):
    frame: Frame | None = None  # None outside every scope


current = _Current()


@contextlib.contextmanager
def entered(frame: Frame) -> Iterator[None]:
    before, current.frame = current.frame, frame
    try:
        yield
    finally:
        current.frame = before


class ReplicaContext(Group):
    """One replica, as a member of the group of all the strategy's replicas on all ranks."""

    def __init__(self, strategy: "Strategy", index: int, backend: Backend) -> None:
        self._strategy, self._index, self._backend = strategy, index, backend
        self._has_neighbours = len(strategy._backends) > 1
        self.rank, self.size = strategy._first_replica + index, strategy.num_replicas_in_sync
        self._frame = Frame(strategy, self, "strategy.run")

    def __repr__(self) -> str:
        return f"<replica {self.rank} of {self.size} on {self._backend.name}>"

    def merge_call(self, fn: Callable[..., Any], args: Sequence[Any] = ()) -> Any:
        """Pause this rank's replicas, and call ``fn(strategy, *args)`` once, across them.

        Each argument arrives as a `PerReplica`, unless it is one Variable, layer or other object that is
        not data and that all the replicas passed. Of a `PerReplica` result, each replica gets its part.

        Examples
        --------
        >>> def total():
        ...     context = fd.get_replica_context()
        ...     return int(context.merge_call(lambda s, n: s.reduce("sum", n), args=(context.rank + 1,)))
        >>> fd.MirroredStrategy(["cpu", "cpu"]).run(total)
        PerReplica([3, 3])
        """
        check_call(fn, args)
        strategy = self._strategy

        def call(arguments: list[Sequence[Any]]) -> Any:
            with entered(strategy._merging):
                return fn(strategy, *map(_regroup, zip(*arguments, strict=True)))

        what = f"merge_call of {getattr(fn, '__name__', type(fn).__name__)} with {len(args)} arguments"
        return select(self._once(what, None, call, args), self._index, len(strategy._backends))

    def _call(self, fn: Callable[..., _T], args: Sequence[Any], kwargs: dict[str, Any]) -> _T:
        """Call `fn` as this replica. Using `entered` would double the cost of a run."""
        before, current.frame = current.frame, self._frame
        try:
            with self._backend.activate():
                return fn(*args, **kwargs)
        finally:
            current.frame = before

    def _once(self, what: str, subject: object, action: Callable[[list[Any]], _T], payload: Any = None) -> _T:
        """Meet the rank's other replicas, and run `action` on their payloads while all are paused."""
        self._require_inside(what)
        if self._has_neighbours:
            return rendezvous.meet(rendezvous.Meeting(what, subject, action, payload))
        return action([payload])

    def _require_inside(self, what: str) -> None:
        if current.frame is not self._frame and self.size > 1:
            raise RuntimeError(
                f"{what} was called on replica {self.rank}'s context from outside that replica. "
                "Use fd.get_replica_context() inside strategy.run."
            )

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        def reduce(pairs: list[tuple[Array, Array]]) -> None:
            total = self._strategy._combine([pair[0] for pair in pairs], op, what)
            for _, receiver in pairs:
                overwrite(receiver, total)

        if self._has_neighbours:
            self._once(what, None, reduce, (source, target))
        else:
            self._require_inside(what)
            self._strategy._comm._reduce(source, target, op, what)

    def _gather(self, array: Array, what: str) -> Array:
        return self._receive(what, lambda arrays: self._strategy._join(arrays, what), array)

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        comm, (worker, index) = self._strategy._comm, self._strategy._locate(root)
        sender = index if worker == comm.rank else 0
        return self._receive(what, lambda arrays: comm._broadcast(arrays[sender], worker, what), array)

    def _receive(self, what: str, collective: Callable[[list[Array]], Array], array: Array) -> Array:
        """The collective's result, as this replica's own array on the device of the one it sent."""
        shared = self._once(what, None, collective, array)
        moved = move(shared, backend_for(array))
        return copy_of(shared) if moved is shared and self._has_neighbours else moved

    def _barrier(self, what: str) -> None:
        self._once(what, None, lambda _: self._strategy._comm._barrier(what))


def check_call(fn: Any, args: Any, name: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"{name} is a {type(fn).__name__}, but must be a function.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args is a {type(args).__name__}, but must be a tuple. For one argument, pass (value,)."
        )


def current_replica() -> ReplicaContext | None:
    """None anywhere but inside `strategy.run`."""
    frame = current.frame
    return None if frame is None else frame.replica


def once_per_rank(what: str, subject: object, action: Callable[[], _T]) -> _T:
    """Inside `run`, all of the rank's replicas get the result of replica 0's `action`."""
    replica = current_replica()
    return action() if replica is None else replica._once(what, subject, lambda _: action())


def created_once(what: str, create: Callable[[], _T]) -> _T:
    return once_per_rank(f"the creation of {what}", None, create)


def _regroup(values: Sequence[Any]) -> Any:
    first = values[0]
    is_data = hasattr(first, "ndim") or isinstance(first, int | float | complex | tuple | list | dict)
    same = all(value is first or (type(value) is type(first) is str and value == first) for value in values)
    return first if same and not is_data else PerReplica(values)
