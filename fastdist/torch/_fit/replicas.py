"""Copies of a module that share its parameters, so that each grain has attributes and buffers of its own."""

import contextlib
import copy
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdist._comm import Group
from fastdist.torch._convert import convert
from fastdist.torch._module import SyncBatchNorm
from fastdist.torch._replicas import broadcast_tensor

_Module = TypeVar("_Module", bound=nn.Module)


def copy_of(module: _Module, shared: Iterable[Tensor] = ()) -> _Module:
    """Return a deep copy, but for the `shared` tensors. What a forward pass has left loses its graph."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for part in module.modules():
        memo |= {id(tensor): tensor.detach() for tensor in in_graph(vars(part))}
    return copy.deepcopy(module, memo)


def in_graph(value: Any) -> Iterator[Tensor]:
    """Give the results of differentiable operations that the value holds, in lists and dicts too."""
    if isinstance(value, Tensor):
        if value.grad_fn is not None:
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from in_graph(item)


@contextlib.contextmanager
def in_eval(module: nn.Module) -> Iterator[None]:
    """Take the layers out of training for a block."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


class Replica:
    """One copy, with synchronized batch norms. Every pass starts from the attributes that it began with."""

    def __init__(self, copied: nn.Module, original: nn.Module) -> None:
        self.module = copied
        self.pairs = [(copied.get_submodule(path), part) for path, part in original.named_modules()]
        self.norms = [own for own, _ in self.pairs if isinstance(own, SyncBatchNorm) and own.training]
        self._attributes = [(part, vars(part).copy()) for part in copied.modules()]
        self._with_buffers = [(own, theirs) for own, theirs in self.pairs if theirs._buffers]

    def reset(self, *, training: bool) -> nn.Module:
        """Return the module, with copies of the original's buffers, and in its modes or else in eval."""
        for part, attributes in self._attributes:
            object.__setattr__(part, "__dict__", attributes.copy())
            if not training:
                vars(part)["training"] = False
        copies: dict[int, Tensor] = {}  # so that tied buffers stay tied
        for own, theirs in self._with_buffers:
            for name, buffer in theirs._buffers.items():
                own._buffers[name] = None if buffer is None else copies.setdefault(id(buffer), buffer.clone())
        return self.module

    def buffers(self, of: Collection[nn.Module] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Give the persistent buffers of some of its layers, or of all, each with the original's."""
        for own, theirs in self._with_buffers:
            for name, buffer in theirs._buffers.items() if of is None or own in of else ():
                mine = own._buffers[name]
                if name not in own._non_persistent_buffers_set and buffer is not None and mine is not None:
                    yield mine, buffer


class Replicas:
    """Makes replicas as they are needed, of the module as it is now. Their batch norms meet in `grains`."""

    def __init__(self, module: nn.Module, grains: Group, *, fuse: bool) -> None:
        self._module, self._made = module, list[Replica]()
        self._template = copy_of(module, module.parameters())
        self.have_norms = any(isinstance(part, _BatchNorm) for part in module.modules())
        if self.have_norms:
            self._template = convert(self._template, grains, fuse=fuse)

    def first(self, count: int) -> list[Replica]:
        while len(self._made) < count:
            self._made.append(Replica(copy_of(self._template, self._module.parameters()), self._module))
        return self._made[:count]

    @torch.no_grad()
    def keep_buffers(self, ranks: Group) -> None:
        """Give the module the buffers of the batch's first grain, after a pass. A collective."""
        (replica,) = self.first(1)
        norms = {
            own for own in replica.norms if len(own._buffers) == 3
        }  # every grain has the same statistics
        for own, theirs in replica.buffers(norms):
            theirs.copy_(own)
        if others := list(replica.buffers({own for own, _ in replica.pairs} - norms)):
            changed = ranks.broadcast(np.array([not torch.equal(*pair) for pair in others]))
            for place in np.flatnonzero(changed):
                own, theirs = others[place]
                broadcast_tensor(own, ranks, f"a buffer of {own.dtype} {tuple(own.shape)}")
                theirs.data = own.detach()
