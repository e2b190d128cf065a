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

from fastdist._backend.compiled import layer_kernels
from fastdist._backend.layers.layouts import Array, with_adjacent_channels, with_channels_first
from fastdist._backend.layers.passes import ConvolutionPasses
from fastdist._backend.layers.schedule import Leaves, Sum

# A node of _comm/tree.py's tree, and its sums of the weight's and the bias's gradients.
Root: TypeAlias = tuple[int, Tensor, Tensor | None]
Numbers: TypeAlias = Iterable[Any]

DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


class Kernel(abc.ABC):
    """A layer, for one shape of weights and of examples, and any number of those."""

    def __init__(self, passes: ConvolutionPasses) -> None:
        self.geometry, self.passes = passes.geometry, passes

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

    def shares_a_copy(self, dy: Tensor) -> bool:
        """Return whether both gradients should read one `rearranged` dy, because that stays in a cache."""
        return isinstance(self, LinearKernel) or len(dy) <= self.passes.pictures_in_a_piece()


class ConvolutionKernel(Kernel):
    """`F.conv1d` or `F.conv2d`."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
        y = self.passes.forward(_pictures(x), _weights(weight), _bias(bias), channels_last)
        return _from_pictures(y, x.ndim)

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        dx = self.passes.input_gradient(_pictures(dy), _weights(weight), None, x.stride(1) == 1)
        return _from_pictures(dx, x.ndim)

    def parameter_gradients(
        self, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool, nodes: Numbers, edges: Numbers
    ) -> list[Root]:
        sums = self.passes.parameter_gradients(
            _pictures(x),
            _pictures(dy),
            _leaves(nodes, edges, x),
            weight.is_contiguous(),
            1 if has_bias else None,
        )
        return _roots(*sums, weight)

    def rearranged(self, tensor: Tensor) -> Tensor:
        if tensor.stride(1) == 1 or tensor.shape[1] == 1 or tensor.numel() == 0:
            return tensor
        return _from_pictures(with_adjacent_channels(_pictures(tensor)), tensor.ndim)


class TransposedConvolutionKernel(ConvolutionKernel):
    """`F.conv_transpose1d` or `F.conv_transpose2d`. The geometry is that of the convolution from y to x."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
        y = self.passes.input_gradient(_pictures(x), _weights(weight), _bias(bias), channels_last)
        return _from_pictures(y, x.ndim)

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        dx = self.passes.forward(_pictures(dy), _weights(weight), None, x.stride(1) == 1)
        return _from_pictures(dx, x.ndim)

    def parameter_gradients(
        self, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool, nodes: Numbers, edges: Numbers
    ) -> list[Root]:
        sums = self.passes.parameter_gradients(
            _pictures(dy),
            _pictures(x),
            _leaves(nodes, edges, x),
            weight.is_contiguous(),
            0 if has_bias else None,
        )
        return _roots(*sums, weight)


class LinearKernel(Kernel):
    """`F.linear`. Each row is a picture of one pixel."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool = False) -> Tensor:
        y = self.passes.forward(_rows(x), _weights(weight), _bias(bias), True)
        return torch.from_numpy(y.reshape(*x.shape[:-1], self.geometry.outputs))

    def input_gradient(self, dy: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        dx = self.passes.input_gradient(_rows(dy), _weights(weight), None, True)
        return torch.from_numpy(dx.reshape(x.shape))

    def parameter_gradients(
        self, x: Tensor, dy: Tensor, weight: Tensor, has_bias: bool, nodes: Numbers, edges: Numbers
    ) -> list[Root]:
        leaves = _leaves(nodes, edges, x).scaled(math.prod(x.shape[1:-1]))
        sums = self.passes.parameter_gradients(_rows(x), _rows(dy), leaves, False, 1 if has_bias else None)
        return _roots(*sums, weight)

    def rearranged(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == 2 and tensor.stride(1) == 1 else tensor.contiguous()


def _leaves(nodes: Numbers, edges: Numbers, x: Tensor) -> Leaves:
    leaves = Leaves(tuple(map(int, nodes)), tuple(map(int, edges)))
    bounds = [0, *leaves.edges, x.shape[0]]
    if len(leaves.edges) != len(leaves.nodes) + 1 or bounds != sorted(bounds):
        raise ValueError(f"{leaves} do not cut {x.shape[0]} examples into grains.")
    return leaves


def _array(tensor: Tensor, axes: tuple[int | None, ...]) -> Array:
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    pointer = tensor.data_ptr()
    if not tensor.is_cpu or (pointer == 0 and tensor.numel() > 0):
        raise ValueError(
            f"A layer's operand of shape {tuple(tensor.shape)} does not hold its values on the CPU. If FSDP "
            "has freed its storage, call the module that was sharded."
        )
    return layer_kernels[DTYPES[tensor.dtype]].array_at(
        pointer, tuple(tensor.shape), tensor.stride(), axes, tensor
    )


def _pictures(tensor: Tensor) -> Array:
    return _array(tensor, (0, 2, 3, 1) if tensor.ndim == 4 else (0, None, 2, 1))


def _rows(tensor: Tensor) -> Array:
    matrix = tensor if tensor.ndim == 2 else tensor.detach().flatten(0, -2)
    return _array(matrix if matrix.stride(1) == 1 else matrix.detach().contiguous(), (0, None, None, 1))


def _weights(weight: Tensor) -> Array:
    if weight.ndim == 2:
        return _array(weight, (0, None, 1))
    array = _pictures(weight)
    return array.reshape(len(array), -1, array.shape[3])


def _bias(bias: Tensor | None) -> Array | None:
    return None if bias is None else np.ascontiguousarray(_array(bias, (0,)))


def _from_pictures(pictures: Array, ndim: int) -> Tensor:
    return torch.from_numpy(pictures.transpose(0, 3, 1, 2) if ndim == 4 else pictures[:, 0].mT)


def _roots(of_weight: list[Sum], of_bias: list[Sum], weight: Tensor) -> list[Root]:
    return [
        (node, _like_weight(values, weight), torch.from_numpy(of_bias[index][1]) if of_bias else None)
        for index, (node, values) in enumerate(of_weight)
    ]


def _like_weight(gradient: Array, weight: Tensor) -> Tensor:
    """Return an (outputs, taps, inputs) gradient with the weight's shape and strides."""
    if weight.is_contiguous():
        dense = with_channels_first(gradient)
    elif weight.is_contiguous(memory_format=torch.channels_last):
        dense = np.ascontiguousarray(gradient)
    else:
        return torch.empty_like(weight, device="cpu").copy_(
            torch.from_numpy(gradient.mT).reshape(weight.shape)
        )
    strides = [stride * dense.itemsize for stride in weight.stride()]
    return torch.from_numpy(np.ndarray(weight.shape, dense.dtype, dense, 0, strides))
