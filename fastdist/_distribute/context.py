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

    def _once(self, what: str, subject: object, action: Callable[[list[Any]], _T], payload: Any = None) -> _T:
        """Meet the rank's other replicas, and run `action` on their payloads while all are paused."""
        frame = current.frame
        if frame is not self._frame and (frame is not None or self.size > 1):
            raise RuntimeError(
                f"{what} was called on replica {self.rank}'s context from outside that replica. "
                "Use fd.get_replica_context() inside strategy.run."
            )
        if self._has_neighbours:
            return rendezvous.meet(rendezvous.Meeting(what, subject, action, payload))
        return action([payload])

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        def reduce(pairs: list[tuple[Array, Array]]) -> None:
            total = self._strategy._combine([pair[0] for pair in pairs], op, what)
            for _, receiver in pairs:
                backend = backend_for(receiver)
                with backend.activate():
                    receiver[...] = move(total, backend)

        if self._has_neighbours:
            self._once(what, None, reduce, (source, target))
        else:
            self._strategy._comm._reduce(source, target, op, what)

    def _gather(self, array: Array, what: str) -> Array:
        if not self._has_neighbours:
            return self._strategy._comm._gather(array, what)
        return _own_copy(
            self._once(what, None, lambda arrays: self._strategy._join(arrays, what), array), array
        )

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        strategy = self._strategy
        worker, index = strategy._locate(root)

        def broadcast(arrays: list[Array]) -> Array:
            return strategy._comm._broadcast(
                arrays[index if worker == strategy._comm.rank else 0], worker, what
            )

        if not self._has_neighbours:
            return broadcast([array])
        return _own_copy(self._once(what, None, broadcast, array), array)

    def _barrier(self, what: str) -> None:
        self._once(what, None, lambda _: self._strategy._comm._barrier(what))


def check_call(fn: Any, args: Any, name: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"{name} is a {type(fn).__name__}, but must be a function.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args is a {type(args).__name__}, but must be a tuple. For one argument, pass (value,)."
        )


def created_once(what: str, create: Callable[[], _T]) -> _T:
    """Inside `run`, all of the rank's replicas get the one object that replica 0's `create` makes."""
    frame = current.frame
    if frame is None or frame.replica is None:
        return create()
    return frame.replica._once(f"the creation of {what}", None, lambda _: create())


def _own_copy(shared: Array, like: Array) -> Array:
    moved = move(shared, backend_for(like))
    return copy_of(shared) if moved is shared else moved


def _regroup(values: Sequence[Any]) -> Any:
    first = values[0]
    is_data = hasattr(first, "ndim") or isinstance(first, int | float | complex | tuple | list | dict)
    return first if not is_data and all(value is first for value in values) else PerReplica(values)
