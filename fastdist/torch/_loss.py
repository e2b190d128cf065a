"""The loss of the global batch."""

from typing import Any

import torch
from torch import Tensor

from fastdist._comm import labelled
from fastdist.torch._functional import is_traced
from fastdist.torch._groups import group_named, name_of
from fastdist.torch._operators import keep_in_order


def global_mean(per_example_losses: Tensor, comm: Any = "auto") -> Tensor:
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

    Returns
    -------
    torch.Tensor
        A scalar, the same on every rank. It is 0 if no rank has an example.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> fdt.global_mean(torch.tensor([1.0, 2.0, 6.0]))
    tensor(3.)
    """
    losses = per_example_losses
    if not isinstance(losses, Tensor) or losses.is_complex():
        found = f"has dtype {losses.dtype}" if isinstance(losses, Tensor) else f"is a {type(losses).__name__}"
        raise TypeError(f"per_example_losses {found}, but must be a tensor of real numbers.")
    if losses.dim() == 0:
        raise ValueError(
            "per_example_losses is a scalar, which does not say how many examples it stands for. "
            "Compute the loss with reduction='none'."
        )
    mine = losses.sum(dtype=torch.float64)
    one = torch.ones_like(mine)
    add_up = _sum_operator if is_traced(losses) else _sum_over_ranks
    total, count, ranks = add_up(torch.stack([mine.detach(), one * losses.numel(), one]), name_of(comm))
    count = count.clamp(min=1)
    mean = _WithValue.apply(mine * (ranks / count), total / count)  # type: ignore[no-untyped-call]
    return mean.to(losses.dtype) if losses.is_floating_point() else mean


class _WithValue(torch.autograd.Function):
    """The second argument's value, with the first one's gradient."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _sum_over_ranks(values: Tensor, comm: str) -> Tensor:
    result = values.cpu().numpy().copy()
    labelled.reduce(group_named(comm), result, result, "sum", "global_mean")
    return torch.from_numpy(result).to(values.device)


_sum_operator = torch.library.custom_op("fastdist::sum_over_ranks", _sum_over_ranks, mutates_args=())
_sum_operator.register_fake(lambda values, comm: torch.empty_like(values))
keep_in_order(_sum_operator)
