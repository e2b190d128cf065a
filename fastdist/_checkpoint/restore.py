"""Putting saved state into live objects, in steps that can be undone."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdist._backend.arrays import overwrite
from fastdist._checkpoint.container import Arrays
from fastdist._checkpoint.errors import CheckpointError
from fastdist._checkpoint.tree import child_nodes, decode, is_array, is_tensor, to_numpy, to_tensor
from fastdist._distribute.storage import State, storage_of
from fastdist._distribute.variable import Variable


@dataclass(frozen=True)
class Change:
    """`write(new)` restores one object, and `write(old)` takes that back."""

    name: str
    write: Callable[[Any], object]
    new: Any
    old: Any


def can_restore(target: Any) -> bool:
    """Whether `target` holds anything that can be written in place, as a plain value cannot."""
    if is_array(target) or hasattr(target, "load_state_dict"):
        return True
    return any(map(can_restore, _children(target).values()))


def plan(target: Any, node: Any, arrays: Arrays, name: str) -> Iterator[Change]:
    """The changes that would restore `target` from `node`, after every check that needs no write."""
    if is_array(target):
        yield _plan_array(target, node, arrays, name)
    elif hasattr(target, "load_state_dict"):
        yield Change(name, functools.partial(_load_state, target), decode(node, arrays), _state_of(target))
    else:
        yield from _plan_container(target, child_nodes(node, arrays), arrays, name)


def _load_state(target: Any, state: Any) -> None:
    target.load_state_dict(state)
    if torch := sys.modules.get("torch"):
        for part in _parts(target, set()):
            if isinstance(part, torch.optim.Optimizer):
                _match_strides(torch, part)


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """`value` and all in it that can load a state, such as the optimizer in a wrapper or a user's trainer."""
    if id(value) in seen or not (hasattr(value, "load_state_dict") or isinstance(value, list | tuple | dict)):
        return
    seen.add(id(value))
    yield value
    for child in (*_children(value).values(), *getattr(value, "__dict__", {}).values()):
        yield from _parts(child, seen)


def _match_strides(torch: Any, optimizer: Any) -> None:
    """Lay slots out as their parameters. A file has C order, and fused steps pair elements by address."""
    for parameter, slots in optimizer.state.items():
        for name, slot in _children(slots).items():
            elementwise = is_tensor(parameter) and is_tensor(slot) and slot.shape == parameter.shape
            if elementwise and not slot.is_sparse and slot.stride() != parameter.stride():
                slots[name] = torch.empty_like(parameter, dtype=slot.dtype, device=slot.device).copy_(slot)


def _state_of(target: Any) -> Any:
    """Our own state dicts are copies already. Others, such as torch's, may share the live memory."""
    ours = str(getattr(target.state_dict, "__module__", "")).startswith("fastdist.")
    return target.state_dict() if ours else copy.deepcopy(target.state_dict())


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _plan_container(target: Any, nodes: dict[Any, Any], arrays: Arrays, name: str) -> Iterator[Change]:
    children = _children(target)
    if children.keys() != nodes.keys():
        raise CheckpointError(f"{name!r} has the entries {list(children)}, but {list(nodes)} in the file")
    for key, child in children.items():
        if can_restore(child):
            yield from plan(child, nodes[key], arrays, f"{name}/{key}")
        elif isinstance(target, list | MutableMapping):
            write = functools.partial(target.__setitem__, key)
            yield Change(f"{name}/{key}", write, decode(nodes[key], arrays), child)
        else:
            raise CheckpointError(f"{name!r} cannot take a new value at {key!r}; use a list or a dict")


def _plan_array(target: Any, node: Any, arrays: Arrays, name: str) -> Change:
    saved = decode(node, arrays)
    if not is_array(saved):
        raise CheckpointError(f"{name!r} is an array, but of type {type(saved).__name__} in the file")
    old, new = to_numpy(target), to_numpy(saved)
    if (old.shape, old.dtype.name) != (new.shape, new.dtype.name):
        raise CheckpointError(
            f"{name!r} is {old.dtype.name} of shape {old.shape}, "
            f"but {new.dtype.name} of shape {new.shape} in the file"
        )
    if isinstance(target, Variable):
        storage = storage_of(target)
        weight = node.get("debias_weight", 0.0)
        return Change(name, storage.restore, State(new, weight), State(old, storage.debias_weight))
    old = old.copy()
    if is_tensor(target):
        return Change(name, target.detach().copy_, to_tensor(new), to_tensor(old))
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise CheckpointError(f"{name!r} is read-only; pass a writable array, or take it from the result")
    return Change(name, functools.partial(overwrite, target), new, old)
