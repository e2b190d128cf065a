"""The ways to compute a convolution and its gradients, over arrays.

Pictures are (count, height, width, channels), with adjacent channels. Weights are (outputs, taps, inputs), as
a view of however they lie. A weight's gradient has that shape too.
"""

import math
from typing import Protocol

import numpy as np

from fastdist._backend.cpu import layer_kernels
from fastdist._backend.layers import choices
from fastdist._backend.layers.geometry import Geometry, Pair, Taps, backward_phases, forward_taps
from fastdist._backend.layers.layouts import Array, is_adjacent, with_adjacent_channels
from fastdist._backend.layers.schedule import Leaves, Schedule, Sum, join_siblings, schedule_for
from fastdist._core import aligned_empty
from fastdist._threads import get_num_threads

_PIXELS_IN_A_SECTION = 1024  # with fewer, adding the sections' sums would cost more than they save


class Method(Protocol):
    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None: ...

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, dx: Array) -> None:
        """`bias` is for a transposed convolution, whose outputs these are."""

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        """Return the roots of the grains' subtrees. The edges count pictures.

        `taps_last` says that the caller will want that order in memory, which a method may give at once.
        """


class Direct:
    """A matrix product over the pixels where they lie, for any window."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry, self._blocking = geometry, choices.direct_blocking(geometry)
        self._taps, self._phases = forward_taps(geometry), backward_phases(geometry)

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        self._convolve(x, _packable(weights), bias, y, self._taps, self._geometry.stride)

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, dx: Array) -> None:
        down, across = self._geometry.stride
        backwards = _packable(weights).T
        for (top, left), taps in self._phases:
            self._convolve(dy, backwards, bias, dx[:, top::down, left::across], taps, (1, 1))

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        geometry, blocking = self._geometry, self._blocking
        schedule = _schedule(geometry, leaves, geometry.pixels, blocking.chunk)
        shape = len(schedule.nodes), geometry.outputs, len(self._taps), geometry.inputs
        roots = aligned_empty(shape, x.dtype)
        layer_kernels(x.dtype).weight_gradient(
            x, dy, roots, self._taps, geometry.stride, schedule, blocking, get_num_threads()
        )
        sums = join_siblings(zip(schedule.nodes, roots, strict=True))
        return [(node, _with_all_taps(values, self._taps, geometry)) for node, values in sums]

    def _convolve(
        self, x: Array, weights: Array, bias: Array | None, y: Array, taps: Taps, stride: Pair
    ) -> None:
        layer_kernels(x.dtype).convolve(x, weights, bias, y, taps, stride, self._blocking, get_num_threads())


class MergedTaps:
    """`Direct` for inputs of few channels. Each line of the window is taken as one pixel of many."""

    def __init__(self, geometry: Geometry) -> None:
        merged = Geometry(
            inputs=geometry.size[1] * geometry.inputs,
            outputs=geometry.outputs,
            picture=(geometry.picture[0], geometry.output[1]),
            output=geometry.output,
            size=(geometry.size[0], 1),
            stride=(geometry.stride[0], 1),
            padding=(geometry.padding[0], 0),
            dilation=(geometry.dilation[0], 1),
        )
        self._geometry, self._merged = geometry, Direct(merged)
        self.input_gradient = Direct(geometry).input_gradient

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        lines = np.ascontiguousarray(weights).reshape(len(weights), self._geometry.size[0], -1)
        self._merged.forward(self._overlapping(x), lines, bias, y)

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        sums = self._merged.weight_gradient(self._overlapping(x), dy, leaves, False)
        return [(node, values.reshape(len(values), self._geometry.taps, -1)) for node, values in sums]

    def _overlapping(self, x: Array) -> Array:
        geometry = self._geometry
        count, height, width, channels = x.shape
        left, stride, size = geometry.padding[1], geometry.stride[1], geometry.size[1]
        padded_width = max(left + width, (geometry.output[1] - 1) * stride + size)
        padded = aligned_empty((count, height, padded_width, channels), x.dtype)
        padded[:, :, :left] = 0
        padded[:, :, left : left + width] = x
        padded[:, :, left + width :] = 0
        shape = count, height, geometry.output[1], size * channels
        strides = *padded.strides[:2], stride * channels * x.itemsize, x.itemsize
        return np.ndarray(shape, x.dtype, padded, 0, strides)


class Winograd:
    """3×3 windows of stride 1, with fewer products."""

    def __init__(self, geometry: Geometry, side: int) -> None:
        self._geometry = geometry
        self._blocking = choices.winograd_blocking(geometry.inputs, geometry.outputs, side)
        self._backward_blocking = choices.winograd_blocking(geometry.outputs, geometry.inputs, side)
        self._squares = math.ceil(geometry.output[0] / side) * math.ceil(geometry.output[1] / side)

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        layer_kernels(x.dtype).winograd(
            x,
            _transformable(weights),
            False,
            bias,
            y,
            self._geometry.padding,
            self._blocking,
            get_num_threads(),
        )

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, dx: Array) -> None:
        top, left = self._geometry.padding
        backwards, padding = _transformable(weights).T, (2 - top, 2 - left)
        layer_kernels(dy.dtype).winograd(
            dy, backwards, True, bias, dx, padding, self._backward_blocking, get_num_threads()
        )

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        geometry, blocking = self._geometry, self._blocking
        schedule = _schedule(geometry, leaves, self._squares, blocking.chunk)
        of_output = (geometry.inputs, 9) if taps_last else (9, geometry.inputs)
        roots = aligned_empty((len(schedule.nodes), geometry.outputs, *of_output), x.dtype)
        layer_kernels(x.dtype).winograd_gradient(
            x, dy, roots, taps_last, geometry.padding, schedule, blocking, get_num_threads()
        )
        return join_siblings(zip(schedule.nodes, roots.mT if taps_last else roots, strict=True))


class Depthwise:
    """One input and one output in each group."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._taps, self._phases = forward_taps(geometry), backward_phases(geometry)

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        layer_kernels(x.dtype).depthwise(
            x, _by_tap(weights), bias, [(y, self._taps)], self._geometry.stride, get_num_threads()
        )

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, dx: Array) -> None:
        down, across = self._geometry.stride
        phases = [(dx[:, top::down, left::across], taps) for (top, left), taps in self._phases]
        layer_kernels(dy.dtype).depthwise(dy, _by_tap(weights), bias, phases, (1, 1), get_num_threads())

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        geometry, edges = self._geometry, np.array(leaves.edges, np.intp)
        table = _zeros((len(leaves.nodes), len(self._taps), geometry.groups), x)
        layer_kernels(x.dtype).depthwise_gradients(
            x, dy, table, self._taps, geometry.stride, edges, get_num_threads()
        )
        sums = join_siblings(zip(leaves.nodes, table, strict=True))
        return [(node, _with_all_taps(values.T[..., None], self._taps, geometry)) for node, values in sums]


class Grouped:
    """Another method, once for each group of channels."""

    def __init__(self, geometry: Geometry, method: Method) -> None:
        self._method = method
        inputs, outputs = geometry.inputs, geometry.outputs
        self._groups = [
            (slice(group * inputs, (group + 1) * inputs), slice(group * outputs, (group + 1) * outputs))
            for group in range(geometry.groups)
        ]

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        for inputs, outputs in self._groups:
            own_bias = None if bias is None else bias[outputs]
            self._method.forward(x[..., inputs], weights[outputs], own_bias, y[..., outputs])

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, dx: Array) -> None:
        for inputs, outputs in self._groups:
            own_bias = None if bias is None else bias[inputs]
            self._method.input_gradient(dy[..., outputs], weights[outputs], own_bias, dx[..., inputs])

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        by_group = [
            self._method.weight_gradient(x[..., i], dy[..., o], leaves, False) for i, o in self._groups
        ]
        by_root = zip(*by_group, strict=True)
        return [(sums[0][0], np.concatenate([values for _, values in sums])) for sums in by_root]


def build_method(name: choices.Method, geometry: Geometry) -> Method:
    if name == "depthwise":
        return Depthwise(geometry)
    method: Method
    if name in choices.WINOGRAD_SIDES:
        method = Winograd(geometry, choices.WINOGRAD_SIDES[name])
    elif choices.merges_taps(geometry):
        method = MergedTaps(geometry)
    else:
        method = Direct(geometry)
    return method if geometry.groups == 1 else Grouped(geometry, method)


def bias_gradient(dy: Array, leaves: Leaves) -> list[Sum]:
    _, height, width, channels = dy.shape
    table = _zeros((len(leaves.nodes), channels), dy)
    edges = np.array(leaves.edges, np.intp) * (height * width)
    layer_kernels(dy.dtype).bias_gradients(dy, table, edges, get_num_threads())
    return [(node, values.copy()) for node, values in join_siblings(zip(leaves.nodes, table, strict=True))]


def _schedule(geometry: Geometry, leaves: Leaves, rows_of_picture: int, chunk: int) -> Schedule:
    """Threads take whole grains if those are long, and otherwise share out the weights."""
    pixels = (leaves.edges[-1] - leaves.edges[0]) * geometry.pixels
    sections = math.gcd(get_num_threads(), len(leaves.nodes))
    while sections > 1 and pixels < sections * _PIXELS_IN_A_SECTION:
        sections //= 2
    return schedule_for(leaves.scaled(rows_of_picture), chunk, sections)


def _packable(weights: Array) -> Array:
    return weights if is_adjacent(weights, 0) and len(weights) > 1 else with_adjacent_channels(weights)


def _transformable(weights: Array) -> Array:
    return weights if weights.mT.flags.c_contiguous else with_adjacent_channels(weights)


def _by_tap(weights: Array) -> Array:
    """Return depthwise weights as a C-ordered (taps, channels)."""
    return np.ascontiguousarray(with_adjacent_channels(weights.T)[0])


def _with_all_taps(gradient: Array, taps: Taps, geometry: Geometry) -> Array:
    """Add the zero gradients of the taps that meet only padding."""
    if len(taps) == geometry.taps:
        return gradient
    whole = _zeros((len(gradient), geometry.taps, geometry.inputs), gradient)
    whole[:, taps[:, 0]] = gradient
    return whole


def _zeros(shape: tuple[int, ...], like: Array) -> Array:
    array = aligned_empty(shape, like.dtype)
    array.fill(0)
    return array
