"""Any dense array, with any channel axis, is an (outer, channels, inner) block of memory."""

import functools
import math
from dataclasses import dataclass

from fastdist._backend import Array, Shape
from fastdist._backend.arrays import copy_of


@dataclass(frozen=True, slots=True)
class Layout:
    """How a batch lies in memory."""

    shape: Shape
    axis: int  # of the channels, as the caller wrote it
    order: Shape  # the axes, from the slowest in memory to the fastest
    strides: Shape  # of a dense array in that order
    extents: tuple[int, int, int]  # outer, channels, inner

    def holds(self, array: Array) -> bool:
        """Return whether an array of this shape and item size lies this way."""
        return array.strides == self.strides or all(
            size < 2 or found == wanted
            for size, found, wanted in zip(self.shape, array.strides, self.strides, strict=True)
        )

    def conform(self, array: Array, dtype: Array) -> Array:
        """Return the array itself if it lies this way and has that dtype, and otherwise such a copy."""
        return array if array.dtype == dtype and self.holds(array) else copy_of(array, dtype, self.strides)

    def mask_order(self) -> list[int]:
        """Return `order` for an array that lacks the channel axis."""
        axis = self.axis % len(self.shape)
        return [other if other < axis else other - 1 for other in self.order if other != axis]


def dense_order(shape: Shape, strides: Shape, itemsize: int) -> tuple[Shape, Shape]:
    """Return the order of an array's axes in memory, and the strides of a dense array in that order."""
    movable = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis] != 0]
    # The strides of the other axes say nothing, so those keep their places.
    ranked = iter(sorted(movable, key=lambda axis: -abs(strides[axis])))
    order = tuple(next(ranked) if axis in movable else axis for axis in range(len(shape)))
    dense = [0] * len(shape)
    for axis in reversed(order):
        dense[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return order, tuple(dense)


@functools.lru_cache(maxsize=1024)
def layout_of(shape: Shape, strides: Shape, itemsize: int, axis: int) -> Layout:
    if len(shape) < 2:
        raise ValueError(
            f"x has shape {shape}, but needs a batch axis and a channel axis. "
            "For a single channel, pass x.reshape(-1, 1)."
        )
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"channel_axis is {axis}, but x has shape {shape}. "
            f"Pass an axis from {-len(shape)} to {len(shape) - 1}."
        )
    order, dense = dense_order(shape, strides, itemsize)
    sizes = [shape[a] for a in order]
    place = order.index(axis % len(shape))
    extents = (math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :]))
    return Layout(shape, axis, order, dense, extents)
