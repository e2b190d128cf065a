"""The kernels on tensors' own memory. Callers turn gradients off and enter `computing_on`."""

import math

import numpy as np
import torch
from torch import Tensor

from fastdist._backend import (
    NOWHERE,
    Array,
    Destination,
    Destinations,
    Operands,
    Running,
    Statistics,
    backend_for,
)
from fastdist._comm import Group
from fastdist._comm.group import label
from fastdist._ops.batch_norm import global_sums
from fastdist._util.arguments import real
from fastdist.torch._tensors import empty_like, to_array

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_CONTIGUOUS = torch.contiguous_format
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def dense(x: Tensor) -> Tensor:
    """Return `x` if it is dense, or else a copy in the layout of torch's own output.

    A later `.view()` may rely on that layout.
    """
    if x.is_contiguous():
        return x
    if x.dim() in _CHANNELS_LAST and x.stride(1) == 1:
        return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
    return x.contiguous()


def check_input(x: Tensor) -> None:
    if x.dim() < 2:
        raise ValueError(
            f"input has shape {tuple(x.shape)}, but must be at least 2-D: (batch, channels, ...)."
        )
    if x.dtype not in _DTYPES:
        raise TypeError(f"input has dtype {x.dtype}. Convert it to float32, float64, float16 or bfloat16.")


def check_extras(x: Tensor, residual: Tensor | None, mask: Tensor | None) -> None:
    """Raise unless the residual and the mask, where they are given, suit `x`."""
    if residual is not None:
        _check_extra("residual", residual, _DTYPES, "floats", x.shape, "input's shape")
        _check_device("residual", residual, x)
    if mask is not None:
        shape = x.shape[:1] + x.shape[2:]
        _check_extra("mask", mask, (torch.bool,), "booleans", shape, "input's shape without axis 1")
        _check_device("mask", mask, x)


def _check_extra(
    name: str,
    tensor: Tensor,
    dtypes: tuple[torch.dtype, ...],
    kind: str,
    shape: tuple[int, ...],
    meaning: str,
) -> None:
    """Raise unless the tensor has one of `dtypes` and `shape`, which `kind` and `meaning` put in words."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor of {kind}.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}. Convert it to {kind}.")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {meaning}, {tuple(shape)}.")


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but input is on {x.device}. Move them to one device."
        )


def per_channel(name: str, tensor: Tensor, x: Tensor, parameter: bool = False) -> Array:
    """Return the array of a tensor that must have one float for each of the channels of `x`."""
    if not (tensor.is_cpu and x.is_cpu):
        _check_device(name, tensor, x)
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be floats.")
    array = to_array(tensor, parameter)
    if array.shape != (x.shape[1],):
        raise ValueError(
            f"{name} has shape {array.shape}, but input has {x.shape[1]} channels on axis 1 (its shape is "
            f"{tuple(x.shape)}). Set num_features to match, or permute the channels to axis 1."
        )
    return array


def operands_of(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mask: Tensor | None = None,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Operands:
    """Return the kernels' operands for a `dense` x.

    The checks of `_ops`, which take arrays of any layout, would cost as much as a small batch's kernels.
    """
    if type(eps) is not float or not 0 <= eps < 1:
        eps = real("eps", eps)
    array = to_array(x)
    rows, channels, inner = array.shape[0], array.shape[1], math.prod(array.shape[2:])
    return Operands(
        (rows, channels, inner) if x.is_contiguous() else (rows * inner, channels, 1),
        array,
        None if mask is None else to_array(mask.contiguous()),
        None if weight is None else per_channel("weight", weight, x, True),
        None if bias is None else per_channel("bias", bias, x, True),
        eps,
        relu,
        None if residual is None else _like_x("residual", residual, x),
    )


def _like_x(name: str, tensor: Tensor, x: Tensor) -> Array:
    """Return the tensor's values as an array with the dtype and the layout of `x`."""
    if tensor.shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have input's, {tuple(x.shape)}.")
    alike = tensor.is_contiguous(memory_format=_CONTIGUOUS if x.is_contiguous() else _CHANNELS_LAST[x.dim()])
    # Autograd has lazy tensors, as from torch.sgn.
    if not alike or tensor.dtype is not x.dtype or tensor._is_zerotensor() or tensor.is_neg():
        tensor = torch.empty_like(x).copy_(tensor)  # torch transposes on all its threads
    return to_array(tensor)


def inference(
    operands: Operands, x: Tensor, mean: Tensor | None, variance: Tensor | None
) -> tuple[Tensor, Statistics]:
    """Return `x` normalised with the running statistics, and those statistics."""
    if mean is None or variance is None:
        raise ValueError(
            "One of running_mean and running_var is None, but evaluation needs both, or neither."
        )
    given = per_channel("running_mean", mean, x), per_channel("running_var", variance, x)
    if x.is_cpu and (given[1] < 0).any():
        raise ValueError(f"running_var holds {given[1].min()}, but must not be negative.")
    y, target = empty_like(x, operands.x)
    return y, backend_for(target).inference(operands, *given, target)


def forward(
    operands: Operands, x: Tensor, group: Group, layer: str, wants_dx: bool
) -> tuple[Tensor, Statistics, bool]:
    """Return `y`, the global batch's statistics, and whether any rank wants `dx`. A collective.

    If one rank wants `dx`, all must take part in the collective of the backward pass.
    """
    y, target = empty_like(x, operands.x)
    backend = backend_for(target)
    if group.size == 1:
        return y, backend.forward(operands, None, target), wants_dx
    mine = backend.forward(operands, None, None).packed[None]
    if not wants_dx:  # said by adding the statistics of an empty batch, which change nothing
        mine = backend.xp.concatenate([mine, backend.xp.zeros_like(mine)])
    parts = group._gather(mine, label(f"forward in {layer}", mine.shape[2:], target.dtype))
    any_wants_dx = len(parts) < 2 * group.size
    return y, backend.forward(operands, backend.merge(parts, True), target), any_wants_dx


def backward(
    operands: Operands,
    x: Tensor,
    dy: Tensor,
    statistics: Statistics,
    group: Group,
    layer: str,
    needs_dx: bool,
    needs_dresidual: bool = False,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:
    """Return `dx`, `dresidual`, and this rank's share of `dweight` and `dbias`, which have `dtype`."""
    upstream = _like_x("dy", dy, x)
    backend = backend_for(operands.x)
    # The kernel writes dresidual only beside dx.
    dx, dx_array = empty_like(x, operands.x) if needs_dx or needs_dresidual else (None, None)
    dresidual, dresidual_array = empty_like(x, operands.x) if needs_dresidual else (None, None)
    destinations = NOWHERE
    if not x.is_cpu:  # where converting the sums afterwards would take more launches
        dweight, dbias, destinations = room_for_parameters(x, dtype)
    if needs_dx and group.size > 1:
        share = backend.backward(operands, statistics, upstream, None, None, None, destinations)
        sums = global_sums(share, upstream.dtype, group, f"backward in {layer}")
        backend.backward(operands, statistics, upstream, sums, dx_array, dresidual_array)
    else:
        share = backend.backward(
            operands, statistics, upstream, None, dx_array, dresidual_array, destinations
        )
    if x.is_cpu:
        share = share.astype(np.float32) if dtype is torch.float32 else share
        dweight, dbias = torch.from_numpy(share[0]), torch.from_numpy(share[1])
    return dx if needs_dx else None, dresidual, dweight, dbias


def room_for_parameters(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Destinations]:
    """Return a new `dweight` and `dbias`, and their destinations for a backward pass over x."""
    channels = x.shape[1]
    if not x.is_cpu and x.numel() == 0:  # no kernel will run
        return x.new_zeros(channels, dtype=dtype), x.new_zeros(channels, dtype=dtype), NOWHERE
    dweight, dbias = x.new_empty(channels, dtype=dtype), x.new_empty(channels, dtype=dtype)
    return dweight, dbias, (Destination(to_array(dweight)), Destination(to_array(dbias)))


def running(
    mean: Tensor, variance: Tensor, batches: Tensor | None, momentum: float | None, x: Tensor
) -> Running:
    """Return the running statistics as arrays, with torch's rule for moving them."""
    if momentum is None:
        momentum = 0.0 if batches is None else None
    elif type(momentum) is not float or not 0 <= momentum <= 1:
        momentum = real("momentum", momentum, 1)
    if batches is not None and not x.is_cpu:
        _check_device("num_batches_tracked", batches, x)
        if batches.dtype is not torch.int64 or batches.numel() != 1:
            raise TypeError(
                f"num_batches_tracked is {batches.dtype} {tuple(batches.shape)}, but must be one int64. "
                "Convert a model with .to(dtype), which leaves it alone, in place of .type(dtype)."
            )
    means = per_channel("running_mean", mean, x)
    variances = per_channel("running_var", variance, x)
    return Running(means, variances, momentum, True, None if batches is None else to_array(batches))


def track(statistics: Statistics, buffers: Running, layer: str) -> None:
    """Move the running statistics towards those of a batch."""
    if torch._C._current_graph_task_id() != -1:
        return  # inside backward, where activation checkpointing repeats a batch that has been counted
    warning = f"A batch would make the running statistics of {layer} not finite, so they stay as they were."
    backend_for(statistics.packed).track(statistics, buffers, warning)
