"""A variable as the rest of fastdist sees it. Every write goes through `Writing`, which keeps the mirrors."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._backend import CPU, Array, backend_for, move
from fastdist._backend.arrays import FLOAT32, as_array, c_ordered, compute_dtype, copy_of, is_float, overwrite
from fastdist._comm.group import label
from fastdist._ops.average import find_remainder, remainder_of
from fastdist._strategy.arrays import can_hold, narrowed, read_only
from fastdist._strategy.cluster import Cluster, Replica, current
from fastdist._strategy.gradient import Gradient
from fastdist._strategy.reductions import reduce_values
from fastdist._strategy.values import refuse_per_replica

_PLACEMENT = ("_local", "_mirrors", "_home", "_gradients", "cluster", "value", "backend")  # what `place` sets


class VariableState(NamedTuple):
    """All that is saved of a variable. Outside the replicas, an "on_read" one combines this rank's values."""

    value: NDArray[Any]
    debias_weight: float = 0.0  # of a debiased moving average: the total weight of the values seen
    remainder: NDArray[Any] | None = None  # of a float32 average: what rounding has left out of it


class Storage:
    """The arrays and gradients behind one `Variable`.

    Creating a storage takes `array` over, and does not communicate. A storage with no cluster may be read
    under any strategy.
    """

    def __init__(
        self,
        array: Array,
        cluster: Cluster | None,
        name: str,
        on_read: bool = False,
        aggregation: str | None = None,
    ) -> None:
        self.name, self.on_read, self.aggregation = name, on_read, aggregation
        self.debias_weight = 0.0
        self.frozen = False  # by its layer
        self.place(array, cluster)

    def place(self, array: Array, cluster: Cluster | None) -> None:
        """Make `array` the value, with the copies that the cluster's replicas need, and no gradients."""
        backends = [] if cluster is None else cluster.backends
        self._local: list[Array]  # what each local replica reads; None where it must fetch from home
        self._mirrors: list[Array] = []
        if self.on_read:
            self._local = [copy_of(move(array, backend)) for backend in backends]
            array = self._local[0]
        else:
            mirrors = {}
            if cluster is not None and cluster.mirrored:
                mirrors = {backend: move(array, backend) for backend in backends}
            self._mirrors = [mirror for mirror in mirrors.values() if mirror is not array]
            self._local = [mirrors.get(backend) for backend in backends]
        self._home, self.cluster = array, cluster
        self.value, self.backend = read_only(array), backend_for(array)  # at home
        self._gradients: list[Gradient | None] = [None] * len(backends)

    @contextlib.contextmanager
    def moved_to(self, cluster: Cluster) -> Iterator[None]:
        """Move to another cluster for a block, starting from rank 0's value. Entering is a collective."""
        own = {name: getattr(self, name) for name in _PLACEMENT}
        what = label(f"the start of variable {self.name!r}", self._home.shape, self._home.dtype)
        self.set(cluster.comm._broadcast(self._home, 0, what))
        self.place(move(self._home, cluster.home), cluster)
        if self.is_sum_of_shares and cluster.comm.rank > 0:
            self.set(_zero(self._home))
        try:
            yield
        finally:
            latest = self._home
            vars(self).update(own)
            self.set(latest)

    @property
    def is_sum_of_shares(self) -> bool:
        """True if the variable's value is the sum of the replicas' own values."""
        return self.on_read and self.aggregation == "sum"

    def require_owner(self, cluster: Cluster) -> None:
        if cluster is not self.cluster and self.cluster is not None:
            raise RuntimeError(
                f"The variable {self.name!r} belongs to {self.cluster.strategy}, but is used under another "
                f"strategy, {cluster.strategy}. Create it inside the scope of the strategy that uses it."
            )

    def replica(self) -> Replica | None:
        """Return the current replica, or None across replicas and outside every scope."""
        frame = current.frame
        if frame is None:
            return None
        if frame.cluster is not self.cluster:
            self.require_owner(frame.cluster)
        return frame.replica

    def current(self) -> Array:
        """Return the array that the current replica reads."""
        frame = current.frame
        if frame is not None and frame.cluster is not self.cluster:
            self.require_owner(frame.cluster)
        elif frame is not None and frame.replica is not None:
            array = self._local[frame.replica.index]
            return move(self._home, frame.replica.backend) if array is None else array
        if self.on_read and self.cluster is not None and self.cluster.size > 1:
            raise RuntimeError(
                f"The variable {self.name!r} is 'on_read', so each replica has its own value. "
                "Combine them with strategy.reduce(op, variable), or read it inside strategy.run. With an "
                "aggregation, numpy() combines them too."
            )
        return self._home

    def aggregated(self) -> Array:
        """Do as `current`, but across replicas combine an "on_read" variable's values: a collective."""
        cluster, how = self.cluster, self.aggregation
        if not self.on_read or how is None or cluster is None or self.replica() is not None:
            return self.current()
        what = label(f"reading the 'on_read' variable {self.name!r}", self._home.shape, self._home.dtype)
        return _aggregate(cluster, how, self._local, what)

    def local_values(self, cluster: Cluster) -> tuple[Array, ...]:
        self.require_owner(cluster)
        arrays = self._local or [None] * len(cluster.backends)
        return tuple(read_only(self._home if array is None else array) for array in arrays)

    def gradient(self, index: int | None = None) -> Gradient:
        """Return the gradient of the current replica, or of the local replica with this index."""
        if self.cluster is None or not is_float(self._home.dtype):
            raise TypeError(
                f"The variable {self.name!r} has no gradient: it is an average, or not of floats."
            )
        if index is None:
            replica = self.replica()
            if replica is None and len(self._gradients) > 1:
                raise RuntimeError(
                    f"Each replica has its own grad of {self.name!r}. Use it inside strategy.run."
                )
            index = 0 if replica is None else replica.index
        gradient = self._gradients[index]
        if gradient is None:
            shape, dtype = self._home.shape, compute_dtype(self._home.dtype)
            gradient = self._gradients[index] = Gradient(self.cluster.backends[index], shape, dtype)
        return gradient

    def checked(self, name: str, value: Any) -> Array:
        """Return `value` with this variable's shape and dtype, or raise if it does not fit them."""
        refuse_per_replica(name, value)
        array, shape, dtype = as_array(name, value), self._home.shape, self._home.dtype
        if array.shape not in (shape, ()):
            raise ValueError(f"{name} has shape {array.shape}, but the variable {self.name!r} has {shape}.")
        if not can_hold(dtype, array):
            raise TypeError(
                f"{name} has {array.dtype} values that {self.name!r}, of {dtype}, cannot hold. "
                "Create the variable with a wider dtype."
            )
        return c_ordered(backend_for(array).xp.broadcast_to(array, shape), dtype)

    def update_once(self, call: str, value: Array, how: str | None, update: Callable[[Array], None]) -> None:
        """Call `update` with `value` or, inside a replica, once with all the replicas' values combined."""
        replica = self.replica()
        if replica is None or replica.size == 1:
            update(value)
            return
        cluster = replica.cluster
        what = label(f"{call} on {self.name!r}", self._home.shape, self._home.dtype)

        def update_with_aggregate(values: list[Array]) -> None:
            update(_aggregate(cluster, how, values, what))

        replica.once(what, self, update_with_aggregate, value)

    def originals(self) -> list[Array]:
        """Return the arrays that are not mirrors: the home array, or each local one if "on_read"."""
        return self._local if self.on_read else [self._home]

    def modify(self, change: Callable[[Array], None]) -> None:
        """Call `change` on each of the `originals`, and then update the mirrors."""
        if self.cluster is not None and self._gradients[0] is not None:  # so it is being trained
            self.cluster.writes += 1
        with Writing([self]):
            for array in self.originals():
                change(array)

    def set(self, value: Array) -> None:
        """Give every local copy this value. Of a sum of shares, the first gets it, and the others zero."""
        others = _zero(value) if self.is_sum_of_shares else value
        self.set_each([value] + [others] * (len(self.originals()) - 1))

    def set_each(self, values: Sequence[Array]) -> None:
        """Give each of the `originals` its value."""
        remaining = iter(values)

        def replace(array: Array) -> None:
            overwrite(array, next(remaining))
            remainder = find_remainder(array)
            if remainder is not None:
                overwrite(remainder, _zero(remainder))

        self.modify(replace)

    def state(self) -> VariableState:
        """Return a copy on the host of all that is saved. This never communicates."""
        array = self._home if self.replica() is None else self.current()
        value = move(array, CPU).copy()
        if self.on_read and self.replica() is None:
            value = combine_rows(np.stack([move(own, CPU) for own in self._local]), self.aggregation)
        remainder = find_remainder(array)
        if remainder is None or not move(remainder, CPU).any():
            return VariableState(value, self.debias_weight)
        return VariableState(value, self.debias_weight, move(remainder, CPU).copy())

    def restore(self, state: VariableState) -> None:
        self.set(state.value)
        self.debias_weight = state.debias_weight
        if state.remainder is not None and self._home.dtype == FLOAT32:
            for array in self.originals():
                overwrite(remainder_of(array), state.remainder)


def _zero(like: Array) -> NDArray[Any]:
    return np.zeros((), like.dtype)


def _aggregate(cluster: Cluster, how: str | None, values: Sequence[Array], what: str) -> Array:
    """Combine a value from every replica, given the local ones. A collective."""
    if how in ("sum", "mean"):
        return as_array("value", reduce_values(cluster, how, values, None, what))
    return cluster.comm._broadcast(values[0], 0, what)


def combine_rows(rows: NDArray[Any], how: str | None) -> NDArray[Any]:
    """Combine replicas' values, a row each, by an aggregation. Without one, take the first."""
    if how not in ("sum", "mean") or len(rows) == 1:
        return rows[0, ...].copy()
    if rows.dtype.kind in "iu":
        return narrowed(np.asarray(rows.sum(axis=0, dtype=object)), rows.dtype)
    wide = rows.astype(np.complex128 if rows.dtype.kind == "c" else np.float64)
    return np.asarray(wide.sum(axis=0) if how == "sum" else wide.mean(axis=0)).astype(rows.dtype)


class Writing:
    """Gives some variables' home arrays to a `with` block, and then updates their mirrors. It can be reused.

    Mirrors are copied rather than updated, since devices may round differently.
    """

    def __init__(self, storages: Iterable[Storage]) -> None:
        self._homes: list[Array] = []
        self._copies: list[tuple[Array, Array]] = []
        for storage in storages:
            self._homes.append(storage._home)
            for mirror in storage._mirrors:
                self._copies.append((mirror, storage._home))

    def __enter__(self) -> list[Array]:
        return self._homes

    def __exit__(self, *error: object) -> None:
        for mirror, home in self._copies:
            overwrite(mirror, home)


# These run in C, so mapping one over a model's variables takes no Python loop.
storage_of: Callable[[Any], Storage] = operator.attrgetter("_storage")
value_of = operator.attrgetter("_storage.value")


def is_variable(candidate: object) -> bool:
    """Return whether an object is a `Variable`, for the modules that cannot import that class."""
    return isinstance(getattr(candidate, "_storage", None), Storage)
