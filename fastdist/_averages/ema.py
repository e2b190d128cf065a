"""Moving averages of a whole model."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from fastdist._averages.shadows import Key, Shadows
from fastdist._backend import Array
from fastdist._backend.arrays import as_array, c_ordered, compute_dtype, is_float
from fastdist._comm import CollectiveError
from fastdist._ops.average import check_decay, needs_remainders, warmed_up
from fastdist._strategy.cluster import created_once, current, current_replica, once_per_rank
from fastdist._strategy.reductions import reduce_values
from fastdist._strategy.storage import storage_of, value_of
from fastdist._strategy.strategy import current_cluster
from fastdist._strategy.values import PerReplica, refuse_per_replica
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import flag, integer

_Names: TypeAlias = tuple[str, ...] | None  # None for a list of Variables


class ExponentialMovingAverage:
    """Keeps a moving average of each variable or array given to `apply`.

    An average starts as a copy of what it follows and has its dtype, or float32 for half precision.
    With a decay above 0.999, a float32 average takes twice the memory, to keep what rounding would lose.

    Parameters
    ----------
    decay : float
        The weight of the old average, from 0 to 1.
    zero_debias : bool
        Keep the weighted mean of the values applied, in which the first has no extra weight.

    Examples
    --------
    >>> w = fd.Variable([1.0], name="w")
    >>> ema = fd.ExponentialMovingAverage(0.8)
    >>> ema.apply([w])
    >>> ema.apply([w.assign_sub(0.5)])
    >>> ema.average(w)
    <Variable 'w/ExponentialMovingAverage' float64 (1,): [0.9]>
    """

    def __init__(self, decay: float, *, zero_debias: bool = False) -> None:
        zero_debias = flag("zero_debias", zero_debias)
        self._decay = check_decay(decay, zero_debias)
        self._shadows = created_once("an ExponentialMovingAverage", lambda: Shadows(zero_debias))

    @property
    def decay(self) -> float:
        """The weight of the old average. Setting it takes effect at the next `apply`."""
        return self._decay

    @decay.setter
    def decay(self, value: float) -> None:
        self._decay = check_decay(value, self.zero_debias)

    @property
    def zero_debias(self) -> bool:
        """Whether the averages are debiased, which never changes."""
        return self._shadows.is_debiased()

    def apply(
        self, variables: Iterable[Variable] | Mapping[str, Any], num_updates: int | Variable | None = None
    ) -> None:
        """Update the averages, in one kernel call for each dtype and device.

        Inside a replica this is a collective and applies once; arrays and "on_read" variables are averaged
        over the replicas first.

        Parameters
        ----------
        variables : list of Variables, or mapping of names to arrays
        num_updates : int, optional
            Lowers the decay to ``min(decay, (1 + n) / (10 + n))``, so that a young average keeps up.

        Examples
        --------
        >>> ema = fd.ExponentialMovingAverage(0.5)
        >>> for value in (0.0, 8.0):
        ...     ema.apply({"w": np.array([value])})
        >>> ema.average("w").numpy()
        array([4.])
        """
        decay = self._decay
        if num_updates is not None:
            if isinstance(num_updates, Variable):
                updates = integer("num_updates", num_updates.numpy())
            else:
                updates = integer("num_updates", num_updates)
            decay = warmed_up(decay, updates)
        names, sources = _unpack(variables)
        if self._shadows.swapped:
            raise RuntimeError("apply was called inside swapped(), where the variables hold the averages.")
        replica = current_replica()
        if replica is None or replica.size == 1:
            self._apply(names, sources, decay)
        else:
            listed = f"{len(sources)} variables" if names is None else names
            what = f"ExponentialMovingAverage.apply of {listed} with decay {decay}"
            replica.once(
                what, self._shadows, lambda parts: self._apply(names, _merged(parts), decay, what), sources
            )

    def average(self, variable_or_name: Variable | str) -> Variable | None:
        """Return the average of a Variable, or of the array of that name; None if there is none yet.

        Examples
        --------
        >>> fd.ExponentialMovingAverage(0.5).average("w") is None
        True
        """
        shadows = self._shadows
        if isinstance(variable_or_name, Variable):
            if variable_or_name in shadows.places:
                return shadows.averages[shadows.places[variable_or_name]]
            found = (shadows.averages[key] for key, s in shadows.sources.items() if s is variable_or_name)
            return next(found, None)
        if not isinstance(variable_or_name, str):
            raise TypeError(
                f"variable_or_name is a {type(variable_or_name).__name__}, but must be a Variable, or the "
                "name under which an array was applied."
            )
        if variable_or_name in shadows.averages:
            return shadows.averages[variable_or_name]
        named = [place for variable, place in shadows.places.items() if variable.name == variable_or_name]
        if len(named) > 1:
            raise ValueError(f"Several variables are named {variable_or_name!r}. Pass the Variable itself.")
        return shadows.averages[named[0]] if named else None

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Let the averages stand in for what they follow, which comes back bit for bit afterwards.

        It changes this rank's memory only, and never communicates. Inside `strategy.run`, all of the rank's
        replicas must enter and leave it, since they may share that memory.

        Examples
        --------
        >>> w, ema = np.array([0.0]), fd.ExponentialMovingAverage(0.5)
        >>> ema.apply({"w": w})
        >>> w += 8
        >>> with ema.swapped():
        ...     print(w)
        [0.]
        >>> print(w)
        [8.]
        """
        shadows = self._shadows
        originals = once_per_rank("entering swapped()", shadows, shadows.swap_in)
        try:
            yield
            once_per_rank("leaving swapped()", shadows, lambda: shadows.swap_out(originals))
        except BaseException:
            shadows.swap_out(originals)  # the other replicas may never come
            raise

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the averages: by name for arrays; for Variables in order of use, with their names.

        Examples
        --------
        >>> fd.ExponentialMovingAverage(0.5).state_dict()
        {'arrays': {}, 'variables': {}}
        """
        return self._shadows.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the averages, before or after the first `apply`.

        Examples
        --------
        >>> old, new = fd.ExponentialMovingAverage(0.5), fd.ExponentialMovingAverage(0.5)
        >>> old.apply({"w": np.array([3.0])})
        >>> new.load_state_dict(old.state_dict())
        >>> new.average("w").numpy()
        array([3.])
        """
        once_per_rank("load_state_dict", self._shadows, lambda: self._shadows.load(state))

    def _apply(self, names: _Names, sources: list[Any], decay: float, what: str | None = None) -> None:
        """Update the averages once for the rank. For several replicas, `what` names the collective."""
        shadows = self._shadows
        compensated = needs_remainders(self._decay)
        # What has been checked under one strategy may be an error under another.
        cluster = current.frame and current.frame.cluster
        signature = (cluster, compensated, tuple(sources) if names is None else names)
        if names is None:
            if shadows.repeat(signature, list(map(value_of, sources)), decay):
                return
        elif shadows.repeat(signature, sources, decay):
            shadows.sources.update(zip(names, sources, strict=True))
            return

        for name in names or ():
            if not isinstance(name, str):
                raise TypeError(f"variables has the key {name!r}, but names must be strings.")
        keys: Sequence[Key] = shadows.keys_for(sources) if names is None else names
        values = [self._value(key, source, what) for key, source in zip(keys, sources, strict=True)]
        repeatable = not any(
            isinstance(source, Variable) and storage_of(source).on_read for source in sources
        )
        shadows.update(keys, sources, values, decay, compensated, signature if repeatable else None)

    def _value(self, key: Key, source: Any, what: str | None) -> Array:
        """Return what an average moves towards: the mean over all replicas, where they may differ."""
        if isinstance(source, Variable):
            storage = storage_of(source)
            storage.replica()  # raises under another strategy
            name, parts = f"The variable {source.name!r}", [storage.value]
            if storage.on_read:
                parts = storage.originals() if what else [storage.current()]
        else:
            name = f"variables[{key!r}]"
            parts = list(source._values) if what else [source]
            refuse_per_replica(name, tuple(parts))
            parts = [as_array(name, part) for part in parts]
        average = self._shadows.averages.get(key)
        for part in parts:
            if not is_float(part.dtype):
                raise TypeError(
                    f"{name} has dtype {part.dtype}, but only floats can be averaged. Leave it out."
                )
            if average is not None and average.shape != part.shape:
                raise ValueError(f"{name} has shape {part.shape}, but its average has shape {average.shape}.")
        if what is None or (isinstance(source, Variable) and not storage_of(source).on_read):
            return parts[0]
        parts = [c_ordered(part, compute_dtype(part.dtype)) for part in parts]
        what = f"{what}, at {key!r}: {parts[0].dtype} {parts[0].shape}"
        return as_array(name, reduce_values(current_cluster(), "mean", parts, None, what))


def _unpack(variables: Any) -> tuple[_Names, list[Any]]:
    """Return a mapping's names and arrays, or None and a list's distinct Variables."""
    if isinstance(variables, Mapping):
        return tuple(variables), list(variables.values())
    items = list(variables) if isinstance(variables, Iterable) else [None]
    if not all(issubclass(kind, Variable) for kind in set(map(type, items))):
        raise TypeError(
            f"variables is a {type(variables).__name__}, but must be a list of Variables only, or a mapping "
            "of names to arrays, such as {'w': array}."
        )
    return None, list(dict.fromkeys(items))


def _merged(parts: list[list[Any]]) -> list[Any]:
    """Merge the local replicas' sources: a Variable stays as it is, and their arrays become a PerReplica."""
    merged = []
    for first, *others in zip(*parts, strict=True):
        if isinstance(first, Variable) and any(other is not first for other in others):
            raise CollectiveError(
                f"The replicas passed different variables to apply, in the place of {first.name!r}. "
                "Pass the same ones, in the same order."
            )
        merged.append(first if isinstance(first, Variable) else PerReplica([first, *others]))
    return merged
