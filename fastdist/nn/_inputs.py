"""Checking what layers and losses are given, and bringing it to their device and dtype."""

from typing import Any

import numpy as np

from fastdist._backend import CPU, Array, Shape, backend_for, move
from fastdist._backend.arrays import FLOAT32, FLOAT64, as_floats, c_ordered
from fastdist._strategy.cluster import current


def layer_dtype(dtype: Any) -> np.dtype[Any]:
    for known in (FLOAT32, FLOAT64):
        if dtype is not None and (dtype == known.name if isinstance(dtype, str) else known == dtype):
            return known
    raise ValueError(f"dtype is {dtype!r}, but must be 'float32' or 'float64'.")


def on_this_device(name: str, value: Any) -> Array:
    """Return floats on the current replica's device."""
    array = as_floats(name, value)
    replica = current.frame and current.frame.replica
    if not replica or (replica.backend is CPU and type(array) is np.ndarray):
        return array
    return move(array, replica.backend)


def like(name: str, value: Any, model: Array) -> Array:
    """Return C-ordered floats with the device and dtype of `model`."""
    if type(value) is type(model) is np.ndarray and value.dtype == model.dtype and value.flags.carray:
        return value
    return c_ordered(move(as_floats(name, value), backend_for(model)), model.dtype)


def upstream(dy: Any, shape: Shape, model: Array) -> Array:
    """Check that `dy` has the shape of the layer's output, and return it `like` the `model` array."""
    array = like("dy", dy, model)
    if array.shape != shape:
        raise ValueError(
            f"dy has shape {array.shape}, but must have the shape of the layer's output, {shape}."
        )
    return array
