"""A replica as users see it."""

from collections.abc import Callable, Sequence
from typing import Any

from fastdist._backend import Array, backend_for, move
from fastdist._backend.arrays import copy_of, overwrite
from fastdist._comm import Group, tree
from fastdist._comm.group import Route, claim
from fastdist._strategy.cluster import Frame, Replica, entered
from fastdist._strategy.reductions import exact_mean
from fastdist._strategy.step import current_step
from fastdist._strategy.values import PerReplica, select


class ReplicaContext(Group):
    """One replica, as a member of the group of all the strategy's replicas on all ranks."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._cluster = replica, replica.cluster
        self.rank, self.size = replica.rank, replica.size
        self._one_per_rank = self.size == self._cluster.comm.size

    def __repr__(self) -> str:
        return f"<replica {self.rank} of {self.size} on {self._replica.backend.name}>"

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
        cluster = self._cluster

        def call(arguments: list[Sequence[Any]]) -> Any:
            merged = [_regroup(values) for values in zip(*arguments, strict=True)]
            with entered(Frame(cluster, busy_in="merge_call")):
                return fn(cluster.strategy, *merged)

        name = getattr(fn, "__name__", type(fn).__name__)
        result = self._replica.once(f"merge_call of {name} with {len(args)} arguments", None, call, args)
        return select(result, self._replica.index, len(cluster.replicas))

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        cluster = self._cluster
        may_wrap = op == "sum" and source.dtype.kind in "iu" and self.size > 1

        def reduce(pairs: list[tuple[Array, Array]]) -> None:
            sources = [sent for sent, _ in pairs]
            total = cluster.sum_integers(sources, what) if may_wrap else cluster.combine(sources, op, what)
            for _, receiver in pairs:
                overwrite(receiver, total)

        if self._replica.has_neighbours or may_wrap:
            self._replica.once(what, None, reduce, (source, target))
        else:
            self._replica.require_inside(what)
            self._cluster.comm._reduce(source, target, op, what)

    def _reduce_array(self, array: Array, op: str, out: Array, what: str) -> Array:
        if op != "mean" or not self._cluster.reproducible or array.dtype.kind == "c":
            return super()._reduce_array(array, op, out, what)
        least, most = self.all_reduce(array, "min"), self.all_reduce(array, "max")
        mean = super()._reduce_array(array, op, out, what)
        mean[...] = exact_mean(mean, least, most)
        return mean

    def _gather(self, array: Array, what: str) -> Array:
        return self._receive(what, lambda arrays: self._cluster.join(arrays, what), array)

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        comm = self._cluster.comm
        worker, index = self._cluster.locate(root)
        sender = index if worker == comm.rank else 0
        return self._receive(what, lambda arrays: comm._broadcast(arrays[sender], worker, what), array)

    def _route(self, what: str) -> Route:
        self._replica.require_inside(what)
        return self._cluster.comm._route(what) if self._one_per_rank else super()._route(what)

    def _grains(self, rows: int) -> tree.Grains | None:
        if not self._cluster.reproducible:
            return None
        step = current_step()
        if step and step.sums and step.sums.group is self:
            return step.sums.grains
        return self._replica.find_grains(rows, strictly=False)

    def _receive(self, what: str, collective: Callable[[list[Array]], Array], array: Array) -> Array:
        """Run a collective once for the rank, and return this replica's own copy, on `array`'s device."""
        shared = self._replica.once(what, None, collective, array)
        moved = move(shared, backend_for(array))
        return copy_of(shared) if moved is shared and self._replica.has_neighbours else moved

    def _claim(self, topic: int, content: object, place: int) -> None:
        if self._replica.has_neighbours:
            self._replica.claims.add(topic, content, place)
        if self._replica.index == 0:
            claim(self._cluster.comm, topic, content, place)

    def _barrier(self, what: str) -> None:
        self._replica.once(what, None, lambda _: self._cluster.comm._barrier(what))


def check_call(fn: Any, args: Any, name: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"{name} is a {type(fn).__name__}, but must be a function.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args is a {type(args).__name__}, but must be a tuple. For one argument, pass (value,)."
        )


def replica_behind(group: Group) -> Replica | None:
    """Return the replica of a replica context, or None for any other group."""
    return group._replica if isinstance(group, ReplicaContext) else None


def _regroup(values: Sequence[Any]) -> Any:
    """Return one argument of `merge_call`: the object that all the replicas passed, or a `PerReplica`."""
    first = values[0]
    is_data = hasattr(first, "ndim") or isinstance(first, int | float | complex | tuple | list | dict)
    if type(first) is str:
        same = all(type(value) is str and value == first for value in values)
    else:
        same = all(value is first for value in values)
    return first if same and not is_data else PerReplica(values)
