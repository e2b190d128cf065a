"""State that a strategy keeps the same on all its replicas."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastdist import _migrations
from fastdist._backend import CPU, Array, Shape, backend_for, move
from fastdist._backend.arrays import as_array, c_ordered, is_float, overwrite
from fastdist._comm.group import label
from fastdist._strategy.arrays import narrowed, read_only
from fastdist._strategy.cluster import created_once
from fastdist._strategy.storage import Storage
from fastdist._strategy.strategy import current_cluster
from fastdist._strategy.values import refuse_per_replica
from fastdist._util.arguments import choice, flag


class Variable:
    """An array that belongs to the current strategy, starting from replica 0's value on every replica.

    Creating one is a collective. Inside `strategy.run` it is created once, and all of the rank's replicas
    get the same object. ``np.asarray(v)``, ``bool(v)`` and ``v == 0`` go by its value. Reading never
    communicates, except to combine the values of an "on_read" variable.

    Parameters
    ----------
    value : array
        It is copied, and fixes the shape and the dtype.
    name : str, optional
    trainable : bool
        Whether layers list it among their parameters.
    aggregation : {None, "sum", "mean", "only_first_replica"}
        How a write inside a replica combines the replicas' arguments, before it is applied once. With None,
        such a write is an error if there are several replicas.
    synchronization : {"on_write", "on_read"}
        An "on_read" variable is written locally, and ``strategy.reduce(op, v)`` combines its copies. With
        an `aggregation`, so does ``v.numpy()`` outside the replicas.

    Examples
    --------
    >>> strategy = fd.MirroredStrategy(["cpu", "cpu"])
    >>> with strategy.scope():
    ...     seen = fd.Variable(0, aggregation="sum")
    >>> _ = strategy.run(lambda: seen.assign_add(16))
    >>> seen.numpy()
    array(32)
    """

    trainable: bool
    _storage: Storage

    def __new__(
        cls,
        value: Any,
        *,
        name: str | None = None,
        trainable: bool = True,
        aggregation: str | None = None,
        synchronization: str = "on_write",
    ) -> Self:
        refuse_per_replica("value", value)
        array = c_ordered(as_array("value", value))
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name is {name!r}, but must be a string.")
        name = "Variable" if name is None else name
        trainable = flag("trainable", trainable)
        choice("aggregation", aggregation, (None, "sum", "mean", "only_first_replica"))
        on_read = choice("synchronization", synchronization, ("on_write", "on_read")) == "on_read"
        is_mean_of_integers = aggregation == "mean" and not is_float(array.dtype)
        is_sum_of_booleans = aggregation == "sum" and array.dtype == bool
        if is_mean_of_integers or is_sum_of_booleans:
            raise TypeError(f"value has dtype {array.dtype}, which cannot hold a {aggregation}. Pass floats.")
        cluster = current_cluster()
        what = label(f"variable {name!r}", array.shape, array.dtype)

        def create() -> Any:
            first = cluster.comm._broadcast(array, 0, f"the creation of {what}")
            variable = object.__new__(cls)
            variable._storage = Storage(move(first, cluster.home), cluster, name, on_read, aggregation)
            variable.trainable = trainable
            if cluster.comm.size > 1 and not on_read:
                cluster.variables[next(cluster.creations)] = variable._storage
            return variable

        return created_once(what, create)

    def __repr__(self) -> str:
        storage = self._storage
        content = "on_read" if storage.on_read else np.array2string(storage.backend.to_host(storage.value))
        return f"<Variable {self.name!r} {self.dtype} {self.shape}: {content}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has no gradient yet. Making it is no collective, so it must not go through __new__.
        state = dict(vars(self))
        storage = state.pop("_storage")
        state |= {
            "name": storage.name,
            "_aggregation": storage.aggregation,
            "_on_read": storage.on_read,
            "_strategy": storage.cluster and storage.cluster.strategy,
            "_home": storage.originals()[0],
            "_arrays": storage.originals(),
            "_debias_weight": storage.debias_weight,
            "_frozen": storage.frozen,
        }
        return object.__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.variable_state(state)
        strategy, arrays = state.pop("_strategy"), state.pop("_arrays")
        storage = Storage(
            state.pop("_home"),
            None if strategy is None else strategy._cluster,
            name=state.pop("name"),
            on_read=state.pop("_on_read"),
            aggregation=state.pop("_aggregation"),
        )
        storage.debias_weight = state.pop("_debias_weight")
        storage.frozen = state.pop("_frozen")
        if storage.on_read:
            for own, saved in zip(storage.originals(), arrays, strict=False):
                overwrite(own, saved)
        vars(self).update(state, _storage=storage)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        value = read_only(self._storage.aggregated())
        return np.array(backend_for(value).to_host(value), dtype, copy=copy)

    def __bool__(self) -> bool:
        if math.prod(self.shape) != 1:
            raise TypeError(
                f"The variable {self.name!r} has shape {self.shape}, so it is neither true nor false. Test "
                "`variable is not None`, or the values of variable.numpy()."
            )
        return bool(np.asarray(self))

    def __eq__(self, other: object) -> Any:
        """Compare by value, except that two Variables are compared by identity unless both are counters.

        Lists and dicts find a variable by this method, and must not confuse two weights that are equal.
        """
        if isinstance(other, Variable):
            are_counters = all(v.shape == () and v.dtype.kind in "biu" for v in (self, other))
            return other is self or (are_counters and bool(np.asarray(self) == np.asarray(other)))
        if isinstance(other, int | float | complex | list | tuple | np.generic | np.ndarray):
            return np.asarray(self) == other
        return NotImplemented

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        if equal is NotImplemented:
            return NotImplemented
        return not equal if isinstance(equal, bool) else ~equal

    __hash__ = object.__hash__

    def _as_array(self) -> Array:
        """Return the array that the kernels read when a variable is passed for an array."""
        return self._storage.current()

    @property
    def name(self) -> str:
        """The name by which messages refer to the variable."""
        return self._storage.name

    @name.setter
    def name(self, value: str) -> None:
        self._storage.name = value

    @property
    def shape(self) -> Shape:
        """The shape, which never changes."""
        return self._storage.value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype, which never changes."""
        return self._storage.value.dtype

    @property
    def value(self) -> Array:
        """A read-only view of the current replica's array. (CuPy cannot enforce read-only.)"""
        return read_only(self._storage.current())

    @property
    def grad(self) -> Array:
        """The current replica's accumulated gradient: a writable array, which an optimizer's step clears."""
        gradient = self._storage.gradient()
        gradient.exposed = True
        return gradient.read()

    @grad.setter
    def grad(self, value: Any) -> None:
        gradient = self._storage.gradient()
        if value is not gradient.array:
            gradient.set(move(self._storage.checked("grad", value), gradient.backend))

    def numpy(self) -> NDArray[Any]:
        """Return a copy of the value as a NumPy array.

        Examples
        --------
        >>> fd.Variable([1.0, 2.0]).numpy()
        array([1., 2.])
        """
        return self.__array__(copy=True)

    def assign(self, x: Any) -> Self:
        """Set the value. Inside a replica this is a collective, unless the variable is "on_read".

        Examples
        --------
        >>> fd.Variable([1.0, 2.0]).assign([3, 4]).numpy()
        array([3., 4.])
        """
        return self._write("assign", x, lambda xp, array, value: xp.copyto(array, value))

    def assign_add(self, x: Any) -> Self:
        """Add to the value, by the rules of `assign`.

        Examples
        --------
        >>> fd.Variable([1.0, 2.0]).assign_add(1).numpy()
        array([2., 3.])
        """
        return self._write("assign_add", x, lambda xp, array, value: xp.add(array, value, out=array))

    def assign_sub(self, x: Any) -> Self:
        """Subtract from the value, by the rules of `assign`.

        Examples
        --------
        >>> fd.Variable([1.0, 2.0]).assign_sub(1).numpy()
        array([0., 1.])
        """
        return self._write("assign_sub", x, lambda xp, array, value: xp.subtract(array, value, out=array))

    def _write(self, call: str, x: Any, operation: Callable[[Any, Array, Array], Any]) -> Self:
        """Apply ``operation(xp, array, value)`` to the arrays that a write means in the current context."""
        storage = self._storage
        value, replica = storage.checked("x", x), storage.replica()

        def apply(array: Array, value: Array) -> None:
            backend = backend_for(array)
            if call != "assign" and array.dtype.kind in "iu" and array.itemsize < 8:
                wide = move(array, CPU).astype(np.int64)
                operation(np, wide, move(value, CPU))
                narrowed(wide, array.dtype)  # raises rather than wrap around
            with backend.activate():
                operation(backend.xp, array, move(value, backend))

        if replica is not None and storage.on_read:
            apply(storage.current(), value)
        elif storage.is_sum_of_shares and storage.cluster is not None:
            # The total is meant, so only the first replica's share takes the value.
            for rank, array in zip(storage.cluster.ranks, storage.originals(), strict=True):
                apply(array, value if rank == 0 else np.zeros(self.shape, self.dtype))
        elif replica is not None and replica.size > 1 and storage.aggregation is None:
            raise RuntimeError(
                f"{call} was called on {self.name!r} inside a replica, but it has no aggregation to combine "
                "the replicas' values. Create it with aggregation='sum', 'mean' or 'only_first_replica', "
                "or write it outside strategy.run."
            )
        else:

            def update(combined: Array) -> None:
                storage.modify(lambda array: apply(array, combined))

            storage.update_once(call, value, storage.aggregation, update)
        return self


def variable_over(storage: Storage) -> Variable:
    """Return a Variable over the storage, which is not trainable. This is not a collective."""
    variable = object.__new__(Variable)
    variable._storage, variable.trainable = storage, False
    return variable
