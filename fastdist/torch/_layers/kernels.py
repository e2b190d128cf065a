"""A layer's three passes over tensors of any layout. They record nothing for autograd.

An example's bits depend neither on the other examples, nor on the threads, nor on the layouts.
"""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fastdist._core import aligned_empty
from fastdist.torch._layers.geometry import Geometry
from fastdist.torch._layers.layouts import Array, with_adjacent_channels, with_channels_first
from fastdist.torch._layers.methods import Method, bias_gradient
from fastdist.torch._layers.schedule import Leaves
from fastdist.torch._tensors import to_array

# A node of _comm/tree.py's tree, and its sums of the weight's and the bias's gradients.
Root: TypeAlias = tuple[int, Tensor, Tensor | None]


class Convolution:
    """`F.conv1d` or `F.conv2d`, for one shape of weights and of pictures, and any number of those."""

    def __init__(self, geometry: Geometry, method: Method, gradient_method: Method) -> None:
        self.geometry, self._method, self._gradient_method = geometry, method, gradient_method

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
        """Return the outputs: contiguous, or with their channels last in memory."""
        geometry, pictures = self.geometry, _pictures(x)
        y = aligned_empty(
            (len(pictures), *geometry.output, geometry.groups * geometry.outputs), pictures.dtype
        )
        if y.size:
            self._method.forward(pictures, _weights(weight), _bias(bias), y)
        return _from_pictures(y, x.ndim, channels_last)

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        """Return the gradient of `x`, with its channels last if those of `x` are adjacent."""
        geometry, pictures = self.geometry, _pictures(dy)
        dx = aligned_empty(
            (len(pictures), *geometry.picture, geometry.groups * geometry.inputs), pictures.dtype
        )
        if dx.size:
            self._method.input_gradient(pictures, _weights(weight), dx)
        return _from_pictures(dx, x.ndim, x.stride(1) == 1)

    def parameter_gradients(
        self,
        x: Tensor,
        dy: Tensor,
        weight: Tensor,
        has_bias: bool,
        nodes: Iterable[Any],
        edges: Iterable[Any],
    ) -> list[Root]:
        """Sum each grain's gradients, and add those in the tree as far as the grains complete its subtrees.

        `edges` cut axis 0 into consecutive grains, whose numbers in the tree are `nodes`.
        """
        leaves = _leaves(nodes, edges, x)
        return _roots(self._gradient_method, _pictures(x), _pictures(dy), weight, has_bias, leaves)

    def rearranged(self, pictures: Tensor) -> Tensor:
        """Return `pictures` as the kernels read them, so that several passes share one copy."""
        return (
            pictures if pictures.stride(1) == 1 else _from_pictures(_pictures(pictures), pictures.ndim, True)
        )


class Linear:
    """`F.linear`, for one shape of weights. Its methods are those of `Convolution`."""

    def __init__(self, geometry: Geometry, method: Method) -> None:
        self.geometry, self._method = geometry, method

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool = False) -> Tensor:
        rows = _rows(x)
        y = aligned_empty((*x.shape[:-1], self.geometry.outputs), rows.dtype)
        if y.size:
            self._method.forward(rows, _weights(weight), _bias(bias), _as_pixels(y))
        return torch.from_numpy(y)

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        rows = _rows(dy)
        dx = aligned_empty(tuple(x.shape), rows.dtype)
        if dx.size:
            self._method.input_gradient(rows, _weights(weight), _as_pixels(dx))
        return torch.from_numpy(dx)

    def parameter_gradients(
        self,
        x: Tensor,
        dy: Tensor,
        weight: Tensor,
        has_bias: bool,
        nodes: Iterable[Any],
        edges: Iterable[Any],
    ) -> list[Root]:
        leaves = _leaves(nodes, edges, x).scaled(math.prod(x.shape[1:-1]))
        return _roots(self._method, _rows(x), _rows(dy), weight, has_bias, leaves)

    def rearranged(self, rows: Tensor) -> Tensor:
        return rows.contiguous()


def _leaves(nodes: Iterable[Any], edges: Iterable[Any], x: Tensor) -> Leaves:
    leaves = Leaves(tuple(map(int, nodes)), tuple(map(int, edges)))
    bounds = [0, *leaves.edges, x.shape[0]]
    if len(leaves.edges) != len(leaves.nodes) + 1 or bounds != sorted(bounds):
        raise ValueError(f"{leaves} do not cut {x.shape[0]} examples into grains.")
    return leaves


def _roots(method: Method, x: Array, dy: Array, weight: Tensor, has_bias: bool, leaves: Leaves) -> list[Root]:
    if not leaves.nodes:
        return []
    of_bias = iter(bias_gradient(dy, leaves) if has_bias else ())
    return [
        (node, _like_weight(values, weight), torch.from_numpy(next(of_bias)[1]) if has_bias else None)
        for node, values in method.weight_gradient(x, dy, leaves)
    ]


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


def _as_pixels(array: Array) -> Array:
    return array.reshape(-1, 1, 1, array.shape[-1])


def _rows(tensor: Tensor) -> Array:
    return _as_pixels(_array(tensor if tensor.stride(-1) == 1 else tensor.detach().contiguous()))


def _weights(weight: Tensor) -> Array:
    array = _array(weight)
    return array.reshape(*array.shape[:2], -1).mT


def _bias(bias: Tensor | None) -> Array | None:
    return None if bias is None else np.ascontiguousarray(_array(bias))


def _like_weight(gradient: Array, weight: Tensor) -> Tensor:
    """Return an (outputs, taps, inputs) gradient with the weight's shape and strides."""
    if weight.is_contiguous():
        dense = with_channels_first(gradient)
    elif weight.detach().movedim(1, -1).is_contiguous():
        dense = gradient
    else:
        return torch.empty_like(weight).copy_(torch.from_numpy(gradient.mT).reshape(weight.shape))
    strides = [stride * dense.itemsize for stride in weight.stride()]
    return torch.from_numpy(np.ndarray(weight.shape, dense.dtype, dense, 0, strides))
