"""How batch norm's work is cut into blocks. tiles.cu explains the terms."""

from typing import NamedTuple

from fastdist._backend.cuda.launch import THREADS

MOST_CHANNELS = 32  # of a tile: each has a thread in every warp
# A block of up to this many steps finishes sooner than a second launch would.
ONE_LAUNCH_STEPS = 16
_FEWEST_STEPS = 4  # of a chunk, to repay its set-up
_HALF_WAVE_STEPS = 24  # of a chunk: longer ones need a whole wave to hide the memory's latency
_LONGEST_CHUNK = 1 << 30  # positions, which the kernels count in 32 bits
_SECTOR, _LINE = 32, 128  # bytes


class Tiling(NamedTuple):
    """The struct of this name in tiles.cu, and then the variant of the kernels."""

    channels: int
    inner: int
    positions: int
    pitch: int
    tile_channels: int
    width: int
    steps: int
    tiles: int
    chunks: int
    stride: int
    place_stride: int
    lanes: int
    across: bool


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def widest_pack(itemsize: int) -> int:
    """Eight half values would need twice the registers for their coefficients and sums."""
    return min(4, 16 // itemsize)


def tiling_for(
    extents: tuple[int, int, int], itemsize: int, masked: bool, aligned: bool, resident_blocks: int
) -> Tiling:
    """No extent may be zero. `aligned` says that every array starts on a widest pack."""
    options = whole_tiles(extents, itemsize, masked, widest_pack(itemsize) if aligned else 1)
    # Wide tiles read memory best, but narrow ones spread a small array over more of the GPU.
    quick = [tiling for tiling in options if tiling.steps <= ONE_LAUNCH_STEPS]
    if quick:
        return next((tiling for tiling in quick if 5 * tiling.tiles >= 2 * resident_blocks), quick[-1])
    # One wave of blocks: a second would leave most of the GPU idle.
    tiling = options[0]
    chunks = resident_blocks // tiling.tiles
    # Every block merges the sums of all its tile's chunks, so little work is quicker in half as many.
    if chunks >= 4 and tiling.steps <= _HALF_WAVE_STEPS * (chunks // 2):
        chunks //= 2
    chunks = min(chunks, tiling.steps // _FEWEST_STEPS)
    return in_chunks(tiling, max(chunks, ceil_divide(tiling.positions, _LONGEST_CHUNK)))


def in_chunks(whole: Tiling, chunks: int) -> Tiling:
    steps = ceil_divide(whole.steps, chunks)
    return whole._replace(steps=steps, chunks=ceil_divide(whole.steps, steps))


def whole_tiles(extents: tuple[int, int, int], itemsize: int, masked: bool, lanes: int) -> list[Tiling]:
    """The sensible tilings with one chunk, the widest first."""
    outer, channels, inner = extents
    pitch = channels * inner

    def tiling(
        across: bool, lanes: int, tile_channels: int, width: int, positions: int, pitch: int
    ) -> Tiling:
        rows = THREADS // width
        steps, tiles = ceil_divide(positions, rows), ceil_divide(channels, tile_channels)
        planes, place_stride = (rows, 0) if across else divmod(rows * lanes, inner)
        shape = channels, inner, positions, pitch, tile_channels, width
        return Tiling(*shape, steps, tiles, 1, planes * pitch + place_stride, place_stride, lanes, across)

    # The kernels read one flag for each position, which a pack within a plane does not share.
    if inner > 1 and masked:
        return [tiling(False, 1, 1, 1, outer * inner, pitch)]
    # Small planes go side by side, so that whole packs and lines cover them.
    small = inner * itemsize < _LINE or (inner % lanes > 0 and inner <= THREADS // 2)
    if inner > 1 and not (small and pitch % lanes == 0):
        lanes = 1 if inner % lanes else lanes
        return [tiling(False, lanes, 1, 1, outer * inner // lanes, pitch)]
    if pitch % lanes:
        if channels <= MOST_CHANNELS and outer % lanes == 0 and not masked:  # several rows make one
            return [tiling(True, lanes, channels, channels, outer // lanes, pitch * lanes)]
        lanes = 1

    counts = [count for count in (1, 2, 4, 8, 16, MOST_CHANNELS) if count >= lanes]
    narrowest, widest = (
        next((count for count in counts if count * inner * itemsize >= size), MOST_CHANNELS)
        for size in (_SECTOR, _LINE)
    )
    chosen = sorted({min(count, channels) for count in counts if narrowest <= count <= widest}, reverse=True)
    return [tiling(True, lanes, count, count * inner // lanes, outer, pitch) for count in chosen]
