"""The loss of the global batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdist.torch._comm.collectives import sum_over_ranks
from fastdist.torch._comm.groups import group_named, name_of, sending
from fastdist.torch._operators.functional import is_traced


def global_mean(per_example_losses: Tensor, comm: Any = "auto", *, weights: Tensor | None = None) -> Tensor:
    """Return the mean over all the ranks' examples, however they are split. A collective.

    Its gradient is scaled so that *averaging* the gradients over the ranks, as DistributedDataParallel and
    `average_gradients` do, gives exactly the gradient of one large batch. Every rank must call
    ``backward()``, even with no examples.

    Parameters
    ----------
    per_example_losses : torch.Tensor
        From a loss with ``reduction="none"``. Every element counts once, and there may be none. Integers
        and booleans, such as hits, give a float64 mean.
    comm
        As for `SyncBatchNorm`.
    weights : torch.Tensor, optional
        Shaped as the losses. The result is then ``sum(weights * losses) / sum(weights)``, over all ranks.

    Returns
    -------
    torch.Tensor
        A scalar, the same on every rank. It is 0 if no rank has an example, or the weights add up to 0.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> fdt.global_mean(torch.tensor([1.0, 2.0, 6.0]))
    tensor(3.)
    """
    losses = per_example_losses
    _check_real("per_example_losses", losses)
    if losses.dim() == 0:
        raise ValueError(
            "per_example_losses is a scalar, which does not say how many examples it stands for. "
            "Compute the loss with reduction='none'."
        )
    if weights is None:
        own_total = losses.sum(dtype=torch.float64)
        own_weight: Any = losses.numel()
    else:
        _check_weights(weights, losses)
        own_total = (losses.double() * weights).sum()
        own_weight = weights.sum(dtype=torch.float64)
    value, scale = _mean_and_scale(own_total, own_weight, name_of(comm))
    if weights is not None and own_weight.requires_grad:
        own_total = own_total - value * own_weight  # the quotient rule
    mean = _ValueWithGradient.apply(own_total, value, scale)  # type: ignore[no-untyped-call]
    return mean.to(losses.dtype) if losses.is_floating_point() else mean


def _check_real(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.is_complex():
        found = f"has dtype {value.dtype}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise TypeError(f"{name} {found}, but must be a tensor of real numbers.")


def _check_weights(weights: Tensor, losses: Tensor) -> None:
    _check_real("weights", weights)
    if weights.shape != losses.shape:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but must have one value for each loss, "
            f"{tuple(losses.shape)}. For weights by class, pass weights[labels]."
        )


def _mean_and_scale(total: Tensor, weight: Any, comm: str) -> tuple[Any, Any]:
    """Return the global mean, and the factor on the gradient of this rank's total. A collective.

    Both are 0 if the ranks' weights add up to 0.
    """
    if is_traced(total):
        one = torch.ones_like(total)
        total, weight, ranks = sum_over_ranks(torch.stack([total, one * weight, one]).detach(), comm)
        return torch.where(weight == 0, 0, total / weight), torch.where(weight == 0, 0, ranks / weight)
    # The same in Python's numbers, which saves a dozen operations a step.
    group = sending(group_named(comm), total)
    sums = np.array([total.item(), weight.item() if isinstance(weight, Tensor) else weight, 1.0])
    group._reduce(sums, sums, "sum", "global_mean")
    total, weight, ranks = sums.tolist()
    return (total / weight, ranks / weight) if weight else (0.0, 0.0)


class _ValueWithGradient(torch.autograd.Function):
    """Returns `value`, but has the gradient of `share * scale`."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, value: Any, scale: Any) -> Tensor:
        ctx.scale = scale
        return torch.empty_like(share).fill_(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * ctx.scale, None, None
