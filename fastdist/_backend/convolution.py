"""Convolution on the CPU: matrix products that read the patches where they lie in the padded images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.protocol import Shape, Window
from fastdist._core import aligned_empty

_Array: TypeAlias = NDArray[Any]
Multiply: TypeAlias = Callable[..., None]  # that of _kernels/vector.pyi, with its threads given


@dataclass(frozen=True, slots=True)
class Axis:
    """Index i is at element `starts[i // length] + i % length * step` of a C-ordered array."""

    starts: NDArray[np.int64]
    length: int
    step: int


def convolve(multiply: Multiply, window: Window, images: _Array, weight: _Array) -> _Array:
    padded = _padded(window, images)
    y = aligned_empty((len(images), *window.output, weight.shape[3]), images.dtype)
    multiply(padded, *_patches(window, padded.shape), _matrix(weight), y, _rows(y), 0)
    return y


def weight_gradient(multiply: Multiply, window: Window, images: _Array, dy: _Array) -> _Array:
    padded = _padded(window, images)
    gradient = np.zeros((*window.size, images.shape[3], dy.shape[3]), images.dtype)
    corners, places = _patches(window, padded.shape)
    multiply(padded, places, corners, _matrix(dy), gradient, _rows(gradient), 0)
    return gradient


def input_gradient(multiply: Multiply, window: Window, dy: _Array, weight: _Array, shape: Shape) -> _Array:
    padded, inside = _zeros_around(window, shape, dy.dtype)
    corners, places = _patches(window, padded.shape)
    channels, of_one_image = _run(dy.shape[3], 1), window.output[0] * window.output[1]
    for start, line in zip(places.starts, weight, strict=True):  # a line of a patch has no gaps
        targets = Axis(corners.starts + start, corners.length, corners.step)
        multiply(dy, _rows(dy), channels, _matrix(line).T, padded, targets, of_one_image)
    dx = aligned_empty(shape, dy.dtype)
    dx[...] = inside
    return dx


def _patches(window: Window, shape: Shape) -> tuple[Axis, Axis]:
    """The first element of every patch, and the places of a patch's elements from there."""
    count, height, width, channels = shape
    pitch = width * channels
    lines = np.add.outer(np.arange(count) * height, np.arange(window.output[0]) * window.stride[0])
    corners = Axis(lines.ravel() * pitch, window.output[1], window.stride[1] * channels)
    return corners, Axis(np.arange(window.size[0]) * pitch, window.size[1] * channels, 1)


def _padded(window: Window, images: _Array) -> _Array:
    if _padded_shape(window, images.shape) == images.shape:
        return images
    padded, inside = _zeros_around(window, images.shape, images.dtype)
    inside[...] = images
    return padded


def _zeros_around(window: Window, shape: Shape, dtype: np.dtype[Any]) -> tuple[_Array, _Array]:
    """Padded images of zeros, and the view of them that has `shape`."""
    padded, (top, left) = aligned_empty(_padded_shape(window, shape), dtype), window.padding
    padded.view(np.uint8).fill(0)  # bytes get memset
    return padded, padded[:, top : top + shape[1], left : left + shape[2]]


def _padded_shape(window: Window, shape: Shape) -> Shape:
    sides = zip(shape[1:3], window.padding, window.output, window.stride, window.size, strict=True)
    height, width = (max(n + pad, (outputs - 1) * stride + size) for n, pad, outputs, stride, size in sides)
    return shape[0], height, width, shape[3]


def _matrix(array: _Array) -> _Array:
    return array.reshape(-1, array.shape[-1])


def _rows(array: _Array) -> Axis:
    return _run(array.size // array.shape[-1], array.shape[-1])


def _run(length: int, step: int) -> Axis:
    return Axis(np.zeros(1, np.int64), length, step)
