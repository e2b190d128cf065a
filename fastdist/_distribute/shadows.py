"""The averages that an ExponentialMovingAverage keeps, and what each of them follows."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fastdist._arguments import real
from fastdist._backend import Array, backend_for, move
from fastdist._backend.arrays import as_floats, check_writable, compute_dtype, copy_of
from fastdist._distribute.arrays import overwrite
from fastdist._distribute.average_plan import AveragePlan, conformed
from fastdist._distribute.states import check_keys, matching_array
from fastdist._distribute.values import PerReplica
from fastdist._distribute.variable import Variable
from fastdist._ops.average import debias, strides_like

# An array's name, or a Variable's place in the order of first use.
Key: TypeAlias = str | int
_MOST_PLANS = 16


class Shadows:
    """Shared by the ExponentialMovingAverage objects that replicas create together inside `run`."""

    def __init__(self, zero_debias: bool) -> None:
        self.averages: dict[Key, Variable] = {}
        # A Variable, an array, or a PerReplica of arrays. An average that was only loaded has none yet.
        self.sources: dict[Key, Any] = {}
        self.places: dict[Variable, int] = {}
        self.swapped = False
        self._zero_debias = zero_debias
        self._weights: dict[Key, float] = {}  # of the values seen so far
        self._plans: dict[object, tuple[Sequence[Key], AveragePlan]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def keys_for(self, variables: list[Variable]) -> list[Key]:
        places = dict(self.places)
        return [places.setdefault(variable, len(places)) for variable in variables]

    def update(
        self, keys: Sequence[Key], sources: list[Any], values: list[Array], decay: float, signature: object
    ) -> None:
        """Move the averages towards checked values. With a signature, `repeat` can do so again."""
        averages = list(map(self._follow, keys, sources, values))
        values = [conformed(value, average._home) for value, average in zip(values, averages, strict=True)]
        plan = AveragePlan(averages, values)
        self._run(keys, plan, values, decay)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        if signature is not None:
            self._plans[signature] = keys, plan

    def repeat(self, signature: object, values: list[Any], decay: float) -> bool:
        """The fast path. False, with nothing changed, if the call is new or its values need checking."""
        known = self._plans.get(signature)
        return known is not None and self._run(*known, values, decay)

    def swap_in(self) -> list[tuple[Array, Array]]:
        """Return what `swap_out` needs."""
        if self.swapped:
            raise RuntimeError("swapped() was called inside swapped(), but cannot be nested.")
        if len(self.sources) < len(self.averages):
            raise RuntimeError(
                "swapped() does not know what the loaded averages follow. To use them as they are, call "
                "apply once before load_state_dict."
            )
        pairs = []
        for key, source in self.sources.items():
            for array in _arrays_of(source):
                check_writable(f"variables[{key!r}]", array)
                pairs.append((array, self.averages[key]._home))
        originals = [(array, copy_of(array)) for array, _ in pairs]
        for array, average in pairs:
            overwrite(array, average)
        self.swapped = True
        return originals

    def swap_out(self, originals: list[tuple[Array, Array]]) -> None:
        for array, original in originals:
            overwrite(array, original)
        self.swapped = False

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"arrays": {}, "variables": {}}
        for key, average in self.averages.items():
            value = backend_for(average._home).to_host(average._home).copy()
            # A plain average has its full weight, or a debiased one that loaded it would discard it.
            weight = self._weights[key] if self._zero_debias else 1.0
            section = state["variables" if isinstance(key, int) else "arrays"]
            section[str(key)] = {"average": value, "debias_weight": weight}
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        check_keys("state", state, ["arrays", "variables"])
        arrays, variables = state["arrays"], state["variables"]
        check_keys(
            "state['arrays']", arrays, [k for k in self.sources if isinstance(k, str)], more_allowed=True
        )
        check_keys("state['arrays']", arrays, map(str, arrays))
        check_keys("state['variables']", variables, map(str, self.places.values()), more_allowed=True)
        check_keys("state['variables']", variables, map(str, range(len(variables))))
        entries: dict[Key, Any] = {**arrays, **{int(key): entry for key, entry in variables.items()}}
        checked = {key: self._checked(key, entry) for key, entry in entries.items()}

        self.averages = {key: self.averages[key] for key in self.sources}
        self._weights = {key: weight for key, (_, weight) in checked.items()}
        for key, (array, _) in checked.items():
            if key in self.sources:
                self.averages[key]._set(array)
            else:
                self.averages[key] = Variable._holding(copy_of(array), None, _shadow_name(key))

    def _follow(self, key: Key, source: Any, value: Array) -> Variable:
        """The average for `key`. A new one is on `value`'s device, and in its memory order."""
        if key not in self.sources:
            loaded = self.averages.get(key)
            dtype = compute_dtype(value.dtype)
            start = value if loaded is None else move(loaded._home, backend_for(value))
            array = copy_of(start, dtype, strides_like(value, dtype.itemsize))
            average = self.averages[key] = loaded or Variable._holding(array, None, "")
            average._place(array, source._strategy if isinstance(source, Variable) else None)
            average.name = _shadow_name(source.name if isinstance(key, int) else key)
            self._weights.setdefault(key, 0.0)
            if isinstance(key, int):
                self.places[source] = key
        self.sources[key] = source
        return self.averages[key]

    def _run(self, keys: Sequence[Key], plan: AveragePlan, values: list[Any], decay: float) -> bool:
        if not self._zero_debias:
            return plan.run(values, [1 - decay] * len(keys))
        weights = list(map(self._weights.__getitem__, keys))
        totals, rates = {}, {}
        for weight in set(weights):  # usually one
            totals[weight], rates[weight] = debias(weight, decay)
        if not plan.run(values, list(map(rates.__getitem__, weights))):
            return False
        self._weights.update(zip(keys, map(totals.__getitem__, weights), strict=True))
        return True

    def _checked(self, key: Key, entry: Any) -> tuple[Array, float]:
        name = f"the average {key!r} in state"
        check_keys(name, entry, ["average", "debias_weight"])
        try:
            array = as_floats(name, entry["average"])
            weight = real("debias_weight", entry["debias_weight"], 1)
        except TypeError as error:
            raise ValueError(str(error)) from None
        return matching_array(name, array, self.averages[key]._home) if key in self.sources else array, weight


def _arrays_of(source: Any) -> Sequence[Array]:
    if isinstance(source, Variable):
        return [source._home, *source._others]
    return source._values if isinstance(source, PerReplica) else [source]


def _shadow_name(name: object) -> str:
    return f"{name}/ExponentialMovingAverage"
