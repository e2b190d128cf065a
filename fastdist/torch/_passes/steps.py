"""The steps that call a module once on each rank: `tracked`, `plain` and `unwatched`.

The first two are collectives, and may raise `Doubt`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdist._comm import Group, tree
from fastdist._comm.sums import Sums
from fastdist.torch._passes import generators, gradients, losses
from fastdist.torch._passes.attempt import Attempt
from fastdist.torch._passes.axes import Axis, Lost
from fastdist.torch._passes.gradients import Gradients
from fastdist.torch._passes.module_call import GlobalBatch, ModuleCall
from fastdist.torch._passes.shares import Share, count_grains
from fastdist.torch._passes.tracker import Tracker
from fastdist.torch._passes.watcher import PassContext, Watcher

_OUTSIDE_TORCH = "the network computes outside torch's functions, as in TorchScript or an extension"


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
        upstream = [gradients.seeded(total, losses.inverse(weight)) for total, _ in sums]
    else:
        attempt.seed_loss()
        whole = tracked_loss.of_whole_batch()
        loss, upstream = whole.item(), [gradients.seeded(whole, 1)]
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
        upstream = gradients.seeded(total, losses.inverse(weight))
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
        upstream = gradients.seeded(whole, 1)
    call.drop_outputs()
    call.backward([upstream])
    attempt.agree([call.mode])

    found = attempt.summed([attempt.take_gradients()], share, in_order=False)
    gradients.scale(found, factor)
    return loss, found, call
