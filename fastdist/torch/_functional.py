"""Batch norm under autograd: straight to the kernels when running eagerly, else through the operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdist._backend import Destination
from fastdist._comm import ALONE
from fastdist.torch import _batch_norm, _operators
from fastdist.torch._batch_norm import check_input, dense, per_channel
from fastdist.torch._groups import group_named
from fastdist.torch._tensors import computing_on, empty_per_channel, to_tensor


class Settings(NamedTuple):
    """All that has no gradient. `mean` and `variance` are updated if `training`, and otherwise used."""

    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    comm: str
    layer: str


def is_traced(x: Tensor) -> bool:
    """Whether something records or replaces torch's operations, and would miss what happens in arrays."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings) -> Tensor:
    traced = is_traced(x)
    transformed = not traced and torch._C._are_functorch_transforms_active()
    if not settings.training and (traced or transformed or not x.is_cpu):
        # Nothing is communicated, and compilers and exporters know how to fold torch's own operator.
        return torch.nn.functional.batch_norm(
            x, settings.mean, settings.variance, weight, bias, eps=settings.eps
        )
    if transformed:
        raise NotImplementedError(
            "SyncBatchNorm cannot use batch statistics under torch.func's transforms. Call model.eval() "
            "first, or use torch.autograd."
        )
    if not traced:
        check_input(x)
        return _Eager.apply(dense(x), weight, bias, settings)  # type: ignore[no-untyped-call]
    mean, variance, batches, _, momentum, eps, comm, layer = settings
    y, statistics = _operators.forward(x, weight, bias, eps, comm, layer)
    if mean is not None and variance is not None:
        _operators.track(statistics.detach(), mean, variance, batches, momentum, layer)
    return y


class _Eager(torch.autograd.Function):
    """An operator's dispatch would take longer than the kernels do on a small batch."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        mean, variance, batches, training, momentum, eps, comm, layer = settings
        group = group_named(comm) if training else ALONE
        with computing_on(x):
            given = buffers = None
            if not training:
                given = per_channel("running_mean", mean, x), per_channel("running_var", variance, x)
            elif mean is not None and variance is not None:
                buffers = _batch_norm.running(mean, variance, batches, momentum, x)
            y, statistics = _batch_norm.forward(x, weight, bias, eps, group, layer, given)
            if buffers is not None:
                _batch_norm.track(statistics, buffers, layer)
        # No array of x is kept: autograd must be free to release, offload or recompute it.
        ctx.save_for_backward(x, weight)
        ctx.state = statistics, eps, group, comm if training else "alone", layer
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        statistics, eps, group, comm, layer = ctx.state
        needs = ctx.needs_input_grad
        with computing_on(x):
            if torch.is_grad_enabled() or is_traced(dy):
                return *_operators.gradients(
                    dy, x, weight, to_tensor(statistics.packed), (eps, comm, layer), needs
                ), None
            # Autograd converts a gradient to its tensor's dtype, if that is another.
            dtype = torch.float64 if weight is None or weight.dtype is torch.float64 else torch.float32
            (dweight, first), (dbias, second) = empty_per_channel(x, dtype), empty_per_channel(x, dtype)
            destinations = Destination(first), Destination(second)
            dx, _ = _batch_norm.backward(
                dy, dense(x), weight, statistics, eps, group, layer, needs[0], destinations
            )
            return dx, dweight if needs[1] else None, dbias if needs[2] else None, None
