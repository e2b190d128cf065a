"""Copying a module that has been run."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

_Module = TypeVar("_Module", bound=nn.Module)


def copy_of(module: _Module) -> _Module:
    """Return a deep copy. What a forward pass has left on the module loses its graph."""
    memo: dict[int, Any] = {}
    for layer in module.modules():
        memo |= {id(tensor): tensor.detach() for tensor in _in_graph(vars(layer))}
    return copy.deepcopy(module, memo)


def _in_graph(value: Any) -> Iterator[Tensor]:
    """Yield the tensors with a graph that the value is or holds, in lists, tuples and dicts too."""
    if isinstance(value, Tensor):
        if value.grad_fn is not None:
            yield value
    elif isinstance(value, dict):
        yield from _in_graph(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _in_graph(item)
