# Every <instruction set>_<dtype>_layers module in this folder. _backend/layers/ checks the arguments.
#
# Pictures are (count, height, width, channels), with adjacent channels and any other strides. A row of `taps`
# is a tap's index among the weights, and how far down and right its input lies from the output's place times
# the stride. Inputs outside a picture count as zero.

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Indices: TypeAlias = NDArray[np.intp]
_Pair: TypeAlias = tuple[int, int]

def array_at(
    pointer: int, shape: tuple[int, ...], steps: tuple[int, ...], axes: tuple[int | None, ...], owner: object
) -> _Array:
    """Return a read-only array over `owner`'s memory, with its axes in that order. None is a new axis."""

def transpose(planes: _Array, pictures: _Array, from_planes: bool, threads: int) -> None:
    """Copy between `planes[k, i, j]` and `pictures[k, j, i]`. The last axis of each is adjacent."""

def convolve(
    x: _Array,
    weights: _Array,
    bias: _Array | None,
    y: _Array,
    taps: _Indices,
    stride: _Pair,
    blocking: Any,
    threads: int,
    adds: bool = False,
) -> None:
    """Set `y`, or add to it in place of a bias.

    `weights` are (y's channels, taps, x's channels), with the first or the last adjacent.
    """

def weight_gradient(
    x: _Array,
    dy: _Array,
    roots: _Array,
    taps: _Indices,
    stride: _Pair,
    schedule: Any,
    blocking: Any,
    threads: int,
) -> None:
    """Set the C-ordered (roots, dy's channels, taps, x's channels), by a schedule over dy's pixels."""

def line_gradient(
    x: _Array,
    dy: _Array,
    roots: _Array,
    offsets: _Indices,
    stride: _Pair,
    schedule: Any,
    blocking: Any,
    threads: int,
) -> None:
    """Set the C-ordered (roots, offsets, dy's channels), by a schedule over dy's lines.

    `x` holds its padding, and `offsets` lead from a patch's corner to its values. `dy` is C-ordered, and
    has a multiple of 16 channels.
    """

def depthwise(
    x: _Array,
    weights: _Array,
    bias: _Array | None,
    phases: list[tuple[_Array, _Indices]],
    stride: _Pair,
    threads: int,
) -> None:
    """Set each phase's outputs by its taps. The first has the most lines. `weights` are (taps, channels)."""

def depthwise_gradients(
    x: _Array, dy: _Array, table: _Array, taps: _Indices, stride: _Pair, edges: _Indices, threads: int
) -> None:
    """Add to each row of `table` the (taps, channels) gradient of the pictures between two edges."""

def bias_gradients(dy: _Array, table: _Array, edges: _Indices, threads: int) -> None:
    """Add to each row of `table` the sum of the pixels between two edges."""

def winograd(
    x: _Array,
    weights: _Array,
    flipped: bool,
    bias: _Array | None,
    y: _Array,
    padding: _Pair,
    blocking: Any,
    threads: int,
    coefficients: _Array | None = None,
    adds: bool = False,
) -> None:
    """Do `convolve` for 3×3 taps, which may be the adjacent axis too. Channels are multiples of 16.

    With a batch norm's `coefficients`, x is read through that and a ReLU.
    """

def winograd_gradient(
    x: _Array,
    dy: _Array,
    roots: _Array,
    taps_last: bool,
    padding: _Pair,
    schedule: Any,
    blocking: Any,
    threads: int,
    coefficients: _Array | None = None,
) -> None:
    """Do `weight_gradient`, by a schedule over the squares. `taps_last` swaps the roots' last two axes."""
