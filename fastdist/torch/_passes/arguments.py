"""The values inside the arguments and results of torch's functions. torch's own pytrees are too slow here."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def leaves_of(value: Any) -> list[Any]:
    """Return all that the tuples, lists, dicts and slices in `value` hold, in order."""
    found: list[Any] = []
    _collect((value,), found)
    return found


def _collect(items: Any, found: list[Any]) -> None:
    for item in items:
        if isinstance(item, tuple | list):
            _collect(item, found)
        elif type(item) is dict:
            _collect(item.values(), found)
        elif type(item) is slice:
            found += item.start, item.stop, item.step
        else:
            found.append(item)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def with_leaves(value: Any, leaves: Iterator[Any]) -> Any:
    """Return `value` built again around other leaves."""
    if isinstance(value, tuple | list):
        items = [with_leaves(item, leaves) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if type(value) is dict:
        return {name: with_leaves(item, leaves) for name, item in value.items()}
    if type(value) is slice:
        return slice(next(leaves), next(leaves), next(leaves))
    return next(leaves)


def outline_of(value: Any) -> Any:
    """Return a hashable description of how `value` holds its leaves."""
    if isinstance(value, tuple | list):
        return type(value), *map(outline_of, value)
    if type(value) is dict:
        return *value, *map(outline_of, value.values())
    return type(value) is slice
