"""Arrays in the layouts that the kernels take, without a copy where they already lie so."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from fastdist._backend.cpu import layer_kernels
from fastdist._core import aligned_empty
from fastdist._threads import get_num_threads

Array: TypeAlias = NDArray[Any]


def is_adjacent(array: Array, axis: int) -> bool:
    return array.shape[axis] == 1 or array.strides[axis] == array.itemsize


def transposed(matrices: Array) -> Array:
    """Return a C-ordered copy of a stack of matrices, with each transposed."""
    count, rows, columns = matrices.shape
    result = aligned_empty((count, columns, rows), matrices.dtype)
    if is_adjacent(matrices, 2):
        layer_kernels(matrices.dtype).transpose(matrices, result, get_num_threads())
    else:
        result[...] = matrices.mT
    return result


def with_adjacent_channels(array: Array) -> Array:
    """Return pictures or weights, whose last axis has the channels, with those adjacent in memory."""
    if is_adjacent(array, -1):
        return array
    planes = array.reshape(array.shape[0], -1, array.shape[-1]).mT
    return transposed(planes).reshape(array.shape)


def with_channels_first(array: Array) -> Array:
    """Return a C-ordered array with the C-ordered `array`'s last axis moved to second place."""
    count, *plane, channels = array.shape
    matrices = array.reshape(count, -1, channels)
    if min(matrices.shape[1:]) > 1:
        matrices = transposed(matrices)
    return matrices.reshape(count, channels, *plane)
