"""Convolution and pooling as array expressions. `xp` is CuPy, and NumPy runs them just as well."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from fastdist._backend.protocol import Array, Window

PATCH_BYTES = 1 << 28  # many, because launches cost more than cache misses


def convolve(xp: Any, window: Window, images: Array, weight: Array, y: Array) -> None:
    for some, patches in _pieces(xp, window, images):
        _fill_patches(window, images[some], patches)
        xp.matmul(patches, _matrix(weight), out=_matrix(y[some]))


def weight_gradient(xp: Any, window: Window, images: Array, dy: Array) -> Array:
    gradient = xp.zeros((math.prod(window.size) * images.shape[3], dy.shape[3]), dy.dtype)
    for some, patches in _pieces(xp, window, images):
        _fill_patches(window, images[some], patches)
        gradient += xp.matmul(patches.T, _matrix(dy[some]))
    return gradient.reshape(*window.size, images.shape[3], dy.shape[3])


def input_gradient(xp: Any, window: Window, dy: Array, weight: Array, dx: Array, adds: bool = False) -> None:
    if not adds:
        dx.fill(0)
    for some, patches in _pieces(xp, window, dx):
        xp.matmul(_matrix(dy[some]), _matrix(weight).T, out=patches)
        for pixels, places in _pairs(window, dx[some], patches):
            pixels += places


def max_pool(xp: Any, window: Window, images: Array, pooled: Array, winners: Array) -> None:
    corner, *others = _pooled_pixels(window, images)
    pooled[...] = corner
    winners.fill(0)
    for place, pixels in enumerate(others, 1):
        better = (pixels > pooled) | xp.isnan(pixels)
        xp.copyto(pooled, pixels, where=better)
        xp.copyto(winners, winners.dtype.type(place), where=better)


def max_unpool(xp: Any, window: Window, pooled: Array, winners: Array, images: Array) -> None:
    images.fill(0)
    for place, pixels in enumerate(_pooled_pixels(window, images)):
        xp.copyto(pixels, pooled, where=winners == place)


def _matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _pieces(xp: Any, window: Window, images: Array) -> Iterator[tuple[slice, Array]]:
    """Some images at a time, with room for their patches."""
    rows, columns = math.prod(window.output), math.prod(window.size) * images.shape[3]
    step = max(1, PATCH_BYTES // (rows * columns * images.itemsize))
    room = xp.empty((min(step, len(images)) * rows, columns), images.dtype)
    for start in range(0, len(images), step):
        yield slice(start, start + step), room[: min(step, len(images) - start) * rows]


def _fill_patches(window: Window, images: Array, patches: Array) -> None:
    if any(_overhangs(window, images)):
        patches.fill(0)
    for pixels, places in _pairs(window, images, patches):
        places[...] = pixels


def _pooled_pixels(window: Window, images: Array) -> Iterator[Array]:
    """For each place in the window, a view of the pixels that it covers."""
    for (_, rows), (_, columns) in itertools.product(*(_spans(window, images, axis) for axis in (0, 1))):
        yield images[:, rows, columns]


def _pairs(window: Window, images: Array, patches: Array) -> Iterator[tuple[Array, Array]]:
    """For each place in the window, views of the pixels that it covers and of their copies in the patches."""
    patches = patches.reshape(len(images), *window.output, *window.size, images.shape[3])
    for y, (out_rows, rows) in enumerate(_spans(window, images, 0)):
        for x, (out_columns, columns) in enumerate(_spans(window, images, 1)):
            yield images[:, rows, columns], patches[:, out_rows, out_columns, y, x]


def _spans(window: Window, images: Array, axis: int) -> list[tuple[slice, slice]]:
    """For each place along one side of the window: the outputs where it is not on padding, and its pixels."""
    stride, spans = window.stride[axis], []
    for offset in range(-window.padding[axis], window.size[axis] - window.padding[axis]):
        first = max(0, -(offset // stride))
        stop = max(first, min(window.output[axis], (images.shape[1 + axis] - 1 - offset) // stride + 1))
        spans.append((slice(first, stop), slice(first * stride + offset, stop * stride + offset, stride)))
    return spans


def _overhangs(window: Window, images: Array) -> Iterator[bool]:
    for axis in (0, 1):
        yield any(outputs != slice(0, window.output[axis]) for outputs, _ in _spans(window, images, axis))
