"""torch's convolution and linear functions, on our kernels where those are quicker, and differentiable."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad

from fastdist._backend.layers import choices
from fastdist._comm.tree import leaf
from fastdist.torch._layers.kernels import Kernel, Linear
from fastdist.torch._layers.lookup import convolution_for, linear_for, transposed_convolution_for
from fastdist.torch._tensors import computing_on

# The functions that have kernels, each with its lookup and the number of its weight's axes.
LOOKUPS: dict[Any, tuple[Callable[..., Kernel | None], int]] = {
    torch.nn.functional.linear: (linear_for, 2),
    torch.conv1d: (functools.partial(convolution_for, in_grains=False), 3),
    torch.conv2d: (functools.partial(convolution_for, in_grains=False), 4),
    torch.conv_transpose1d: (functools.partial(transposed_convolution_for, in_grains=False), 3),
    torch.conv_transpose2d: (functools.partial(transposed_convolution_for, in_grains=False), 4),
}


def is_observed() -> bool:
    """Whether something traces, transforms or counts torch's operators. It could not follow our kernels."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def call(function: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any) -> Tensor:
    """Return `function(x, weight, bias, *settings)`, for one of the functions in `LOOKUPS`."""
    lookup, axes = LOOKUPS[function]
    kernel = lookup(x, weight, bias, *settings)
    if kernel is None or weight.ndim != axes:
        return function(x, weight, bias, *settings)
    examples = math.prod(x.shape[:-1]) if isinstance(kernel, Linear) else x.shape[0]
    if not choices.is_worth_a_call(kernel.geometry, examples):
        return function(x, weight, bias, *settings)
    if isinstance(kernel, Linear):
        x = kernel.rearranged(x)  # once for both passes
    return _Layer.apply(x, weight, bias, _Call(kernel, function, settings))  # type: ignore[no-untyped-call]


@dataclass(frozen=True, slots=True)
class _Call:
    kernel: Kernel
    function: Callable[..., Tensor]
    settings: tuple[Any, ...]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        # Each of the two is needed only for the other's gradient. Otherwise its layout is enough.
        of_x, of_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        ctx.call, ctx.layouts = call, ((x.shape, x.stride()), (weight.shape, weight.stride()))
        channels_last = x.ndim == weight.ndim == 4 and any(_is_channels_last(*each) for each in ctx.layouts)
        with computing_on(x):
            return call.kernel.forward(x, weight, bias, channels_last)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = (
            torch.empty_strided(*layout, dtype=dy.dtype, device="meta") if saved is None else saved
            for saved, layout in zip(ctx.saved_tensors, ctx.layouts, strict=True)
        )
        kernel, (of_x, of_weight, of_bias, _) = ctx.call.kernel, ctx.needs_input_grad
        dx = dweight = dbias = None
        if torch.is_grad_enabled() or not _is_plain(dy):
            dx, dweight = _differentiate_by_torch(ctx, x, weight, dy)
        else:
            with computing_on(dy):
                if isinstance(kernel, Linear) or dy.shape[0] <= kernel.passes.pictures_in_a_piece():
                    dy = kernel.rearranged(dy)  # once for both passes, since the copy stays in a cache
                if of_weight:
                    dweight, dbias = whole_gradients(kernel, x, dy, weight, of_bias)
                if of_x:  # last, so that it is still in the cache for the layer before
                    dx = kernel.input_gradient(dy, weight, x)
        if of_bias and dbias is None:
            channel_axis = dy.ndim - 1 if isinstance(kernel, Linear) else 1
            dbias = dy.sum([axis for axis in range(dy.ndim) if axis != channel_axis])
        return dx, dweight, dbias, None


@functools.lru_cache(maxsize=4096)
def _is_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    """torch gives a convolution's output this layout if it takes the input or the weight to have it."""
    return suggest_memory_format(torch.empty_strided(shape, strides, device="meta")) == torch.channels_last


def _is_plain(dy: Tensor) -> bool:
    batched = torch._C._functorch.is_legacy_batchedtensor(dy)  # as in a vectorized Jacobian
    return type(dy) is Tensor and dy.layout is torch.strided and not batched and not is_observed()


def whole_gradients(
    kernel: Kernel, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the weight's and the bias's gradients over all the examples, in grains that suit the threads."""
    if isinstance(kernel, Linear):
        x, dy = x.flatten(0, -2), dy.flatten(0, -2)
    examples = x.shape[0]
    grains = choices.count_grains(kernel.geometry, examples)
    edges = [examples * grain // grains for grain in range(grains + 1)]
    [(_, dweight, dbias)] = kernel.parameter_gradients(
        x, dy, weight, has_bias, map(leaf, range(grains)), edges
    )
    return dweight, dbias


def _differentiate_by_torch(ctx: Any, x: Tensor, weight: Tensor, dy: Tensor) -> list[Tensor | None]:
    """Return the gradients of `x` and `weight` by torch's operator, which has derivatives of every order."""
    create_graph, needed = torch.is_grad_enabled(), ctx.needs_input_grad[:2]
    if not any(needed):
        return [None, None]
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Aliases, since x may itself depend on the weight. What was not saved has no effect on the result.
        operands = [
            torch.zeros_like(operand, device="cpu").requires_grad_()
            if operand.is_meta
            else operand.view_as(operand)
            for operand in (x, weight)
        ]
        y = ctx.call.function(*operands, None, *ctx.call.settings)
        wanted = [operand for operand, is_needed in zip(operands, needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(gradients) if is_needed else None for is_needed in needed]
