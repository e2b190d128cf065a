"""Arrays in the layouts that the kernels take, without a copy where they already lie so."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from fastdist._backend.compiled import layer_kernels
from fastdist._core import aligned_empty
from fastdist._util.threads import get_num_threads

Array: TypeAlias = NDArray[Any]


def is_adjacent(array: Array, axis: int) -> bool:
    return array.shape[axis] == 1 or array.strides[axis] == array.itemsize


def copy_transposed(source: Array, target: Array, from_planes: bool) -> None:
    """Set `target` to `source.mT`, by our kernel where it can: NumPy would go element by element."""
    if not (is_adjacent(source, 2) and min(source.shape[1:]) > 1):
        target[...] = source.mT
    elif from_planes:
        layer_kernels[source.dtype].transpose(source, target, True, get_num_threads())
    else:
        layer_kernels[source.dtype].transpose(target, source, False, get_num_threads())


def with_adjacent_channels(array: Array) -> Array:
    """Return pictures or weights, whose last axis has the channels, with those adjacent in memory."""
    if is_adjacent(array, -1) or array.size == 0:
        return array
    result = aligned_empty(array.shape, array.dtype)
    as_matrices = len(array), -1, array.shape[-1]
    copy_transposed(array.reshape(as_matrices).mT, result.reshape(as_matrices), from_planes=True)
    return result


def with_channels_first(weights: Array) -> Array:
    """Return (outputs, taps, inputs) as a C-ordered (outputs, inputs, taps)."""
    if weights.mT.flags.c_contiguous:
        return weights.mT
    result = aligned_empty(weights.mT.shape, weights.dtype)
    copy_transposed(weights, result, from_planes=False)
    return result
