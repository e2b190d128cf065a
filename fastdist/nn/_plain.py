"""Layers without variables."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastdist._arguments import flag
from fastdist._backend import Array, Shape, Window, backend_for
from fastdist._backend.arrays import c_ordered, compute_dtype
from fastdist.nn._layer import Layer, on_this_device, pair, upstream


class ReLU(Layer):
    """``max(x, 0)``. After a batch norm, ``activation="relu"`` does the same for free.

    Examples
    --------
    >>> nn.ReLU()([-1.0, 2.0])
    array([0., 2.])
    """

    _new_dx = True

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        self._saved = x = on_this_device("x", x)
        return backend_for(x).xp.maximum(x, x.dtype.type(0))

    def backward(self, dy: Any, *, input_gradient: bool = True) -> Array:
        """Return the gradient of the last input."""
        x = self._recall()
        if not flag("input_gradient", input_gradient):
            return None
        dx = backend_for(x).xp.where(x <= 0, x.dtype.type(0), upstream(dy, x.shape, x))
        return dx.astype(x.dtype, copy=False)  # CuPy's where widens bfloat16


class Flatten(Layer):
    """Joins all axes but the first.

    Examples
    --------
    >>> nn.Flatten()(np.ones((5, 2, 3))).shape
    (5, 6)
    """

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        x = on_this_device("x", x)
        if x.ndim == 0:
            raise ValueError("x is a scalar, but needs a batch axis.")
        self._saved = x
        return x.reshape(len(x), math.prod(x.shape[1:]))

    def backward(self, dy: Any, *, input_gradient: bool = True) -> Array:
        """Return the gradient of the last input."""
        x = self._recall()
        if not flag("input_gradient", input_gradient):
            return None
        return upstream(dy, (len(x), math.prod(x.shape[1:])), x).reshape(x.shape)


class Pooled(NamedTuple):
    """What `MaxPool2D` saves."""

    shape: Shape
    dtype: np.dtype[Any]
    window: Window
    chosen: Array
    winners: Array
    before_norm: Any = None  # what the BatchNorm saved, if the planner ran the two as one


class MaxPool2D(Layer):
    """The maximum of each `size` × `size` window of channels-last images.

    Windows do not overlap, and rows and columns that fill none are dropped. `size` may be a pair.

    Examples
    --------
    >>> nn.MaxPool2D(2)(np.arange(8.0).reshape(1, 2, 4, 1)).ravel()
    array([5., 7.])
    """

    _new_dx = True

    def __init__(self, size: int | tuple[int, int]) -> None:
        self._size = pair("size", size)

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        x = on_this_device("x", x)
        window = self._window(x.shape)
        y, winners = backend_for(x).max_pool(window, c_ordered(x, compute_dtype(x.dtype)))
        self._saved = Pooled(x.shape, x.dtype, window, y, winners)
        return c_ordered(y, x.dtype)

    def backward(self, dy: Any, *, input_gradient: bool = True) -> Array:
        """Return the gradient of the last input. Of equal maxima, the first gets it all."""
        shape, dtype, window, y, winners, _ = self._recall()
        if not flag("input_gradient", input_gradient):
            return None
        backend = backend_for(y)
        dx = backend.empty(shape, y.dtype)
        backend.max_unpool(window, upstream(dy, y.shape, y), winners, dx)
        return c_ordered(dx, dtype)

    def _window(self, shape: tuple[int, ...]) -> Window:
        height, width = self._size
        _require_images(shape, height, width)
        return Window(self._size, self._size, (0, 0), (shape[1] // height, shape[2] // width))


class GlobalAveragePool(Layer):
    """The mean of each channel of each channels-last image.

    Examples
    --------
    >>> nn.GlobalAveragePool()(np.arange(4.0).reshape(1, 2, 2, 1))
    array([[1.5]])
    """

    _new_dx = True

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        x = on_this_device("x", x)
        _require_images(x.shape, 1, 1)
        self._saved = x
        return x.mean(axis=(1, 2), dtype=np.float64).astype(x.dtype)

    def backward(self, dy: Any, *, input_gradient: bool = True) -> Array:
        """Return the gradient of the last input."""
        x = self._recall()
        if not flag("input_gradient", input_gradient):
            return None
        dx = backend_for(x).empty(x.shape, x.dtype)
        dx[...] = upstream(dy, (len(x), x.shape[3]), x)[:, None, None] / (x.shape[1] * x.shape[2])
        return dx


def _require_images(shape: tuple[int, ...], height: int, width: int) -> None:
    if len(shape) != 4 or shape[1] < height or shape[2] < width:
        raise ValueError(
            f"x has shape {shape}, but must be (batch, height, width, channels), at least {height}×{width}."
        )
