"""Finding the kernel for a call of torch's convolution or linear function.

Whatever is unusual gets no kernel, bad arguments included, so that torch gives its own result or error.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastdist.torch._layers import choices
from fastdist.torch._layers.geometry import Geometry, Pair, forward_taps
from fastdist.torch._layers.kernels import Convolution, Linear
from fastdist.torch._layers.methods import build_method

_DTYPES = (torch.float32, torch.float64)
_PLAIN_TYPES = (Tensor, nn.Parameter)


def convolution_for(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    in_grains: bool = True,
) -> Convolution | None:
    """Return the kernel for a batch's `F.conv1d` or `F.conv2d`, or None if torch's operator should run.

    `in_grains` says that the batch is cut into grains of a few examples, as under `fit`.
    """
    if not _can_compute(x, weight, bias) or x.ndim != weight.ndim or x.ndim not in (3, 4):
        return None
    axes = x.ndim - 2
    stride, dilation = _pair(stride, axes, 1), _pair(dilation, axes, 1)
    if not isinstance(padding, str):
        padding = _pair(padding, axes, 0)
    if stride is None or padding is None or dilation is None or type(groups) is not int:
        return None
    return _convolution(x.shape[1:], weight.shape, stride, padding, dilation, groups, in_grains)


def linear_for(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Linear | None:
    """Return the kernel for a batch's `F.linear`, or None if torch's operator should run."""
    if not _can_compute(x, weight, bias) or x.ndim < 2 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        return None
    return _linear(weight.shape)


def forget_choices() -> None:
    _convolution.cache_clear()
    _linear.cache_clear()


def _can_compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.dtype is not x.dtype:
            return False
        if tensor.layout is not torch.strided or tensor.is_nested:
            return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    return x.dtype in _DTYPES and weight.numel() > 0 and not torch.is_autocast_enabled("cpu")


def _pair(value: Any, axes: int, least: int) -> Pair | None:
    """Return an argument's values down and across. `least` is also what a single line has downwards."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, axes) or not all(type(item) is int and item >= least for item in values):
        return None
    return least if axes == 1 else values[0], values[-1]


@functools.lru_cache(maxsize=4096)
def _linear(weight_shape: torch.Size) -> Linear:
    geometry = Geometry(inputs=weight_shape[1], outputs=weight_shape[0])
    return Linear(geometry, build_method("direct", geometry))


@functools.lru_cache(maxsize=4096)
def _convolution(
    example_shape: torch.Size,
    weight_shape: torch.Size,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    in_grains: bool,
) -> Convolution | None:
    channels, *picture = example_shape
    filters, inputs, *size = weight_shape
    if len(picture) == 1:
        picture, size = [1, *picture], [1, *size]
    if channels != inputs * groups or filters % groups or min(picture) == 0:
        return None

    reach = [(size[axis] - 1) * dilation[axis] for axis in range(2)]
    if padding == "same" and stride == (1, 1):
        both_sides = reach
    elif padding == "valid":
        both_sides = [0, 0]
    elif isinstance(padding, tuple):
        both_sides = [2 * padding[0], 2 * padding[1]]
    else:
        return None
    output = [(picture[axis] + both_sides[axis] - reach[axis] - 1) // stride[axis] + 1 for axis in range(2)]
    geometry = Geometry(
        inputs=inputs,
        outputs=filters // groups,
        groups=groups,
        picture=(picture[0], picture[1]),
        output=(output[0], output[1]),
        size=(size[0], size[1]),
        stride=stride,
        padding=(both_sides[0] // 2, both_sides[1] // 2),
        dilation=dilation,
    )
    if min(output) < 1 or len(forward_taps(geometry)) == 0:
        return None

    method = choices.choose_method(geometry, in_grains)
    if method == "torch":
        return None
    gradient_method = choices.choose_gradient_method(geometry, in_grains)
    return Convolution(geometry, build_method(method, geometry), build_method(gradient_method, geometry))
