"""Every choice between kernels, and every block size.

A choice follows the layer and the size of one picture. It never follows the batch, the threads, the CPU or a
timing, since the bits would then follow them too. Sizes that decide the order of a sum are marked "(bits)".
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from fastdist.torch._layers.geometry import Geometry

Method: TypeAlias = Literal["torch", "direct", "depthwise"]


@dataclass(frozen=True)
class DirectBlocking:
    terms: int = 2048  # of an output that are summed in registers (bits)
    packed_bytes: int = 384 * 1024  # of weights at a time: they stay in the L2 cache
    chunk: int = 128  # pixels of a weight's gradient that are summed in registers (bits)
    height: int = 256  # outputs in a block of that gradient
    width: int = 256  # and taps × inputs


def direct_blocking(geometry: Geometry) -> DirectBlocking:
    return DirectBlocking()


def merges_taps(geometry: Geometry) -> bool:
    """Whether a window's line is taken as one long pixel, at the price of a padded copy of the input."""
    return geometry.inputs <= 8 and geometry.size[1] > 1 and geometry.dilation[1] == geometry.groups == 1


def choose_method(geometry: Geometry, in_grains: bool) -> Method:
    """Choose for the outputs and the input's gradient. In grains, torch's operator needs a call for each."""
    if geometry.inputs == geometry.outputs == 1:
        return "depthwise" if geometry.groups >= 4 else "torch"
    if geometry.groups > 1 and min(geometry.inputs, geometry.outputs) < (8 if in_grains else 16):
        return "torch"  # most of each vector would be idle
    return "direct"


def choose_gradient_method(geometry: Geometry, in_grains: bool) -> Method:
    """Choose for the weight's gradient, where `choose_method` has chosen one of ours."""
    return choose_method(geometry, in_grains)
