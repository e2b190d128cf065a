"""A layer's three passes over tensors of any layout. They record nothing for autograd.

An example's bits depend neither on the other examples, nor on the threads, nor on the layouts.
"""

import abc
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fastdist._core import aligned_empty
from fastdist.torch._layers.geometry import Geometry
from fastdist.torch._layers.layouts import Array, in_c_order, with_adjacent_channels, with_channels_first
from fastdist.torch._layers.methods import Method, bias_gradient
from fastdist.torch._layers.schedule import Leaves
from fastdist.torch._tensors import to_array

# A node of _comm/tree.py's tree, and its sums of the weight's and the bias's gradients.
Root: TypeAlias = tuple[int, Tensor, Tensor | None]
Numbers: TypeAlias = Iterable[Any]


class Kernel(abc.ABC):
    """A layer, for one shape of weights and of examples, and any number of those."""

    def __init__(self, geometry: Geometry, method: Method, gradient_method: Method) -> None:
        self.geometry, self._method, self._gradient_method = geometry, method, gradient_method
        self._of_input = (*geometry.picture, geometry.groups * geometry.inputs)
        self._of_output = (*geometry.output, geometry.groups * geometry.outputs)

    @abc.abstractmethod
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
        """Return the outputs: contiguous, or for a convolution, with their channels last in memory."""

    @abc.abstractmethod
    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        """Return the gradient of `x`, with adjacent channels if `x` has them. Its values are not read."""

    @abc.abstractmethod
    def parameter_gradients(
        self, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool, nodes: Numbers, edges: Numbers
    ) -> list[Root]:
        """Sum each grain's gradients, and add those in the tree as far as the grains complete its subtrees.

        `edges` cut axis 0 into consecutive grains, whose numbers in the tree are `nodes`.
        """

    @abc.abstractmethod
    def rearranged(self, tensor: Tensor) -> Tensor:
        """Return `x` or `dy` as the kernels read it, so that several passes can share one copy."""

    def _convolve(self, x: Array, weight: Tensor, bias: Tensor | None) -> Array:
        _check_shape(x.shape[1:], self._of_input)
        y = aligned_empty((len(x), *self._of_output), x.dtype)
        if len(x):
            self._method.forward(x, self._weights(weight, x), _bias(bias, y), y)
        return y

    def _convolve_backwards(self, dy: Array, weight: Tensor, bias: Tensor | None) -> Array:
        _check_shape(dy.shape[1:], self._of_output)
        dx = aligned_empty((len(dy), *self._of_input), dy.dtype)
        if len(dy):
            self._method.input_gradient(dy, self._weights(weight, dy), _bias(bias, dx), dx)
        return dx

    def _roots(
        self, x: Array, dy: Array, weight: Tensor, for_bias: Array | None, leaves: Leaves
    ) -> list[Root]:
        _check_shape(x.shape, (len(dy), *self._of_input))
        _check_shape(dy.shape[1:], self._of_output)
        _check_dtype(x, dy)
        if not leaves.nodes:
            return []
        of_weight = self._gradient_method.weight_gradient(x, dy, leaves, weight.is_contiguous())
        of_bias = [] if for_bias is None else [values for _, values in bias_gradient(for_bias, leaves)]
        return [
            (node, _like_weight(values, weight), torch.from_numpy(of_bias[index]) if of_bias else None)
            for index, (node, values) in enumerate(of_weight)
        ]

    def _weights(self, weight: Tensor, like: Array) -> Array:
        array = _array(weight)
        _check_dtype(array, like)
        return array.reshape(self._of_output[-1], self.geometry.inputs, self.geometry.taps).mT


class Convolution(Kernel):
    """`F.conv1d` or `F.conv2d`."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
        return _from_pictures(self._convolve(_pictures(x), weight, bias), x.ndim, channels_last)

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        return _from_pictures(self._convolve_backwards(_pictures(dy), weight, None), x.ndim, x.stride(1) == 1)

    def parameter_gradients(
        self, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool, nodes: Numbers, edges: Numbers
    ) -> list[Root]:
        gradients = _pictures(dy)
        return self._roots(
            _pictures(x), gradients, weight, gradients if has_bias else None, _leaves(nodes, edges, x)
        )

    def rearranged(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.stride(1) == 1 else _from_pictures(_pictures(tensor), tensor.ndim, True)


class TransposedConvolution(Convolution):
    """`F.conv_transpose1d` or `F.conv_transpose2d`. The geometry is that of the convolution from y to x."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
        return _from_pictures(self._convolve_backwards(_pictures(x), weight, bias), x.ndim, channels_last)

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        return _from_pictures(self._convolve(_pictures(dy), weight, None), x.ndim, x.stride(1) == 1)

    def parameter_gradients(
        self, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool, nodes: Numbers, edges: Numbers
    ) -> list[Root]:
        gradients = _pictures(dy)
        return self._roots(
            gradients, _pictures(x), weight, gradients if has_bias else None, _leaves(nodes, edges, x)
        )


class Linear(Kernel):
    """`F.linear`. Each row is a picture of one pixel."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool = False) -> Tensor:
        y = self._convolve(_rows(x), weight, bias)
        return torch.from_numpy(y.reshape(*x.shape[:-1], self.geometry.outputs))

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        return torch.from_numpy(self._convolve_backwards(_rows(dy), weight, None).reshape(x.shape))

    def parameter_gradients(
        self, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool, nodes: Numbers, edges: Numbers
    ) -> list[Root]:
        gradients, leaves = _rows(dy), _leaves(nodes, edges, x).scaled(math.prod(x.shape[1:-1]))
        return self._roots(_rows(x), gradients, weight, gradients if has_bias else None, leaves)

    def rearranged(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == 2 and tensor.stride(1) == 1 else tensor.contiguous()


def _check_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(
            f"The kernel was chosen for shape {expected}, with the channels last, but got {shape}."
        )


def _check_dtype(array: Array, like: Array) -> None:
    if array.dtype != like.dtype:
        raise TypeError(f"A layer's operands must have one dtype, but have {array.dtype} and {like.dtype}.")


def _leaves(nodes: Numbers, edges: Numbers, x: Tensor) -> Leaves:
    leaves = Leaves(tuple(map(int, nodes)), tuple(map(int, edges)))
    bounds = [0, *leaves.edges, x.shape[0]]
    if len(leaves.edges) != len(leaves.nodes) + 1 or bounds != sorted(bounds):
        raise ValueError(f"{leaves} do not cut {x.shape[0]} examples into grains.")
    return leaves


def _array(tensor: Tensor) -> Array:
    return to_array(tensor.detach().resolve_neg(), resizable=True)


def _pictures(tensor: Tensor) -> Array:
    array = _array(tensor)
    if array.ndim == 3:
        array = array[:, :, None]
    array = array.transpose(0, 2, 3, 1)
    return with_adjacent_channels(array) if array.size else array


def _from_pictures(pictures: Array, ndim: int, channels_last: bool) -> Tensor:
    if ndim == 3:
        pictures = pictures[:, 0]
    if channels_last or not pictures.size:
        return torch.from_numpy(pictures.transpose(0, ndim - 1, *range(1, ndim - 1)))
    return torch.from_numpy(with_channels_first(pictures))


def _rows(tensor: Tensor) -> Array:
    array = _array(tensor if tensor.stride(-1) == 1 else tensor.detach().contiguous())
    return array.reshape(-1, 1, 1, array.shape[-1])


def _bias(bias: Tensor | None, outputs: Array) -> Array | None:
    if bias is None:
        return None
    array = _array(bias)
    _check_shape(array.shape, outputs.shape[-1:])
    _check_dtype(array, outputs)
    return np.ascontiguousarray(array)


def _like_weight(gradient: Array, weight: Tensor) -> Tensor:
    """Return an (outputs, taps, inputs) gradient with the weight's shape and strides."""
    if weight.is_contiguous():
        dense = with_channels_first(gradient)
    elif weight.detach().movedim(1, -1).is_contiguous():
        dense = in_c_order(gradient)
    else:
        return torch.empty_like(weight, device="cpu").copy_(
            torch.from_numpy(gradient.mT).reshape(weight.shape)
        )
    strides = [stride * dense.itemsize for stride in weight.stride()]
    return torch.from_numpy(np.ndarray(weight.shape, dense.dtype, dense, 0, strides))
