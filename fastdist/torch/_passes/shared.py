"""The gradients of tensors that all examples share, such as parameters, in a call on several grains.

Where such a tensor meets the examples, the graph is cut. The grains' gradients are added in the tree,
across the ranks too, and only the whole sum goes on, to the parameters and their hooks.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastdist._comm import tree
from fastdist.torch._passes.shares import Share
from fastdist.torch._tensors import widened


@dataclass(eq=False)
class Entry:
    """One way in which a shared tensor meets the examples."""

    tensor: Tensor
    version: int
    uses: int = 0
    aliases: dict[int, Tensor] = field(default_factory=dict)  # by their nodes in the tree
    leaves: dict[int, Tensor] = field(default_factory=dict)  # where autograd leaves the sums
    sums: dict[int, Tensor] = field(default_factory=dict)  # where our kernels leave them

    def add(self, node: int, gradient: Tensor) -> None:
        self.sums[node] = self.sums[node].add_(gradient) if node in self.sums else gradient


class SharedTensors:
    """The entries of one call of a module."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._entries: dict[tuple[Any, ...], Entry] = {}
        # Each backward pass within the outer one needs entries of its own, or its sums would join the others'
        # at this rank's roots, which differ with the number of ranks.
        self.backward_passes = 0

    def for_grain(self, tensor: Tensor, leaf: int) -> Tensor:
        """Return an alias for one grain. The aliases form the tree, so autograd adds in its order."""
        entry = self._entry(tensor, "grains")
        if leaf not in entry.aliases:
            alias = self._alias(entry, leaf)
            entry.aliases[leaf] = alias.to(tensor.dtype)
        return entry.aliases[leaf]

    def for_kernel(self, tensor: Tensor) -> Entry:
        entry = self._entry(tensor, "kernel")
        entry.uses += 1
        return entry

    def whole(self, tensor: Tensor) -> Tensor:
        """Return an alias for a use that gives every rank the whole gradient."""
        entry = self._entry(tensor, "whole")
        if not entry.leaves:
            entry.leaves[0] = tensor.detach().requires_grad_()
        return entry.leaves[0]

    def terms(self) -> tuple[list[tuple[Tensor, list[Tensor | None]]], list[tuple[Tensor, Tensor]]]:
        """Return the tensors with their sums at this rank's roots, and those with their whole gradients."""
        partial, complete = [], []
        for (_, _, _, kind), entry in self._entries.items():
            sums = {node: leaf.grad for node, leaf in entry.leaves.items() if leaf.grad is not None}
            if kind == "whole" and sums:
                complete.append((entry.tensor, sums[0]))
                continue
            subtrees = tree.Subtrees[Tensor](Tensor.add_)
            for node, gradient in sorted(entry.sums.items()):
                subtrees.add(node, gradient)
            sums |= zip(subtrees.nodes, subtrees.sums, strict=True)
            if sums:
                partial.append((entry.tensor, [sums.get(root) for root in self._share.roots]))
        return partial, complete

    def was_overwritten(self) -> bool:
        """Return whether a tensor's graph has changed since it was cut."""
        entries = self._entries.values()
        return any(not entry.tensor.is_leaf and entry.tensor._version != entry.version for entry in entries)

    def _entry(self, tensor: Tensor, kind: str) -> Entry:
        key = id(tensor), tensor._version, self.backward_passes, kind
        if key not in self._entries:
            self._entries[key] = Entry(tensor, tensor._version)
        return self._entries[key]

    def _alias(self, entry: Entry, node: int) -> Tensor:
        if node in self._share.roots:
            source = entry.leaves[node] = widened(entry.tensor.detach()).requires_grad_()
        else:
            parent = tree.parent(node)
            if parent not in entry.aliases:
                entry.aliases[parent] = self._alias(entry, parent)
            source = entry.aliases[parent]
        return torch.ops.aten.alias.default(source)


def collect_gradients(
    share: Share, of_weight: Entry, of_bias: Entry | None, kernel: Any, x: Tensor, dy: Tensor, weight: Tensor
) -> None:
    """Add a layer's gradients to their entries. A tied weight's uses are added within each grain first."""
    edges = [edge * len(x) // share.size for edge in share.edges]
    cuts = [(share.leaves, edges)]
    if of_weight.uses > 1 or (of_bias is not None and of_bias.uses > 1):
        cuts = [([leaf], edges[place : place + 2]) for place, leaf in enumerate(share.leaves)]
    for nodes, own_edges in cuts:
        for node, dweight, dbias in kernel.parameter_gradients(
            x, dy, weight, bool(of_bias), nodes, own_edges
        ):
            of_weight.add(node, dweight)
            if of_bias is not None:
                of_bias.add(node, dbias)
