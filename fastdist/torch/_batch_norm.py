"""The kernels on tensors' own memory. Callers turn gradients off and enter `computing_on`."""

import warnings

import numpy as np
import torch
from torch import Tensor

from fastdist._arguments import real
from fastdist._backend import Array, backend_for
from fastdist._comm import Group
from fastdist._ops.batch_norm import global_backward
from fastdist._ops.operands import Batch
from fastdist._ops.statistics import count_of, global_statistics
from fastdist.torch._tensors import empty_like, to_array

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def dense(x: Tensor) -> Tensor:
    """`x`, or a copy in the format of torch's own output, on which a later `.view()` may rely."""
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


def per_channel(name: str, tensor: Tensor | None, x: Tensor) -> Array:
    if tensor is None:
        return None
    if not (tensor.is_cpu and x.is_cpu) and tensor.device != x.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but input is on {x.device}. Move them to one device."
        )
    array = to_array(tensor)
    if array.shape != (x.shape[1],):
        raise ValueError(
            f"{name} has shape {array.shape}, but input has {x.shape[1]} channels on axis 1 (its shape is "
            f"{tuple(x.shape)}). Set num_features to match, or permute the channels to axis 1."
        )
    return array


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    group: Group,
    layer: str,
    given: tuple[Array, Array] | None = None,
) -> tuple[Tensor, Array]:
    """`y`, and the statistics that it was normalised by: the `given` ones, or the global batch's."""
    if type(eps) is not float or not 0 <= eps < 1:
        eps = real("eps", eps)
    batch = Batch(to_array(x), 1, None, per_channel("weight", weight, x), per_channel("bias", bias, x), eps)
    if given is not None:
        statistics = batch.given_statistics(*given)
    elif group.size > 1:
        statistics = global_statistics(batch, group, f"forward in {layer}")
    else:
        statistics = None
    y, target = empty_like(x, batch.operands.x)
    return y, batch.backend.forward(batch.operands, statistics, target)


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    statistics: Array,
    eps: float,
    group: Group,
    layer: str,
    needs_dx: bool,
) -> tuple[Tensor | None, Array]:
    """`dx`, and this rank's share of the gradients of the weight and the bias, float64 (2, channels)."""
    batch = Batch(to_array(x), 1, None, per_channel("weight", weight, x), None, eps)
    upstream = to_array(dy)
    if dy.shape == x.shape and not batch.layout.holds(upstream):
        upstream = to_array(torch.empty_like(x).copy_(dy))  # torch transposes on all its threads
    upstream = batch.like_x("dy", upstream)
    dx, target = empty_like(x, batch.operands.x) if needs_dx else (None, None)
    return dx, global_backward(batch, statistics, upstream, target, None, group, f"backward in {layer}")


def track(
    statistics: Array,
    mean: Array,
    variance: Array,
    batches: Tensor | None,
    momentum: float | None,
    layer: str,
) -> None:
    """Move the running statistics as torch does, unless the global batch was empty or not finite."""
    count = count_of(statistics)
    if count == 0:
        return
    seen = None if batches is None else to_array(batches)
    if momentum is None:
        momentum = 0.0 if seen is None else 1 / (int(seen) + 1)
    elif type(momentum) is not float or not 0 <= momentum <= 1:
        momentum = real("momentum", momentum, 1)

    xp = backend_for(statistics).xp
    moved = xp.empty((2, len(mean)), np.float64)
    moved[0], moved[1] = mean, variance
    with np.errstate(all="ignore"):
        moved *= 1 - momentum
        moved += statistics[:2] * xp.array([[momentum], [momentum * count / max(count - 1, 1)]])
        moved = moved.astype(variance.dtype, copy=False)
        finite = xp.count_nonzero(xp.isfinite(moved)) == moved.size
    if not finite:
        warnings.warn(
            f"This batch would make the running statistics of {layer} not finite, so they stay as they were.",
            RuntimeWarning,
            stacklevel=1,
        )
        return
    mean[...], variance[...] = moved[0], moved[1]
    if seen is not None:
        seen[()] = seen[()] + 1
