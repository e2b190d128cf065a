"""From batch norm's arguments to checked operands."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastdist._backend import CPU, Array, Backend, Operands, backend_for
from fastdist._backend.arrays import (
    FLOAT32,
    as_array,
    as_floats,
    beside,
    c_ordered,
    check_out,
    copy_of,
    floats_on,
    is_float,
    overlap,
    overwrite,
    same_elements,
)
from fastdist._comm.sums import Sums
from fastdist._ops.layout import Layout, layout_of
from fastdist._util.arguments import choice, integer, real

_RELU = "relu"
ACTIVATIONS = (None, _RELU)


def _is_beside(value: Any, x: Array) -> bool:
    """Return whether both are arrays of floats on one GPU."""
    return type(value) is type(x) and is_float(value.dtype) and value.data.device_id == x.data.device_id


class Batch:
    """The checked inputs of one batch norm, on their device."""

    __slots__ = ("backend", "layout", "operands")

    def __init__(
        self,
        x: Any,
        channel_axis: int,
        mask: Any = None,
        gamma: Any = None,
        beta: Any = None,
        epsilon: float = 0.0,
        activation: str | None = None,
        residual: Any = None,
    ) -> None:
        x = as_floats("x", x)
        # The usual cases are tested inline: a small batch takes only a few microseconds in all.
        if type(channel_axis) is not int:
            channel_axis = integer("channel_axis", channel_axis, None)
        if type(epsilon) is not float or not 0 <= epsilon < 1:
            epsilon = real("epsilon", epsilon)
        self.backend: Backend = CPU if type(x) is np.ndarray else backend_for(x)
        self.layout: Layout = layout_of(x.shape, x.strides, x.itemsize, channel_axis)
        dense = x if x.strides == self.layout.strides else self.layout.conform(x, x.dtype)
        self.operands = operands = Operands(self.layout.extents, dense, None, None, None, epsilon)
        if mask is not None:
            operands.mask = self._mask(mask)
        if gamma is not None:
            operands.gamma = self.per_channel("gamma", gamma)
        if beta is not None:
            operands.beta = self.per_channel("beta", beta)
        if activation is not None:
            operands.relu = activation is _RELU or bool(choice("activation", activation, ACTIVATIONS))
        if residual is not None:
            operands.residual = self.like_x("residual", residual)

    def per_channel(self, name: str, value: Any) -> Array:
        """Return the argument `name` as floats on x's device, with one value for each channel."""
        layout = self.layout
        if self.backend is CPU:
            usual = type(value) is np.ndarray and is_float(value.dtype) and value.flags.aligned
        else:
            usual = _is_beside(value, self.operands.x)
        array = value if usual else floats_on(self.backend, name, value, "x")
        if array.shape != (layout.extents[1],):
            fix = "Pass one value per channel, as a 1-D array."
            if array.ndim == 1 and array.size in layout.shape[1:]:
                axis = layout.shape.index(array.size, 1)
                fix = f"If the channels are on another axis, pass channel_axis={axis}."
            raise ValueError(
                f"{name} has shape {array.shape}, but x has {layout.extents[1]} channels on "
                f"channel_axis={layout.axis} (x.shape is {layout.shape}). {fix}"
            )
        return array

    def like_x(self, name: str, value: Any) -> Array:
        """Return the argument `name` with x's dtype and memory order. It must have x's shape."""
        x = self.operands.x
        if self.backend is CPU:
            usual = type(value) is np.ndarray and value.flags.aligned
        else:
            usual = _is_beside(value, x)
        if (
            usual
            and value.dtype == x.dtype
            and value.shape == x.shape
            and value.strides == self.layout.strides
        ):
            return value
        array = floats_on(self.backend, name, value, "x")
        if array.shape != self.layout.shape:
            raise ValueError(f"{name} has shape {array.shape}, but must have x's shape, {self.layout.shape}.")
        return self.layout.conform(array, self.operands.x.dtype)

    def given_statistics(self, mean: Any, variance: Any) -> tuple[Array, Array]:
        if mean is None or variance is None:
            missing = "mean" if mean is None else "variance"
            raise ValueError(f"{missing} is None, but given statistics need both mean and variance.")
        mean, variance = self.per_channel("mean", mean), self.per_channel("variance", variance)
        # On a GPU this check would stall the stream; a negative variance gives NaN there.
        if self.backend is CPU and (variance < 0).any():
            raise ValueError(f"variance holds {variance[variance < 0][0]}, but must not be negative.")
        return mean, variance

    def ordered_for(self, sums: Sums) -> "Batch":
        """Return the batch in C order if the sums go by grains, since each must be one block of memory."""
        old = self.operands
        if sums.grains is None or old.x.flags.c_contiguous:
            return self
        mask = None if old.mask is None else old.mask.transpose(np.argsort(self.layout.mask_order()))
        activation = _RELU if old.relu else None
        x = c_ordered(old.x)
        return Batch(x, self.layout.axis, mask, old.gamma, old.beta, old.epsilon, activation, old.residual)

    def with_residual_and_relu(self, residual: Any) -> "Batch":
        fused = copy.copy(self)
        fused.operands = dataclasses.replace(
            self.operands, relu=True, residual=self.like_x("residual", residual)
        )
        return fused

    def would_flush(self, dy: Array) -> bool:
        """Return whether `dy` has a range that x's float16 lacks, so that backward must work in float32."""
        return self.operands.x.dtype == np.float16 and is_float(dy.dtype) and dy.dtype != np.float16

    def widened(self) -> "Batch":
        """Return the batch in float32, with its axes in the same order in memory."""
        old, wide = self.operands, copy.copy(self)
        strides = tuple(2 * stride for stride in self.layout.strides)
        wide.layout = dataclasses.replace(self.layout, strides=strides)
        residual = None if old.residual is None else copy_of(old.residual, FLOAT32, strides)
        wide.operands = dataclasses.replace(old, x=copy_of(old.x, FLOAT32, strides), residual=residual)
        return wide

    def narrowed(self, gradient: Array) -> Array:
        """Return a gradient of the `widened` batch in float16, which must hold its largest value."""
        with self.backend.activate():
            largest = float(abs(gradient).max()) if gradient.size else 0.0
        limits = np.finfo(np.float16)
        underflows = 0 < largest < float(limits.smallest_subnormal)
        overflows = float(limits.max) < largest < math.inf
        if underflows or overflows:
            raise ValueError(
                f"dy gives x a gradient of up to {largest:.1e}, which x's float16 cannot hold. Scale the "
                "loss, or pass x as float32 or bfloat16."
            )
        return copy_of(gradient, self.operands.x.dtype, self.layout.strides)

    def empty(self, allocate: Callable[..., Array] | None = None) -> Array:
        """Return a new array like x. `allocate` takes a back end, and then the arguments of its `empty`."""
        shape, dtype, strides = self.layout.shape, self.operands.x.dtype, self.layout.strides
        if allocate is None:
            return self.backend.empty(shape, dtype, strides)
        return allocate(self.backend, shape, dtype, strides)

    def target(self, out: Any, kept: dict[str, Any], replaceable: dict[str, Any]) -> Array:
        """Check `out`, and return where the kernel writes: `out` if it lies as x does, or else a new array.

        `out` must not touch the `kept` inputs, and may be one of the `replaceable` ones exactly.
        """
        operands = self.operands
        check_out("out", out, self.layout.shape, operands.x.dtype, self.backend)
        inputs = {
            "gamma": operands.gamma,
            "beta": operands.beta,
            "mask": operands.mask,
            **kept,
            **replaceable,
        }
        for name, value in inputs.items():
            array = None if value is None else as_array(name, value)
            if array is None or backend_for(array) is not self.backend or not overlap(out, array):
                continue
            if name not in replaceable:
                raise ValueError(f"out overlaps {name}, which is still needed. Pass another array, or none.")
            if not same_elements(out, array):
                raise ValueError(f"out partly overlaps {name}. Pass {name} itself, or a separate array.")
        return out if self.layout.holds(out) and getattr(out.flags, "aligned", True) else self.empty()

    def deliver(self, result: Array, out: Any) -> Array:
        """Return `out`, after copying the result to it if the kernel wrote elsewhere."""
        if result is not out:
            overwrite(out, result)
        return out

    def _mask(self, value: Any) -> Array:
        mask = beside(self.backend, "mask", value, as_array("mask", value), "x")
        shape = list(self.layout.shape)
        del shape[self.layout.axis]
        if mask.dtype != bool and mask.size > 0:
            raise TypeError(f"mask has dtype {mask.dtype}, but must be boolean. Pass mask != 0.")
        if list(mask.shape) != shape:
            raise ValueError(
                f"mask has shape {mask.shape}, but must have x's shape without its channel axis, "
                f"{tuple(shape)}."
            )
        return c_ordered(mask.transpose(self.layout.mask_order()))
