"""Arrays in the layouts that the kernels take, without a copy where they already lie so."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from fastdist._backend.cpu import layer_kernels
from fastdist._core import aligned_empty
from fastdist._threads import get_num_threads

Array: TypeAlias = NDArray[Any]


def is_adjacent(array: Array, axis: int) -> bool:
    return array.shape[axis] == 1 or array.strides[axis] == array.itemsize


def in_c_order(matrices: Array) -> Array:
    """Return a stack of matrices in C order. NumPy's copy would transpose them element by element."""
    if matrices.flags.c_contiguous:
        return matrices
    result = aligned_empty(matrices.shape, matrices.dtype)
    if is_adjacent(matrices, 1):
        layer_kernels(matrices.dtype).transpose(matrices.mT, result, get_num_threads())
    else:
        result[...] = matrices
    return result


def with_adjacent_channels(array: Array) -> Array:
    """Return pictures or weights, whose last axis has the channels, with those adjacent in memory."""
    if is_adjacent(array, -1):
        return array
    return in_c_order(array.reshape(len(array), -1, array.shape[-1])).reshape(array.shape)


def with_channels_first(array: Array) -> Array:
    """Return pictures or weights in C order, with their last axis moved to second place."""
    count, *plane, channels = array.shape
    return in_c_order(array.reshape(count, -1, channels).mT).reshape(count, channels, *plane)
