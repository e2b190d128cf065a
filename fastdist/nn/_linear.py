"""Layers that are matrix products."""

from typing import Any

import numpy as np

from fastdist._arguments import choice, flag, integer
from fastdist._backend import Array, Window, backend_for
from fastdist._distribute.storage import storage_of
from fastdist._distribute.variable import Variable
from fastdist.nn import _planner
from fastdist.nn._layer import Layer, layer_dtype, like, pair, random_weight, upstream


class _Linear(Layer):
    weight: Variable
    bias: Variable | None

    def _create(self, shape: tuple[int, ...], bias: bool, dtype: Any, seed: int | None) -> None:
        bias, dtype = flag("bias", bias), layer_dtype(dtype)
        self.weight = random_weight(shape, dtype, seed)
        self.bias = Variable(np.zeros(shape[-1], dtype), name="bias") if bias else None

    def backward(self, dy: Any, *, input_gradient: bool = True) -> Array:
        """Return the gradient of the last input, and add to the parameters' ``grad``."""
        return self._backward(dy, flag("input_gradient", input_gradient))

    def _backward(self, dy: Any, need_dx: bool) -> Array:
        raise NotImplementedError

    def _add_bias(self, y: Array) -> Array:
        if self.bias is not None:
            y += storage_of(self.bias).current()
        return y

    def _sum_for_bias(self, dy: Array) -> None:
        if self.bias is not None:
            storage_of(self.bias).gradient().add(dy.reshape(-1, dy.shape[-1]).sum(axis=0, dtype=np.float64))


class Dense(_Linear):
    """``x @ weight + bias`` over the last axis.

    Parameters
    ----------
    in_features, out_features : int
        The shape of ``weight``.
    bias : bool
    dtype : {"float32", "float64"}
        Inputs are converted to it.
    seed : int, optional
        For the weights, which start uniform within ``1 / sqrt(in_features)``.

    Examples
    --------
    >>> nn.Dense(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    _new_dx = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        shape = (integer("in_features", in_features, 1), integer("out_features", out_features, 1))
        self._create(shape, bias, dtype, seed)

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        weight = storage_of(self.weight).current()
        x = like("x", x, weight)
        if x.shape[-1:] != weight.shape[:1]:
            raise ValueError(
                f"x has shape {x.shape}, but its last axis must be in_features, {len(weight)}. "
                "For images, put nn.Flatten() first."
            )
        self._saved = _, hint = x, _planner.beside_convolutions()
        y = _product(x.reshape(-1, len(weight)), weight, hint)
        return self._add_bias(y.reshape(*x.shape[:-1], weight.shape[1]))

    def _backward(self, dy: Any, need_dx: bool) -> Array:
        (x, hint), weight = self._recall(), storage_of(self.weight).current()
        dy = upstream(dy, (*x.shape[:-1], weight.shape[1]), weight).reshape(-1, weight.shape[1])
        storage_of(self.weight).gradient().add_product(x.reshape(-1, len(weight)).T, dy, hint)
        self._sum_for_bias(dy)
        return _product(dy, weight.T, hint).reshape(x.shape) if need_dx else None


def _product(a: Array, b: Array, beside_convolutions: bool) -> Array:
    backend = backend_for(a)
    out = backend.empty((len(a), b.shape[1]), a.dtype)
    backend.product(a, b, out, beside_convolutions)
    return out


class Conv2D(_Linear):
    """A convolution over channels-last images, (batch, height, width, channels).

    Parameters
    ----------
    in_channels, out_channels : int
    kernel_size, stride : int or (int, int)
        ``weight`` is (kernel height, kernel width, in_channels, out_channels).
    padding : {"same", "valid"}
        "same" gives ``ceil(size / stride)`` outputs; an odd zero goes below or to the right.
    bias : bool
    dtype : {"float32", "float64"}
    seed : int, optional

    Examples
    --------
    >>> nn.Conv2D(1, 4, 3, stride=2)(np.ones((5, 7, 7, 1))).shape
    (5, 4, 4, 4)
    """

    _convolves = _new_dx = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        padding: str = "same",
        bias: bool = True,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        self._stride, self._padding = pair("stride", stride), choice("padding", padding, ("same", "valid"))
        channels = (integer("in_channels", in_channels, 1), integer("out_channels", out_channels, 1))
        self._create((*pair("kernel_size", kernel_size), *channels), bias, dtype, seed)

    def forward(self, x: Any, training: bool) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        weight = storage_of(self.weight).current()
        x = like("x", x, weight)
        window = self._window(x.shape)
        self._saved = x, window
        return self._add_bias(backend_for(weight).convolve(window, x, weight))

    def _backward(self, dy: Any, need_dx: bool) -> Array:
        (x, window), weight = self._recall(), storage_of(self.weight).current()
        backend = backend_for(weight)
        dy = upstream(dy, (len(x), *window.output, weight.shape[3]), weight)
        storage_of(self.weight).gradient().add(backend.weight_gradient(window, x, dy))
        self._sum_for_bias(dy)
        return backend.input_gradient(window, dy, weight, x.shape) if need_dx else None

    def _window(self, shape: tuple[int, ...]) -> Window:
        height, width, channels, _ = self.weight.shape
        least = (height, width) if self._padding == "valid" else (1, 1)
        if len(shape) != 4 or shape[3] != channels or shape[1] < least[0] or shape[2] < least[1]:
            raise ValueError(
                f"x has shape {shape}, but must be (batch, height, width, {channels}), at least "
                f"{least[0]}×{least[1]}. Images are channels-last."
            )
        outputs, pads = [], []
        for extent, size, stride, smallest in zip(
            shape[1:3], (height, width), self._stride, least, strict=True
        ):
            outputs.append((extent - smallest) // stride + 1)
            pads.append(max((outputs[-1] - 1) * stride + size - extent, 0) // 2)
        return Window((height, width), self._stride, (pads[0], pads[1]), (outputs[0], outputs[1]))
