"""The kernels as `torch.library` operators, for torch.compile and whatever else traces a model."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fastdist._backend import Statistics
from fastdist.torch import _batch_norm
from fastdist.torch._batch_norm import check_input, dense
from fastdist.torch._groups import group_named
from fastdist.torch._tensors import computing_on, to_array, to_tensor


def keep_in_order(operator: Any) -> None:
    """Ranks compile for different shapes, so each might otherwise drop or reorder other collectives."""
    if hasattr(operator, "register_effect"):  # older versions have only the ranks' agreement check
        operator.register_effect(torch._library.effects.EffectType.ORDERED)


@torch.library.custom_op("fastdist::batch_norm_forward", mutates_args=())
def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, comm: str, layer: str
) -> tuple[Tensor, Tensor]:
    check_input(x)
    with computing_on(x):
        y, statistics = _batch_norm.forward(dense(x), weight, bias, eps, group_named(comm), layer)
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
) -> tuple[Tensor, Tensor]:
    check_input(x)
    if (statistics.shape, statistics.dtype, statistics.device) != ((3, x.shape[1]), torch.float64, x.device):
        raise ValueError("statistics must be the second result of batch_norm_forward for this input.")
    with computing_on(x):
        saved = Statistics(to_array(statistics.contiguous()))
        dx, share = _batch_norm.backward(dy, dense(x), weight, saved, eps, group_named(comm), layer, needs_dx)
        return x.new_empty(0) if dx is None else dx, to_tensor(share)


@backward.register_fake
def _backward_shapes(dy: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    dx = torch.empty_like(dense(x)) if rest[-1] else x.new_empty(0)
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
    with computing_on(statistics):
        buffers = _batch_norm.running(mean, variance, batches, momentum, statistics)
        _batch_norm.track(Statistics(to_array(statistics.contiguous())), buffers, layer)


def gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, settings: Any, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Those of x, weight and bias that are needed. Autograd converts each to its tensor's dtype."""
    dx, share = backward(dy, x, weight, statistics, *settings, needs[0])
    return tuple(
        gradient if needed else None for gradient, needed in zip((dx, *share), needs[:3], strict=True)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, *ctx.settings = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, statistics = ctx.saved_tensors
    return *gradients(dy, x, weight, statistics, ctx.settings, ctx.needs_input_grad), None, None, None


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "fastdist's SyncBatchNorm has no second derivative. Keep torch's own batch norm in the part of the "
        "model that is differentiated twice, such as a critic with a gradient penalty."
    )


forward.register_autograd(_differentiate, setup_context=_save)
backward.register_autograd(_refuse_second_derivative)
keep_in_order(forward)
keep_in_order(backward)
