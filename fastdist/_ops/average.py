"""The arithmetic of moving averages."""

from typing import Any

from fastdist._arguments import real
from fastdist._backend import Array, backend_for
from fastdist._backend.arrays import as_array, copy_of, overlap, overwrite
from fastdist._ops.layout import dense_order


def check_decay(decay: Any, zero_debias: bool) -> float:
    decay = real("decay", decay, 1)
    if zero_debias and decay == 1:
        raise ValueError(
            "decay is 1.0, which gives no value any weight. With zero_debias it must be under 1."
        )
    return decay


def needs_remainders(decay: float) -> bool:
    """Whether a float32 average must keep what rounding loses.

    Without that, it stops once within 6e-8 / (1 - decay) of its value, in relative terms.
    """
    return decay > 0.999


def warmed_up(decay: float, updates: int) -> float:
    return min(decay, (1 + updates) / (10 + updates))


def debias(weight: float, decay: float) -> tuple[float, float]:
    """From the total weight of the values seen so far: the total with one more, and that one's part of it."""
    weight = decay * weight + (1 - decay)
    return weight, (1 - decay) / weight


def strides_like(array: Array, itemsize: int) -> tuple[int, ...]:
    return dense_order(array.shape, array.strides, itemsize)[1]


def move_towards(target: Array, value: Array, rate: float) -> None:
    """target += (value - target) * rate, for float arrays of one shape and device, however they lie."""
    backend = backend_for(target)
    dense = as_array("variable", target)
    if not (dense.flags.c_contiguous or dense.flags.f_contiguous):
        dense = copy_of(dense)
    if overlap(dense, value) or not backend.average([dense], [value], [rate], dense.dtype):
        backend.average([dense], [copy_of(value, dense.dtype, dense.strides)], [rate], dense.dtype)
    if dense is not target:
        overwrite(target, dense)
