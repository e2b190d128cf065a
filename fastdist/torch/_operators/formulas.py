"""Batch norm's parts in torch's own operations, for what must see or differentiate them."""

import torch
from torch import Tensor

from fastdist.torch._comm.collectives import sum_over_ranks


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return `x` with zeros wherever the mask is false."""
    return x if mask is None else torch.where(mask.unsqueeze(1), x, 0)


def finish(y: Tensor, residual: Tensor | None, relu: bool, mask: Tensor | None) -> Tensor:
    """Apply the residual, the ReLU and the mask, as the fused kernel does after normalising."""
    if residual is not None:
        y = (y + residual).to(y.dtype)
    return masked(y.relu() if relu else y, mask)


def gradients(
    dy: Tensor,
    inputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    mask: Tensor | None,
    relu: bool,
    statistics: Tensor,
    eps: float,
    comm: str | None,
    layer: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the inputs (x, weight, bias, residual), in a differentiable form.

    `comm` is None if the statistics are constants. Autograd converts each result to its input's dtype.
    """
    x, weight, bias, residual = inputs
    dtype = torch.promote_types(x.dtype, torch.float32)
    axes = [0, *range(2, x.dim())]

    def spread(per_channel: Tensor) -> Tensor:
        return per_channel.to(dtype).reshape(-1, *[1] * (x.dim() - 2))

    def total(values: Tensor) -> Tensor:
        return values.sum(axes, dtype=torch.float64)

    def inverse_deviation(variance: Tensor) -> Tensor:
        zero = variance + eps == 0  # where the kernels' scale is zero
        return torch.where(zero, 0, torch.where(zero, 1, variance + eps).rsqrt())

    mean, variance, count = statistics
    gamma = torch.ones_like(mean) if weight is None else weight
    d = masked(x.to(dtype) - spread(mean), mask)  # the deviations from the mean
    g = masked(dy.to(dtype), mask)  # the gradient that reaches the batch norm
    inverse = inverse_deviation(variance)
    if relu:
        y = d * spread(gamma * inverse) + (0 if bias is None else spread(bias))
        if residual is not None:
            y = y + residual
        g = torch.where(y <= 0, 0, g)
    dbias, product = total(g), total(g * d)
    if comm is None:
        return g * spread(gamma * inverse), product * inverse, dbias, g

    # The moments are measured again, as functions of x. Taken about the known mean, they need one collective.
    sums = torch.stack([total(d), total(d * d), dbias, product])
    what = f"differentiable backward in {layer}, {len(mean)} channels"
    shift, square, g_mean, product_mean = sum_over_ranks(sums, comm, what) / count.clamp(min=1)
    inverse = inverse_deviation(square - shift * shift)
    slope = (product_mean - shift * g_mean) * inverse * inverse
    dx = (g - spread(g_mean) - (d - spread(shift)) * spread(slope)) * spread(gamma * inverse)
    return masked(dx, mask), (product - shift * dbias) * inverse, dbias, g
