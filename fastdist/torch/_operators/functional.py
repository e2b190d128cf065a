"""Batch norm under autograd: straight to the kernels when running eagerly, else through the operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdist._comm import ALONE, Group
from fastdist.torch._comm.groups import group_named, sending
from fastdist.torch._operators import formulas, kernels, library
from fastdist.torch._operators.kernels import check_extras, check_input, dense, operands_of
from fastdist.torch._tensors import computing_on, to_tensor


class BatchNormOptions(NamedTuple):
    """The arguments of a batch norm that have no gradient.

    `mean` and `variance` are the running statistics. They are updated if `training`, and otherwise used.
    """

    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    comm: str
    layer: str
    relu: bool
    mask: Tensor | None = None


def is_traced(x: Tensor) -> bool:
    """Return whether something records or replaces torch's operations, and so would miss our kernels."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, options: BatchNormOptions
) -> Tensor:
    """Return `x` normalised, with the residual and the ReLU applied. In training it is a collective."""
    if not isinstance(x, Tensor):
        fix = " Trace a module that holds the layer." if isinstance(x, torch.fx.Proxy) else ""
        raise TypeError(f"input is a {type(x).__name__}, but must be a tensor.{fix}")
    if not torch.compiler.is_compiling() and torch._C._is_torch_function_mode_enabled():
        # A mode, such as that of `fit`, sees this as one function. Any other just calls it again.
        return torch.overrides.handle_torch_function(batch_norm, (x,), x, weight, bias, residual, options)
    if residual is not None or options.mask is not None:
        check_extras(x, residual, options.mask)
    if is_traced(x) or not (options.training or x.is_cpu):
        return _by_operators(x, weight, bias, residual, options)
    if torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0 and _has_tangent(x, weight, bias, residual)
    ):
        if not options.training:
            return _by_operators(x, weight, bias, residual, options)
        raise NotImplementedError(
            "SyncBatchNorm cannot use batch statistics under torch.func's transforms or forward-mode "
            "differentiation. Call model.eval() first, or use torch.autograd.grad."
        )
    x = torch._C._functorch.unwrap_if_dead(x)  # one that has outlived its transform
    check_input(x)
    group = sending(group_named(options.comm), x) if options.training else ALONE
    recording = torch.is_grad_enabled()
    wants_dx = recording and x.requires_grad
    if recording and not wants_dx and group.size > 1:
        x = x.detach().requires_grad_()  # another rank's dx may depend on this one's backward pass
    return _apply(dense(x), weight, bias, residual, (options, group, wants_dx))


def _has_tangent(*tensors: Tensor | None) -> bool:
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)  # type: ignore[no-untyped-call]


def _by_operators(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, options: BatchNormOptions
) -> Tensor:
    """Do as `batch_norm`, through operators that a compiler, an exporter or a transform can see."""
    mean, variance, batches, training, momentum, eps, comm, layer, relu, mask = options
    if training:
        wants_dx = x.requires_grad and torch.is_grad_enabled()
        y, statistics = library.forward(x, weight, bias, eps, comm, layer, mask, wants_dx)
        if mean is not None and variance is not None:
            library.track(statistics.detach(), mean, variance, batches, momentum, layer)
    else:  # nothing is communicated, and compilers and exporters know how to fold torch's own operator
        y = torch.nn.functional.batch_norm(formulas.masked(x, mask), mean, variance, weight, bias, eps=eps)
    return formulas.finish(y, residual, relu, mask)


class _EagerBatchNorm(torch.autograd.Function):
    """Calls the kernels directly, since an operator's dispatch would outlast them on a small batch."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        rest: tuple[BatchNormOptions, Group, bool],
    ) -> Tensor:
        options, group, wants_dx = rest
        mean, variance, batches, training, momentum, eps, comm, layer, relu, mask = options
        needs_dx = wants_dx  # on this rank, or in training on any
        with computing_on(x):
            operands = operands_of(x, weight, bias, eps, mask, relu, residual)
            if not training:
                y, statistics = kernels.inference(operands, x, mean, variance)
            elif mean is None or variance is None:
                y, statistics, needs_dx = kernels.forward(operands, x, group, layer, wants_dx)
            else:
                buffers = kernels.running(mean, variance, batches, momentum, x)
                y, statistics, needs_dx = kernels.forward(operands, x, group, layer, wants_dx)
                kernels.track(statistics, buffers, layer)
        if not needs_dx and not any(ctx.needs_input_grad[1:]):
            ctx.mark_non_differentiable(y)
        # No array of x is kept: autograd must be free to release, offload or recompute it. The bias and
        # the residual only tell where the ReLU let the gradient through.
        ctx.save_for_backward(x, weight, bias if relu else None, residual if relu else None, mask)
        backward_comm = comm if training and needs_dx else None
        ctx.state = statistics, eps, relu, group, backward_comm, layer, needs_dx
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, residual, mask = ctx.saved_tensors
        statistics, eps, relu, group, comm, layer, needs_dx = ctx.state
        _, needs_dweight, needs_dbias, needs_dresidual, _ = ctx.needs_input_grad
        dx: Tensor | None
        dresidual: Tensor | None
        with computing_on(x):
            if torch.is_grad_enabled() or is_traced(dy):
                dx, dweight, dbias, dresidual = formulas.gradients(
                    dy,
                    (x, weight, bias, residual),
                    mask,
                    relu,
                    to_tensor(statistics.packed),
                    eps,
                    comm,
                    layer,
                )
            else:
                # Autograd converts a gradient to its tensor's dtype, if that is another.
                dtype = torch.float64 if weight is None or weight.dtype is torch.float64 else torch.float32
                x = dense(x)
                # Without a ReLU or a mask, the residual's gradient is dy itself.
                gated = needs_dresidual and (relu or mask is not None)
                operands = operands_of(x, weight, bias, eps, mask, relu, residual)
                dx, dresidual, dweight, dbias = kernels.backward(
                    operands, x, dy, statistics, group, layer, needs_dx, gated, dtype
                )
                dresidual = dresidual if gated else dy
        return (
            dx if needs_dx else None,
            dweight if needs_dweight else None,
            dbias if needs_dbias else None,
            dresidual if needs_dresidual else None,
            None,
        )


# Function.apply's own Python serves only torch.func's transforms, which never get this far.
_apply: Any = super(torch.autograd.Function, _EagerBatchNorm).apply
