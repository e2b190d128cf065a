"""Convolutions by the CPU's product kernel, which reads patches where they lie."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.protocol import Shape, Window
from fastdist._core import aligned_empty, transpose

_Array: TypeAlias = NDArray[Any]
Multiply: TypeAlias = Callable[..., None]  # that of _kernels/vector.pyi, with its threads given

PIECE_BYTES = 1 << 20  # of padded images at a time, so that they stay in the cache
_FEW_TAPS = 75  # 5×5 of three channels
_ORIGIN = np.zeros(1, np.int64)


@dataclass(frozen=True, slots=True)
class Axis:
    """Index i is at element `starts[i // length] + i % length * step` of a C-ordered array."""

    starts: NDArray[np.int64]
    length: int
    step: int


def convolve(multiply: Multiply, window: Window, images: _Array, weight: _Array, y: _Array) -> None:
    for some, padded in _padded_pieces(window, images, weight.size):
        multiply(padded, *_patches(window, padded.shape), _matrix(weight), y[some], _rows(y[some].shape))


def weight_gradient(multiply: Multiply, window: Window, images: _Array, dy: _Array) -> _Array:
    gradient = np.zeros((*window.size, images.shape[3], dy.shape[3]), images.dtype)
    for some, padded in _padded_pieces(window, images, gradient.size):
        corners, places = _patches(window, padded.shape)
        multiply(padded, places, corners, _matrix(dy[some]), gradient, _rows(gradient.shape), add=True)
    return gradient


def input_gradient(multiply: Multiply, window: Window, dy: _Array, weight: _Array, dx: _Array) -> None:
    """Convolve dy, for each place in the stride, with the weights that reach it, flipped."""
    if math.prod(weight.shape[:3]) <= _FEW_TAPS and dx.shape[3] < 4:
        _scattered_gradient(multiply, window, dy, weight, dx)
        return
    over_dy, phases = _phases(window, dx.shape[1:3])
    if len(phases) < math.prod(window.stride):
        _clear(dx)
    flipped = weight[::-1, ::-1].swapaxes(2, 3)
    matrices = [_matrix(flipped[phase.taps]) for phase in phases]
    for some, padded in _padded_pieces(over_dy, dy, weight.size):
        for phase, matrix in zip(phases, matrices, strict=True):
            pixels = dx[some, phase.first[0] :, phase.first[1] :]
            multiply(
                padded[:, phase.corner[0] :, phase.corner[1] :],
                *_patches(phase.window, padded.shape),
                matrix,
                pixels,
                _patches(phase.over_dx, (len(padded), *dx.shape[1:]))[0],
            )


def _scattered_gradient(multiply: Multiply, window: Window, dy: _Array, weight: _Array, dx: _Array) -> None:
    """So few channels would leave most of a vector idle. Here the vectors run along the pixels instead."""
    (top, left), (down, across), (rows, columns) = window.padding, window.stride, window.output
    shape, taps = dx.shape, _matrix(weight)
    step = max(1, PIECE_BYTES // (math.prod(dy.shape[1:]) * dy.itemsize))
    for start in range(0, len(dy), step):
        some = dy[start : start + step]
        terms = aligned_empty((len(taps), some.size // taps.shape[1]), dy.dtype)
        transpose(_matrix(some), by_channel := aligned_empty((taps.shape[1], terms.shape[1]), dy.dtype))
        multiply(taps, _rows(taps.shape), _line(taps.shape[1], 1), by_channel, terms, _rows(terms.shape))
        terms = terms.reshape(*weight.shape[:3], *some.shape[:3])
        padded = np.zeros((shape[3], len(some), *_padded_shape(window, shape)[1:3]), dy.dtype)
        with np.errstate(all="ignore"):
            for i, j in np.ndindex(window.size):
                padded[:, :, i::down, j::across][:, :, :rows, :columns] += terms[i, j]
        dx[start : start + step] = padded[:, :, top:, left:][:, :, : shape[1], : shape[2]].transpose(
            1, 2, 3, 0
        )


class _Phase(NamedTuple):
    """The pixels of dx that are whole strides from `first`."""

    first: Shape
    over_dx: Window
    taps: tuple[slice, ...]  # of the flipped weights
    corner: Shape  # of the first patch of the padded dy
    window: Window


@functools.lru_cache(maxsize=256)
def _phases(window: Window, image: Shape) -> tuple[Window, list[_Phase]]:
    """A window that pads dy enough for all the phases, and those of them that any weight reaches."""
    sides, margins, extents = [], [], []
    for extent, size, stride, padding in zip(image, window.size, window.stride, window.padding, strict=True):
        margin, side = (size - 1) // stride, []
        for first in range(min(stride, extent)):
            last_output, first_tap = divmod(first + padding, stride)
            if taps := len(range(first_tap, size, stride)):
                flipped = slice((size - 1 - first_tap) % stride, None, stride)
                pixels = len(range(first, extent, stride))
                side.append((first, flipped, margin + last_output - taps + 1, taps, pixels))
        sides.append(side)
        margins.append(margin)
        extents.append(max(corner + taps + pixels - 1 for _, _, corner, taps, pixels in side))
    phases = []
    for both in itertools.product(*sides):
        first, flipped, corner, taps, pixels = zip(*both, strict=True)
        over_dx = Window((1, 1), window.stride, (0, 0), pixels)
        phases.append(_Phase(first, over_dx, flipped, corner, Window(taps, (1, 1), (0, 0), pixels)))
    return Window((1, 1), (1, 1), (margins[0], margins[1]), (extents[0], extents[1])), phases


def _padded_pieces(window: Window, images: _Array, weights: int) -> Iterator[tuple[slice, _Array]]:
    """A few images at a time: their numbers, and a copy of them with their padding."""
    (count, height, width, _), (top, left) = images.shape, window.padding
    shape = _padded_shape(window, images.shape)
    if shape == images.shape:
        yield slice(None), images
        return
    # Each piece packs all the weights again.
    step = max(1, max(PIECE_BYTES // images.itemsize, 4 * weights) // math.prod(shape[1:]))
    room = aligned_empty((min(step, count), *shape[1:]), images.dtype)
    _clear(room)
    for start in range(0, count, step):
        padded = room[: count - start]
        padded[:, top : top + height, left : left + width] = images[start : start + step]
        yield slice(start, start + step), padded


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
    return _line(math.prod(shape[:-1]), shape[-1])


@functools.lru_cache(maxsize=1024)
def _line(length: int, step: int) -> Axis:
    return Axis(_ORIGIN, length, step)


def _clear(array: _Array) -> None:
    array.view(np.uint8).fill(0)  # bytes get memset
