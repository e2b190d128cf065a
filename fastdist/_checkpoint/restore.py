"""Putting saved state into live objects, in steps that can be undone."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.arrays import copy_of, overwrite
from fastdist._checkpoint.container import Arrays
from fastdist._checkpoint.errors import CheckpointError
from fastdist._checkpoint.tree import (
    child_nodes,
    decode,
    holds_variables,
    is_array,
    is_tensor,
    on_read_variables,
    to_numpy,
    to_tensor,
)
from fastdist._strategy.storage import VariableState, combine_rows, storage_of
from fastdist._strategy.variable import Variable


@dataclass(frozen=True)
class Restoration:
    """One change that loading makes: `write(new)` restores an object, and `write(old)` undoes that."""

    name: str
    write: Callable[[Any], object]
    new: Any
    old: Any


def can_restore(target: Any) -> bool:
    """Return whether `target` holds anything that can be written in place. A plain value does not."""
    if is_array(target) or isinstance(target, np.random.Generator) or hasattr(target, "load_state_dict"):
        return True
    return any(map(can_restore, _children(target).values()))


def plan(target: Any, node: Any, arrays: Arrays, name: str) -> Iterator[Restoration]:
    """Yield the changes that would restore `target` from `node`, after every check that needs no write."""
    if isinstance(target, Variable) and storage_of(target).on_read:
        yield _plan_replicas(target, node, arrays, name)
    elif is_array(target):
        yield _plan_array(target, node, arrays, name)
    elif isinstance(target, np.random.Generator):
        yield _plan_generator(target, decode(node, arrays), name)
    elif hasattr(target, "load_state_dict"):
        yield from _plan_object(target, node, arrays, name)
    else:
        yield from _plan_container(target, child_nodes(node, arrays), arrays, name)


def refuse_unfilled(target: Any, node: Any, name: str) -> None:
    """Raise if the file has Variables for a container that has none yet. Their values would be lost."""
    if isinstance(target, Mapping | list | tuple) and holds_variables(node):
        raise CheckpointError(
            f"{name!r} holds Variables in the file, but has none to load them into. Create them first: for "
            "batch_normalize's state, call it once with training=False."
        )


def _plan_object(target: Any, node: Any, arrays: Arrays, name: str) -> Iterator[Restoration]:
    """Yield the changes for an object with `load_state_dict`, whose "on_read" variables are set apart."""
    state = decode(node, arrays)
    variables = on_read_variables(target)
    nodes = child_nodes(node, arrays) if variables else {}
    of_replicas = []
    for key in variables.keys() & nodes.keys():
        of_replicas.append(_plan_replicas(variables[key], nodes[key], arrays, f"{name}/{key}"))
        state[key] = to_numpy(variables[key])
    # Undoing the whole object would not give each replica its own value back. Changes are undone in reverse,
    # so these, which change nothing on the way in, put the replicas' values back last.
    for change in of_replicas:
        yield Restoration(change.name, change.write, change.old, change.old)
    yield Restoration(name, functools.partial(_load_state, target), state, _state_of(target))
    yield from of_replicas


def _plan_generator(target: Any, saved: Any, name: str) -> Restoration:
    if not isinstance(saved, np.random.Generator):
        raise CheckpointError(f"{name!r} is a Generator, but of type {type(saved).__name__} in the file")
    write = functools.partial(setattr, target.bit_generator, "state")
    return Restoration(name, write, saved.bit_generator.state, target.bit_generator.state)


def _plan_replicas(target: Variable, node: Any, arrays: Arrays, name: str) -> Restoration:
    """Return the change that gives each replica of an "on_read" variable its own saved value.

    If the number of replicas has changed, they get values with the same aggregate instead.
    """
    storage = storage_of(target)
    assert storage.cluster is not None
    count, how = storage.cluster.size, storage.aggregation
    has_rows = isinstance(node, dict) and "replicas" in node
    rows = arrays[node["replicas"]] if has_rows else _saved_array(node, arrays, name)[None]
    _check_fit(storage.value, rows[0, ...], name)
    if len(rows) != count:
        if how is None and has_rows and rows.any():
            raise CheckpointError(
                f"{name!r} has the values of {len(rows)} replicas, and there are now {count}. Create it with "
                "an aggregation, such as 'sum', that says how to combine them."
            )
        rows = np.repeat(combine_rows(rows, how)[None], count, axis=0)
        if how == "sum":
            rows[1:] = 0

    def write(state: tuple[list[Any], float]) -> None:
        values, debias_weight = state
        storage.set_each(values)
        storage.debias_weight = debias_weight

    new_values = [rows[rank, ...] for rank in storage.cluster.ranks]
    old_values = [copy_of(array) for array in storage.originals()]
    new = (new_values, node.get("debias_weight", 0.0))
    return Restoration(name, write, new, (old_values, storage.debias_weight))


def _load_state(target: Any, state: Any) -> None:
    target.load_state_dict(state)
    torch = sys.modules.get("torch")
    if torch is not None:
        for part in _parts(target, set()):
            if isinstance(part, torch.optim.Optimizer):
                _match_strides(torch, part)


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield `value` and everything in it that can load a state, such as the optimizer in a user's trainer."""
    if id(value) in seen or not (hasattr(value, "load_state_dict") or isinstance(value, list | tuple | dict)):
        return
    seen.add(id(value))
    yield value
    for child in (*_children(value).values(), *getattr(value, "__dict__", {}).values()):
        yield from _parts(child, seen)


def _match_strides(torch: Any, optimizer: Any) -> None:
    """Give a torch optimizer's slots the strides of their parameters.

    A fused step pairs elements by address, and the parameters need not lie in memory as they did when saved.
    """
    for parameter, slots in optimizer.state.items():
        for name, slot in _children(slots).items():
            elementwise = is_tensor(parameter) and is_tensor(slot) and slot.shape == parameter.shape
            if elementwise and not slot.is_sparse and slot.stride() != parameter.stride():
                slots[name] = torch.empty_like(parameter, dtype=slot.dtype, device=slot.device).copy_(slot)


def _state_of(target: Any) -> Any:
    """Return a copy of an object's state. Our own state dicts are copies already, but torch's are not."""
    ours = str(getattr(target.state_dict, "__module__", "")).startswith("fastdist.")
    return target.state_dict() if ours else copy.deepcopy(target.state_dict())


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _plan_container(target: Any, nodes: dict[Any, Any], arrays: Arrays, name: str) -> Iterator[Restoration]:
    children = _children(target)
    if children.keys() != nodes.keys():
        raise CheckpointError(f"{name!r} has the entries {list(children)}, but {list(nodes)} in the file")
    for key, child in children.items():
        if can_restore(child):
            yield from plan(child, nodes[key], arrays, f"{name}/{key}")
        elif isinstance(target, list | MutableMapping):
            refuse_unfilled(child, nodes[key], f"{name}/{key}")
            write = functools.partial(target.__setitem__, key)
            yield Restoration(f"{name}/{key}", write, decode(nodes[key], arrays), child)
        else:
            raise CheckpointError(f"{name!r} cannot take a new value at {key!r}; use a list or a dict")


def _saved_array(node: Any, arrays: Arrays, name: str) -> NDArray[Any]:
    saved = decode(node, arrays)
    if not is_array(saved):
        raise CheckpointError(f"{name!r} is an array, but of type {type(saved).__name__} in the file")
    return to_numpy(saved)


def _check_fit(old: NDArray[Any], new: NDArray[Any], name: str) -> None:
    if (old.shape, old.dtype.name) != (new.shape, new.dtype.name):
        raise CheckpointError(
            f"{name!r} is {old.dtype.name} of shape {old.shape}, "
            f"but {new.dtype.name} of shape {new.shape} in the file"
        )


def _plan_array(target: Any, node: Any, arrays: Arrays, name: str) -> Restoration:
    new = _saved_array(node, arrays, name)
    if isinstance(target, Variable):
        storage = storage_of(target)
        _check_fit(storage.value, new, name)
        remainder = arrays[node["remainder"]] if "remainder" in node else None
        saved = VariableState(new, node.get("debias_weight", 0.0), remainder)
        return Restoration(name, storage.restore, saved, storage.state())
    old = to_numpy(target)
    _check_fit(old, new, name)
    old = old.copy()
    if is_tensor(target):
        return Restoration(name, target.detach().copy_, to_tensor(new), to_tensor(old))
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise CheckpointError(f"{name!r} is read-only; pass a writable array, or take it from the result")
    return Restoration(name, functools.partial(overwrite, target), new, old)
