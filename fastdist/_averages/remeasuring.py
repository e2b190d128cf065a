"""Measuring batch norm's statistics anew, for the weights as they are: the moving ones lag behind."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fastdist._backend import Array, Statistics
from fastdist._ops.batch_norm import normalize
from fastdist._ops.operands import Batch
from fastdist._ops.statistics import accumulate, without_bias
from fastdist._strategy.step import Step
from fastdist._strategy.storage import storage_of
from fastdist._strategy.variable import Variable


def measure(
    step: Step, batch: Batch, y: Array, mean: Variable, variance: Variable, unbiased: bool = False
) -> Statistics:
    """Normalise by the global batch's statistics, and add those to the step's `measured`. A collective."""
    assert step.measured is not None and step.sums is not None
    statistics = normalize(batch, y, step.sums, "measuring statistics")
    key = mean, variance, unbiased
    step.measured[key] = accumulate(step.measured.get(key), statistics)
    return statistics


@contextlib.contextmanager
def using_statistics(measured: dict[Any, Statistics]) -> Iterator[None]:
    """Let what `measure` found stand in for the moving statistics, for a block."""
    with contextlib.ExitStack() as undo:
        for (mean, variance, unbiased), statistics in measured.items():
            if statistics.count() == 0:
                continue
            if unbiased:
                statistics = without_bias(statistics)
            for variable, value in ((mean, statistics.mean), (variance, statistics.variance)):
                storage = storage_of(variable)
                undo.callback(storage.restore, storage.state())
                storage.set(value)
        yield
