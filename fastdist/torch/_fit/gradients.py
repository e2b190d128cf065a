"""The parameters' gradients, as sums over the grains of the global batch."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fastdist._comm import tree
from fastdist._comm.sums import Sums
from fastdist._training.errors import SettingError
from fastdist.torch._collectives import sum_in_place
from fastdist.torch._fit.grains import Grains

_PIECE = 1 << 17  # values that travel together, and stay in the cache while they are added


class Gradients:
    """A leaf of the sum is flat: each gradient laid out as its parameter, then a 1 for each that was used."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._names, self.parameters = list(parameters), list(parameters.values())
        self._strides = [torch.empty_like(p, device="meta").stride() for p in self.parameters]
        *self._starts, self._end = itertools.accumulate((p.numel() for p in self.parameters), initial=0)
        self._dtype = functools.reduce(torch.promote_types, (p.dtype for p in self.parameters), torch.float32)
        self._what = f"the gradients of {len(parameters)} parameters, {self._end} values of {self._dtype}"

    def leaf(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """Return one grain's gradients as a leaf."""
        flat = self._empty()
        flat[self._end :] = torch.tensor([gradient is not None for gradient in gradients])
        for name, part, gradient in zip(self._names, self._split(flat), gradients, strict=True):
            if gradient is None:
                part.zero_()
            elif gradient.layout is torch.strided:
                part.copy_(gradient)
            else:
                raise SettingError(f"The gradient of {name} is sparse. Create its module with sparse=False.")
        return flat

    def add_up(self, leaves: Iterator[Tensor], grains: Grains) -> list[Tensor | None]:
        """Return each parameter's gradient, or None if no grain of any rank has one. A collective."""
        if grains.reproducible:
            flat = self._along_tree(leaves, grains)
        else:
            (flat,) = leaves
            if grains.ranks.size > 1:
                sum_in_place(flat if grains.counts else flat.zero_(), grains.ranks, self._what)
        parts = zip(self._split(flat), self.parameters, flat[self._end :].tolist(), strict=True)
        return [part.to(parameter.dtype) if users else None for part, parameter, users in parts]

    def _along_tree(self, leaves: Iterator[Tensor], grains: Grains) -> Tensor:
        nodes, size = np.array(list(map(tree.leaf, grains.own)), float), self._end + len(self.parameters)
        dtype = np.dtype(np.float64 if self._dtype is torch.float64 else np.float32)
        table = tree.roots_of_large(nodes, lambda _: next(leaves).numpy(), size, dtype)
        table, sums, flat = table if grains.counts else table[:0], Sums(grains.ranks), self._empty()
        for start in range(0, size, _PIECE):
            own = np.concatenate([table[:, :1], table[:, 1 + start : 1 + start + _PIECE]], axis=1)
            (joined,) = sums.gather_each([own], [True], self._what)
            flat.numpy()[start : start + _PIECE] = tree.total(joined.copy())
        return flat

    def _empty(self) -> Tensor:
        return self.parameters[0].new_empty(self._end + len(self.parameters), dtype=self._dtype)

    def _split(self, flat: Tensor) -> Iterator[Tensor]:
        return map(flat.as_strided, (p.shape for p in self.parameters), self._strides, self._starts)
