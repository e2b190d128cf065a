"""An embedding's gradient over several grains, without a table of zeros for each."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastdist._comm import tree
from fastdist.torch._layers import LayerCall, Root


def find_embedding(
    x: Tensor, weight: Tensor, padding_idx: int | None = None, norm_type: float = 2, **options: Any
) -> LayerCall | None:
    """Take the arguments of `F.embedding`. Return None if torch's own function should run."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.ndim == 2
    if any(options.values()) or not (is_plain and x.ndim and weight.dtype in (torch.float32, torch.float64)):
        return None
    if not -len(weight) <= (padding_idx or 0) < len(weight):
        return None
    kernel: Any = _Embedding(None if padding_idx is None else padding_idx % len(weight))
    return LayerCall(
        x, weight, None, kernel, functools.partial(nn.functional.embedding, padding_idx=padding_idx)
    )


class _Embedding:
    """The part of the `Kernel` interface that an embedding needs, as its input has no gradient."""

    def __init__(self, padding: int | None) -> None:
        self._padding = padding

    def forward(self, x: Tensor, weight: Tensor, bias: None, channels_last: bool) -> Tensor:
        return torch.embedding(weight, x)

    def shares_a_copy(self, dy: Tensor) -> bool:
        return False

    def parameter_gradients(
        self,
        x: Tensor,
        dy: Tensor,
        weight: Tensor,
        has_bias: bool,
        nodes: Iterable[int],
        edges: Iterable[Any],
    ) -> list[Root]:
        """Add up only the rows that these grains have used. The others are zero in every term."""
        used, places = torch.unique(x, return_inverse=True)
        subtrees = tree.Subtrees[Tensor](Tensor.add_)
        for node, (start, stop) in zip(nodes, itertools.pairwise(edges), strict=True):
            rows = torch.ops.aten.embedding_dense_backward(
                dy[start:stop], places[start:stop], len(used), -1, False
            )
            subtrees.add(node, rows)
        roots: list[Root] = []
        for node, rows in zip(subtrees.nodes, subtrees.sums, strict=True):
            gradient = torch.zeros_like(weight, device="cpu").index_copy_(0, used.long(), rows)
            if self._padding is not None:
                gradient[self._padding] = 0
            roots.append((node, gradient, None))
        return roots
