"""The arithmetic of moving averages."""

import weakref
from typing import Any

from fastdist._backend import Array, backend_for
from fastdist._backend.arrays import FLOAT32, address_of, as_array, copy_of, filled, overlap, overwrite
from fastdist._ops.layout import dense_order
from fastdist._util.arguments import real

# What rounding has left out of some float32 averages, by their place in memory. An array has no room for it.
_remainders: dict[tuple[Any, ...], Array] = {}


def check_decay(decay: Any, zero_debias: bool) -> float:
    decay = real("decay", decay, 1)
    if zero_debias and decay == 1:
        raise ValueError(
            "decay is 1.0, which gives no value any weight. With zero_debias it must be under 1."
        )
    return decay


def needs_remainders(decay: float) -> bool:
    """Return whether a float32 average must keep what rounding loses.

    Without that, the average stops once it is within 6e-8 / (1 - decay) of its value, in relative terms.
    """
    return decay > 0.999


def warmed_up(decay: float, updates: int) -> float:
    """Return the decay after so many updates. It starts low, so that a young average keeps up."""
    return min(decay, (1 + updates) / (10 + updates))


def debias(weight: float, decay: float) -> tuple[float, float]:
    """Add a value to the total `weight` of those seen. Return the new total, and the value's part of it."""
    weight = decay * weight + (1 - decay)
    return weight, (1 - decay) / weight


def strides_like(array: Array, itemsize: int) -> tuple[int, ...]:
    """Return the strides of a dense array whose axes lie in memory in the order of `array`'s."""
    return dense_order(array.shape, array.strides, itemsize)[1]


def find_remainder(average: Array) -> Array | None:
    return _remainders.get(_place_of(average)) if _remainders else None


def remainder_of(average: Array) -> Array:
    """Return what rounding has left out of a float32 average. It lasts as long as the average's memory."""
    place = _place_of(average)
    if place not in _remainders:
        owner = average
        while isinstance(owner.base, type(average)):
            owner = owner.base
        strides = strides_like(average, FLOAT32.itemsize)
        _remainders[place] = filled(backend_for(average), 0, average.shape, FLOAT32, strides)
        weakref.finalize(owner, _remainders.pop, place, None)
    return _remainders[place]


def _place_of(array: Array) -> tuple[Any, ...]:
    return backend_for(array), address_of(array), array.shape, array.strides


def move_towards(target: Array, value: Array, rate: float, decay: float) -> None:
    """Do target += (value - target) * rate, for float arrays of one shape and device, however they lie."""
    backend = backend_for(target)
    dense = as_array("variable", target)
    remainders = None
    if needs_remainders(decay) and dense.dtype == FLOAT32 and dense.size:
        remainders = [remainder_of(target)]
        if dense.strides != remainders[0].strides:
            dense = copy_of(dense, FLOAT32, remainders[0].strides)
    elif not (dense.flags.c_contiguous or dense.flags.f_contiguous):
        dense = copy_of(dense)
    # The kernel declines a value whose dtype or layout is not the target's.
    if overlap(dense, value) or not backend.average([dense], [value], [rate], dense.dtype, remainders):
        conformed = copy_of(value, dense.dtype, dense.strides)
        backend.average([dense], [conformed], [rate], dense.dtype, remainders)
    if dense is not target:
        overwrite(target, dense)
