"""The inputs of one pass through a network, beside its data."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastdist import _core
from fastdist._backend import Array, Backend, Shape, Statistics
from fastdist._comm import ALONE
from fastdist._comm.sums import Sums, sums_over
from fastdist._strategy.cluster import current
from fastdist._util.randomness import Key


class Step:
    """What a pass depends on beside its data: the mode, the sums over the batch, dropout's keys and buffers.

    Every operation is given the step and saves it, so that backward has the inputs that forward had. A step
    belongs to the replica in which it was made.
    """

    buffers: _core.Buffers | None = None  # for arrays on the CPU
    keys: Iterator[Key] | None = None  # dropout's; None for those of `set_seed`
    measured: dict[Any, Statistics] | None = None  # if set, batch norms in inference measure into it
    warns = True  # of statistics that are not finite

    def __init__(self, training: bool, sums: Sums | None = None) -> None:
        self.training, self.sums = training, sums
        self.frame = frame = current.frame
        self.replica = frame.replica if frame else None
        self.index = self.replica.index if self.replica else 0
        self.identity = object()  # shared with its copies in the other mode

    def in_mode(self, training: bool) -> "Step":
        """Return this step, or a copy of it if the mode is the other one."""
        if training is self.training:
            return self
        other = copy.copy(self)
        other.training = training
        return other

    def find_sums(self, rows: int) -> Sums:
        """Set and return `sums`, for a step that began without. A collective in a reproducible strategy."""
        self.sums = sums_over(self.replica.group if self.replica else ALONE, rows)
        return self.sums

    def empty(
        self, backend: Backend, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None
    ) -> Array:
        if self.buffers is None:
            return backend.empty(shape, dtype, strides)
        return self.buffers.empty(shape, dtype, strides)

    def __enter__(self) -> None:
        """Become the thread's current step, for users' layers, whose signatures have no place for it."""
        current.steps += (self,)

    def __exit__(self, *error: object) -> None:
        current.steps = current.steps[:-1]


def current_step() -> Step | None:
    """Return the step that the calling code is inside, unless it has entered another scope since."""
    steps = current.steps
    return steps[-1] if steps and steps[-1].frame is current.frame else None
