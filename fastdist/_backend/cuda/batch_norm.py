"""Launches batch_norm.cu: at most three kernels in each direction, and no wait."""

import functools
import struct
from typing import Any

import numpy as np

from fastdist._backend.cuda.geometry import lanes_for, tiling_for
from fastdist._backend.cuda.launch import DTYPES, Launcher, Program, address
from fastdist._backend.protocol import Array, Operands

_PROBLEM = struct.Struct("=24qd")  # channels.cu
_MOMENTS = ("moments", "merge_moments", 4)
_GRADIENT_SUMS = ("gradient_sums", "merge_gradient_sums", 2)


@functools.cache
def program(dtype: np.dtype[Any], lanes: int, across: bool) -> Program:
    macros = (("ELEMENT", dtype.name), ("LANES", lanes), ("ACROSS", int(across)))
    return Program(("tiles.cu", "channels.cu", "batch_norm.cu"), macros)


def forward(launch: Launcher, operands: Operands, statistics: Array, y: Array) -> Array:
    measure = statistics is None
    if measure:
        statistics = _per_channel(launch, operands, 3)
    _run(launch, operands, _MOMENTS if measure else None, "normalize", statistics, out=y)
    return statistics


def backward(
    launch: Launcher,
    operands: Operands,
    statistics: Array,
    dy: Array,
    sums: Array,
    dx: Array,
    dresidual: Array,
) -> Array:
    measure = sums is None
    if measure:
        sums = _per_channel(launch, operands, 2)
    summing = _GRADIENT_SUMS if measure else None
    _run(launch, operands, summing, "input_gradient", statistics, dx, sums, dy, dresidual)
    return sums


def _per_channel(launch: Launcher, operands: Operands, rows: int) -> Array:
    """No kernel runs for an empty batch, whose results are zeros."""
    create = launch.cupy.zeros if 0 in operands.extents else launch.cupy.empty
    return create((rows, operands.extents[1]), np.float64)


def _run(
    launch: Launcher,
    operands: Operands,
    summing: tuple[str, str, int] | None,
    writing: str,
    statistics: Array,
    out: Array,
    sums: Array = None,
    dy: Array = None,
    dresidual: Array = None,
) -> None:
    """`summing` is a kernel, the one that merges its chunks, and how many numbers each chunk leaves."""
    extents, dtype = operands.extents, operands.x.dtype
    if 0 in extents:
        return
    x, residual, dy, out, dresidual = map(address, (operands.x, operands.residual, dy, out, dresidual))
    lanes = lanes_for(extents, dtype.itemsize, operands.mask is not None, x | residual | dy | out | dresidual)
    kernels, tiling = program(dtype, lanes, extents[2] == 1), tiling_for(extents, lanes)
    # CuPy's pool gives freed memory only to later work on the same stream, so these may die on return.
    statistics = launch.cupy.ascontiguousarray(statistics)
    partials = None
    if summing and tiling.chunks > 1:
        partials = launch.cupy.empty((summing[2], tiling.chunks, tiling.channels), np.float64)
    problem = _PROBLEM.pack(
        *tiling,
        *(x, residual, dy, address(operands.mask)),
        *_parameter(operands.gamma),
        *_parameter(operands.beta),
        *(out, dresidual, address(statistics), address(sums), address(partials)),
        operands.relu,
        operands.epsilon,
    )
    if summing:
        launch(kernels, summing[0], tiling.blocks, problem)
        if partials is not None:
            launch(kernels, summing[1], tiling.merge_blocks, problem)
    if out or dresidual:
        launch(kernels, writing, tiling.blocks, problem)


def _parameter(array: Array) -> tuple[int, int, int]:
    return (0, 0, 0) if array is None else (address(array), array.strides[0], _type_number(array.dtype))


@functools.cache
def _type_number(dtype: np.dtype[Any]) -> int:
    return DTYPES.index(dtype.name)
