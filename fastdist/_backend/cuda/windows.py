"""Launches windows.cu. A convolution is a product of its patches, which cuBLAS takes."""

import functools
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastdist._backend.cuda.geometry import ceil_divide
from fastdist._backend.cuda.launch import THREADS, Launcher, Program, address
from fastdist._backend.protocol import Array, Window

PATCH_BYTES = 1 << 28  # many, because launches cost more than cache misses
_WINDOWS = struct.Struct("=16q")


@functools.cache
def program(dtype: np.dtype[Any]) -> Program:
    return Program(("windows.cu",), (("ELEMENT", dtype.name),))


def convolve(launch: Launcher, window: Window, images: Array, weight: Array, y: Array) -> None:
    for patches, some_images, some_y in _pieces(launch, window, images, y):
        _for_each_output(launch, "fill_patches", window, some_images, patches)
        launch.cupy.matmul(patches, _matrix(weight), out=_matrix(some_y))


def weight_gradient(launch: Launcher, window: Window, images: Array, dy: Array) -> Array:
    shape, total = (*window.size, images.shape[3], dy.shape[3]), None
    for patches, some_images, some_dy in _pieces(launch, window, images, dy):
        _for_each_output(launch, "fill_patches", window, some_images, patches)
        part = launch.cupy.matmul(patches.T, _matrix(some_dy))
        total = part if total is None else total + part
    return launch.cupy.zeros(shape, dy.dtype) if total is None else total.reshape(shape)


def input_gradient(
    launch: Launcher, window: Window, dy: Array, weight: Array, dx: Array, adds: bool = False
) -> None:
    for patches, some_dx, some_dy in _pieces(launch, window, dx, dy):
        launch.cupy.matmul(_matrix(some_dy), _matrix(weight).T, out=patches)
        _run(launch, "add_up_patches", some_dx.size, window, some_dx, patches, None, adds)


def max_pool(launch: Launcher, window: Window, images: Array, pooled: Array, winners: Array) -> None:
    _for_each_output(launch, "max_pool", window, images, pooled, winners)


def max_unpool(launch: Launcher, window: Window, pooled: Array, winners: Array, images: Array) -> None:
    _run(launch, "max_unpool", images.size, window, images, pooled, winners)


def _for_each_output(
    launch: Launcher, name: str, window: Window, images: Array, values: Array, winners: Array = None
) -> None:
    threads = images.shape[0] * math.prod(window.output) * images.shape[3]
    _run(launch, name, threads, window, images, values, winners)


def _run(
    launch: Launcher,
    name: str,
    threads: int,
    window: Window,
    images: Array,
    values: Array,
    winners: Array,
    adds: bool = False,
) -> None:
    if threads > 0:
        arrays = address(images), address(values), address(winners)
        sizes = *images.shape, *window.size, *window.stride, *window.padding, *window.output
        launch(
            program(images.dtype), name, ceil_divide(threads, THREADS), _WINDOWS.pack(*arrays, *sizes, adds)
        )


def _matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _pieces(launch: Launcher, window: Window, images: Array, outputs: Array) -> Iterator[tuple[Array, ...]]:
    """Give room for some images' patches, with those images and their outputs."""
    count, rows, columns = images.shape[0], math.prod(window.output), math.prod(window.size) * images.shape[3]
    step = max(1, PATCH_BYTES // (rows * columns * images.itemsize))
    room = launch.cupy.ndarray((min(step, count) * rows, columns), images.dtype)
    if 0 < count <= step:  # each view would cost about as much as a launch
        yield room, images, outputs
        return
    for start in range(0, count, step):
        some = slice(start, start + step)
        yield room[: min(step, count - start) * rows], images[some], outputs[some]
