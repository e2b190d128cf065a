"""The convolutions of `nn`, whose weights are C-ordered (height, width, inputs, outputs)."""

import functools
from typing import NamedTuple

import numpy as np

from fastdist._backend.layers import choices
from fastdist._backend.layers.geometry import Geometry
from fastdist._backend.layers.layouts import Array, with_adjacent_channels
from fastdist._backend.layers.methods import Direct, MergedTaps, Winograd, build_for_one_group
from fastdist._backend.layers.schedule import Leaves, Sum
from fastdist._backend.protocol import Rectified, Shape, Window


class _ChosenMethods(NamedTuple):
    geometry: Geometry
    method: Direct | MergedTaps | Winograd
    gradient_method: Direct | MergedTaps | Winograd


def takes_rectified(window: Window, image: Shape, weight: Array) -> bool:
    """Return whether a convolution of such images may be given them as `Rectified`."""
    layer = _layer(window, image, weight.shape[3], weight.dtype)
    return isinstance(layer.method, Winograd) and isinstance(layer.gradient_method, Winograd)


def convolve(window: Window, images: Array | Rectified, weight: Array, y: Array) -> None:
    method = _layer(window, images.shape[1:], y.shape[3], weight.dtype).method
    if len(y) == 0:
        return
    if isinstance(images, Rectified):
        assert isinstance(method, Winograd)
        method.forward(images.x, _by_output(weight), None, y, images.coefficients)
    else:
        method.forward(with_adjacent_channels(images), _by_output(weight), None, y)


def input_gradient(window: Window, dy: Array, weight: Array, dx: Array, adds: bool = False) -> None:
    method = _layer(window, dx.shape[1:], dy.shape[3], weight.dtype).method
    if len(dy) > 0:
        method.input_gradient(with_adjacent_channels(dy), _by_output(weight), None, dx, adds)


def weight_gradients(window: Window, images: Array | Rectified, dy: Array, leaves: Leaves) -> list[Sum]:
    """Return the weight's gradient for each subtree of the grains, whose edges count images."""
    if len(dy) == 0:
        return []
    method = _layer(window, images.shape[1:], dy.shape[3], dy.dtype).gradient_method
    dy = with_adjacent_channels(dy)
    if isinstance(images, Rectified):
        assert isinstance(method, Winograd)
        sums = method.weight_gradient(images.x, dy, leaves, False, images.coefficients)
    else:
        sums = method.weight_gradient(with_adjacent_channels(images), dy, leaves, False)
    return [(node, values.transpose(1, 2, 0)) for node, values in sums]


def weight_gradient(window: Window, images: Array | Rectified, dy: Array) -> Array:
    shape = *window.size, images.shape[3], dy.shape[3]
    if len(dy) == 0:
        return np.zeros(shape, dy.dtype)
    geometry = _layer(window, images.shape[1:], dy.shape[3], dy.dtype).geometry
    leaves = Leaves.evenly(len(dy), choices.count_grains(geometry, len(dy)))
    ((_, total),) = weight_gradients(window, images, dy, leaves)
    return total.reshape(shape)


@functools.lru_cache(maxsize=1024)
def _layer(window: Window, image: Shape, outputs: int, dtype: np.dtype[np.generic]) -> _ChosenMethods:
    if dtype.char not in "fd":
        raise TypeError(f"A convolution's weight has dtype {dtype}. Give it a float32 or float64 Variable.")
    height, width, inputs = image
    geometry = Geometry(
        inputs, outputs, 1, (height, width), window.output, window.size, window.stride, window.padding
    )
    name = choices.cheapest_method(geometry, choices.PICTURES_OF_A_CALL)
    gradient_name = choices.cheapest_method(geometry, choices.PICTURES_OF_A_GRAIN)
    return _ChosenMethods(
        geometry, build_for_one_group(name, geometry), build_for_one_group(gradient_name, geometry)
    )


def _by_output(weight: Array) -> Array:
    """Return a view of a weight as the methods take it: (outputs, taps, inputs)."""
    return weight.reshape(-1, *weight.shape[2:]).transpose(2, 0, 1)
