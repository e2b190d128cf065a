"""The kernels on tensors' own memory. Callers turn gradients off and enter `computing_on`."""

import torch
from torch import Tensor

from fastdist._arguments import real
from fastdist._backend import NOWHERE, Array, Destinations, Running, Statistics, backend_for
from fastdist._comm import Group
from fastdist._ops.batch_norm import global_backward, normalize
from fastdist._ops.operands import Batch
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


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if not (tensor.is_cpu and x.is_cpu) and tensor.device != x.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but input is on {x.device}. Move them to one device."
        )


def per_channel(name: str, tensor: Tensor | None, x: Tensor) -> Array:
    if tensor is None:
        return None
    _check_device(name, tensor, x)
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
) -> tuple[Tensor, Statistics]:
    """`y`, and the statistics that it was normalised by: the `given` ones, or the global batch's."""
    if type(eps) is not float or not 0 <= eps < 1:
        eps = real("eps", eps)
    batch = Batch(to_array(x), 1, None, per_channel("weight", weight, x), per_channel("bias", bias, x), eps)
    y, target = empty_like(x, batch.operands.x)
    return y, normalize(batch, target, group, f"forward in {layer}", given)


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    statistics: Statistics,
    eps: float,
    group: Group,
    layer: str,
    needs_dx: bool,
    destinations: Destinations = NOWHERE,
) -> tuple[Tensor | None, Array]:
    """`dx`, and this rank's share of the gradients of the weight and the bias, float64 (2, channels)."""
    batch = Batch(to_array(x), 1, None, per_channel("weight", weight, x), None, eps)
    if dy._is_zerotensor() or dy.is_neg():  # autograd's lazy tensors, as from torch.sgn
        dy = torch.empty_like(x).copy_(dy)
    upstream = to_array(dy)
    if dy.shape == x.shape and not batch.layout.holds(upstream):
        upstream = to_array(torch.empty_like(x).copy_(dy))  # torch transposes on all its threads
    upstream = batch.like_x("dy", upstream)
    dx, target = empty_like(x, batch.operands.x) if needs_dx else (None, None)
    what = f"backward in {layer}"
    return dx, global_backward(batch, statistics, upstream, target, None, group, destinations, what)


def running(
    mean: Tensor, variance: Tensor, batches: Tensor | None, momentum: float | None, x: Tensor
) -> Running:
    """The buffers, to be moved as torch moves them."""
    if momentum is None:
        momentum = 0.0 if batches is None else None
    elif type(momentum) is not float or not 0 <= momentum <= 1:
        momentum = real("momentum", momentum, 1)
    if mean.dtype not in _DTYPES or variance.dtype not in _DTYPES:
        raise TypeError(
            f"running_mean and running_var are {mean.dtype} and {variance.dtype}, but must be floats."
        )
    if batches is not None and not x.is_cpu:
        _check_device("num_batches_tracked", batches, x)
        if batches.dtype is not torch.int64 or batches.numel() != 1:
            raise TypeError(
                f"num_batches_tracked is {batches.dtype} {tuple(batches.shape)}, but must be one int64. "
                "Convert a model with .to(dtype), which leaves it alone, in place of .type(dtype)."
            )
    arrays = per_channel("running_mean", mean, x), per_channel("running_var", variance, x)
    return Running(*arrays, momentum, True, None if batches is None else to_array(batches))


def track(statistics: Statistics, buffers: Running, layer: str) -> None:
    warning = f"A batch would make the running statistics of {layer} not finite, so they stay as they were."
    backend_for(statistics.packed).track(statistics, buffers, warning)
