"""torch's convolution and linear functions, on our kernels where those are quicker, and differentiable."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad

from fastdist._backend.layers import choices
from fastdist._backend.layers.schedule import Leaves
from fastdist._util.threads import get_num_threads, limited_to
from fastdist.torch._layers.kernels import Kernel, LinearKernel
from fastdist.torch._layers.lookup import convolution_for, linear_for, transposed_convolution_for

_USUAL = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
# The functions that have kernels, each with its lookup, its parameters and the number of its weight's axes.
LOOKUPS: dict[Any, tuple[Callable[..., Kernel | None], tuple[str, ...], int]] = {
    torch.nn.functional.linear: (lambda *tensors, in_grains: linear_for(*tensors), _USUAL[:3], 2),
    torch.conv1d: (convolution_for, _USUAL, 3),
    torch.conv2d: (convolution_for, _USUAL, 4),
    torch.conv_transpose1d: (transposed_convolution_for, _TRANSPOSED, 3),
    torch.conv_transpose2d: (transposed_convolution_for, _TRANSPOSED, 4),
}
# A function of a kernel, x, dy and the weight, which computes and keeps the parameters' gradients itself.
Collect: TypeAlias = Callable[[Kernel, Tensor, Tensor, Tensor], None]


def direct_apply(function: Any) -> Any:
    """Return an autograd function's `apply` without its Python, which serves only torch.func's transforms."""
    return super(torch.autograd.Function, function).apply


def is_observed() -> bool:
    """Return whether something traces, transforms or counts torch's operators, and would miss our kernels."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


class LayerCall(NamedTuple):
    """A call of one of torch's functions, with the kernel that can stand in for it."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    kernel: Kernel
    by_torch: Callable[[Tensor, Tensor], Tensor]  # of x and the weight

    @classmethod
    def find(cls, function: Any, args: Any, kwargs: dict[str, Any], *, in_grains: bool) -> "LayerCall | None":
        """Return the call with its kernel, or None if torch's own function should run.

        With `in_grains`, the size of the batch has no part in that choice.
        """
        lookup, names, axes = LOOKUPS[function]
        options = dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or not {"input", "weight"} <= options.keys() <= set(names):
            return None
        x, weight, bias = options.pop("input"), options.pop("weight"), options.pop("bias", None)
        kernel = lookup(x, weight, bias, **options, in_grains=in_grains)
        if kernel is None or weight.ndim != axes:
            return None
        examples = math.prod(x.shape[:-1]) if isinstance(kernel, LinearKernel) else x.shape[0]
        if not (in_grains or choices.is_worth_a_call(kernel.geometry, examples)):
            return None
        return cls(x, weight, bias, kernel, functools.partial(function, **options))

    def run(self, *, channels_last: bool = False, collect: Collect | None = None) -> Tensor:
        """Return the outputs, on the kernels' own number of threads.

        Pictures get torch's layout, unless their channels are to be last whatever the arguments' are.
        """
        x, kernel = self.x, self.kernel
        if isinstance(kernel, LinearKernel):
            x = kernel.rearranged(x)  # once for both passes
        return _apply(x, self.weight, self.bias, (kernel, self.by_torch, channels_last, collect))


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Any, ...]) -> Tensor:
        ctx.kernel, ctx.by_torch, channels_last, ctx.collect = rest
        # Each of the two is needed only for the other's gradient. Otherwise its layout is enough.
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        ctx.layouts = (x.shape, x.stride()), (weight.shape, weight.stride())
        ctx.threads = get_num_threads()
        if x.ndim == weight.ndim == 4:
            channels_last = channels_last or any(_is_channels_last(*layout) for layout in ctx.layouts)
        return ctx.kernel.forward(x, weight, bias, channels_last and x.ndim == 4)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # a checkpoint runs the module's code again here, under any mode
        with torch._C.DisableTorchFunction(), limited_to(ctx.threads):
            x, weight = (
                torch.empty_strided(*layout, dtype=dy.dtype, device="meta") if tensor is None else tensor
                for tensor, layout in zip(saved, ctx.layouts, strict=True)
            )
            return *_gradients(ctx, x, weight, dy), None


_apply = direct_apply(_LayerFunction)


def _gradients(ctx: Any, x: Tensor, weight: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
    kernel = ctx.kernel
    needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
    dx = dweight = dbias = None
    if ctx.collect is None and (torch.is_grad_enabled() or not _is_plain(dy)):
        dx, dweight = _differentiate_by_torch(ctx, x, weight, dy)
    else:
        if kernel.shares_a_copy(dy):
            dy = kernel.rearranged(dy)
        if ctx.collect is not None:
            ctx.collect(kernel, x, dy, weight)
        elif needs_dweight:
            dweight, dbias = _whole_gradients(kernel, x, dy, weight, needs_dbias)
        if needs_dx:  # last, so that it is still in the cache for the layer before
            dx = kernel.input_gradient(dy, weight, x)
    if needs_dbias and dbias is None:
        channel_axis = dy.ndim - 1 if isinstance(kernel, LinearKernel) else 1
        dbias = dy.sum([axis for axis in range(dy.ndim) if axis != channel_axis])
    return dx, dweight, dbias


@functools.lru_cache(maxsize=4096)
def _is_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    """Return whether torch takes this layout for channels-last, as it then makes a convolution's output."""
    return suggest_memory_format(torch.empty_strided(shape, strides, device="meta")) == torch.channels_last


def _is_plain(dy: Tensor) -> bool:
    batched = torch._C._functorch.is_legacy_batchedtensor(dy)  # as in a vectorized Jacobian
    return type(dy) is Tensor and dy.layout is torch.strided and not batched and not is_observed()


def _whole_gradients(
    kernel: Kernel, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the weight's and the bias's gradients over all the examples, in grains that suit the threads."""
    if isinstance(kernel, LinearKernel):
        x, dy = x.flatten(0, -2), dy.flatten(0, -2)
    examples = x.shape[0]
    leaves = Leaves.evenly(examples, choices.count_grains(kernel.geometry, examples))
    [(_, dweight, dbias)] = kernel.parameter_gradients(x, dy, weight, has_bias, *leaves)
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
        y = ctx.by_torch(*operands)
        wanted = [operand for operand, is_needed in zip(operands, needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(gradients) if is_needed else None for is_needed in needed]
