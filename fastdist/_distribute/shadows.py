"""The averages that an ExponentialMovingAverage keeps, and what each of them follows."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from fastdist._arguments import real
from fastdist._backend import Array, backend_for, move
from fastdist._backend.arrays import as_floats, compute_dtype, copy_of
from fastdist._distribute.states import check_keys, matching_array
from fastdist._distribute.variable import Variable
from fastdist._ops.average import strides_like

# An array's name, or a Variable's place in the order of first use.
Key: TypeAlias = str | int


class Shadows:
    def __init__(self) -> None:
        self.averages: dict[Key, Variable] = {}
        self.sources: dict[Key, Any] = {}  # lacks the averages that were loaded and not yet applied
        self.places: dict[Variable, int] = {}
        self.swapped = False
        self.last_call: Any = None

    def keys_for(self, variables: list[Variable]) -> list[Key]:
        places = dict(self.places)
        return [places.setdefault(variable, len(places)) for variable in variables]

    def follow(self, key: Key, source: Any, value: Array) -> Variable:
        """The average for `key`, on `value`'s device and in its memory order."""
        if key not in self.sources:
            loaded = self.averages.get(key)
            dtype = compute_dtype(value.dtype)
            start = value if loaded is None else move(loaded._home, backend_for(value))
            array = copy_of(start, dtype, strides_like(value, dtype.itemsize))
            average = self.averages[key] = loaded or Variable._holding(array, None, "")
            average._place(array, source._strategy if isinstance(source, Variable) else None)
            average.name = _shadow_name(source.name if isinstance(key, int) else key)
            if isinstance(key, int):
                self.places[source] = key
        self.sources[key] = source
        return self.averages[key]

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"arrays": {}, "variables": {}}
        for key, average in self.averages.items():
            value = backend_for(average._home).to_host(average._home).copy()
            section = state["variables" if isinstance(key, int) else "arrays"]
            section[str(key)] = {"average": value, "debias_weight": average._debias_weight}
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        check_keys("state", state, ["arrays", "variables"])
        check_keys(
            "state['arrays']",
            state["arrays"],
            [k for k in self.sources if isinstance(k, str)],
            more_allowed=True,
        )
        check_keys(
            "state['variables']", state["variables"], map(str, self.places.values()), more_allowed=True
        )
        check_keys("state['variables']", state["variables"], map(str, range(len(state["variables"]))))
        entries: dict[Key, Any] = {**state["arrays"], **{int(k): v for k, v in state["variables"].items()}}
        checked = {key: self._checked(key, entry) for key, entry in entries.items()}

        self.averages = {key: self.averages[key] for key in self.sources}
        for key, (array, weight) in checked.items():
            if key in self.sources:
                self.averages[key]._set(array)
            else:
                self.averages[key] = Variable._holding(copy_of(array), None, _shadow_name(key))
            self.averages[key]._debias_weight = weight

    def _checked(self, key: Key, entry: Any) -> tuple[Array, float]:
        name = f"the average {key!r} in state"
        check_keys(name, entry, ["average", "debias_weight"])
        try:
            array, weight = (
                as_floats(name, entry["average"]),
                real("debias_weight", entry["debias_weight"], 1),
            )
        except TypeError as error:
            raise ValueError(str(error)) from None
        return matching_array(name, array, self.averages[key]._home) if key in self.sources else array, weight


def _shadow_name(name: object) -> str:
    return f"{name}/ExponentialMovingAverage"
