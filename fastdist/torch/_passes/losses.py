"""Giving a loss the outputs of a whole batch, or of one grain."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fastdist._comm import Group
from fastdist._comm.sums import Sums
from fastdist.torch._comm.collectives import gather_rows
from fastdist.torch._layers.autograd import direct_apply
from fastdist.torch._passes import axes
from fastdist.torch._passes.arguments import leaves_of, with_leaves
from fastdist.torch._passes.axes import Axis, Lost
from fastdist.torch._passes.functions import traits_of
from fastdist.torch._passes.grainwise import split
from fastdist.torch._passes.module_call import GlobalBatch, ModuleCall
from fastdist.torch._passes.shares import Share
from fastdist.torch._passes.tracker import Tracker


def is_scalar(result: Any) -> bool:
    return isinstance(result, Tensor) and result.ndim == 0


def as_sum(result: Tensor | tuple[Tensor, Any]) -> tuple[Tensor, float]:
    """Return a loss's result as a sum, and the weight to divide that by."""
    if isinstance(result, Tensor):
        return result.sum(), result.numel()
    total, weight = result
    return total, float(weight)


def as_mean(result: Tensor | tuple[Tensor, Any]) -> Tensor:
    total, weight = as_sum(result)
    return total * inverse(weight)


def inverse(weight: float) -> float:
    """Return `1 / weight`, or 0 for a batch in which nothing counts, and which so has no loss or gradient."""
    return 1 / weight if weight else 0.0


def mean_over_batch(sums: list[tuple[float, float]], share: Share, group: Group) -> tuple[float, float]:
    """Return the loss and the whole weight, from the sum and the weight of each grain. A collective."""
    table = np.array([(leaf, *own) for leaf, own in zip(share.leaves, sums, strict=True)], np.float64)
    total, weight = Sums(group).total(table if share.counts else table[:0], "the loss").tolist()
    return total * inverse(weight), weight


def gathered(tensor: Tensor, axis: Axis, share: Share, group: Group) -> Tensor:
    """Return all the ranks' examples of a tensor, in a new one with no graph. A collective."""
    rows = axes.examples_first(tensor.detach(), axis, share.size)
    if group.size > 1:
        what = f"what the loss reads, with rows of {rows.dtype} {tuple(rows.shape[1:])}"
        rows = gather_rows(rows if share.counts else rows[:0], group, what)
    return axes.examples_back(rows, axis).clone(memory_format=torch.contiguous_format)


def rows_of(whole: Tensor, axis: Axis, share: Share) -> Tensor:
    """Return a share's examples of a tensor that has the whole batch's."""
    rows = axes.examples_first(whole, axis, share.examples)[share.rows]
    return axes.examples_back(rows, axis).clone(memory_format=torch.contiguous_format)


def gathered_targets(batch: GlobalBatch, share: Share, group: Group) -> Any:
    """Return the whole batch's targets, of which each rank reads only its own. A collective."""
    own = batch.targets(share.rows)
    return pytree.tree_map_only(Tensor, lambda y: gathered(y[:, None], axes.FIRST, share, group)[:, 0], own)


class _GatherOutputs(torch.autograd.Function):
    """Gathers all the ranks' examples under autograd.

    Every rank computes the same loss of the result, so each already has the whole gradient of its own rows.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, share: Share, group: Group, factor: float) -> Tensor:
        ctx.state = axis, share, factor
        return gathered(tensor, axis, share, group)

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor | None, ...]:
        axis, share, factor = ctx.state
        with torch._C.DisableTorchFunction():
            return rows_of(whole, axis, share).mul_(factor), None, None, None, None


differentiably_gathered = direct_apply(_GatherOutputs)


class _OutsideTensorSubstitution(TorchFunctionMode):
    """Replaces the tensors that a loss reads beside its arguments."""

    def __init__(self, substitute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._substitute = substitute
        self._start = torch._C._autograd._get_sequence_nr()
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        leaves = leaves_of(given)
        if any(self._is_from_outside(leaf, traits_of(func).is_metadata) for leaf in leaves):
            given = with_leaves(given, map(self.substitute, leaves))
        return func(*given[0], **given[1])

    def substitute(self, leaf: Any) -> Any:
        if not self._is_from_outside(leaf):
            return leaf
        if id(leaf) not in self._made:
            with torch.enable_grad():
                self._made[id(leaf)] = leaf, self._substitute(leaf)
        return self._made[id(leaf)][1]

    def _is_from_outside(self, leaf: Any, only_tagged: bool = False) -> bool:
        if not isinstance(leaf, Tensor):
            return False
        if axes.tag_of(leaf) is not None:
            return True
        if only_tagged or not leaf.requires_grad or not torch.is_grad_enabled():
            return False
        return leaf.grad_fn is None or leaf.grad_fn._sequence_nr() < self._start


class TrackedLoss:
    """The loss of a call under a `Tracker`. `reads_beside` says whether it read more than the outputs."""

    def __init__(self, call: ModuleCall, batch: GlobalBatch, group: Group) -> None:
        assert isinstance(call.mode, Tracker)
        self._call, self._tracker, self._batch, self._group = call, call.mode, batch, group
        self.reads_beside = False

    def of_whole_batch(self) -> Tensor:
        """Return the loss of all the ranks' examples. A collective."""
        share, tracker = self._call.share, self._tracker

        def substitute(tensor: Tensor) -> Tensor:
            tag = self._tag_of(tensor)
            if tag is None:
                return torch.ops.aten.alias.default(tracker.shared.whole(tensor))
            if isinstance(tag, Lost):
                return torch.ops.aten.alias.default(tensor)
            return differentiably_gathered(tensor, tag, share, self._group, 1)

        y = gathered_targets(self._batch, share, self._group)
        mode = _OutsideTensorSubstitution(substitute)
        outputs = self._call.outputs([mode.substitute(tensor) for tensor in self._call.tensors])
        with mode:
            result = self._batch.loss(outputs, y, slice(0, share.examples))
        return as_mean(result)

    def of_grains(self, seed: Callable[[int], None]) -> list[tuple[Tensor, float]]:
        """Return the sum and the weight of each of this rank's grains."""
        tracker, tensors = self._tracker, self._call.tensors
        tags = [tracker.tag_of(tensor) for tensor in tensors]
        parts = [
            split(x, tag, tracker.share) if isinstance(tag, Axis) else None
            for x, tag in zip(tensors, tags, strict=True)
        ]
        sums = []
        for place, grain in enumerate(self._call.share.split()):

            def substitute(tensor: Tensor, leaf: int = grain.leaves[0]) -> Tensor:
                is_shared = self._tag_of(tensor) is None
                return torch.ops.aten.alias.default(
                    tracker.shared.for_grain(tensor, leaf) if is_shared else tensor
                )

            y, mode = self._batch.targets(grain.rows), _OutsideTensorSubstitution(substitute)
            own = [
                mode.substitute(tensor) if pieces is None else torch.ops.aten.alias.default(pieces[place])
                for tensor, pieces in zip(tensors, parts, strict=True)
            ]
            seed(grain.grains.start)
            with mode:
                result = self._batch.loss(self._call.outputs(own), y, grain.rows)
            sums.append(as_sum(result))
        return sums

    def _tag_of(self, tensor: Tensor) -> Axis | Lost | None:
        tag = self._tracker.tag_of(tensor)
        if tag is not None and not any(tensor is output for output in self._call.tensors):
            self.reads_beside = True
        if isinstance(tag, Lost):
            self._tracker.lose(tag)
        return tag
