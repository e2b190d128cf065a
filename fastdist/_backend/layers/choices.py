"""Every choice between kernels, and every block size.

A choice follows the layer and the size of one picture. It never follows the batch, the threads, the CPU or a
timing, since the bits would then follow them too. Sizes that decide the order of a sum are marked "(bits)".
The others may follow anything.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fastdist._backend import compiled
from fastdist._backend.layers.geometry import Geometry, forward_taps

Method: TypeAlias = Literal["torch", "direct", "depthwise", "winograd 2", "winograd 4"]

WINOGRAD_SIDES: dict[Method, int] = {"winograd 2": 2, "winograd 4": 4}
PICTURES_OF_A_CALL, PICTURES_OF_A_GRAIN = 16, 4  # as costs are estimated (bits)
ROWS_OF_A_PRODUCT = 256  # of a.T @ b that are summed in registers (bits)


@dataclass(frozen=True)
class DirectBlocking:
    packed_bytes: int  # of weights at a time: they stay in the L2 cache
    terms: int = 2048  # of an output that are summed in registers (bits)
    chunk: int = 128  # pixels of a weight's gradient that are summed in registers (bits)
    height: int = 256  # outputs in a block of that gradient
    width: int = 256  # and taps × inputs


@dataclass(frozen=True)
class WinogradBlocking:
    side: int  # of a square of outputs (bits)
    turn: int  # squares at a time
    depth: int  # inputs that are summed in registers (bits)
    width: int  # outputs at a time
    few_turns: int  # up to this many, each turn transforms the weights for itself
    chunk: int  # squares of a weight's gradient that are summed in registers (bits)
    kept_bytes: int = 10 << 20  # of transformed weights at most, since they should stay in a cache
    gradient_height: int = 256  # outputs in a block of that gradient
    gradient_width: int = 64  # and inputs


@functools.cache
def direct_blocking() -> DirectBlocking:
    # CPUs without AVX-512 have L2 caches of half the size, or less.
    return DirectBlocking(packed_bytes=(384 if compiled.INSTRUCTION_SET == "avx512" else 192) * 1024)


def winograd_blocking(inputs: int, outputs: int, side: int) -> WinogradBlocking:
    """Choose sizes with which a turn's tables fill about three quarters of a 1 MiB cache."""
    chunk = {2: 128, 4: 48}[side]
    widest = max(inputs, outputs)
    if widest <= 256 and inputs * outputs <= 128 * 192:
        turn = 48 if side == 2 else 24
        depth = min(inputs, 192)  # longer sums would err by over 5e-6 of the largest output
        return WinogradBlocking(side, turn, depth=depth, width=outputs, few_turns=1, chunk=chunk)
    if side == 2:
        return WinogradBlocking(side, turn=66, depth=64, width=64, few_turns=4, chunk=chunk)
    return WinogradBlocking(side, turn=36, depth=32, width=64, few_turns=4, chunk=chunk)


def values_in_a_piece(geometry: Geometry) -> int:
    """Return how many inputs and outputs a thread transposes at a time. Each piece packs the weights anew."""
    return max(1 << 19, 16 * geometry.weights)


def merges_taps(geometry: Geometry) -> bool:
    """Return whether a window's line is taken as one long pixel, which costs a padded copy of the input."""
    return geometry.inputs <= 8 and geometry.size[1] > 1 and geometry.dilation[1] == geometry.groups == 1


def lines_in_a_step(geometry: Geometry) -> int:
    """Return the lines of a `merges_taps` gradient that are summed in registers (bits), or 0 to pack them."""
    return 512 // geometry.output[1] if geometry.outputs % 16 == 0 else 0


def scatters_input_gradient(geometry: Geometry) -> bool:
    """Return whether a `merges_taps` layer has so few inputs that the vectors should run along patches."""
    return geometry.inputs < 4 and geometry.taps * geometry.inputs <= 75


def suits_winograd(geometry: Geometry) -> bool:
    shaped = geometry.size == (3, 3) and geometry.stride == geometry.dilation == (1, 1)
    return shaped and geometry.inputs % 16 == geometry.outputs % 16 == 0


def has_large_groups(geometry: Geometry) -> bool:
    """Return whether a group fills the vectors, and has enough work to be given a call of its own."""
    work = geometry.pixels * geometry.weights // geometry.groups
    return min(geometry.inputs, geometry.outputs) >= 16 and work >= 400_000


def choose_method(geometry: Geometry) -> Method:
    """Return the method for the outputs and for the input's gradient."""
    if geometry.inputs == geometry.outputs == 1:
        return "depthwise" if geometry.groups >= 4 else "torch"
    if geometry.groups > 1 and not has_large_groups(geometry):
        return "torch"
    return cheapest_method(geometry, PICTURES_OF_A_CALL)


def choose_gradient_method(geometry: Geometry, in_grains: bool) -> Method:
    """Return the method for the weight's gradient of a layer that our kernels run. `fit` sums `in_grains`."""
    if geometry.inputs == geometry.outputs == 1:
        return "depthwise"
    return cheapest_method(geometry, PICTURES_OF_A_GRAIN if in_grains else PICTURES_OF_A_CALL)


def is_worth_a_call(geometry: Geometry, examples: int) -> bool:
    """Return whether our kernel saves more than its Python costs, for `optimize`, whose bits may vary."""
    pixels = examples * geometry.pixels
    if geometry.inputs == geometry.outputs == 1:
        return pixels * geometry.weights >= 200_000
    if pixels < 16:
        return False  # packing the weights would take longer than multiplying them
    if geometry.inputs < 16 and geometry.outputs <= 32:
        return False  # most of a tile would be idle
    least = 2_000_000 if geometry.taps > 1 else 8_000_000
    return pixels * geometry.weights // geometry.groups >= least


def count_grains(geometry: Geometry, examples: int) -> int:
    """Return the parts, a power of two, in which to sum a batch without grains, so threads can share it."""
    most = max(1, min(examples, examples * geometry.pixels // 1024, 64))
    return 1 << (most.bit_length() - 1)


def cheapest_method(geometry: Geometry, pictures: int) -> Method:
    """Return the method of least estimated cost for a pair of channels, if so many pictures share weights."""
    if not suits_winograd(geometry):
        return "direct"
    costs: dict[Method, float] = {"direct": len(forward_taps(geometry)) * (pictures * geometry.pixels + 8)}
    for method, side in WINOGRAD_SIDES.items():
        squares = pictures * math.ceil(geometry.output[0] / side) * math.ceil(geometry.output[1] / side)
        # A point's transform costs about five products for each channel, and eight for each weight.
        costs[method] = (side + 2) ** 2 * (squares * (1 + 5 / geometry.inputs + 5 / geometry.outputs) + 8)
    return min(costs, key=costs.__getitem__)
