"""How batch norm's work is cut into blocks. The GPU's model plays no part, so neither does it in the sums."""

import functools
from typing import NamedTuple

from fastdist._backend.cuda.launch import THREADS

# Enough blocks to fill a large GPU, each with enough steps to repay its set-up. The upper limit is also
# the length of the longest float32 running sum.
_BLOCKS = 512
_FEWEST_STEPS, _MOST_STEPS = 8, 64


class Tiling(NamedTuple):
    """The struct of this name in tiles.cu, which explains the fields."""

    channels: int
    inner: int
    positions: int
    width: int
    steps: int
    tiles: int
    chunks: int
    merge_width: int

    @property
    def blocks(self) -> int:
        return self.tiles * self.chunks

    @property
    def merge_blocks(self) -> int:
        return ceil_divide(self.channels, self.merge_width)


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def widest_pack(itemsize: int) -> int:
    """Eight half values would need twice the registers for their coefficients and sums."""
    return min(4, 16 // itemsize)


def lanes_for(extents: tuple[int, int, int], itemsize: int, masked: bool, addresses: int) -> int:
    """How many values a thread loads at once. `addresses` are those of the arrays, or-ed together."""
    _, channels, inner = extents
    lanes = widest_pack(itemsize)
    # The kernels read one flag for each pack, which a pack within a plane does not share.
    fits = channels % lanes == 0 if inner == 1 else inner % lanes == 0 and not masked
    return lanes if fits and addresses % (lanes * itemsize) == 0 else 1


@functools.lru_cache(maxsize=1024)
def tiling_for(extents: tuple[int, int, int], lanes: int) -> Tiling:
    """No extent may be zero."""
    outer, channels, inner = extents
    if inner == 1:
        width = min(_power_of_two_from(channels // lanes), 32)
        positions, tiles = outer, ceil_divide(channels, width * lanes)
    else:
        width, positions, tiles = 1, outer * inner // lanes, channels
    all_steps = ceil_divide(positions, THREADS // width)
    steps = min(max(all_steps * tiles // _BLOCKS, _FEWEST_STEPS), _MOST_STEPS)
    chunks = ceil_divide(all_steps, steps)
    # Four float64 values side by side fill one sector of memory.
    merge_width = min(max(THREADS // _power_of_two_from(chunks), 4), 32)
    return Tiling(
        channels, inner, positions, width, ceil_divide(all_steps, chunks), tiles, chunks, merge_width
    )


def _power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()
