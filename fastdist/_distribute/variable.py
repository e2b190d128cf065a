"""State that a strategy keeps the same on all its replicas."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastdist._arguments import choice, flag
from fastdist._backend import Array, Shape, backend_for, move
from fastdist._backend.arrays import as_array, c_ordered, compute_dtype, copy_of, is_float
from fastdist._comm.group import label
from fastdist._distribute.arrays import can_hold, overwrite, read_only
from fastdist._distribute.context import ReplicaContext, created_once, current
from fastdist._distribute.gradient import Gradient
from fastdist._distribute.reductions import reduce_values
from fastdist._distribute.strategy import Strategy, get_strategy
from fastdist._distribute.values import refuse_per_replica


class Variable:
    """An array that belongs to the current strategy, starting from replica 0's value on every replica.

    Creating one is a collective. Inside `strategy.run` it is created once, and all of the rank's replicas
    get the same object. Reading never communicates, and ``np.asarray(v)`` works.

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
        An "on_read" variable is written locally, and ``strategy.reduce(op, v)`` combines its copies.

    Examples
    --------
    >>> strategy = fd.MirroredStrategy(["cpu", "cpu"])
    >>> with strategy.scope():
    ...     seen = fd.Variable(0, aggregation="sum")
    >>> _ = strategy.run(lambda: seen.assign_add(16))
    >>> seen.numpy()
    array(32)
    """

    name: str
    trainable: bool
    _aggregation: str | None
    _on_read: bool
    _strategy: Strategy | None  # None for the average of a plain array, which any strategy may read
    _home: Array
    _arrays: list[Array]  # what each local replica reads; None where it must fetch from home
    _others: list[Array]  # the distinct arrays besides home
    _gradients: list[Gradient | None]
    _debias_weight: float  # of a debiased moving average: the total weight of the values seen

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
        name, trainable = "Variable" if name is None else name, flag("trainable", trainable)
        choice("aggregation", aggregation, (None, "sum", "mean", "only_first_replica"))
        on_read = choice("synchronization", synchronization, ("on_write", "on_read")) == "on_read"
        if (aggregation == "mean" and not is_float(array.dtype)) or (
            aggregation == "sum" and array.dtype == bool
        ):
            raise TypeError(f"value has dtype {array.dtype}, which cannot hold a {aggregation}. Pass floats.")
        strategy, what = get_strategy(), label(f"variable {name!r}", array.shape, array.dtype)

        def create() -> Any:
            first = strategy._comm._broadcast(array, 0, f"the creation of {what}")
            variable = cls._holding(move(first, strategy._home), strategy, name, on_read)
            variable.trainable, variable._aggregation = trainable, aggregation
            return variable

        return created_once(what, create)

    @classmethod
    def _holding(cls, array: Array, strategy: Strategy | None, name: str, on_read: bool = False) -> Self:
        """A variable that takes `array` over, without communicating."""
        self = object.__new__(cls)
        self.name, self.trainable, self._aggregation, self._on_read = name, False, None, on_read
        self._debias_weight = 0.0
        self._place(array, strategy)
        return self

    def _place(self, array: Array, strategy: Strategy | None) -> None:
        backends = [] if strategy is None else strategy._backends
        if self._on_read:
            self._arrays = [copy_of(move(array, backend)) for backend in backends]
            array, self._others = self._arrays[0], self._arrays[1:]
        else:
            mirrors = {b: move(array, b) for b in backends if strategy is not None and strategy._mirrored}
            self._others = [mirror for mirror in mirrors.values() if mirror is not array]
            self._arrays = [mirrors.get(backend) for backend in backends]
        self._home, self._strategy, self._gradients = array, strategy, [None] * len(backends)

    def __repr__(self) -> str:
        content = "on_read" if self._on_read else np.array2string(backend_for(self._home).to_host(self._home))
        return f"<Variable {self.name!r} {self.dtype} {self.shape}: {content}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has no gradient yet. Making it is no collective, so it must not go through __new__.
        return object.__new__, (type(self),), {**vars(self), "_gradients": [None] * len(self._gradients)}

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        value = self.value
        return np.array(backend_for(value).to_host(value), dtype, copy=copy)

    @property
    def shape(self) -> Shape:
        """The shape, which never changes."""
        return self._home.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype, which never changes."""
        return self._home.dtype

    @property
    def value(self) -> Array:
        """A read-only view of the current replica's array. (CuPy cannot enforce read-only.)"""
        return read_only(self._current_array())

    @property
    def grad(self) -> Array:
        """The current replica's accumulated gradient: a writable array, which an optimizer's step clears."""
        gradient = self._gradient()
        gradient.lent = True
        return gradient.read()

    @grad.setter
    def grad(self, value: Any) -> None:
        gradient = self._gradient()
        if value is not gradient.array:
            gradient.set(move(self._checked("grad", value), gradient.backend))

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

    def _require_owner(self, strategy: Strategy) -> None:
        if strategy is not self._strategy and self._strategy is not None:
            raise RuntimeError(
                f"The variable {self.name!r} belongs to {self._strategy}, but is used under another "
                f"strategy, {strategy}. Create it inside the scope of the strategy that uses it."
            )

    def _replica(self) -> ReplicaContext | None:
        """The current replica of this variable's strategy; None across replicas and outside its scope."""
        frame = current.frame
        if frame is None:
            return None
        self._require_owner(frame.strategy)
        return frame.replica

    def _current_array(self) -> Array:
        replica = self._replica()
        if replica is not None and self._arrays:
            array = self._arrays[replica._index]
            return move(self._home, replica._backend) if array is None else array
        if self._on_read and self._strategy is not None and self._strategy.num_replicas_in_sync > 1:
            raise RuntimeError(
                f"The variable {self.name!r} is 'on_read', so each replica has its own value. "
                "Combine them with strategy.reduce(op, variable), or read it inside strategy.run."
            )
        return self._home

    def _local_values(self, strategy: Strategy) -> tuple[Array, ...]:
        self._require_owner(strategy)
        arrays = self._arrays or [None] * len(strategy._backends)
        return tuple(read_only(self._home if array is None else array) for array in arrays)

    def _gradient(self, index: int | None = None) -> Gradient:
        if self._strategy is None or not is_float(self.dtype):
            raise TypeError(
                f"The variable {self.name!r} has no gradient: it is an average, or not of floats."
            )
        if index is None:
            replica = self._replica()
            if replica is None and len(self._gradients) > 1:
                raise RuntimeError(
                    f"Each replica has its own grad of {self.name!r}. Use it inside strategy.run."
                )
            index = 0 if replica is None else replica._index
        gradient = self._gradients[index]
        if gradient is None:
            gradient = Gradient(self._strategy._backends[index], self.shape, compute_dtype(self.dtype))
            self._gradients[index] = gradient
        return gradient

    def _checked(self, name: str, value: Any) -> Array:
        """`value` with this variable's shape and dtype."""
        refuse_per_replica(name, value)
        array = as_array(name, value)
        if array.shape not in (self.shape, ()):
            raise ValueError(
                f"{name} has shape {array.shape}, but the variable {self.name!r} has {self.shape}."
            )
        if not can_hold(self.dtype, array):
            raise TypeError(
                f"{name} has {array.dtype} values that {self.name!r}, of {self.dtype}, cannot hold. "
                "Create the variable with a wider dtype."
            )
        return c_ordered(backend_for(array).xp.broadcast_to(array, self.shape), self.dtype)

    def _write(self, call: str, x: Any, operation: Callable[[Any, Array, Array], Any]) -> Self:
        value, replica = self._checked("x", x), self._replica()

        def apply(array: Array, value: Array) -> None:
            backend = backend_for(array)
            with backend.activate():
                operation(backend.xp, array, move(value, backend))

        if replica is not None and self._on_read:
            apply(self._arrays[replica._index], value)
        elif replica is not None and replica.size > 1 and self._aggregation is None:
            raise RuntimeError(
                f"{call} was called on {self.name!r} inside a replica, but it has no aggregation to combine "
                "the replicas' values. Create it with aggregation='sum', 'mean' or 'only_first_replica', "
                "or write it outside strategy.run."
            )
        else:
            self._update_once(call, value, self._aggregation, lambda v: self._modify(lambda a: apply(a, v)))
        return self

    def _update_once(self, call: str, value: Array, how: str | None, update: Callable[[Array], None]) -> None:
        """Call `update` with `value` or, inside a replica, once with all the replicas' values combined."""
        replica = self._replica()
        if replica is None or replica.size == 1:
            update(value)
            return
        strategy, what = replica._strategy, label(f"{call} on {self.name!r}", self.shape, self.dtype)

        def combine(values: list[Array]) -> None:
            if how in ("sum", "mean"):
                update(as_array("value", reduce_values(strategy, how, values, None, what)))
            else:
                update(strategy._comm._broadcast(values[0], 0, what))

        replica._once(what, self, combine, value)

    def _modify(self, change: Callable[[Array], None]) -> None:
        for array in self._arrays if self._on_read else [self._home]:
            change(array)
        self._refresh_mirrors()

    def _refresh_mirrors(self) -> None:
        """Mirrors are copied rather than updated, since devices may round differently."""
        for mirror in () if self._on_read else self._others:
            overwrite(mirror, self._home)

    def _set(self, value: Array) -> None:
        self._modify(lambda array: overwrite(array, value))
