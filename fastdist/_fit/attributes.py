"""The plain values that decide a run beside its weights: dropout rates, modes, momenta and the like."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

_LONGEST_LIST = 16
# An attribute with such a name says where a layer is or came from, and not what it computes.
_INCIDENTAL = ("device", "name", "path", "dir", "file", "rank", "world_size")


def is_plain(value: Any) -> bool:
    """Return whether a value is a number, a text or None, or a short list of these."""
    if type(value) in (list, tuple):
        return len(value) <= _LONGEST_LIST and all(map(_is_scalar, value))
    return _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.bool_ | np.number)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def plain_attributes(owner: Any) -> dict[str, Any]:
    """Return copies of an object's plain attributes."""
    found = {name: value for name, value in vars(owner).items() if is_plain(value)}
    return {name: list(value) if isinstance(value, list) else value for name, value in found.items()}


def structure(layers: Mapping[str, Any]) -> dict[str, str]:
    """Return the class of each layer by its path, and the name of each function that a layer holds."""
    found = {}
    for path, layer in layers.items():
        found[path] = type(layer).__name__
        for name, value in vars(layer).items():
            is_function = inspect.isfunction(value) or inspect.isbuiltin(value) or type(value) is np.ufunc
            if is_function and not name.startswith("_"):
                found[joined(path, name)] = value.__name__
    return found


def are_same(first: Any, second: Any) -> bool:
    """Compare plain values. NaN equals itself, and a list the tuple of its items."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_same, first, second))
    if isinstance(first, list | tuple) or isinstance(second, list | tuple):
        return False
    return bool(first == second or (first != first and second != second))


def changes(asked: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are new since the run's first call, or have changed."""
    return {name: now[name] for name in now if name not in asked or not are_same(asked[name], now[name])}


def conflicts(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return what a call gives otherwise than the run's first call, each as (now, then).

    What the run itself has changed is left out: the call's objects may come from an earlier try.
    """
    return {
        name: (now[name], then)
        for name, then in stored["asked"].items()
        if name in now and name not in stored["changed"] and not are_same(now[name], then)
    }


def decides_the_result(path: str) -> bool:
    """Return whether another value of this attribute makes another network."""
    name = path.rpartition(".")[2]
    words = f"_{name}_"
    return not name.startswith("_") and not any(f"_{word}_" in words for word in _INCIDENTAL)
