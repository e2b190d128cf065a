"""Values that differ between replicas, and the tuples, lists and dicts that they travel in."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np


class PerReplica:
    """One value for each of this rank's replicas.

    `strategy.run` returns one, and hands each replica its own part of one among its arguments. To see
    inside, use `strategy.local_results`, `strategy.reduce` or `strategy.gather`.

    Parameters
    ----------
    values : iterable
        In the order of the strategy's devices.

    Examples
    --------
    >>> strategy = fd.MirroredStrategy(["cpu", "cpu"])
    >>> strategy.run(lambda n: n + 1, args=(fd.PerReplica([10, 20]),))
    PerReplica([11, 21])
    """

    __slots__ = ("_values",)

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = tuple(values)

    def __repr__(self) -> str:
        return f"PerReplica({list(self._values)!r})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("It is a per-replica value. Combine its parts first, with strategy.reduce.")

    def __bool__(self) -> NoReturn:
        raise TypeError("A per-replica value is neither true nor false. Use strategy.reduce first.")


_CONTAINERS = (tuple, list, dict)
_SEARCHED = (PerReplica, *_CONTAINERS)


def refuse_per_replica(name: str, value: Any) -> None:
    if any(isinstance(leaf, PerReplica) for leaf in leaves(value)):
        raise ValueError(
            f"{name} is a per-replica value, but one value is needed here. Combine its parts with "
            "strategy.reduce, or make this call inside strategy.run."
        )


def select(value: Any, index: int, replicas: int) -> Any:
    """Return one local replica's view of a value. A container with no per-replica part is not copied."""
    if isinstance(value, PerReplica):
        if len(value._values) != replicas:
            raise ValueError(
                f"A PerReplica holds {len(value._values)} values, but this rank has {replicas} replicas."
            )
        return value._values[index]
    if not isinstance(value, _CONTAINERS):
        return value
    before = _children(value)
    after = [select(child, index, replicas) if isinstance(child, _SEARCHED) else child for child in before]
    return value if all(map(operator.is_, after, before)) else _rebuild(value, after)


def leaves(value: Any) -> list[Any]:
    if not is_nest(value):
        return [value]
    return [leaf for child in _children(value) for leaf in leaves(child)]


def map_leaves(function: Callable[[Sequence[Any]], Any], nests: Sequence[Any]) -> Any:
    """Call `function` on the matching leaves of several nests, and nest the results the same way."""
    first = nests[0]
    if len(set(map(nesting, nests))) > 1:
        raise ValueError(f"The replicas' values are nested differently: {list(map(nesting, nests))}.")
    if not is_nest(first):
        return function(nests)
    keys = first if isinstance(first, dict) else range(len(first))
    # Ranks pair their collectives up by order, and their dicts may have been filled in different orders.
    ordered = sorted(keys, key=repr) if isinstance(first, dict) else keys
    results = {key: map_leaves(function, [nest[key] for nest in nests]) for key in ordered}
    return _rebuild(first, [results[key] for key in keys])


def nesting(value: Any) -> str:
    """Return how a value is nested, in words on which ranks can agree."""
    if not is_nest(value):
        return "array"
    if not isinstance(value, dict):
        return f"({', '.join(map(nesting, value))})"
    entries = []
    for key in sorted(value, key=repr):
        name = key if isinstance(key, str | int | np.integer) else "key"  # other text may hold an address
        entries.append(f"{name}: {nesting(value[key])}")
    return "{" + ", ".join(entries) + "}"


def is_nest(value: Any) -> bool:
    """Return whether a value is a container of other values. A list of numbers counts as an array."""
    return isinstance(value, tuple | dict) or (isinstance(value, list) and not _only_numbers(value))


def _only_numbers(value: Any) -> bool:
    return all(map(_only_numbers, value)) if isinstance(value, list) else bool(np.isscalar(value))


def _children(nest: Any) -> Any:
    return nest.values() if isinstance(nest, dict) else nest


def _rebuild(nest: Any, children: list[Any]) -> Any:
    if isinstance(nest, dict):
        return dict(zip(nest, children, strict=True))
    if hasattr(nest, "_make"):
        return nest._make(children)
    return children if isinstance(nest, list) else tuple(children)
