"""The ways to run a module over a global batch: `by_grains`, `tracked`, `plain` and `unwatched`.

The first three are collectives, and may raise `Doubt`.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdist._comm import Group, tree
from fastdist._comm.agreement import gather_json
from fastdist._comm.sums import Sums
from fastdist.torch._passes import axes, generators, gradients, losses
from fastdist.torch._passes.axes import Axis, Lost
from fastdist.torch._passes.module_call import GlobalBatch, ModuleCall
from fastdist.torch._passes.shares import Share, count_grains, share_of
from fastdist.torch._passes.tracker import Tracker
from fastdist.torch._passes.watcher import Observations, PassContext, Watcher

_SHAPES = "the shapes of the outputs"  # compared between the parts of a batch, as a branch is
_OUTSIDE_TORCH = "the network computes outside torch's functions, as in TorchScript or an extension"
Gradients = list[tuple[Tensor, Tensor]]


class Doubt(Exception):
    """Raised on every rank when a pass has done something that has not been examined. It must be run again.

    `rows` are where that happened. `seen` is what this rank saw there, if they are its own.
    """

    def __init__(self, rows: list[slice], findings: dict[str, Any], seen: Observations | None) -> None:
        self.rows, self.findings, self.seen = rows, findings, seen


@dataclass
class Attempt:
    """One attempt at a pass."""

    context: PassContext
    batch: GlobalBatch
    group: Group
    key: generators.Key
    parameters: dict[str, Tensor]
    has_doubts: bool = True  # False for a batch that is never divided

    def share(self, grains: int) -> Share:
        return share_of(len(self.batch), grains, self.group.rank, self.group.size)

    def call(self, mode: Watcher) -> ModuleCall:
        return ModuleCall(mode, self.batch.inputs(mode.share.rows), self.key)

    def seed_loss(self, *place: int) -> None:
        generators.seed((*self.key, "loss", *place))

    def take_gradients(self) -> list[Tensor | None]:
        found = gradients.take_gradients(list(self.parameters.values()))
        for name, gradient in zip(self.parameters, found, strict=True):
            gradients.refuse_sparse(name, gradient)
        return found

    def agree(
        self, modes: Sequence[Watcher], findings: dict[str, Any] | None = None, outline: Any = ()
    ) -> None:
        """Raise `Doubt` if any call on any rank did something new, or if they went different ways.

        `findings` are this rank's further doubts, and `outline` must be the same on all.
        """
        if not self.has_doubts:
            return
        checked = self.context.plan.branches
        traces = [[item for item in mode.seen.escaped if item[0] not in checked] for mode in modes]
        doubting = [mode for mode in modes if findings or mode.seen.new_sites or mode.seen.new_chains]
        is_calm = not doubting and all(trace == traces[0] for trace in traces)
        if self.group.size > 1:
            digest = zlib.crc32(repr((traces[0], outline)).encode()) if is_calm else -1
            digests = self.group._gather(np.array([digest]), "a comparison of the ranks' passes")
            is_calm = digests.min() == digests.max() >= 0
        if is_calm:
            return

        # With sizes that are not yet understood, the tracker may have lost the examples for no good reason.
        doubts = []
        if doubting:
            trusted_findings = {} if doubting[0].seen.new_chains else findings
            doubts.append((_bounds(doubting[0].share), trusted_findings or {}))
        own = {
            "doubts": doubts,
            "traces": [(_bounds(mode.share), trace) for mode, trace in zip(modes, traces, strict=True)],
        }
        reports = gather_json(self.group, own)
        for rank, report in enumerate(reports):
            for bounds, found in report["doubts"]:
                raise Doubt([slice(*bounds)], found, doubting[0].seen if rank == self.group.rank else None)
        all_traces = [item for report in reports for item in report["traces"]]
        bounds, trace = all_traces[0]
        for other_bounds, other in all_traces[1:]:
            if other != trace:
                raise Doubt([slice(*bounds), slice(*other_bounds)], {"branch": _parting(trace, other)}, None)
        cause = "the network uses other parameters for some examples than for the rest"
        raise Doubt([slice(*bounds)], {"rounding": cause}, None)

    def output_axes(self, call: ModuleCall) -> list[Axis | None]:
        """Return where the outputs have their examples, and note their shapes for `agree`."""
        ndims = tuple(tensor.ndim for tensor in call.tensors)
        found = self.context.plan.output_axes.get(ndims)
        if found is None:
            call.mode.seen.new_sites |= {f"outputs of {ndims}"} - self.context.plan.sites
            found = [axes.FIRST if ndim else None for ndim in ndims]
        shapes = [
            [size for index, size in enumerate(tensor.shape) if axis is None or index != axis.index]
            for tensor, axis in zip(call.tensors, found, strict=True)
        ]
        call.mode.seen.escaped.append((_SHAPES, repr(shapes)))
        return found

    def summed(self, subtrees: list[list[Tensor | None]], share: Share, *, in_order: bool) -> Gradients:
        """Return the parameters that any rank has used, with their gradients, from this rank's subtrees."""
        by_parameter = map(list, zip(*subtrees, strict=True))
        terms = list(zip(self.parameters.values(), by_parameter, strict=True))
        used = np.array([share.counts and any(term is not None for term in own) for _, own in terms])
        if self.group.size > 1:
            used = self.group.all_reduce(used, "max")
        terms = [term for term, is_used in zip(terms, used, strict=True) if is_used]
        totals = gradients.sum_gradients(terms, share, self.group, in_order=in_order)
        return [(parameter, total) for (parameter, _), total in zip(terms, totals, strict=True)]


def _bounds(share: Share) -> tuple[int, int]:
    return share.rows.start, share.rows.stop


def _parting(first: list[Any], second: list[Any]) -> str:
    """Return the site at which two different traces part."""
    for own, other in zip(first, second, strict=False):
        if own != other:
            return own[0]
    return max(first, second, key=len)[min(len(first), len(second))][0]


def _scaled(total: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    return total, torch.full_like(total, factor)


def _scale(found: Gradients, factor: float) -> None:
    if factor != 1 and found:
        torch._foreach_mul_([gradient for _, gradient in found], factor)


def by_grains(attempt: Attempt) -> tuple[float, Gradients, ModuleCall]:
    """Call a module that has no batch norm and no state on one grain at a time."""
    plan, batch, group = attempt.context.plan, attempt.batch, attempt.group
    share = attempt.share(count_grains(len(batch), plan.output_bytes or 0))
    subtrees = tree.Subtrees(gradients.added)
    calls: list[ModuleCall] = []
    sums: list[tuple[Tensor, float]] = []

    def backward(call: ModuleCall, upstream: Gradients) -> None:
        call.drop_outputs()
        call.backward(upstream)
        subtrees.add(call.share.leaves[0], attempt.take_gradients())

    def agree() -> None:
        has_norm = any(call.mode.seen.trains_batch_norm for call in calls)
        attempt.agree([call.mode for call in calls], {"batch norm": True} if has_norm else None)

    # The whole weight is not known until the last grain, so the gradients are scaled at the end.
    accumulates = plan.loss_by_parts and not plan.has_backward_code
    # Each call has one grain on any number of ranks, so its size may choose between the kernels and torch.
    context = replace(attempt.context, in_grains=False)
    for grain in share.split():
        if calls:  # as another rank would, each grain finds the module as the last step left it
            attempt.context.snapshot.restore()
        call = attempt.call(Watcher(context, grain))
        calls.append(call)
        output_axes = attempt.output_axes(call)
        if plan.loss_by_parts:
            attempt.seed_loss(grain.grains.start)
            sums.append(losses.as_sum(batch.loss(call.outputs(), batch.targets(grain.rows), grain.rows)))
        if accumulates:
            backward(call, [_scaled(sums[-1][0], 1 / len(batch))])

    direct: list[Tensor | None] = []  # the gradients of parameters that the loss reads itself
    if not accumulates:
        agree()
    if plan.loss_by_parts:
        loss, weight = losses.mean_over_batch([(total.item(), own) for total, own in sums], share, group)
        if not accumulates:
            for call, (total, _) in zip(calls, sums, strict=True):
                backward(call, [_scaled(total, losses.inverse(weight))])
    else:
        loss, wholes = _loss_of_grains(attempt, calls, output_axes, share)
        direct = attempt.take_gradients()
        for call in calls:
            backward(call, _upstream_of_grain(call, wholes, output_axes))
    agree()

    found = attempt.summed(subtrees.sums, share, in_order=True)
    if accumulates and weight != len(batch):
        _scale(found, len(batch) * losses.inverse(weight))
    parameters = attempt.parameters.values()
    found += [(p, gradient) for p, gradient in zip(parameters, direct, strict=False) if gradient is not None]
    return loss, found, calls[-1]


def _loss_of_grains(
    attempt: Attempt, calls: list[ModuleCall], output_axes: list[Axis | None], share: Share
) -> tuple[float, list[Tensor]]:
    """Return the whole batch's loss, and copies of its outputs that hold their gradients."""
    wholes = []
    for axis, *parts in zip(output_axes, *(call.tensors for call in calls), strict=True):
        whole = parts[0].detach()
        if axis is not None:
            own = axes.join([part.detach() for part in parts], axis, share.sizes)
            whole = losses.gathered(own, axis, share, attempt.group)
        wholes.append(whole.requires_grad_(whole.is_floating_point() or whole.is_complex()))
    y = losses.gathered_targets(attempt.batch, share, attempt.group)
    attempt.seed_loss()
    outputs = calls[0].outputs([whole.clone() for whole in wholes])  # which the loss may change in place
    loss = losses.as_mean(attempt.batch.loss(outputs, y, slice(0, share.examples)))
    if loss.requires_grad:
        loss.backward()  # type: ignore[no-untyped-call]
    return loss.item(), wholes


def _upstream_of_grain(call: ModuleCall, wholes: list[Tensor], output_axes: list[Axis | None]) -> Gradients:
    """Return one grain's outputs, each with its rows of the whole batch's gradient."""
    upstream = []
    for tensor, whole, axis in zip(call.tensors, wholes, output_axes, strict=True):
        if whole.grad is not None and axis is not None:
            upstream.append((tensor, losses.rows_of(whole.grad, axis, call.share)))
        elif whole.grad is not None and call.share.grains.start == 0:  # one grain stands for all
            upstream.append((tensor, whole.grad))
    return upstream


def tracker_for(context: PassContext, share: Share, group: Group) -> Tracker:
    grains = tree.grains_of(share.examples, group.rank, group.size, share.batch_grains)
    return Tracker(context, share, Sums(group, grains))


def check_outputs(call: ModuleCall, output_axes: list[Axis | None]) -> None:
    """Make sure that the tracker has followed the examples to the outputs."""
    tracker = call.mode
    assert isinstance(tracker, Tracker)
    for tensor, axis in zip(call.tensors, output_axes, strict=True):
        tag = tracker.tag_of(tensor)
        if isinstance(tag, Lost):
            tracker.lose(tag)
        elif tag is None and axis is not None:
            tracker.lose(Lost(tracker.seen.last_escape or _OUTSIDE_TORCH, mixes=False))


def check_gradients(tracker: Tracker, parameters: Sequence[Tensor]) -> None:
    """Make sure that no gradient has gone round the tracker, summed over one rank's share alone."""
    if any(gradient is not None for gradient in gradients.take_gradients(parameters)):
        tracker.lose(Lost(_OUTSIDE_TORCH, mixes=False))
    if tracker.shared.was_overwritten():
        tracker.lose(Lost("the network overwrites a function of its parameters after using it", mixes=False))


def _findings_of(tracker: Tracker) -> dict[str, Any]:
    return {} if tracker.lost is None else {"rounding": tracker.lost.cause, "suspect": tracker.lost.mixes}


def tracked_forward(attempt: Attempt) -> ModuleCall:
    """Call the module on this rank's grains under a `Tracker`. A collective."""
    share = attempt.share(count_grains(len(attempt.batch)))
    tracker = tracker_for(attempt.context, share, attempt.group)
    call = attempt.call(tracker)
    if torch.is_grad_enabled():
        check_outputs(call, attempt.output_axes(call))
    attempt.agree([tracker], _findings_of(tracker))
    return call


def tracked(attempt: Attempt) -> tuple[float, Gradients, ModuleCall]:
    """Call a module once on this rank's grains, and follow its examples."""
    call = tracked_forward(attempt)
    plan, group = attempt.context.plan, attempt.group
    tracker, share = call.mode, call.share
    assert isinstance(tracker, Tracker)

    tracked_loss = losses.TrackedLoss(call, attempt.batch, group)
    if plan.loss_by_parts:
        sums = tracked_loss.of_grains(attempt.seed_loss)
        loss, weight = losses.mean_over_batch([(total.item(), own) for total, own in sums], share, group)
        upstream = [_scaled(total, losses.inverse(weight)) for total, _ in sums]
    else:
        attempt.seed_loss()
        whole = tracked_loss.of_whole_batch()
        loss, upstream = whole.item(), [_scaled(whole, 1)]
    call.drop_outputs()
    call.backward(upstream)

    check_gradients(tracker, list(attempt.parameters.values()))
    partial, complete = tracker.shared.terms()
    findings = _findings_of(tracker)
    if plan.loss_by_parts and tracked_loss.reads_beside:
        findings["loss reads beside"] = True
    names = {id(parameter): name for name, parameter in attempt.parameters.items()}
    for tensor, terms in partial:
        gradients.refuse_sparse(names.get(id(tensor), "a weight"), terms[0])
    attempt.agree([tracker], findings, [names.get(id(tensor)) or tensor.shape for tensor, _ in partial])
    totals = gradients.sum_gradients(partial, share, group, in_order=True)
    summed = [(tensor, total) for (tensor, _), total in zip(partial, totals, strict=True)]
    return loss, summed + complete, call


def unwatched(module: nn.Module, batch: GlobalBatch, key: generators.Key, trained: list[Tensor]) -> float:
    """Take a plain loop's passes over the whole batch, and leave the gradients where autograd puts them."""
    for parameter in trained:
        parameter.grad = None
    rows = slice(0, len(batch))
    # Copying to a GPU waits for its earlier work, so both copies come first.
    args, kwargs = batch.inputs(rows)
    y = batch.targets(rows)
    with generators.kept(key), torch.enable_grad():
        loss = losses.as_mean(batch.loss(module(*args, **kwargs), y, rows))
        if loss.requires_grad:
            torch.autograd.backward(loss)
    return loss.item()


def plain_forward(attempt: Attempt) -> ModuleCall:
    """Call the module on this rank's even share of the batch. A collective."""
    share = attempt.share(max(1, min(attempt.group.size, len(attempt.batch) // 2)))
    return attempt.call(Watcher(attempt.context, share, Sums(attempt.group)))


def plain(attempt: Attempt) -> tuple[float, Gradients, ModuleCall]:
    """Call a module once on this rank's share, and let autograd sum over that as it likes."""
    call = plain_forward(attempt)
    batch, group, share = attempt.batch, attempt.group, call.share
    output_axes = attempt.output_axes(call)
    factor = 1.0
    attempt.agree([call.mode])

    if attempt.context.plan.loss_by_parts or group.size == 1:
        attempt.seed_loss(share.grains.start)
        total, own = losses.as_sum(batch.loss(call.outputs(), batch.targets(share.rows), share.rows))
        loss, weight = losses.mean_over_batch([(total.item(), own)], share, group)
        upstream = _scaled(total, losses.inverse(weight))
    else:
        # What the loss reads beside the outputs, such as a parameter, is averaged over the working ranks.
        working = share.batch_grains
        factor = 1 / working
        wholes = [
            tensor if axis is None else losses.differentiably_gathered(tensor, axis, share, group, working)
            for tensor, axis in zip(call.tensors, output_axes, strict=True)
        ]
        y = losses.gathered_targets(batch, share, group)
        attempt.seed_loss()
        whole = losses.as_mean(batch.loss(call.outputs(wholes), y, slice(0, len(batch))))
        loss, _ = losses.mean_over_batch([(whole.item(), 1)], share, group)
        upstream = _scaled(whole, 1)
    call.drop_outputs()
    call.backward([upstream])
    attempt.agree([call.mode])

    found = attempt.summed([attempt.take_gradients()], share, in_order=False)
    _scale(found, factor)
    return loss, found, call
