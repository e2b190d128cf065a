"""What batch norm returns."""

from dataclasses import dataclass

from fastdist._backend import Array, Statistics
from fastdist._backend.arrays import copy_of
from fastdist._comm.sums import Sums
from fastdist._ops.operands import Batch


class Saved:
    """What `batch_norm_backward` needs from forward. It refers to forward's inputs and copies none."""

    __slots__ = ("_batch", "_statistics", "_sums")

    def __init__(self, batch: Batch, statistics: Statistics, sums: Sums) -> None:
        self._batch, self._statistics, self._sums = batch, statistics, sums

    @property
    def mean(self) -> Array:
        return copy_of(self._statistics.mean)

    @property
    def variance(self) -> Array:
        return copy_of(self._statistics.variance)

    @property
    def count(self) -> int | None:
        """The number of values in each channel, over all members; None with given statistics."""
        return None if self._statistics.given else self._statistics.count()

    def __repr__(self) -> str:
        return f"Saved(mean={self.mean!r}, variance={self.variance!r}, count={self.count})"


@dataclass(frozen=True, slots=True, eq=False)
class Gradients:
    """The result of `batch_norm_backward`."""

    dx: Array
    dgamma: Array
    dbeta: Array
    dresidual: Array
    dmean: Array = None
    dvariance: Array = None
