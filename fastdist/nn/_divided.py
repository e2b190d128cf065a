"""An optimizer's step divided among the ranks of one host.

Each rank adds up one part of everyone's gradients and updates that part of the weights; then it copies the
other parts into its own weights. The gradients and the slots lie in shared memory, so `state_dict` still
needs no communication. The additions are those of the all-reduce, in its order, and give the same bits.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastdist._backend import CPU, Array
from fastdist._comm import labelled
from fastdist._distribute.storage import Writing
from fastdist.nn._flat import LINE
from fastdist.nn._optimizer import Optimizer


def divided(optimizer: Optimizer) -> "DividedOptimizer | Optimizer":
    """What replaces `optimizer` from now on: itself, unless the ranks can share memory. A collective."""
    buffer, *others = (buffer for buffers in optimizer._state.buffers for buffer in buffers)
    cluster = buffer.cluster
    willing = not others and optimizer._max_norm is None and cluster.home is cluster.backends[0] is CPU
    rows = cluster.comm.size + 1 + len(optimizer._slot_names)
    memory = labelled.shared_zeros(cluster.comm, rows * buffer.flat.nbytes, willing)
    if memory is None:
        return optimizer
    return DividedOptimizer(optimizer, memory.view(buffer.flat.dtype).reshape(rows, -1))


class DividedOptimizer:
    """Only `step` writes to the shared slots, between two barriers. All else is safe on one rank alone.

    A forked child would share the gradients' memory too, which is why users' optimizers are never divided.
    """

    def __init__(self, optimizer: Optimizer, shared: Array) -> None:
        """`shared` has a row of gradients for each rank, one of weights, and one for each slot."""
        self._optimizer, self._buffer = optimizer, optimizer._state.buffers[0][0]
        self._group = group = self._buffer.cluster.comm
        gradients, self._weights, self._slots = (
            shared[: group.size],
            shared[group.size],
            shared[group.size + 1 :],
        )
        self._buffer.move_into(gradients[group.rank])
        size = len(self._weights)
        start, stop = (size // LINE * rank // group.size * LINE for rank in (group.rank, group.rank + 1))
        # The sum goes where the new weights will: that memory has to be written anyway.
        self._terms, self._total = list(gradients[:, start:stop]), self._weights[start:stop]
        self._own = list(self._within(start, stop))
        self._others = [*self._within(0, start), *self._within(stop, size)]
        self._writing = Writing(self._buffer.storages)
        self._slots_are_private = True

    @property
    def learning_rate(self) -> float:
        return self._optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._optimizer.learning_rate = value

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Into private copies, which the next step shares."""
        if not self._slots_are_private:
            for slots in self._optimizer._state.slots.values():
                slots[:] = [slot.copy() for slot in slots]
            self._slots_are_private = True
        self._optimizer.load_state_dict(state)

    def step(self) -> None:
        state = self._optimizer._state
        rule = self._optimizer._rule(state.steps + 1)
        self._buffer.read()
        labelled.barrier(self._group, self._buffer.what)
        if self._slots_are_private:
            self._share_slots()
        total, *terms = self._terms
        with np.errstate(all="ignore"):
            for term in terms:
                total = np.add(total, term, out=self._total)
        moving = self._buffer.moving()
        with self._writing as homes:
            for number, part, place in self._own:
                values, shared = homes[number].reshape(-1)[part], self._weights[place]
                if moving[number]:
                    CPU.optimize(rule, [values], [shared], [list(self._slots[:, place])])
                shared[...] = values
            labelled.barrier(self._group, self._buffer.what)
            for number, part, place in self._others:
                homes[number].reshape(-1)[part] = self._weights[place]
        self._buffer.clear()
        state.steps += 1

    def _share_slots(self) -> None:
        slots = [self._optimizer._state.slots[parameter] for parameter in self._buffer.parameters]
        for kind, flat in enumerate(self._slots):
            for number, part, place in self._own:
                flat[place] = slots[number][kind].reshape(-1)[part]
            for own, view in zip(slots, self._buffer.split(flat), strict=True):
                own[kind] = view
        self._slots_are_private = False

    def _within(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """The parameters between two places of the flat buffer: each one's number, part, and place there."""
        for number, (view, first) in enumerate(zip(self._buffer.views, self._buffer.starts, strict=False)):
            low, high = max(start, first), min(stop, first + view.size)
            if low < high:
                yield number, slice(low - first, high - first), slice(low, high)
