"""What a run knows its network and its optimizer by, and the settings of theirs that it has changed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._fit import attributes, checks
from fastdist._fit.adapters import fit_adapter_of
from fastdist._fit.protocols import RATE, FitArguments, Learner
from fastdist._fit.resuming import differing_settings
from fastdist._util.wording import setting

_PROBED_VALUES = 64
# How far a resumed network's outputs may be from the saved ones: on CPUs in full precision, and otherwise.
_ROUNDING, _COARSE_ROUNDING = 1e-3, 5e-2


class Identity:
    """Compares a call with a saved run, and restores the run's changes. Nothing here communicates.

    Each plain setting is stored as the run's first call asked for it, and again if the run has changed it.
    `given` has the network's attributes from before `fit` first called it.
    """

    def __init__(self, call: FitArguments, learner: Learner, given: dict[str, Any]) -> None:
        self._network, self._learner, self._adapter = call.network, learner, fit_adapter_of(call.network)
        self.description = learner.describe()
        self.asked_of_network, self._asked_of_optimizer = given, self.description.optimizer_settings
        self._settings = checks.settings_of_call(call)
        self._settings |= checks.settings_of_learner(learner.data, self.description)
        self._structure = self._adapter.structure_of(call.network)
        self._is_precise = call.device == "cpu" and self.description.dtype in ("float32", "float64")
        self._outputs: list[float] | None = None  # a sample of the latest probe

    def probe(self) -> NDArray[Any]:
        """Return the network's outputs for two examples. The next checkpoint keeps a few of them."""
        with self.attributes_kept():
            outputs = self._learner.probe()
        self._outputs = _sample_of(outputs)
        return outputs

    @contextlib.contextmanager
    def attributes_kept(self) -> Iterator[None]:
        """Undo what a block does to the layers' attributes: when a run saves or resumes must not matter."""
        before = self._adapter.attributes_of(self._network)
        yield
        if attributes.changes(before, self._adapter.attributes_of(self._network)):
            self._adapter.set_attributes(self._network, before)

    def state_dict(self) -> dict[str, Any]:
        parts = {
            "network": (self.asked_of_network, self._adapter.attributes_of(self._network)),
            "optimizer": (self._asked_of_optimizer, self._learner.describe().optimizer_settings),
        }
        return {
            "settings": self._settings,
            "structure": self._structure,
            "attributes": {
                name: {"asked": asked, "changed": attributes.changes(asked, now)}
                for name, (asked, now) in parts.items()
            },
            "probe": {"outputs": self._outputs, "is_precise": self._is_precise},
        }

    @contextlib.contextmanager
    def restored_around(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Restore the saved settings around a block that loads the weights and the optimizer's state."""
        stored = state["attributes"]["network"]
        asked = self.asked_of_network | stored["asked"]
        changed = stored["changed"]
        wanted = {
            path: value
            for path, value in (asked | changed).items()
            if path in changed or _name(path) in ("training", "trainable")  # these two reach inner layers
        }
        self._adapter.set_attributes(self._network, wanted)  # first, as a new mode may change the weights
        yield
        self._adapter.set_attributes(self._network, wanted)
        self.asked_of_network = asked
        self._restore_optimizer(state["attributes"]["optimizer"])

    def differences(self, state: Mapping[str, Any]) -> list[str]:
        """Return how the call differs from the saved run. Only the broadest kind of difference is told."""
        stored = state["attributes"]
        return (
            differing_settings(state["settings"], self._settings)
            or self._differing_layer(state["structure"])
            or [*self._differing_attributes(stored["network"]), *self._differing_options(stored["optimizer"])]
        )

    def differences_in_outputs(self, state: Mapping[str, Any]) -> list[str]:
        """Find a change in the network's code, which no description shows, once it has the saved weights."""
        then = state["probe"]["outputs"]
        if then is None:
            return []
        tolerance = _ROUNDING if self._is_precise and state["probe"]["is_precise"] else _COARSE_ROUNDING
        found = _sample_of(self.probe())
        if _are_close(then, found, tolerance):
            return []
        if not _are_close(found, _sample_of(self.probe()), 0):
            return []  # it draws from a generator of the user's own, so its outputs say nothing
        return ["the network's code gives other outputs for the saved weights than it did"]

    def _restore_optimizer(self, stored: Mapping[str, Any]) -> None:
        """Go on with the settings that the run had reached, but take a rate that the call gives anew."""
        given = self.description.optimizer_settings
        asked, reached = stored["asked"], stored["asked"] | stored["changed"]
        new_rates = {
            name: rate
            for name, rate in given.items()
            if name.startswith(RATE) and rate not in (asked.get(name), reached.get(name))
        }
        self._learner.set_optimizer_settings(stored["changed"] | new_rates)
        self._asked_of_optimizer = given | asked | new_rates

    def _differing_layer(self, then: Mapping[str, str] | None) -> list[str]:
        """Name only the first, since the layers after it have probably just moved."""
        if then is None:
            return []
        for path in {**then, **self._structure}:
            found, wanted = self._structure.get(path, "absent"), then.get(path, "absent")
            if found != wanted:
                place = f"its {path}" if path else "it"
                return [f"the network does not fit: {place} is {found}, but was {wanted}"]
        return []

    def _differing_attributes(self, stored: Mapping[str, Any]) -> Iterator[str]:
        for path, (value, then) in attributes.conflicts(stored, self.asked_of_network).items():
            is_mode = _name(path) == "training"  # which a resumed run takes from its checkpoint
            if attributes.decides_the_result(path) and not is_mode:
                yield f"the network's {path} is {value}, not {then}"

    def _differing_options(self, stored: Mapping[str, Any]) -> Iterator[str]:
        for name, (value, then) in attributes.conflicts(stored, self._asked_of_optimizer).items():
            if not name.startswith(RATE):
                subject = setting(name) if name == "weight_decay" else f"the optimizer's {name}"
                yield f"{subject} is {value}, not {then}"


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def _sample_of(outputs: NDArray[Any]) -> list[float]:
    places = np.linspace(0, outputs.size - 1, min(outputs.size, _PROBED_VALUES)).astype(np.int64)
    return outputs.reshape(-1)[places].astype(np.float64).tolist()


def _are_close(first: list[float], second: list[float], tolerance: float) -> bool:
    """Compare two samples, to within a part of their largest value. Masked logits set no scale."""
    if len(first) != len(second):
        return False
    values = np.array(first)
    scale = np.abs(values[np.isfinite(values) & (values > -1e4)]).max(initial=0)
    return np.allclose(first, second, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
