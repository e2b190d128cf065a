"""Launches batch_norm.cu: once or twice in each direction, with no wait."""

import functools
import struct
from typing import Any

import numpy as np

from fastdist._backend.cuda.geometry import Tiling, tiling_for, widest_pack
from fastdist._backend.cuda.launch import Launcher, Program, address, vector
from fastdist._backend.protocol import NOWHERE, Array, Destination, Destinations, Operands, Statistics

# channels.cu has these structs, and the enum.
_TILING, _PROBLEM = struct.Struct("=11q"), struct.Struct("=13qd")
_GIVEN, _BACKWARD, _WORD = struct.Struct("=6q"), struct.Struct("=10q"), struct.Struct("=q")
_KNOWN, _MEASURED, _PARTIALS = map(_WORD.pack, range(3))
_NOT_GIVEN = bytes(_GIVEN.size)
_PARTIAL_BYTES = {"forward": 32, "backward": 16}
_FLOAT64 = np.dtype(np.float64)


@functools.cache
def program(dtype: np.dtype[Any], lanes: int, across: bool) -> Program:
    macros = (("ELEMENT", dtype.name), ("LANES", lanes), ("ACROSS", int(across)))
    return Program(("tiles.cu", "teams.cu", "channels.cu", "batch_norm.cu"), macros)


def forward(launch: Launcher, operands: Operands, statistics: Statistics | None, y: Array) -> Statistics:
    source = _KNOWN
    if statistics is None:
        source, statistics = _MEASURED, Statistics(_per_channel(launch, operands, 3))
    _run(launch, "forward", source, operands, statistics, y, _NOT_GIVEN)
    return statistics


def inference(launch: Launcher, operands: Operands, mean: Array, variance: Array, y: Array) -> Statistics:
    statistics = Statistics(_per_channel(launch, operands, 3), True)
    if 0 in operands.extents:
        statistics.packed[0], statistics.packed[1] = mean, variance
    _run(launch, "forward", _KNOWN, operands, statistics, y, _GIVEN.pack(*vector(mean), *vector(variance)))
    return statistics


def backward(
    launch: Launcher,
    operands: Operands,
    statistics: Statistics,
    dy: Array,
    sums: Array,
    dx: Array,
    dresidual: Array,
    destinations: Destinations = NOWHERE,
) -> Array:
    source, (dgamma, dbeta) = _KNOWN, destinations
    if sums is None:
        source, sums = _MEASURED, _per_channel(launch, operands, 2)
    if 0 in operands.extents:
        for destination in filter(None, destinations):
            destination.take(0)
    dresidual = address(dresidual)
    rest = _BACKWARD.pack(sums.data.ptr, dresidual, *_destination(dgamma), *_destination(dbeta))
    _run(launch, "backward", source, operands, statistics, dx, rest, dy.data.ptr, dresidual)
    return sums


def _destination(destination: Destination | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if destination is None else (*vector(destination.array), destination.add)


def _per_channel(launch: Launcher, operands: Operands, rows: int) -> Array:
    """No kernel runs for an empty batch, whose results are zeros."""
    create = launch.cupy.zeros if 0 in operands.extents else launch.cupy.ndarray
    return create((rows, operands.extents[1]), _FLOAT64)


@functools.lru_cache(maxsize=1024)
def _plan(
    extents: tuple[int, int, int], dtype: np.dtype[Any], masked: bool, misalignment: int, resident_blocks: int
) -> tuple[Program, Tiling, bytes]:
    aligned = misalignment % (widest_pack(dtype.itemsize) * dtype.itemsize) == 0
    tiling = tiling_for(extents, dtype.itemsize, masked, aligned, resident_blocks)
    return program(dtype, tiling.lanes, tiling.across), tiling, _TILING.pack(*tiling[:-2])


def _run(
    launch: Launcher,
    name: str,
    source: bytes,
    operands: Operands,
    statistics: Statistics,
    out: Array,
    rest: bytes,
    dy: int = 0,
    dresidual: int = 0,
) -> None:
    """`rest` is what this direction's struct has after its partials."""
    if 0 in operands.extents:
        return
    x, mask, out = operands.x.data.ptr, address(operands.mask), address(out)
    # Backward needs the residual only to redo the ReLU.
    residual = address(operands.residual) if operands.relu or not dy else 0
    misalignment = (x | residual | dy | out | dresidual) % 16
    kernels, tiling, problem = _plan(
        operands.extents, operands.x.dtype, mask != 0, misalignment, launch.resident_blocks
    )
    problem += _PROBLEM.pack(
        *(x, residual, dy, mask),
        *vector(operands.gamma),
        *vector(operands.beta),
        *(out, statistics.packed.data.ptr, operands.relu, operands.epsilon),
    )
    blocks = tiling.tiles * tiling.chunks
    if source is _KNOWN or tiling.chunks == 1:
        launch(kernels, name, blocks, source + problem + _WORD.pack(0) + rest)
        return
    # CuPy's pool gives freed memory only to later work on the same stream, so this may die on return.
    partials = launch.cupy.cuda.alloc(tiling.chunks * tiling.channels * _PARTIAL_BYTES[name])
    problem += _WORD.pack(partials.ptr) + rest
    launch(kernels, name, blocks, _MEASURED + problem)
    launch(kernels, name, blocks if out else tiling.tiles, _PARTIALS + problem)
