"""Running a function on one grain at a time, between a split and a join."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdist.torch._passes import axes, generators
from fastdist.torch._passes.arguments import leaves_of, with_leaves
from fastdist.torch._passes.axes import Axis
from fastdist.torch._passes.calls import FunctionCall
from fastdist.torch._passes.probe import Count, Rule
from fastdist.torch._passes.shared import SharedTensors
from fastdist.torch._passes.shares import Share


class UnevenError(Exception):
    """The grains' results have shapes that depend on their values."""


def run_by_grains(
    call: FunctionCall, rule: Rule, share: Share, shared: SharedTensors, token: int | None
) -> Any:
    """Return the function's result for all the grains. With a `token`, each has random numbers of its own."""
    parts: dict[int, Sequence[Tensor]] = {}  # by a tensor's id, since attention asks whether `query is key`
    for leaf, tag in zip(call.leaves, call.tags, strict=True):
        if isinstance(tag, Axis) and id(leaf) not in parts:
            parts[id(leaf)] = split(leaf, tag, share)
    for place in rule.written:
        target = call.leaves[place]
        parts[id(target)] = [part.clone() for part in parts[id(target)]]

    def for_grain(leaf: Any, tag: Axis | Count | None, number: int) -> Any:
        if isinstance(tag, Count):
            return tag.factor * share.sizes[number]
        if tag is not None:
            return parts[id(leaf)][number]
        is_trained = isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled()
        return shared.for_grain(leaf, share.leaves[number]) if is_trained else leaf

    results = []
    for number, grain in enumerate(share.grains):
        leaves = [for_grain(leaf, tag, number) for leaf, tag in zip(call.leaves, call.tags, strict=True)]
        if token is not None:
            generators.seed_grain(token, grain)
        results.append(call.run(leaves))

    written = {}  # by the id of the first part, which a function that works in place returns
    for place in rule.written:
        target = call.leaves[place]
        written[id(parts[id(target)][0])] = target.copy_(_join(parts[id(target)], call.tags[place], share))
    joined = []
    for axis, *pieces in zip(rule.axes, *map(leaves_of, results), strict=True):
        if id(pieces[0]) in written:
            joined.append(written[id(pieces[0])])
        else:
            joined.append(pieces[0] if axis is None else _join(pieces, axis, share))
    return with_leaves(results[0], iter(joined))


def split(tensor: Tensor, axis: Axis, share: Share) -> Sequence[Tensor]:
    """Return each grain's part of a tensor."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return axes.differentiable_split(tensor, axis, share.sizes)
    parts = axes.split(tensor, axis, share.sizes)
    if axis.numbers_them:
        return [part - start for part, start in zip(parts, share.edges, strict=False)]
    return parts


def _join(parts: Sequence[Tensor], axis: Axis, share: Share) -> Tensor:
    if len({axes.example_shape(part, axis, size) for part, size in zip(parts, share.sizes, strict=True)}) > 1:
        raise UnevenError
    return axes.differentiable_join(axis, share.sizes, *parts)
