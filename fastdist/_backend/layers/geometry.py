"""A convolution's shape for one picture, and which inputs each of its weights meets."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pair: TypeAlias = tuple[int, int]  # down, and across
Taps: TypeAlias = NDArray[np.intp]  # as _kernels/layers.pyi describes them


@dataclass(frozen=True)
class Geometry:
    """A one-dimensional convolution has pictures of one line. A linear layer has pictures of one pixel."""

    inputs: int  # channels of one group
    outputs: int
    groups: int = 1
    picture: Pair = (1, 1)
    output: Pair = (1, 1)
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # above, and on the left
    dilation: Pair = (1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def pixels(self) -> int:
        return self.output[0] * self.output[1]

    @property
    def weights(self) -> int:
        return self.groups * self.outputs * self.taps * self.inputs


class Phase(NamedTuple):
    """The pixels of an input's gradient that are whole strides from `first`, and their taps over dy."""

    first: Pair
    taps: Taps


def forward_taps(geometry: Geometry) -> Taps:
    """Return the taps that meet a pixel of the picture for some output. The others see only padding."""
    sides = []
    for axis in range(2):
        stride, extent = geometry.stride[axis], geometry.picture[axis]
        side = []
        for index in range(geometry.size[axis]):
            offset = index * geometry.dilation[axis] - geometry.padding[axis]
            first_inside = max(0, -(offset // stride))
            if first_inside < geometry.output[axis] and first_inside * stride + offset < extent:
                side.append((index, offset))
        sides.append(side)
    return _combine(geometry, *sides)


def backward_phases(geometry: Geometry) -> list[Phase]:
    """Split the input's gradient into convolutions of stride 1 over dy, one for each place in the stride."""
    firsts = [range(min(geometry.stride[axis], geometry.picture[axis])) for axis in range(2)]
    phases = []
    for top, left in itertools.product(*firsts):
        taps = _combine(geometry, _backward_side(geometry, 0, top), _backward_side(geometry, 1, left))
        phases.append(Phase((top, left), taps))
    return phases


def _backward_side(geometry: Geometry, axis: int, first: int) -> list[Pair]:
    pixels = len(range(first, geometry.picture[axis], geometry.stride[axis]))
    side = []
    for index in reversed(range(geometry.size[axis])):  # so that dy is read in the order of its memory
        reach = first + geometry.padding[axis] - index * geometry.dilation[axis]
        offset, remainder = divmod(reach, geometry.stride[axis])
        if remainder == 0 and -pixels < offset < geometry.output[axis]:
            side.append((index, offset))
    return side


def _combine(geometry: Geometry, lines: list[Pair], columns: list[Pair]) -> Taps:
    taps = [(i * geometry.size[1] + j, down, right) for i, down in lines for j, right in columns]
    return np.array(taps, np.intp).reshape(-1, 3)
