"""One step of a moving average, of an array or of a Variable."""

import math
from typing import Any, TypeVar

from fastdist._backend import Array, backend_for, move
from fastdist._backend.arrays import (
    as_floats,
    c_ordered,
    check_writable,
    floats_on,
    is_float,
    is_half,
    same_elements,
)
from fastdist._comm import resolve_group
from fastdist._ops.average import check_decay, debias, move_towards
from fastdist._strategy.context import replica_behind
from fastdist._strategy.storage import storage_of
from fastdist._strategy.values import refuse_per_replica
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import flag, integer

_Target = TypeVar("_Target")


def assign_moving_average(
    variable: _Target,
    value: Any,
    decay: float,
    zero_debias: bool = True,
    *,
    step: int | None = None,
    comm: Any = None,
) -> _Target:
    """Move `variable` towards `value`, in place, and return it.

    Parameters
    ----------
    variable : Variable or array
        float32 or float64. For a Variable inside a replica this is a collective: `value` is averaged over
        all replicas and applied once.
    value : array or Variable
        With the same shape.
    decay : float
        The weight of the old value: ``variable -= (variable - value) * (1 - decay)``.
    zero_debias : bool
        Give the weighted mean of the values seen instead, so that the first call copies `value`.
    step : int, optional
        The number of this update, from 1. Debiasing a plain array needs it; a Variable keeps count itself.
    comm : optional
        A group over which to average `value` first, which makes this a collective.

    Examples
    --------
    >>> fd.assign_moving_average(np.array([10.0]), [2.0], 0.25, zero_debias=False)
    array([4.])
    >>> fd.assign_moving_average(fd.Variable([10.0]), [2.0], 0.25).numpy()
    array([2.])
    """
    zero_debias = flag("zero_debias", zero_debias)
    decay = check_decay(decay, zero_debias)
    step = None if step is None else integer("step", step, 1)
    is_mirrored = isinstance(value, Variable) and not storage_of(value).on_read
    value = _checked_value(variable, value)
    group = resolve_group(comm)
    if zero_debias and step is None and not isinstance(variable, Variable):
        raise ValueError(
            "zero_debias needs to know how many values a plain array has seen. Pass step=1, 2, ..., use a "
            "fastdist.Variable, which keeps count, or pass zero_debias=False."
        )
    if group.size > 1:
        value = group.all_reduce(value, "mean")
    what = f"assign_moving_average(decay={decay}, zero_debias={zero_debias}, step={step})"

    if not isinstance(variable, Variable):
        rate = 1 - decay
        if zero_debias:
            _, rate = debias(_weight_before(step or 1, decay), decay)
        replica = replica_behind(group)
        if replica:
            replica.once(what, None, lambda pairs: _move_each_once(pairs, rate, decay), (variable, value))
        else:
            move_towards(variable, value, rate, decay)
        return variable

    storage = storage_of(variable)

    def update(mean: Array) -> None:
        rate = 1 - decay
        if zero_debias:
            weight = storage.debias_weight if step is None else _weight_before(step, decay)
            storage.debias_weight, rate = debias(weight, decay)
        storage.modify(lambda array: move_towards(array, move(mean, backend_for(array)), rate, decay))

    storage.update_once(what, value, "only_first_replica" if is_mirrored else "mean", update)
    return variable


def _weight_before(step: int, decay: float) -> float:
    """Return 1 - decay ** (step - 1), the total weight of the values before this step."""
    if decay == 0:
        return 1.0 if step > 1 else 0.0
    return -math.expm1((step - 1) * math.log(decay))  # expm1 keeps the digits when the decay is near 1


def _move_each_once(pairs: list[tuple[Array, Array]], rate: float, decay: float) -> None:
    """Move each distinct target towards its value. A rank's replicas may have an array each, or share one."""
    for i, (target, value) in enumerate(pairs):
        if not any(same_elements(target, earlier) for earlier, _ in pairs[:i]):
            move_towards(target, value, rate, decay)


def _checked_value(variable: Any, value: Any) -> Array:
    refuse_per_replica("value", value)
    if isinstance(variable, Variable):
        array = as_floats("value", value)
    else:
        check_writable("variable", variable)
        array = floats_on(backend_for(variable), "value", value, "variable")
    dtype = variable.dtype.newbyteorder("=")
    if is_half(dtype):
        raise TypeError(
            f"variable has dtype {dtype}, in which a small step rounds to nothing. Use float32, or "
            "ExponentialMovingAverage, which keeps float32 averages of half-precision arrays."
        )
    if not is_float(dtype):
        raise TypeError(f"variable has dtype {dtype}, but must be float32 or float64.")
    if array.shape != variable.shape:
        raise ValueError(f"value has shape {array.shape}, but must have variable's shape, {variable.shape}.")
    return array if array.dtype == dtype else c_ordered(array, dtype)  # a mean of halves would be rounded
