"""What batch norm returns."""

from dataclasses import dataclass

from fastdist._backend import Array
from fastdist._backend.arrays import copy_of
from fastdist._comm import Group
from fastdist._ops.operands import Batch
from fastdist._ops.statistics import count_of


class Saved:
    """What `batch_norm_backward` needs from forward. It refers to forward's inputs and copies none."""

    __slots__ = ("_batch", "_given", "_group", "_statistics")

    def __init__(self, batch: Batch, statistics: Array, group: Group, given: bool) -> None:
        self._batch, self._statistics, self._group, self._given = batch, statistics, group, given

    @property
    def mean(self) -> Array:
        return copy_of(self._statistics[0])

    @property
    def variance(self) -> Array:
        return copy_of(self._statistics[1])

    @property
    def count(self) -> int | None:
        """The number of values in each channel, over all members; None with given statistics."""
        return None if self._given else count_of(self._statistics)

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
