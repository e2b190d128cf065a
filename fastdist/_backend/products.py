"""Plain products and convolutions by the CPU's product kernel, which reads patches where they lie."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.protocol import Shape, Window
from fastdist._core import aligned_empty

_Array: TypeAlias = NDArray[Any]
Multiply: TypeAlias = Callable[..., None]  # that of _kernels/vector.pyi, with its threads given

PIECE_BYTES = 1 << 20  # of padded images at a time, so that they stay in the cache
_ORIGIN = np.zeros(1, np.int64)


@dataclass(frozen=True, slots=True)
class Axis:
    """Index i is at element `starts[i // length] + i % length * step` of a C-ordered array."""

    starts: NDArray[np.int64]
    length: int
    step: int


def product(multiply: Multiply, a: _Array, b: _Array, out: _Array) -> None:
    if len(b) == 0:
        out.fill(0)
    elif b.flags.c_contiguous:
        rows, terms = (
            Axis(_ORIGIN, n, step // a.itemsize) for n, step in zip(a.shape, a.strides, strict=True)
        )
        multiply(a, rows, terms, b, out, _rows(out.shape))
    else:  # transposing a batch costs less than transposing the weights
        transposed = aligned_empty(out.shape[::-1], out.dtype)
        product(multiply, b.T, np.ascontiguousarray(a.T), transposed)
        out[...] = transposed.T


def convolve(multiply: Multiply, window: Window, images: _Array, weight: _Array) -> _Array:
    y = aligned_empty((len(images), *window.output, weight.shape[3]), images.dtype)
    for some, padded in _padded_pieces(window, images, weight.size):
        multiply(padded, *_patches(window, padded.shape), _matrix(weight), y[some], _rows(y[some].shape))
    return y


def weight_gradient(multiply: Multiply, window: Window, images: _Array, dy: _Array) -> _Array:
    gradient = np.zeros((*window.size, images.shape[3], dy.shape[3]), images.dtype)
    for some, padded in _padded_pieces(window, images, gradient.size):
        corners, places = _patches(window, padded.shape)
        multiply(padded, places, corners, _matrix(dy[some]), gradient, _rows(gradient.shape), add=True)
    return gradient


def input_gradient(multiply: Multiply, window: Window, dy: _Array, weight: _Array, shape: Shape) -> _Array:
    dx, of_one_image = aligned_empty(shape, dy.dtype), math.prod(window.output)
    channels = Axis(_ORIGIN, dy.shape[3], 1)
    lines = np.ascontiguousarray(weight.reshape(len(weight), -1, dy.shape[3]).mT)
    for some, padded, inside in _pieces(window, dx, weight.size):
        _clear(padded)
        corners, places = _patches(window, padded.shape)
        rows = _rows(dy[some].shape)
        for start, line in zip(places.starts, lines, strict=True):  # a line of a patch has no gaps
            multiply(dy[some], rows, channels, line, padded.ravel()[start:], corners, True, of_one_image)
        dx[some] = inside
    return dx


def _pieces(window: Window, images: _Array, weights: int) -> Iterator[tuple[slice, _Array, _Array]]:
    """A few images at a time: their numbers, room for them with their padding, and their place in it.

    The room is the same for all, and starts as zeros.
    """
    (count, height, width, _), (top, left) = images.shape, window.padding
    shape = _padded_shape(window, images.shape)[1:]
    # Each piece packs all the weights again.
    step = max(1, max(PIECE_BYTES // images.itemsize, 4 * weights) // math.prod(shape))
    room = aligned_empty((min(step, count), *shape), images.dtype)
    _clear(room)
    for start in range(0, count, step):
        padded = room[: count - start]
        yield slice(start, start + step), padded, padded[:, top : top + height, left : left + width]


def _padded_pieces(window: Window, images: _Array, weights: int) -> Iterator[tuple[slice, _Array]]:
    if _padded_shape(window, images.shape) == images.shape:
        yield slice(None), images
        return
    for some, padded, inside in _pieces(window, images, weights):
        inside[...] = images[some]
        yield some, padded


@functools.lru_cache(maxsize=256)
def _patches(window: Window, shape: Shape) -> tuple[Axis, Axis]:
    """The first element of every patch, and the places of a patch's elements from there."""
    count, height, width, channels = shape
    pitch = width * channels
    lines = np.add.outer(np.arange(count) * height, np.arange(window.output[0]) * window.stride[0])
    corners = Axis(lines.ravel() * pitch, window.output[1], window.stride[1] * channels)
    return corners, Axis(np.arange(window.size[0]) * pitch, window.size[1] * channels, 1)


def _padded_shape(window: Window, shape: Shape) -> Shape:
    sides = zip(shape[1:3], window.padding, window.output, window.stride, window.size, strict=True)
    height, width = (max(n + pad, (outputs - 1) * stride + size) for n, pad, outputs, stride, size in sides)
    return shape[0], height, width, shape[3]


def _matrix(array: _Array) -> _Array:
    return np.ascontiguousarray(array).reshape(-1, array.shape[-1])


def _rows(shape: Shape) -> Axis:
    return Axis(_ORIGIN, math.prod(shape[:-1]), shape[-1])


def _clear(array: _Array) -> None:
    array.view(np.uint8).fill(0)  # bytes get memset
