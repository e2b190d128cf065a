"""Moving averages of a whole model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastdist._arguments import flag, integer
from fastdist._backend import Array, Backend, backend_for, move
from fastdist._backend.arrays import as_array, check_writable, compute_dtype, copy_of, is_float
from fastdist._distribute.context import created_once, current
from fastdist._distribute.reductions import reduce_values
from fastdist._distribute.shadows import Key, Shadows
from fastdist._distribute.values import refuse_per_replica
from fastdist._distribute.variable import Variable, overwrite
from fastdist._ops.average import check_decay, debias, move_towards


@dataclass(frozen=True, slots=True)
class _Call:
    """One kernel call. It is kept, because the next `apply` is usually the same."""

    backend: Backend
    dtype: Any
    keys: list[Key]
    averages: list[Variable]
    targets: list[Array]


class ExponentialMovingAverage:
    """Keeps a moving average of each variable or array given to `apply`.

    An average starts as a copy of what it follows and has its dtype, or float32 for half precision.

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
        self._zero_debias = flag("zero_debias", zero_debias)
        self._decay = check_decay(decay, self._zero_debias)
        self._shadows = created_once("an ExponentialMovingAverage", Shadows)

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
            n = integer(
                "num_updates", num_updates.numpy() if isinstance(num_updates, Variable) else num_updates
            )
            decay = min(decay, (1 + n) / (10 + n))
        if isinstance(variables, Mapping):
            keys, sources = list[Key](variables), list(variables.values())
        else:
            sources = _as_variables(variables)
            keys = self._shadows.keys_for(sources)
        if self._shadows.swapped:
            raise RuntimeError("apply was called inside swapped(), where the variables hold the averages.")

        replica = current.frame and current.frame.replica
        if not replica or replica.size == 1:
            if not (isinstance(variables, Mapping) and self._repeat(keys, sources, decay)):
                self._apply(keys, sources, self._values(keys, sources), decay)
            return

        def apply_once(calls: list[list[Array]]) -> None:
            values = [
                parts[0]
                if isinstance(source, Variable) and not source._on_read
                else as_array("value", reduce_values(replica._strategy, "mean", parts, None))
                for source, parts in zip(sources, zip(*calls, strict=True), strict=True)
            ]
            self._apply(keys, sources, values, decay)

        what = f"ExponentialMovingAverage.apply of {keys}"
        replica._once(what, self._shadows, apply_once, self._values(keys, sources))

    def average(self, variable_or_name: Variable | str) -> Variable | None:
        """Return the average of a Variable, or of the array of that name; None if there is none yet.

        Examples
        --------
        >>> fd.ExponentialMovingAverage(0.5).average("w") is None
        True
        """
        shadows = self._shadows
        if isinstance(variable_or_name, Variable):
            found = (shadows.averages[key] for key, s in shadows.sources.items() if s is variable_or_name)
            return next(found, None)
        if not isinstance(variable_or_name, str):
            raise TypeError(
                f"variable_or_name is a {type(variable_or_name).__name__}, but must be a Variable, or the "
                "name under which an array was applied."
            )
        named = (shadows.averages[i] for v, i in shadows.places.items() if v.name == variable_or_name)
        if variable_or_name in shadows.averages:
            return shadows.averages[variable_or_name]
        first, second = next(named, None), next(named, None)
        if second is not None:
            raise ValueError(f"Several variables are named {variable_or_name!r}. Pass the Variable itself.")
        return first

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Let the averages stand in for what they follow, which comes back bit for bit afterwards.

        It changes this rank's memory only, and never communicates.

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
        originals = self._once("entering swapped()", self._swap_in)
        try:
            yield
        except BaseException:
            self._swap_out(originals)  # the other replicas may never come
            raise
        self._once("leaving swapped()", lambda: self._swap_out(originals))

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the averages: by name for arrays, in order of first use for Variables.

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
        self._once("load_state_dict", lambda: self._shadows.load(state))

    def _once(self, what: str, action: Callable[[], Any]) -> Any:
        replica = current.frame and current.frame.replica
        return replica._once(what, self._shadows, lambda _: action()) if replica else action()

    def _values(self, keys: list[Key], sources: list[Any]) -> list[Array]:
        values = []
        for key, source in zip(keys, sources, strict=True):
            if isinstance(source, Variable):
                source._replica()
                name, value = source.name, source._current_array() if source._on_read else source._home
            elif not isinstance(key, str):
                raise TypeError(f"variables has the key {key!r}, but names must be strings.")
            else:
                refuse_per_replica(name := f"variables[{key!r}]", source)
                value = as_array(name, source)
            if not is_float(value.dtype):
                raise TypeError(
                    f"{name} has dtype {value.dtype}, but only floats can be averaged. Leave it out."
                )
            average = self._shadows.averages.get(key)
            if average is not None and average.shape != value.shape:
                raise ValueError(
                    f"{name} has shape {value.shape}, but its average has shape {average.shape}."
                )
            values.append(value)
        return values

    def _repeat(self, keys: list[Key], values: list[Any], decay: float) -> bool:
        """The fast path: the same names as last time, and the kernel finds the arrays as it needs them."""
        call = self._shadows.last_call
        if call is None or call.keys != keys or not self._launch(call, values, decay):
            return False
        self._shadows.sources.update(zip(keys, values, strict=True))
        return True

    def _apply(self, keys: list[Key], sources: list[Any], values: list[Array], decay: float) -> None:
        calls: dict[tuple[Backend, Any], tuple[_Call, list[Array]]] = {}
        for key, source, value in zip(keys, sources, values, strict=True):
            average = self._shadows.follow(key, source, value)
            if compute_dtype(value.dtype) != average.dtype:
                value = copy_of(value, average.dtype)
            kind = (backend_for(average._home), value.dtype)
            if kind not in calls:
                calls[kind] = _Call(*kind, [], [], []), []
            call, inputs = calls[kind]
            call.keys.append(key)
            call.averages.append(average)
            call.targets.append(average._home)
            inputs.append(move(value, call.backend))
        for call, inputs in calls.values():
            self._launch(call, inputs, decay, convert=True)
            for average in call.averages:
                average._refresh_mirrors()
            plain = all(average._strategy is None for average in call.averages)
            self._shadows.last_call = call if plain else None

    def _launch(self, call: _Call, values: list[Any], decay: float, *, convert: bool = False) -> bool:
        steps = (
            [debias(average._debias_weight, decay) for average in call.averages] if self._zero_debias else []
        )
        rates = [rate for _, rate in steps] or [1 - decay] * len(values)
        if not call.backend.average(call.targets, values, rates, call.dtype):
            if not convert:
                return False
            for target, value, rate in zip(call.targets, values, rates, strict=True):
                move_towards(target, value, rate)
        for average, (weight, _) in zip(call.averages, steps, strict=False):
            average._debias_weight = weight
        return True

    def _swap_in(self) -> list[tuple[Array, Array]]:
        shadows = self._shadows
        if shadows.swapped:
            raise RuntimeError("swapped() was called inside swapped(), but cannot be nested.")
        if len(shadows.sources) < len(shadows.averages):
            raise RuntimeError("swapped() needs to know what the loaded averages follow. Call apply first.")
        pairs = []
        for key, source in shadows.sources.items():
            for array in [source._home, *source._others] if isinstance(source, Variable) else [source]:
                check_writable(f"variables[{key!r}]", array)
                pairs.append((array, shadows.averages[key]._home))
        originals = [(array, copy_of(array)) for array, _ in pairs]
        for array, average in pairs:
            overwrite(array, average)
        shadows.swapped = True
        return originals

    def _swap_out(self, originals: list[tuple[Array, Array]]) -> None:
        for array, original in originals:
            overwrite(array, original)
        self._shadows.swapped = False


def _as_variables(variables: Any) -> list[Any]:
    items = list(variables) if isinstance(variables, Iterable) else [None]
    if not all(isinstance(item, Variable) for item in items):
        raise TypeError(
            f"variables is a {type(variables).__name__}, but must be a list of Variables only, or a mapping "
            "of names to arrays, such as {'w': array}."
        )
    return list(dict.fromkeys(items))
