"""Batch norm, convolutions and linear layers under autograd, with their sums taken grain by grain."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastdist._backend import Backend, Operands, backend_for
from fastdist._comm.sums import Sums
from fastdist._ops.batch_norm import global_backward
from fastdist._ops.statistics import global_statistics
from fastdist.torch import _batch_norm, _formulas, _functional
from fastdist.torch._groups import name_of
from fastdist.torch._layers import (
    Kernel,
    Linear,
    convolution_for,
    linear_for,
    transposed_convolution_for,
    whole_gradients,
)
from fastdist.torch._passes.axes import direct_apply
from fastdist.torch._passes.embedding import Embedding
from fastdist.torch._tensors import computing_on, empty_like, to_tensor

_WHAT = "a batch norm"
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_USUAL = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
# Each function's parameters, the number of its weight's axes, and where its kernels are found.
_CONVOLUTIONS: dict[Any, tuple[tuple[str, ...], int, Callable[..., Kernel | None]]] = {
    functional.conv1d: (_USUAL, 3, convolution_for),
    functional.conv2d: (_USUAL, 4, convolution_for),
    functional.conv_transpose1d: (_TRANSPOSED, 3, transposed_convolution_for),
    functional.conv_transpose2d: (_TRANSPOSED, 4, transposed_convolution_for),
}
_NORM_PARAMETERS: dict[Any, tuple[str, ...]] = {
    functional.batch_norm: tuple(inspect.signature(functional.batch_norm).parameters),
    torch.batch_norm: (
        "input",
        "weight",
        "bias",
        "running_mean",
        "running_var",
        "training",
        "momentum",
        "eps",
    ),
}


class LayerCall(NamedTuple):
    """A call of a convolution or a linear layer for which we have a kernel."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    kernel: Kernel
    by_torch: Callable[[Tensor, Tensor, Tensor | None], Tensor]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any], *, in_grains: bool) -> "LayerCall | None":
        if function is functional.embedding:
            return cls._of_embedding(*args, **kwargs)
        names, weight_axes, find_kernel = _CONVOLUTIONS.get(function, (_USUAL, 2, None))
        options = dict(zip(names, args, strict=False)) | kwargs
        x, weight, bias = options.pop("input", None), options.pop("weight", None), options.pop("bias", None)
        if x is None or weight is None or torch._C._are_functorch_transforms_active():
            return None
        kernel: Kernel | None = None
        if find_kernel is None:
            kernel = None if options else linear_for(x, weight, bias)
        elif weight.ndim == weight_axes:
            kernel = find_kernel(x, weight, bias, **options, in_grains=in_grains)
        if kernel is None:
            return None
        return cls(x, weight, bias, kernel, lambda *tensors: function(*tensors, **options))

    @classmethod
    def _of_embedding(
        cls, x: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
    ) -> "LayerCall | None":
        is_usual = not any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
        is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.is_cpu and weight.ndim == 2
        if not (is_usual and is_plain and x.ndim and weight.dtype in (torch.float32, torch.float64)):
            return None
        if torch._C._are_functorch_transforms_active() or not -len(weight) <= (padding_idx or 0) < len(
            weight
        ):
            return None
        kernel: Any = Embedding(None if padding_idx is None else padding_idx % len(weight))
        return cls(x, weight, None, kernel, lambda x, weight, _: functional.embedding(x, weight, padding_idx))


# It takes a kernel, x, dy and the weight, and sees to the gradients of the weight and the bias itself.
Collect = Callable[[Kernel, Tensor, Tensor, Tensor], None]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[LayerCall, bool, Collect | None]
    ) -> Tensor:
        call, channels_last, ctx.collect = rest
        ctx.kernel, ctx.by_torch = call.kernel, call.by_torch
        ctx.save_for_backward(x, weight, bias)
        return call.kernel.forward(x, weight, bias, channels_last)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = inputs = ctx.saved_tensors  # a checkpoint runs the module's code again here
        needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        with torch._C.DisableTorchFunction():
            if torch.is_grad_enabled():
                return *_differentiable_gradients(ctx.by_torch, inputs, ctx.needs_input_grad, dy), None
            kernel, dweight, dbias = ctx.kernel, None, None
            dy = kernel.rearranged(dy)
            if ctx.collect is not None:
                ctx.collect(kernel, x, dy, weight)
            elif needs_dweight or needs_dbias:
                dweight, dbias = whole_gradients(kernel, x, dy, weight, needs_dbias)
            dx = kernel.input_gradient(dy, weight, x) if needs_dx else None
        return dx, dweight if needs_dweight else None, dbias, None


def _differentiable_gradients(
    function: Callable[..., Tensor], inputs: tuple[Any, ...], needs: tuple[bool, ...], dy: Tensor
) -> list[Tensor | None]:
    # Aliases, since x may itself depend on the weight.
    inputs = tuple(None if tensor is None else tensor.view_as(tensor) for tensor in inputs)
    wanted = [tensor for tensor, is_needed in zip(inputs, needs, strict=False) if is_needed]
    found = iter(torch.autograd.grad(function(*inputs), wanted, dy, create_graph=True))
    return [next(found) if is_needed else None for is_needed in needs[: len(inputs)]]


_apply_layer = direct_apply(_Layer)


def run_layer(call: LayerCall, *, channels_last: bool, collect: Collect | None = None) -> Tensor:
    """Return the layer's outputs. Pictures keep their channels last if they came so, or if that is asked."""
    x = call.kernel.rearranged(call.x) if isinstance(call.kernel, Linear) else call.x
    came_so = x.ndim == 4 and not (_lies_channels_first(x) and _lies_channels_first(call.weight))
    return _apply_layer(
        x, call.weight, call.bias, (call, x.ndim == 4 and (channels_last or came_so), collect)
    )


def _lies_channels_first(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.stride(1) != 1


class NormCall(NamedTuple):
    """A call of batch norm: torch's, or that of our `SyncBatchNorm` without its residual and ReLU."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None
    variance: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    batches: Tensor | None = None
    mask: Tensor | None = None

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> "NormCall | None":
        """Return None for a call that only torch can make, or refuse."""
        if function is _functional.batch_norm:
            x, weight, bias, _, own = args
            call = cls(
                x,
                weight,
                bias,
                own.mean,
                own.variance,
                own.training,
                own.momentum,
                own.eps,
                own.batches,
                own.mask,
            )
        else:
            named = dict(zip(_NORM_PARAMETERS[function], args, strict=False)) | kwargs
            call = cls(
                named["input"],
                named.get("weight"),
                named.get("bias"),
                named.get("running_mean"),
                named.get("running_var"),
                named.get("training", False),
                named.get("momentum", 0.1),
                named.get("eps", 1e-5),
            )
        x = call.x
        is_usual = type(x) is Tensor and x.ndim >= 2 and x.dtype in _FLOATS and (x.is_cpu or x.is_cuda)
        if not is_usual or torch._C._are_functorch_transforms_active():
            return None
        # On a GPU, inference is no quicker with our kernels.
        return call if call.training or (x.is_cpu and call.mean is not None) else None


class _Checked(NamedTuple):
    """Stands for the `Batch` of `_ops`, whose checks suit arrays of any layout."""

    backend: Backend
    operands: Operands


def _checked(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, mask: Tensor | None) -> Any:
    operands = _batch_norm.operands_of(x, weight, bias, eps, mask)
    return _Checked(backend_for(operands.x), operands)


def _computing_on(x: Tensor) -> Any:
    """On a CPU the kernels keep their own threads, of which torch has only one."""
    return torch._C.DisableTorchFunction() if x.is_cpu else computing_on(x)


def _none_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor[:0]


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, rest: tuple[NormCall, Sums, bool]
    ) -> Tensor:
        call, sums, counts = rest
        with _computing_on(x):
            batch = _checked(x, weight, bias, call.eps, call.mask)
            if not call.training:
                y, statistics = _batch_norm.inference(batch.operands, x, call.mean, call.variance)
            else:
                y, target = empty_like(x, batch.operands.x)
                counted = batch if counts else _checked(x[:0], weight, bias, call.eps, _none_of(call.mask))
                # Alone, the kernel measures them on its way, while x is in the cache.
                known = None if sums.alone else global_statistics(counted, sums, _WHAT)
                statistics = batch.backend.forward(batch.operands, known, target)
                if call.mean is not None and call.variance is not None:
                    running = _batch_norm.running(call.mean, call.variance, call.batches, call.momentum, x)
                    _batch_norm.track(statistics, running, _WHAT)
        ctx.save_for_backward(x, weight, call.mask)
        ctx.state = statistics, call.eps, sums, counts
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mask = ctx.saved_tensors
        statistics, eps, sums, counts = ctx.state
        needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        with torch._C.DisableTorchFunction(), _computing_on(x):
            counted = _batch_norm.dense(x)
            if not counts:
                counted, dy, mask = counted[:0], dy[:0], _none_of(mask)
            if torch.is_grad_enabled():
                comm = None if statistics.given else name_of(sums.group)
                inputs, packed = (counted, weight, None, None), to_tensor(statistics.packed)
                dx, dweight, dbias, _ = _formulas.gradients(dy, inputs, mask, False, packed, eps, comm, _WHAT)
            else:
                batch = _checked(counted, weight, None, eps, mask)
                dx, target = empty_like(counted, batch.operands.x) if needs_dx else (None, None)  # type: ignore[assignment]
                upstream = _batch_norm._like_x("dy", dy, counted)
                both = global_backward(batch, statistics, upstream, target, None, sums)
                is_wide = weight is None or weight.dtype is torch.float64
                dweight, dbias = map(to_tensor, both.astype(np.float64 if is_wide else np.float32))
            if needs_dx and not counts:
                dx = x * 0 + dx.sum()  # a second derivative must reach the same collectives as elsewhere
        return (
            dx if needs_dx else None,
            dweight if needs_dweight else None,
            dbias if needs_dbias else None,
            None,
        )


_apply_batch_norm = direct_apply(_BatchNorm)


def run_batch_norm(call: NormCall, sums: Sums, *, counts: bool = True) -> Tensor:
    """Return the normalised values, with the statistics of the examples that count in all of `sums`.

    If the sums are reproducible, the weight and the bias get their whole gradients on every rank.
    """
    return _apply_batch_norm(_batch_norm.dense(call.x), call.weight, call.bias, (call, sums, counts))
