"""Finding the kernel for a call of torch's convolution or linear function.

Whatever is unusual gets no kernel, bad arguments included, so that torch gives its own result or error.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastdist._backend.layers import choices
from fastdist._backend.layers.geometry import Geometry, Pair, forward_taps
from fastdist._backend.layers.methods import build_method
from fastdist._backend.layers.passes import ConvolutionPasses
from fastdist.torch._layers.kernels import (
    DTYPES,
    ConvolutionKernel,
    Kernel,
    LinearKernel,
    TransposedConvolutionKernel,
)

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
) -> Kernel | None:
    """Return the kernel for a batch's `F.conv1d` or `F.conv2d`, or None if torch's operator should run.

    `in_grains` says that the batch is cut into grains of a few examples, as under `fit`.
    """
    if not _are_pictures(x, weight, bias, groups) or not _has_length(bias, weight.shape[0]):
        return None
    axes = x.ndim - 2
    stride, dilation = _pair(stride, axes, 1), _pair(dilation, axes, 1)
    if not isinstance(padding, str):
        padding = _pair(padding, axes, 0)
    if stride is None or padding is None or dilation is None:
        return None
    return _kernel(ConvolutionKernel, x.shape[1:], weight.shape, stride, padding, dilation, groups, in_grains)


def transposed_convolution_for(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    in_grains: bool = True,
) -> Kernel | None:
    """Do as `convolution_for`, for `F.conv_transpose1d` or `F.conv_transpose2d`."""
    if not _are_pictures(x, weight, bias, groups) or not _has_length(bias, groups * weight.shape[1]):
        return None
    axes = x.ndim - 2
    stride, dilation = _pair(stride, axes, 1), _pair(dilation, axes, 1)
    padding, extra = _pair(padding, axes, 0), _pair(output_padding, axes, 0)
    if stride is None or padding is None or dilation is None or extra is None:
        return None
    if x.shape[1] != weight.shape[0] or extra[0] >= stride[0] or extra[1] >= stride[1]:
        return None
    output_shape = [groups * weight.shape[1]]
    for axis in range(-axes, 0):
        reach = (x.shape[axis] - 1) * stride[axis] + (weight.shape[axis] - 1) * dilation[axis]
        output_shape.append(reach + 1 + extra[axis] - 2 * padding[axis])
    return _kernel(
        TransposedConvolutionKernel,
        tuple(output_shape),
        weight.shape,
        stride,
        padding,
        dilation,
        groups,
        in_grains,
    )


def linear_for(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Kernel | None:
    """Return the kernel for a batch's `F.linear`, or None if torch's operator should run."""
    if not _can_compute(x, weight, bias) or x.ndim < 2 or weight.ndim != 2:
        return None
    if x.shape[-1] != weight.shape[1] or not _has_length(bias, weight.shape[0]):
        return None
    return _linear(weight.shape)


def _can_compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.dtype is not x.dtype:
            return False
        if tensor.layout is not torch.strided or tensor.is_nested:
            return False
    return x.dtype in DTYPES and weight.numel() > 0 and not torch.is_autocast_enabled("cpu")


def _are_pictures(x: Tensor, weight: Tensor, bias: Tensor | None, groups: Any) -> bool:
    if not _can_compute(x, weight, bias) or type(groups) is not int or groups < 1:
        return False
    return x.ndim == weight.ndim and x.ndim in (3, 4) and 0 not in x.shape[1:]


def _has_length(bias: Tensor | None, length: int) -> bool:
    return bias is None or bias.shape == (length,)


def _pair(value: Any, axes: int, least: int) -> Pair | None:
    """Return an argument's values down and across. `least` is also what a single line has downwards."""
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) != axes and len(values) != 1:
        return None
    down, across = values[0], values[-1]
    if type(down) is not int or type(across) is not int or down < least or across < least:
        return None
    return least if axes == 1 else down, across


@functools.lru_cache(maxsize=4096)
def _linear(weight_shape: torch.Size) -> LinearKernel:
    geometry = Geometry(inputs=weight_shape[1], outputs=weight_shape[0])
    method = build_method("direct", geometry)
    return LinearKernel(ConvolutionPasses(geometry, method, method))


@functools.lru_cache(maxsize=4096)
def _kernel(
    kind: type[ConvolutionKernel],
    example_shape: tuple[int, ...],
    weight_shape: torch.Size,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    in_grains: bool,
) -> Kernel | None:
    channels, *picture = example_shape
    filters, inputs, *size = weight_shape
    if len(picture) == 1:
        picture, size = [1, *picture], [1, *size]
    if channels != inputs * groups or filters % groups or min(picture) < 1:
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

    method = choices.choose_method(geometry)
    if method == "torch":
        return None
    gradient_method = choices.choose_gradient_method(geometry, in_grains)
    return kind(
        ConvolutionPasses(geometry, build_method(method, geometry), build_method(gradient_method, geometry))
    )
