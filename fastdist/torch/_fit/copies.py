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
    """Give the results of differentiable operations that the value holds, in lists and dicts too."""
    if isinstance(value, Tensor):
        if value.grad_fn is not None:
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _in_graph(item)
