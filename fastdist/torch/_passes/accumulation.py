"""A step by gradient accumulation: the module is called on one grain at a time."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from fastdist._comm import tree
from fastdist.torch._passes import axes, gradients, losses
from fastdist.torch._passes.attempt import Attempt
from fastdist.torch._passes.axes import Axis
from fastdist.torch._passes.gradients import Gradients
from fastdist.torch._passes.module_call import ModuleCall
from fastdist.torch._passes.shares import Share, count_grains
from fastdist.torch._passes.watcher import Watcher


def by_grains(attempt: Attempt) -> tuple[float, Gradients, ModuleCall]:
    """Call a module that has no batch norm and no state on one grain at a time.

    It is a collective, and may raise `Doubt`.
    """
    plan, grains = attempt.context.plan, _GrainCalls(attempt)
    if not plan.loss_by_parts:
        loss, found = _with_loss_of_whole_batch(attempt, grains)
    elif plan.has_backward_code:
        loss, found = _at_true_scale(grains)
    else:
        loss, found = _accumulated(attempt, grains)
    return loss, found, grains.calls[-1]


class _GrainCalls:
    """A rank's calls of the module, one for each of its grains, and the sum of their gradients."""

    def __init__(self, attempt: Attempt) -> None:
        self.share = attempt.share(count_grains(len(attempt.batch), attempt.context.plan.output_bytes or 0))
        self.calls: list[ModuleCall] = []
        self.output_axes: list[Axis | None] = []
        self._attempt = attempt
        self._subtrees = tree.Subtrees(gradients.added)

    def forward(self) -> Iterator[ModuleCall]:
        """Call the module on each grain in turn."""
        attempt = self._attempt
        # A call has one grain on any number of ranks, so its size may choose between the kernels and torch.
        context = replace(attempt.context, in_grains=False)
        for grain in self.share.split():
            if self.calls:  # as another rank would, each grain finds the module as the last step left it
                context.snapshot.restore()
            call = attempt.call(Watcher(context, grain))
            self.calls.append(call)
            self.output_axes = attempt.output_axes(call)
            yield call

    def loss_of(self, call: ModuleCall) -> tuple[Tensor, float]:
        """Return the sum of one grain's losses, and their weight."""
        batch, grain = self._attempt.batch, call.share
        self._attempt.seed_loss(grain.grains.start)
        return losses.as_sum(batch.loss(call.outputs(), batch.targets(grain.rows), grain.rows))

    def mean_loss(self, sums: list[tuple[Tensor, float]]) -> tuple[float, float]:
        """Return the whole batch's loss and weight, from this rank's results of `loss_of`. A collective."""
        values = [(total.item(), weight) for total, weight in sums]
        return losses.mean_over_batch(values, self.share, self._attempt.group)

    def backward(self, call: ModuleCall, upstream: Gradients) -> None:
        call.drop_outputs()
        call.backward(upstream)
        self._subtrees.add(call.share.leaves[0], self._attempt.take_gradients())

    def agree(self) -> None:
        has_norm = any(call.mode.seen.trains_batch_norm for call in self.calls)
        self._attempt.agree([call.mode for call in self.calls], {"batch norm": True} if has_norm else None)

    def summed(self) -> Gradients:
        """Return the gradients of all the ranks' grains. A collective."""
        self.agree()  # a backward pass may also have done something new
        return self._attempt.summed(self._subtrees.sums, self.share, in_order=True)


def _accumulated(attempt: Attempt, grains: _GrainCalls) -> tuple[float, Gradients]:
    """Take each grain's backward pass before the next one's forward pass, which saves their activations."""
    examples, sums = len(attempt.batch), []
    for call in grains.forward():
        total, own_weight = grains.loss_of(call)
        sums.append((total, own_weight))
        grains.backward(call, [gradients.seeded(total, 1 / examples)])
    loss, weight = grains.mean_loss(sums)
    found = grains.summed()
    if weight != examples:  # which was not known until the last grain
        gradients.scale(found, examples * losses.inverse(weight))
    return loss, found


def _at_true_scale(grains: _GrainCalls) -> tuple[float, Gradients]:
    """Take all the forward passes first, so that hooks and autograd functions see the true gradients."""
    sums = [grains.loss_of(call) for call in grains.forward()]
    grains.agree()
    loss, weight = grains.mean_loss(sums)
    for call, (total, _) in zip(grains.calls, sums, strict=True):
        grains.backward(call, [gradients.seeded(total, losses.inverse(weight))])
    return loss, grains.summed()


def _with_loss_of_whole_batch(attempt: Attempt, grains: _GrainCalls) -> tuple[float, Gradients]:
    """Give the loss the outputs of all the grains, and each grain its rows of their gradient."""
    calls = list(grains.forward())
    grains.agree()
    loss, wholes = _loss_of_grains(attempt, calls, grains.output_axes, grains.share)
    of_loss = attempt.take_gradients()  # of parameters that the loss reads itself
    for call in calls:
        grains.backward(call, _upstream_of_grain(call, wholes, grains.output_axes))
    found = grains.summed()
    for parameter, gradient in zip(attempt.parameters.values(), of_loss, strict=True):
        if gradient is not None:
            found.append((parameter, gradient))
    return loss, found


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
