"""The averages that an ExponentialMovingAverage keeps, and what each of them follows."""

import operator
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, TypeAlias

from fastdist import _migrations
from fastdist._averages.plan import AveragePlan, conformed
from fastdist._backend import CPU, Array, backend_for, move
from fastdist._backend.arrays import (
    FLOAT32,
    as_floats,
    check_writable,
    compute_dtype,
    copy_of,
    filled,
    overwrite,
)
from fastdist._ops.average import debias, strides_like
from fastdist._strategy.states import check_keys, matching_array
from fastdist._strategy.storage import Storage, VariableState, Writing, storage_of
from fastdist._strategy.values import PerReplica
from fastdist._strategy.variable import Variable, variable_over
from fastdist._util.arguments import real

# An array's name, or a Variable's place in the order of first use.
Key: TypeAlias = str | int
_MOST_PLANS = 16
_weight_of = operator.attrgetter("debias_weight")


class Shadows:
    """The averages of an ExponentialMovingAverage, which TensorFlow calls shadow variables.

    The objects that replicas create together inside `run` share one `Shadows`.
    """

    _compensated = False  # as of the last update

    def __init__(self, zero_debias: bool) -> None:
        self.averages: dict[Key, Variable] = {}
        # A Variable, an array, or a PerReplica of arrays. An average that was only loaded has none yet.
        self.sources: dict[Key, Any] = {}
        self.places: dict[Variable, int] = {}
        self.swapped = False
        self._zero_debias = zero_debias
        self._remainders: dict[Key, Array] = {}  # what rounding has left out of the averages
        self._loaded_names: dict[int, str] = {}  # of the Variables that loaded averages will follow
        self._plans: dict[object, AveragePlan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, weights = _migrations.averages_state(state)
        vars(self).update(state)
        for key, weight in weights.items():
            storage_of(self.averages[key]).debias_weight = weight

    def is_debiased(self) -> bool:
        return self._zero_debias

    def keys_for(self, variables: list[Variable]) -> list[Key]:
        """Return each variable's key. A new one takes the first loaded average of its name."""
        new = [variable for variable in variables if variable not in self.places]
        taken = [key for key in self.averages if isinstance(key, int)]
        waiting = {key: self._loaded_names.get(key) for key in sorted(taken) if key not in self.sources}
        places = self.places | _match(new, waiting)
        unmatched = [variable for variable in new if variable not in places]
        if unmatched and len(new) - len(unmatched) < len(waiting):
            raise ValueError(
                f"variables has {unmatched[0].name!r}, but the loaded averages are those of "
                f"{sorted(set(map(str, waiting.values())))}. Apply those first, under the same names."
            )
        places.update({variable: len(taken) + number for number, variable in enumerate(unmatched)})
        return [places[variable] for variable in variables]

    def update(
        self,
        keys: Sequence[Key],
        sources: list[Any],
        values: list[Array],
        decay: float,
        compensated: bool,
        signature: object,
    ) -> None:
        """Move the averages towards checked values. With a signature, `repeat` can do so again."""
        averages = list(map(self._follow, keys, sources, values))
        values = [conformed(value, average) for value, average in zip(values, averages, strict=True)]
        plan = AveragePlan(averages, [self._remainder(key, compensated) for key in keys], values)
        self._run(plan, values, decay)
        if len(self._plans) >= _MOST_PLANS or compensated != self._compensated:
            self._plans.clear()  # the others hold remainders that have gone, or lack them
        self._compensated = compensated
        if signature is not None:
            self._plans[signature] = plan

    def repeat(self, signature: object, values: list[Any], decay: float) -> bool:
        """Repeat an earlier `update` quickly. Return False, changing nothing, if the call needs checking."""
        plan = self._plans.get(signature)
        return plan is not None and self._run(plan, values, decay)

    def swap_in(self) -> list[tuple[Array, Array]]:
        """Write the averages over what they follow. Return each array, with a copy of its own values."""
        if self.swapped:
            raise RuntimeError("swapped() was called inside swapped(), but cannot be nested.")
        if len(self.sources) < len(self.averages):
            raise RuntimeError(
                "swapped() does not know what the loaded averages follow. To use them as they are, call "
                "apply once before load_state_dict."
            )
        originals, replacements = [], []
        for key, source in self.sources.items():
            average = storage_of(self.averages[key]).value
            for array in _arrays_of(source):
                check_writable(f"variables[{key!r}]", array)
                originals.append((array, copy_of(array)))
                replacements.append((array, average))
        self._write(replacements)
        self.swapped = True
        return originals

    def swap_out(self, originals: list[tuple[Array, Array]]) -> None:
        self._write(originals)
        self.swapped = False

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"arrays": {}, "variables": {}}
        for key, average in self.averages.items():
            storage = storage_of(average)
            value = storage.backend.to_host(storage.value).copy()
            # A plain average has its full weight, or a debiased one that loaded it would discard it.
            weight = storage.debias_weight if self._zero_debias else 1.0
            entry = {"average": value, "debias_weight": weight}
            if isinstance(key, int):
                name = self.sources[key].name if key in self.sources else self._loaded_names.get(key)
                if name is not None:
                    entry["name"] = name
            if key in self._remainders:
                entry["remainder"] = move(self._remainders[key], CPU).copy()
            section = "variables" if isinstance(key, int) else "arrays"
            state[section][str(key)] = entry
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        """Take the averages from what `state` returned. Everything is checked before anything changes."""
        check_keys("state", state, ["arrays", "variables"])
        arrays, variables = state["arrays"], state["variables"]
        applied_names = [key for key in self.sources if isinstance(key, str)]
        check_keys("state['arrays']", arrays, applied_names, more_allowed=True)
        check_keys("state['arrays']", arrays, map(str, arrays))  # its keys are strings
        check_keys("state['variables']", variables, [], more_allowed=True)  # it is a mapping
        check_keys("state['variables']", variables, map(str, range(len(variables))))
        of_variables = self._in_own_order([variables[str(place)] for place in range(len(variables))])
        entries: dict[Key, Any] = dict(arrays)
        entries.update(of_variables.items())
        checked = {key: self._checked(key, entry) for key, entry in entries.items()}
        remainders = {
            key: matching_array(f"the remainder of {key!r} in state", entry["remainder"], checked[key].value)
            for key, entry in entries.items()
            if "remainder" in entry
        }

        self._remainders = {key: copy_of(remainder, FLOAT32) for key, remainder in remainders.items()}
        self._loaded_names = {key: entry["name"] for key, entry in of_variables.items() if "name" in entry}
        self._plans.clear()
        self.averages = {key: self.averages[key] for key in self.sources}
        for key, saved in checked.items():
            if key not in self.sources:
                self.averages[key] = variable_over(Storage(copy_of(saved.value), None, _shadow_name(key)))
            storage_of(self.averages[key]).restore(saved)

    def _in_own_order(self, entries: list[Any]) -> dict[int, Any]:
        """Return the saved averages of Variables by the keys that they are to have here."""
        names: dict[int, str | None] = dict.fromkeys(range(len(entries)))
        for at, entry in enumerate(entries):
            if isinstance(entry, Mapping) and "name" in entry:
                names[at] = str(entry["name"])
        found = _match(sorted(self.places, key=self.places.__getitem__), names)
        for variable in self.places:
            if variable not in found:
                raise ValueError(
                    f"state['variables'] lacks the average of {variable.name!r}. It must come from an object "
                    "that was given the same variables."
                )
        ordered = {key: entries[found[variable]] for variable, key in self.places.items()}
        free = (key for key in range(len(entries)) if key not in self.places.values())
        for at in sorted(names.keys() - found.values()):
            ordered[next(free)] = entries[at]
        return dict(sorted(ordered.items()))

    def _write(self, pairs: list[tuple[Array, Array]]) -> None:
        with Writing(storage_of(s) for s in self.sources.values() if isinstance(s, Variable)):
            for array, value in pairs:
                overwrite(array, value)

    def _follow(self, key: Key, source: Any, value: Array) -> Storage:
        """Return the average for `key`. A new one is on `value`'s device, and in its memory order."""
        if key not in self.sources:
            loaded = self.averages.get(key)
            dtype = compute_dtype(value.dtype)
            start = value if loaded is None else move(storage_of(loaded).value, backend_for(value))
            array = copy_of(start, dtype, strides_like(value, dtype.itemsize))
            average = variable_over(Storage(array, None, "")) if loaded is None else loaded
            self.averages[key] = average
            cluster = storage_of(source).cluster if isinstance(source, Variable) else None
            storage_of(average).place(array, cluster)
            average.name = _shadow_name(source.name if isinstance(key, int) else key)
            if isinstance(key, int):
                self.places[source] = key
        self.sources[key] = source
        return storage_of(self.averages[key])

    def _remainder(self, key: Key, compensated: bool) -> Array | None:
        """Return the remainder of an average, in the average's layout, or None if it needs none.

        The remainder stays the same array wherever it can, because plans hold it.
        """
        average = storage_of(self.averages[key])
        remainder = self._remainders.pop(key, None)
        backend, like = average.backend, average.value
        if not compensated or like.dtype != FLOAT32:
            return None
        if remainder is None:
            remainder = filled(backend, 0, like.shape, FLOAT32, like.strides)
        elif backend_for(remainder) is not backend or (like.size and remainder.strides != like.strides):
            remainder = copy_of(move(remainder, backend), FLOAT32, like.strides)
        self._remainders[key] = remainder
        return remainder

    def _run(self, plan: AveragePlan, values: list[Any], decay: float) -> bool:
        if not self._zero_debias:
            return plan.run(values, [1 - decay] * len(values))
        weights = list(map(_weight_of, plan.averages))
        totals, rates = {}, {}
        for weight in set(weights):  # usually one
            totals[weight], rates[weight] = debias(weight, decay)
        if not plan.run(values, list(map(rates.__getitem__, weights))):
            return False
        # With map, a model of many variables costs no Python loop.
        list(map(setattr, plan.averages, repeat("debias_weight"), map(totals.__getitem__, weights)))
        return True

    def _checked(self, key: Key, entry: Any) -> VariableState:
        name = f"the average {key!r} in state"
        optional = [part for part in ("remainder", "name") if isinstance(entry, Mapping) and part in entry]
        check_keys(name, entry, ["average", "debias_weight", *optional])
        try:
            array = as_floats(name, entry["average"])
            weight = real("debias_weight", entry["debias_weight"], 1)
        except TypeError as error:
            raise ValueError(str(error)) from None
        return VariableState(
            matching_array(name, array, self.averages[key]) if key in self.sources else array, weight
        )


def _match(variables: list[Variable], names: dict[int, str | None]) -> dict[Variable, int]:
    """Give each variable the first free key of its name, if any. Keys with no name on record go by order."""
    free: dict[str | None, list[int]] = {}
    for key in reversed(names):
        free.setdefault(names[key], []).append(key)
    found = {}
    for variable in variables:
        keys = free.get(variable.name) or free.get(None)
        if keys:
            found[variable] = keys.pop()
    return found


def _arrays_of(source: Any) -> Sequence[Array]:
    if isinstance(source, Variable):
        return storage_of(source).originals()
    return source._values if isinstance(source, PerReplica) else [source]


def _shadow_name(name: object) -> str:
    return f"{name}/ExponentialMovingAverage"
