"""The kernel calls that move many averages at once."""

from typing import Any

from fastdist._backend import Array, Backend, backend_for, move
from fastdist._backend.arrays import compute_dtype, copy_of
from fastdist._distribute.variable import Variable
from fastdist._ops.average import strides_like


class AveragePlan:
    """One call for each device and dtype. Running it again loops over the arrays in C only."""

    def __init__(self, averages: list[Variable], values: list[Array]) -> None:
        groups: dict[tuple[Backend, Any], list[int]] = {}
        for place, value in enumerate(values):
            groups.setdefault((backend_for(value), value.dtype), []).append(place)
        self._calls = [
            (backend, dtype, places, [averages[place]._home for place in places])
            for (backend, dtype), places in groups.items()
        ]
        self._mirrored = [average for average in averages if average._others]

    def run(self, values: list[Any], rates: list[float]) -> bool:
        """False, with nothing changed, unless the values are like those that the plan was made for."""
        if len(self._calls) == 1:
            backend, dtype, _, targets = self._calls[0]
            done = backend.average(targets, values, rates, dtype)
        else:
            # Rates of zero only check, so that no call is made unless all can be.
            done = self._launch(values, [0.0] * len(rates)) and self._launch(values, rates)
        for average in self._mirrored:
            average._refresh_mirrors()
        return done

    def _launch(self, values: list[Any], rates: list[float]) -> bool:
        return all(
            backend.average(
                targets, [*map(values.__getitem__, places)], [*map(rates.__getitem__, places)], dtype
            )
            for backend, dtype, places, targets in self._calls
        )


def conformed(value: Array, target: Array) -> Array:
    """`value` if the kernel can average it into `target` as it is, otherwise a copy for which it can."""
    backend = backend_for(target)
    value = move(value, backend)
    dtype = value.dtype if compute_dtype(value.dtype) == target.dtype else target.dtype
    if backend.average([target], [value], [0.0], dtype):
        return value
    return copy_of(value, dtype, strides_like(target, dtype.itemsize))
