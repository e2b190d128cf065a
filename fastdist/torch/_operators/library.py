"""The kernels as `torch.library` operators, for torch.compile and whatever else traces a model."""

from typing import Any

import torch
from torch import Tensor

from fastdist._backend import Statistics
from fastdist.torch._comm.effects import keep_in_order, keep_out_of_cuda_graphs
from fastdist.torch._comm.groups import group_named, sending
from fastdist.torch._operators import formulas, kernels
from fastdist.torch._operators.kernels import check_extras, check_input, dense, operands_of
from fastdist.torch._tensors import computing_on, to_array, to_tensor


@torch.library.custom_op("fastdist::batch_norm_forward", mutates_args=())
def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    comm: str,
    layer: str,
    mask: Tensor | None = None,
    wants_dx: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return `x` normalised with the global batch's statistics, and those statistics. A collective."""
    check_input(x)
    check_extras(x, None, mask)
    with computing_on(x):
        x = dense(x)
        operands = operands_of(x, weight, bias, eps, mask)
        group = sending(group_named(comm), x)
        y, statistics, any_wants_dx = kernels.forward(operands, x, group, layer, wants_dx)
        if any_wants_dx and not wants_dx:
            raise RuntimeError(
                f"The input of {layer} requires a gradient on another rank but not on this one, whose "
                "compiled graph would leave that rank waiting. Call requires_grad_() on the input."
            )
        return y, to_tensor(statistics.packed)


@forward.register_fake
def _forward_shapes(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    check_input(x)
    return torch.empty_like(dense(x)), x.new_empty((3, x.shape[1]), dtype=torch.float64)


@torch.library.custom_op("fastdist::batch_norm_backward", mutates_args=())
def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    eps: float,
    comm: str,
    layer: str,
    needs_dx: bool,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `dx`, which is empty unless it is needed, and this rank's `dweight` and `dbias`, stacked."""
    check_input(x)
    check_extras(x, None, mask)
    if (statistics.shape, statistics.dtype, statistics.device) != ((3, x.shape[1]), torch.float64, x.device):
        raise ValueError("statistics must be the second result of batch_norm_forward for this input.")
    with computing_on(x):
        x = dense(x)
        saved = Statistics(to_array(statistics.contiguous()))
        operands = operands_of(x, weight, None, eps, mask)
        dx, _, dweight, dbias = kernels.backward(operands, x, dy, saved, group_named(comm), layer, needs_dx)
        return x.new_empty(0) if dx is None else dx, torch.stack([dweight, dbias])


@backward.register_fake
def _backward_shapes(dy: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    needs_dx = rest[5]
    dx = torch.empty_like(dense(x)) if needs_dx else x.new_empty(0)
    return dx, x.new_empty((2, x.shape[1]), dtype=torch.float64)


@torch.library.custom_op("fastdist::track_statistics", mutates_args=("mean", "variance", "batches"))
def track(
    statistics: Tensor,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor | None,
    momentum: float | None,
    layer: str,
) -> None:
    """Move the running statistics towards those of a batch."""
    with computing_on(statistics):
        buffers = kernels.running(mean, variance, batches, momentum, statistics)
        kernels.track(Statistics(to_array(statistics.contiguous())), buffers, layer)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, eps, comm, layer, mask, _ = inputs
    _, statistics = output
    ctx.settings = eps, comm, layer
    ctx.save_for_backward(x, weight, mask, statistics)
    ctx.mark_non_differentiable(statistics)


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mask, statistics = ctx.saved_tensors
    eps, comm, layer = ctx.settings
    needs = ctx.needs_input_grad
    if torch.is_grad_enabled():
        inputs = x, weight, None, None
        backward_comm = comm if needs[0] else None
        found = formulas.gradients(dy, inputs, mask, False, statistics, eps, backward_comm, layer)[:3]
    else:
        dx, share = backward(dy, x, weight, statistics, eps, comm, layer, needs[0], mask)
        found = dx, share[0], share[1]
    return tuple(found[i] if needed else None for i, needed in enumerate(needs))


forward.register_autograd(_differentiate, setup_context=_save)
keep_in_order(forward)
keep_in_order(backward)
keep_out_of_cuda_graphs(track)
