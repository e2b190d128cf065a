"""An optimizer's step divided among the ranks of one host.

Each rank adds up one part of everyone's gradients and updates that part of the weights; then it copies the
other parts into its own weights. The gradients and the slots lie in shared memory, so `state_dict` still
needs no communication. The additions are those of the all-reduce, in its order, and give the same bits.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np

from fastdist._backend import CPU, Array, OptimizerStep
from fastdist._comm import Group
from fastdist._distribute.variable import Variable
from fastdist.nn._flat import LINE, FlatGradients


class Shards:
    @classmethod
    def create(cls, group: Group, buffer: FlatGradients, slots: dict[Variable, list[Array]]) -> Self | None:
        """A collective. It replaces the arrays in `slots`, or gives None and changes nothing."""
        rows = group.size + 1 + len(slots[buffer.parameters[0]])
        on_cpu = (
            all(type(p._home) is np.ndarray for p in buffer.parameters) and type(buffer.flat) is np.ndarray
        )
        memory = group._shared_zeros(rows * buffer.flat.nbytes, on_cpu)
        if memory is None:
            return None
        shared = memory.view(buffer.flat.dtype).reshape(rows, -1)
        gradients, weights, flat_slots = shared[: group.size], shared[group.size], shared[group.size + 1 :]
        buffer.move_into(gradients[group.rank])
        for number, flat in enumerate(flat_slots):
            for parameter, slot in zip(buffer.parameters, buffer.split(flat), strict=True):
                if group.rank == 0:
                    slot[...] = slots[parameter][number]
                slots[parameter][number] = slot
        group._barrier(buffer.what)
        return cls(group, buffer, gradients, weights, flat_slots)

    def __init__(
        self, group: Group, buffer: FlatGradients, gradients: Array, weights: Array, slots: Array
    ) -> None:
        self._group, self._buffer = group, buffer
        size = len(weights)
        start, stop = (size // LINE * rank // group.size * LINE for rank in (group.rank, group.rank + 1))
        # The sum goes where the new weights will: that memory has to be written anyway.
        self._terms, self._total = list(gradients[:, start:stop]), weights[start:stop]
        self._own = [
            (values, weights[part], list(slots[:, part])) for values, part in self._within(start, stop)
        ]
        self._others = [
            (values, weights[part]) for values, part in (*self._within(0, start), *self._within(stop, size))
        ]

    def step(self, rule: OptimizerStep) -> None:
        self._buffer.read()
        self._group._barrier(self._buffer.what)
        total, *terms = self._terms
        with np.errstate(all="ignore"):
            for term in terms:
                total = np.add(total, term, out=self._total)
        for values, shared, slots in self._own:
            CPU.optimize(rule, [values], [shared], [slots])
            shared[...] = values
        self._group._barrier(self._buffer.what)
        for values, shared in self._others:
            values[...] = shared
        self._buffer.clear()

    def _within(self, start: int, stop: int) -> Iterator[tuple[Array, slice]]:
        """This rank's weights between two places of the flat buffer, each with its own place there."""
        for parameter, first in zip(self._buffer.parameters, self._buffer.starts, strict=False):
            values = parameter._home.reshape(-1)
            low, high = max(start, first), min(stop, first + values.size)
            if low < high:
                yield values[low - first : high - first], slice(low, high)
