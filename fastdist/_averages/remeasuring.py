"""Measuring batch norm's statistics anew, for the weights as they are: the moving ones lag behind."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from fastdist._backend import Array, Statistics
from fastdist._distribute.storage import storage_of
from fastdist._distribute.strategy import require_replica
from fastdist._distribute.variable import Variable
from fastdist._ops.batch_norm import normalize
from fastdist._ops.operands import Batch
from fastdist._ops.statistics import pooled, without_bias


class _Measured(threading.local):
    """By the variables that they are for, and whether the variance is to be unbiased."""

    statistics: dict[tuple[Variable, Variable, bool], Statistics] | None = None


_measured = _Measured()


def measuring() -> bool:
    """Whether a batch norm that is not training should call `measure`."""
    return _measured.statistics is not None


def measure(batch: Batch, y: Array, mean: Variable, variance: Variable, unbiased: bool = False) -> Statistics:
    """Normalise by the global batch's statistics, and pool those with the earlier batches'. A collective."""
    assert _measured.statistics is not None
    found = normalize(batch, y, require_replica("Measuring statistics").group, "measuring statistics")
    key = mean, variance, unbiased
    _measured.statistics[key] = pooled(_measured.statistics.get(key), found)
    return found


@contextlib.contextmanager
def remeasured(infer: Callable[[], object]) -> Iterator[None]:
    """For a block, every batch norm has the statistics of all that it sees in `infer`.

    That has to run the network in this thread, with ``training=False``, on the rank's only replica.
    """
    _measured.statistics = {}
    try:
        infer()
    finally:
        found, _measured.statistics = _measured.statistics, None
    with contextlib.ExitStack() as undo:
        for (mean, variance, unbiased), statistics in found.items():
            if statistics.count() > 0:
                statistics = without_bias(statistics) if unbiased else statistics
                for variable, value in ((mean, statistics.mean), (variance, statistics.variance)):
                    undo.callback(storage_of(variable).restore, storage_of(variable).state())
                    storage_of(variable).set(value)
        yield
