"""The user's own parts of a run: `on_step`, `on_epoch`, `metrics` and `state`."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastdist._checkpoint import tree
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._model.errors import SettingError, explained


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Raise a TypeError unless the function can be called with such arguments."""
    form = f"f({', '.join(parameters)})"
    if not callable(function):
        raise TypeError(f"{name} is {function!r}, but must be a function, {form}.")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # compiled functions may have none
        return
    try:
        signature.bind(*parameters)
    except TypeError as error:
        raise TypeError(f"{name} cannot be called as {form}: {error}. Change its parameters.") from None


def checked_metrics(metrics: Any) -> dict[str, Callable[[Any, Any], Any]]:
    metrics = _by_name("metrics", metrics, "{'f1': f1}")
    if "loss" in metrics:
        raise SettingError("metrics has the name 'loss', but test_loss is the run's own. Name it otherwise.")
    for name, function in metrics.items():
        check_function(f"metrics[{name!r}]", function, "outputs", "y")
    return metrics


def checked_state(state: Any) -> dict[str, Any]:
    state = _by_name("state", state, "{'plateau': plateau}")
    for name, item in state.items():
        check_stateful(f"state[{name!r}]", item)
    return state


def check_stateful(name: str, item: Any) -> None:
    """Raise an error unless a checkpoint can save and restore the object."""
    if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
        raise TypeError(
            f"{name} is a {type(item).__name__}, but must have the methods state_dict and load_state_dict."
        )
    check_function(f"{name}.state_dict", item.state_dict)
    check_function(f"{name}.load_state_dict", item.load_state_dict, "state")
    with explained(f"{name} cannot be saved"):
        tree.Encoding().encode(item, name)


def _by_name(argument: str, value: Any, example: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name for name in value):
        raise TypeError(f"{argument} is {value!r:.80}, but must be a dict with names, such as {example}.")
    return dict(value)


def measure(metrics: Mapping[str, Callable[[Any, Any], Any]], outputs: Any, y: Any, group: Group) -> Any:
    """Return each metric as "test_NAME". Rank 0 computes them for all. A collective."""
    found = {}
    with failing_together(group, SettingError):
        own_metrics = metrics if group.rank == 0 else {}
        for name, function in own_metrics.items():
            with explained(f"metrics[{name!r}] fails on the validation set's outputs and y"):
                value = function(outputs, y)
            found[f"test_{name}"] = _recorded(value, f"metrics[{name!r}] returns", "one number")
            if value is None or isinstance(value, str):
                raise SettingError(f"metrics[{name!r}] returns {value!r:.80}, but must return one number.")
    return gather_json(group, found)[0]


def additions(line: Mapping[str, Any], given: Mapping[Any, Any], group: Group) -> dict[str, Any]:
    """Return the keys that rank 0's `on_epoch` has added to the copy of a line. A collective."""
    found = {}
    with failing_together(group, SettingError):
        for name, value in given.items():
            if group.rank == 0 and name not in line:
                found[str(name)] = _recorded(value, f"on_epoch set {name!r} to", "one number or a text")
    return gather_json(group, found)[0]


def _recorded(value: Any, source: str, wanted: str) -> Any:
    """Return a value as JSON holds it, where one that is not finite is null."""
    if hasattr(value, "item") and math.prod(np.shape(value)) == 1:
        value = value.item()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise SettingError(f"{source} a {type(value).__name__}{shape}, but a run can record only {wanted}.")
