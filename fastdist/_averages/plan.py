"""The kernel calls that move many averages at once."""

from typing import Any, NamedTuple

from fastdist._backend import Array, Backend, backend_for, move
from fastdist._backend.arrays import compute_dtype, copy_of
from fastdist._ops.average import strides_like
from fastdist._strategy.storage import Storage, Writing


class _KernelCall(NamedTuple):
    """The averages whose values are on one device and have one dtype."""

    backend: Backend
    dtype: Any
    places: list[int]  # among all the plan's averages
    writing: Writing
    remainders: list[Array]  # one for each average, or none at all


class AveragePlan:
    """One kernel call for each device and dtype. Running the plan again loops over the arrays in C only."""

    def __init__(self, averages: list[Storage], remainders: list[Array | None], values: list[Array]) -> None:
        self.averages = averages
        groups: dict[tuple[Backend, Any], list[int]] = {}
        for place, value in enumerate(values):
            groups.setdefault((backend_for(value), value.dtype), []).append(place)
        self._calls: list[_KernelCall] = []
        for (backend, dtype), places in groups.items():
            writing = Writing(averages[place] for place in places)
            kept = [remainders[place] for place in places if remainders[place] is not None]
            self._calls.append(_KernelCall(backend, dtype, places, writing, kept))

    def run(self, values: list[Any], rates: list[float]) -> bool:
        """Move the averages. Return False, and change nothing, if the values are unlike the plan's."""
        if len(self._calls) == 1:
            call = self._calls[0]
            with call.writing as targets:
                return call.backend.average(targets, values, rates, call.dtype, call.remainders)
        # Rates of zero only check, so that no call is made unless all can be.
        return self._launch(values, [0.0] * len(rates)) and self._launch(values, rates)

    def _launch(self, values: list[Any], rates: list[float]) -> bool:
        for call in self._calls:
            own_values = list(map(values.__getitem__, call.places))
            own_rates = list(map(rates.__getitem__, call.places))
            with call.writing as targets:
                if not call.backend.average(targets, own_values, own_rates, call.dtype, call.remainders):
                    return False
        return True


def conformed(value: Array, average: Storage) -> Array:
    """Return `value` if the kernel can take it as it is, and otherwise a copy that lies as the average."""
    backend, target = average.backend, average.value
    value = move(value, backend)
    dtype = value.dtype if compute_dtype(value.dtype) == target.dtype else target.dtype
    with Writing([average]) as targets:
        if backend.average(targets, [value], [0.0], dtype):
            return value
    return copy_of(value, dtype, strides_like(target, dtype.itemsize))
