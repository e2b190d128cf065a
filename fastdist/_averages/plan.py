"""The kernel calls that move many averages at once."""

from typing import Any

from fastdist._backend import Array, Backend, backend_for, move
from fastdist._backend.arrays import compute_dtype, copy_of
from fastdist._ops.average import strides_like
from fastdist._strategy.storage import Storage, Writing


class AveragePlan:
    """One call for each device and dtype. Running it again loops over the arrays in C only."""

    def __init__(self, averages: list[Storage], remainders: list[Array | None], values: list[Array]) -> None:
        self.averages = averages
        groups: dict[tuple[Backend, Any], list[int]] = {}
        for place, value in enumerate(values):
            groups.setdefault((backend_for(value), value.dtype), []).append(place)
        self._calls = []
        for (backend, dtype), places in groups.items():
            kept = [remainders[place] for place in places if remainders[place] is not None]  # all or none
            self._calls.append((backend, dtype, places, Writing(averages[place] for place in places), kept))

    def run(self, values: list[Any], rates: list[float]) -> bool:
        """False, with nothing changed, unless the values are like those that the plan was made for."""
        if len(self._calls) == 1:
            backend, dtype, _, writing, remainders = self._calls[0]
            with writing as targets:
                return backend.average(targets, values, rates, dtype, remainders)
        # Rates of zero only check, so that no call is made unless all can be.
        return self._launch(values, [0.0] * len(rates)) and self._launch(values, rates)

    def _launch(self, values: list[Any], rates: list[float]) -> bool:
        for backend, dtype, places, writing, remainders in self._calls:
            with writing as targets:
                some = [*map(values.__getitem__, places)], [*map(rates.__getitem__, places)]
                if not backend.average(targets, *some, dtype, remainders):
                    return False
        return True


def conformed(value: Array, average: Storage) -> Array:
    """`value` if the kernel can average it in as it is, otherwise a copy for which it can."""
    backend, target = average.backend, average.value
    value = move(value, backend)
    dtype = value.dtype if compute_dtype(value.dtype) == target.dtype else target.dtype
    with Writing([average]) as targets:
        if backend.average(targets, [value], [0.0], dtype):
            return value
    return copy_of(value, dtype, strides_like(target, dtype.itemsize))
