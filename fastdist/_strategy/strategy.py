"""The one class behind every strategy."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from fastdist._backend import CPU, Backend
from fastdist._comm import ALONE, Group
from fastdist._comm.group import OPERATIONS
from fastdist._strategy.cluster import Cluster, Frame, Replica, current, entered
from fastdist._strategy.context import ReplicaContext, check_call
from fastdist._strategy.dataset import BatchCursor, DistributedDataset
from fastdist._strategy.reductions import gather_values, reduce_values
from fastdist._strategy.rendezvous import ReplicaThreads
from fastdist._strategy.storage import is_variable, storage_of
from fastdist._strategy.values import PerReplica, map_leaves, nesting, refuse_per_replica, select
from fastdist._util.arguments import choice, flag, integer


class Strategy:
    """The public methods of every strategy. Its replicas and their devices are in its `Cluster`."""

    def __init__(
        self,
        backends: list[Backend],
        comm: Group,
        home: Backend,
        mirrored: bool = True,
        reproducible: bool = False,
    ) -> None:
        if flag("reproducible", reproducible) and any(backend is not CPU for backend in backends):
            raise ValueError(
                f"reproducible is True, but devices is {[backend.name for backend in backends]}. Only CPUs "
                "give the same bits on any number of replicas: leave it out."
            )
        self._cluster = cluster = Cluster(self, backends, comm, home, mirrored, bool(reproducible))
        for replica in cluster.replicas:
            replica.group = ReplicaContext(replica)
        self._across = Frame(cluster)
        self._merging = Frame(cluster, busy_in="merge_call")
        self._cursor = BatchCursor(())  # in the last plain iterable that run_steps was given
        self._threads = ReplicaThreads(cluster.ranks)

    def __repr__(self) -> str:
        devices = [backend.name for backend in self._cluster.backends]
        return f"<{type(self).__name__} on {devices}, {self.num_replicas_in_sync} replicas in all>"

    def __deepcopy__(self, memo: Any) -> "Strategy":
        return self

    def __reduce__(self) -> str:
        if self is not DEFAULT:
            raise TypeError(
                f"{self} and its variables cannot be pickled. Use state_dict() or save_checkpoint."
            )
        return "_DEFAULT_STRATEGY"

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas on all ranks."""
        return self._cluster.size

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Enter the strategy, across its replicas. Variables created here belong to it.

        Examples
        --------
        >>> with fd.MirroredStrategy(["cpu", "cpu"]).scope():
        ...     fd.get_strategy().num_replicas_in_sync
        2
        """
        return entered(self._own_frame() or self._across)

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> PerReplica:
        """Call `fn` on each of this rank's replicas, all at once, and return their results.

        A replica gets its own part of every `PerReplica` among the arguments. If one raises, the others are
        stopped at their next collective and the exception reaches the caller.

        Examples
        --------
        >>> fd.MirroredStrategy(["cpu", "cpu"]).run(lambda: fd.get_replica_context().rank)
        PerReplica([0, 1])
        """
        frame = self._own_frame()
        if frame is not None and frame.busy_in is not None:
            raise RuntimeError(f"strategy.run was called inside {frame.busy_in}, but cannot be nested.")
        check_call(fn, args)
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs is a {type(kwargs).__name__}, but must be a dict.")
        replicas = self._cluster.replicas
        count = len(replicas)
        calls = [
            (select(args, index, count), select(dict(kwargs), index, count) if kwargs else {})
            for index in range(count)
        ]
        if count == 1:
            result = replicas[0].call(fn, *calls[0])
            return PerReplica((result,))
        with entered(self._merging):
            results = self._threads.run(lambda index: replicas[index].call(fn, *calls[index]))
        return PerReplica(results)

    def local_results(self, result: Any) -> tuple[Any, ...]:
        """Return a tuple of `result` as each of this rank's replicas sees it. It never communicates.

        Examples
        --------
        >>> fd.MirroredStrategy(["cpu", "cpu"]).local_results(fd.PerReplica("ab"))
        ('a', 'b')
        """
        self._own_frame()
        if is_variable(result):
            return storage_of(result).local_values(self._cluster)
        count = len(self._cluster.replicas)
        return tuple(select(result, index, count) for index in range(count))

    def reduce(self, op: str, result: Any, axis: int | None = None) -> Any:
        """Combine a result, or an "on_read" variable, over all replicas. A collective.

        Parameters
        ----------
        op : {"sum", "mean", "min", "max"}
        result : PerReplica or Variable
            Tuples and dicts are reduced item by item.
        axis : int, optional
            Also reduce along this axis, whose length may differ. The mean is that of all the rows.

        Examples
        --------
        >>> strategy = fd.MirroredStrategy(["cpu", "cpu"])
        >>> float(strategy.reduce("mean", fd.PerReplica([[1, 2, 3], [10]]), axis=0))
        4.0
        """
        self._require_across("strategy.reduce")
        choice("op", op, OPERATIONS)
        results = self._matching_results(result)
        return map_leaves(lambda parts: reduce_values(self._cluster, op, self._read(parts), axis), results)

    def gather(self, result: Any) -> Any:
        """Join all replicas' results along axis 0, in replica order. A collective.

        Examples
        --------
        >>> fd.MirroredStrategy(["cpu", "cpu"]).gather(fd.PerReplica([[1, 2, 3], [10]]))
        array([ 1,  2,  3, 10])
        """
        self._require_across("strategy.gather")
        results = self._matching_results(result)
        return map_leaves(lambda parts: gather_values(self._cluster, self._read(parts)), results)

    def update(self, variable: Any, fn: Callable[..., Any], args: Sequence[Any] = ()) -> Any:
        """Call ``fn(variable, *args)`` once and return its result. Its writes reach every copy.

        Examples
        --------
        >>> strategy = fd.MirroredStrategy(["cpu", "cpu"])
        >>> with strategy.scope():
        ...     v = fd.Variable(1.0)
        >>> strategy.update(v, lambda v, n: v.assign_add(n), args=(2.0,)).numpy()
        array(3.)
        """
        self._require_across("strategy.update")
        check_call(fn, args)
        refuse_per_replica("args", tuple(args))
        if not is_variable(variable):
            raise TypeError(f"variable is a {type(variable).__name__}, but must be a fastdist.Variable.")
        storage_of(variable).require_owner(self._cluster)
        with entered(Frame(self._cluster, busy_in="strategy.update")):
            return fn(variable, *args)

    def run_steps(self, step_fn: Callable[[Any], Any], iterator: Iterable[Any], iterations: int) -> Any:
        """Call ``step_fn(next(iterator))`` across the replicas `iterations` times; return the last result.

        Given the same data set again, it continues with the next batches, or starts a new pass if the last
        one has just ended.

        Examples
        --------
        >>> strategy = fd.MirroredStrategy(["cpu", "cpu"])
        >>> data = iter(strategy.distribute_dataset([np.arange(4), np.arange(3)]))
        >>> strategy.run_steps(lambda inputs: strategy.run(len, args=(inputs,)), data, 2)
        PerReplica([2, 1])
        """
        self._require_across("strategy.run_steps")
        check_call(step_fn, (), "step_fn")
        _check_batches("iterator", iterator)
        iterations = integer("iterations", iterations)
        result = None
        with self.scope():
            for inputs in self._cursor_in(iterator).read(iterations):
                result = step_fn(inputs)
        return result

    def distribute_dataset(self, batches: Iterable[Any], *, sharded: bool = False) -> Iterable[PerReplica]:
        """Split batches by rows among the replicas. Nothing is padded, so a part may be empty.

        Parameters
        ----------
        batches : iterable of arrays, or of tuples or dicts of arrays
            By default, every rank passes the same global batches and keeps its rows. If they differ, the
            next collective raises `CollectiveError`.
        sharded : bool
            Each rank passes its own data instead, in batches of the global size, and each batch is spread
            over as many steps as there are ranks. A rank that runs out feeds empty batches until all have.
            Iterating is then a collective, and every rank needs the same number of replicas.

        Examples
        --------
        >>> list(fd.MirroredStrategy(["cpu", "cpu"]).distribute_dataset([np.arange(3)]))
        [PerReplica([array([0, 1]), array([2])])]
        """
        _check_batches("batches", batches)
        if flag("sharded", sharded) and len(set(self._cluster.counts)) > 1:
            raise ValueError(
                f"sharded=True needs the same number of replicas on every rank, but they have "
                f"{self._cluster.counts}. Give every rank the same global batches instead."
            )
        if sharded and self._cluster.reproducible:
            raise ValueError(
                "sharded is True, but then the batches depend on the ranks, and this strategy is "
                "reproducible. Give every rank the same global batches."
            )
        return DistributedDataset(self._cluster, batches, sharded)

    def _cursor_in(self, batches: Iterable[Any]) -> BatchCursor:
        if isinstance(batches, DistributedDataset):
            return batches.cursor
        if isinstance(batches, Iterator):
            return BatchCursor(batches)
        if batches is not self._cursor.batches:
            self._cursor = BatchCursor(batches)
        return self._cursor

    def _own_frame(self) -> Frame | None:
        """Return the thread's frame, or raise if it is in the scope of another strategy."""
        frame = current.frame
        if frame is not None and frame.cluster is not self._cluster:
            raise RuntimeError(
                f"{self} was used inside the scope of {frame.cluster.strategy}. Leave that scope first."
            )
        return frame

    def _require_across(self, call: str) -> None:
        frame = self._own_frame()
        if frame is not None and frame.replica is not None:
            raise RuntimeError(
                f"{call} was called inside a replica, but works across them. Call it outside strategy.run, "
                "or use the replica context's all_reduce, all_gather or merge_call."
            )

    def _matching_results(self, result: Any) -> tuple[Any, ...]:
        """Return the local results, after checking that any dicts in them have the same keys on all ranks.

        The ranks pair their items up by order alone, so different keys would go unnoticed.
        """
        results = self.local_results(result)
        if self._cluster.comm.size > 1:
            outline = nesting(results[0])
            if "{" in outline:
                self._cluster.comm._barrier(f"a result nested as {outline}")
        return results

    def _read(self, parts: Sequence[Any]) -> list[Any]:
        """Return the replicas' results, with each Variable replaced by that replica's value of it."""
        return [
            self.local_results(part)[index] if is_variable(part) else part for index, part in enumerate(parts)
        ]


def _check_batches(name: str, batches: Any) -> None:
    is_iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, Mapping | str):
        raise TypeError(f"{name} is a {type(batches).__name__}, but must be an iterable of batches.")


DEFAULT = Strategy([CPU], ALONE, CPU)
DEFAULT.__module__ = "fastdist"  # where pickles look for it


def get_strategy() -> Strategy:
    """Return the strategy whose scope this is. Outside every scope, a default with one CPU replica.

    Examples
    --------
    >>> fd.get_strategy().num_replicas_in_sync
    1
    """
    return current_cluster().strategy


def get_replica_context() -> ReplicaContext | None:
    """Return the current replica, or None across replicas. Outside every scope, the default one.

    It has ``rank`` and ``size`` among all replicas, the collectives of a `Communicator`, and
    ``merge_call``. It can be passed as ``comm=``.

    Examples
    --------
    >>> strategy = fd.MirroredStrategy(["cpu", "cpu"])
    >>> strategy.run(lambda: int(fd.get_replica_context().all_reduce(21)))
    PerReplica([42, 42])
    """
    frame = current.frame
    replica = DEFAULT._cluster.replicas[0] if frame is None else frame.replica
    return None if replica is None else cast(ReplicaContext, replica.group)


def current_cluster() -> Cluster:
    frame = current.frame
    return DEFAULT._cluster if frame is None else frame.cluster


def require_replica(call: str) -> Replica:
    """Return the current replica, or the only one. Raise across several, naming `call`."""
    frame = current.frame
    if frame is not None and frame.replica is not None:
        return frame.replica
    if current_cluster().size > 1:
        raise RuntimeError(f"{call} was called across replicas. Call it inside strategy.run.")
    return current_cluster().replicas[0]
