"""The ways to compute a convolution and its gradients, over arrays.

Pictures are (count, height, width, channels), with adjacent channels. Weights are (outputs, taps, inputs), as
a view of however they lie. A weight's gradient has that shape too.
"""

import math
from typing import Protocol

import numpy as np

from fastdist._backend.compiled import layer_kernels
from fastdist._backend.layers import choices
from fastdist._backend.layers.geometry import Geometry, Pair, Taps, backward_phases, forward_taps
from fastdist._backend.layers.layouts import Array, copy_transposed, is_adjacent, with_adjacent_channels
from fastdist._backend.layers.schedule import Leaves, Schedule, Sum, join_siblings, schedule_for
from fastdist._core import aligned_empty
from fastdist._util.threads import get_num_threads

_PIXELS_IN_A_SECTION = 1024  # with fewer, adding the sections' sums would cost more than they save
_VALUES_OF_PATCHES = 1 << 16  # at a time, so that they stay in the L2 cache


class Method(Protocol):
    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None: ...

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, dx: Array) -> None:
        """Write the input's gradient. `bias` is for a transposed convolution, whose outputs these are."""

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        """Return the roots of the grains' subtrees. The edges count pictures.

        `taps_last` says that the caller will want that order in memory, which a method may give at once.
        """


class Direct:
    """A matrix product over the pixels where they lie, for any window."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry, self._blocking = geometry, choices.direct_blocking()
        self._taps, self._phases = forward_taps(geometry), backward_phases(geometry)

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        self._convolve(x, _packable(weights), bias, y, self._taps, self._geometry.stride, False)

    def input_gradient(
        self, dy: Array, weights: Array, bias: Array | None, dx: Array, adds: bool = False
    ) -> None:
        down, across = self._geometry.stride
        backwards = _packable(weights).T
        for (top, left), taps in self._phases:
            if len(taps) > 0 or not adds:
                self._convolve(dy, backwards, bias, dx[:, top::down, left::across], taps, (1, 1), adds)

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        geometry, blocking = self._geometry, self._blocking
        schedule = _schedule(geometry, leaves, geometry.pixels, blocking.chunk)
        shape = len(schedule.nodes), geometry.outputs, len(self._taps), geometry.inputs
        roots = aligned_empty(shape, x.dtype)
        layer_kernels[x.dtype].weight_gradient(
            x, dy, roots, self._taps, geometry.stride, schedule, blocking, get_num_threads()
        )
        sums = join_siblings(zip(schedule.nodes, roots, strict=True))
        return [(node, _with_all_taps(values, self._taps, geometry)) for node, values in sums]

    def _convolve(
        self, x: Array, weights: Array, bias: Array | None, y: Array, taps: Taps, stride: Pair, adds: bool
    ) -> None:
        layer_kernels[x.dtype].convolve(
            x, weights, bias, y, taps, stride, self._blocking, get_num_threads(), adds
        )


class MergedTaps:
    """`Direct` for inputs of few channels. Each line of the window is taken as one pixel of many."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        merged = Geometry(
            inputs=geometry.size[1] * geometry.inputs,
            outputs=geometry.outputs,
            picture=(self._padded_size()[0], geometry.output[1]),
            output=geometry.output,
            size=(geometry.size[0], 1),
            stride=(geometry.stride[0], 1),
            dilation=(geometry.dilation[0], 1),
        )
        self._merged, self._direct = Direct(merged), Direct(geometry)
        self._of_patches = Direct(Geometry(geometry.taps * geometry.inputs, geometry.outputs))

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        lines = np.ascontiguousarray(weights).reshape(len(weights), self._geometry.size[0], -1)
        self._merged.forward(self._overlapping(x), lines, bias, y)

    def input_gradient(
        self, dy: Array, weights: Array, bias: Array | None, dx: Array, adds: bool = False
    ) -> None:
        geometry = self._geometry
        if adds or not choices.scatters_input_gradient(geometry):
            self._direct.input_gradient(dy, weights, bias, dx, adds)
            return
        by_patch = np.ascontiguousarray(weights).reshape(len(weights), 1, -1)
        step = max(1, _VALUES_OF_PATCHES // (geometry.pixels * by_patch.shape[2]))
        for start in range(0, len(dy), step):
            self._scatter(dy[start : start + step], by_patch, dx[start : start + step])
        if bias is not None:
            dx += bias

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        geometry, lines = self._geometry, choices.lines_in_a_step(self._geometry)
        if lines == 0:
            sums = self._merged.weight_gradient(self._overlapping(x), dy, leaves, False)
            return [(node, values.reshape(len(values), geometry.taps, -1)) for node, values in sums]
        padded, schedule = self._padded(x), _schedule(geometry, leaves, geometry.output[0], lines)
        line_starts = np.arange(geometry.size[0]) * geometry.dilation[0] * math.prod(padded.shape[2:])
        offsets = np.add.outer(line_starts, np.arange(geometry.size[1] * geometry.inputs)).ravel()
        roots = aligned_empty(
            (len(schedule.nodes), geometry.taps, geometry.inputs, geometry.outputs), x.dtype
        )
        layer_kernels[x.dtype].line_gradient(
            padded,
            np.ascontiguousarray(dy),
            roots,
            offsets,
            geometry.stride,
            schedule,
            choices.direct_blocking(),
            get_num_threads(),
        )
        return join_siblings(zip(schedule.nodes, roots.transpose(0, 3, 1, 2), strict=True))

    def _scatter(self, dy: Array, by_patch: Array, dx: Array) -> None:
        """Find the gradient of every patch, and add it to the pixels that the patch covers."""
        geometry, (down, across) = self._geometry, self._geometry.stride
        patches = aligned_empty((*dy.shape[:3], by_patch.shape[2]), dy.dtype)
        self._of_patches.input_gradient(dy, by_patch, None, patches)
        planes = aligned_empty((1, by_patch.shape[2], len(dy) * geometry.pixels), dy.dtype)
        copy_transposed(patches.reshape(1, -1, by_patch.shape[2]), planes, from_planes=False)
        terms = planes.reshape(*geometry.size, geometry.inputs, *dy.shape[:3])
        padded = _zeros((geometry.inputs, len(dy), *self._padded_size()), dy)
        with np.errstate(all="ignore"):
            for i, j in np.ndindex(geometry.size):
                covered = padded[:, :, i * geometry.dilation[0] :: down, j::across]
                covered[:, :, : geometry.output[0], : geometry.output[1]] += terms[i, j]
        dx[...] = self._inside(padded.transpose(1, 2, 3, 0))

    def _padded_size(self) -> Pair:
        """Return the size of a picture with all the zeros that the windows read."""
        geometry, sides = self._geometry, []
        for axis in range(2):
            last_start = (geometry.output[axis] - 1) * geometry.stride[axis]
            window = (geometry.size[axis] - 1) * geometry.dilation[axis] + 1
            sides.append(max(geometry.padding[axis] + geometry.picture[axis], last_start + window))
        return sides[0], sides[1]

    def _inside(self, padded: Array) -> Array:
        (top, left), (height, width) = self._geometry.padding, self._geometry.picture
        return padded[:, top : top + height, left : left + width]

    def _padded(self, x: Array) -> Array:
        padded = _zeros((len(x), *self._padded_size(), x.shape[3]), x)
        self._inside(padded)[...] = x
        return padded

    def _overlapping(self, x: Array) -> Array:
        """Return a view of the padded input in which each pixel holds a whole line of a patch."""
        geometry, padded = self._geometry, self._padded(x)
        shape = *padded.shape[:2], geometry.output[1], geometry.size[1] * geometry.inputs
        strides = *padded.strides[:2], geometry.stride[1] * padded.strides[2], x.itemsize
        return np.ndarray(shape, x.dtype, padded, 0, strides)


class Winograd:
    """Winograd's method, which takes fewer products, for 3×3 windows of stride 1."""

    def __init__(self, geometry: Geometry, side: int) -> None:
        self._geometry = geometry
        self._blocking = choices.winograd_blocking(geometry.inputs, geometry.outputs, side)
        self._backward_blocking = choices.winograd_blocking(geometry.outputs, geometry.inputs, side)
        self._squares = math.ceil(geometry.output[0] / side) * math.ceil(geometry.output[1] / side)

    def forward(
        self, x: Array, weights: Array, bias: Array | None, y: Array, coefficients: Array | None = None
    ) -> None:
        """Write `y`. With a batch norm's `coefficients`, x is read through that batch norm and a ReLU."""
        layer_kernels[x.dtype].winograd(
            x,
            _transformable(weights),
            False,
            bias,
            y,
            self._geometry.padding,
            self._blocking,
            get_num_threads(),
            coefficients,
        )

    def input_gradient(
        self, dy: Array, weights: Array, bias: Array | None, dx: Array, adds: bool = False
    ) -> None:
        top, left = self._geometry.padding
        backwards, padding = _transformable(weights).T, (2 - top, 2 - left)
        layer_kernels[dy.dtype].winograd(
            dy, backwards, True, bias, dx, padding, self._backward_blocking, get_num_threads(), adds=adds
        )

    def weight_gradient(
        self, x: Array, dy: Array, leaves: Leaves, taps_last: bool, coefficients: Array | None = None
    ) -> list[Sum]:
        geometry, blocking = self._geometry, self._blocking
        schedule = _schedule(geometry, leaves, self._squares, blocking.chunk)
        of_output = (geometry.inputs, 9) if taps_last else (9, geometry.inputs)
        roots = aligned_empty((len(schedule.nodes), geometry.outputs, *of_output), x.dtype)
        layer_kernels[x.dtype].winograd_gradient(
            x, dy, roots, taps_last, geometry.padding, schedule, blocking, get_num_threads(), coefficients
        )
        return join_siblings(zip(schedule.nodes, roots.mT if taps_last else roots, strict=True))


class Depthwise:
    """The method for groups that each have one input and one output."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._taps, self._phases = forward_taps(geometry), backward_phases(geometry)

    def forward(self, x: Array, weights: Array, bias: Array | None, y: Array) -> None:
        layer_kernels[x.dtype].depthwise(
            x, _by_tap(weights), bias, [(y, self._taps)], self._geometry.stride, get_num_threads()
        )

    def input_gradient(self, dy: Array, weights: Array, bias: Array | None, dx: Array) -> None:
        down, across = self._geometry.stride
        phases = [(dx[:, top::down, left::across], taps) for (top, left), taps in self._phases]
        layer_kernels[dy.dtype].depthwise(dy, _by_tap(weights), bias, phases, (1, 1), get_num_threads())

    def weight_gradient(self, x: Array, dy: Array, leaves: Leaves, taps_last: bool) -> list[Sum]:
        geometry, edges = self._geometry, np.array(leaves.edges, np.intp)
        table = _zeros((len(leaves.nodes), len(self._taps), geometry.groups), x)
        layer_kernels[x.dtype].depthwise_gradients(
            x, dy, table, self._taps, geometry.stride, edges, get_num_threads()
        )
        sums = join_siblings(zip(leaves.nodes, table, strict=True))
        return [(node, _with_all_taps(values.T[..., None], self._taps, geometry)) for node, values in sums]


class Grouped:
    """A method that runs another once for each group of channels."""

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
    method = build_for_one_group(name, geometry)
    return method if geometry.groups == 1 else Grouped(geometry, method)


def build_for_one_group(name: choices.Method, geometry: Geometry) -> Direct | MergedTaps | Winograd:
    """Return the method for one group. Each of these can also add an input's gradient to what dx holds."""
    if name in choices.WINOGRAD_SIDES:
        return Winograd(geometry, choices.WINOGRAD_SIDES[name])
    return MergedTaps(geometry) if choices.merges_taps(geometry) else Direct(geometry)


def bias_gradient(dy: Array, leaves: Leaves) -> list[Sum]:
    _, height, width, channels = dy.shape
    table = _zeros((len(leaves.nodes), channels), dy)
    edges = np.array(leaves.edges, np.intp) * (height * width)
    layer_kernels[dy.dtype].bias_gradients(dy, table, edges, get_num_threads())
    return [(node, values.copy()) for node, values in join_siblings(zip(leaves.nodes, table, strict=True))]


def _schedule(geometry: Geometry, leaves: Leaves, rows_of_picture: int, chunk: int) -> Schedule:
    """Return a gradient's schedule. Threads take whole grains if those are long, or else share weights."""
    pixels = (leaves.edges[-1] - leaves.edges[0]) * geometry.pixels
    sections = math.gcd(get_num_threads(), len(leaves.nodes))
    while sections > 1 and pixels < sections * _PIXELS_IN_A_SECTION:
        sections //= 2
    return schedule_for(leaves, rows_of_picture, chunk, sections)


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
    array.view(np.uint8).fill(0)  # bytes get memset
    return array
