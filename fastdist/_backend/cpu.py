"""The CPU back end: NumPy arrays, and the compiled kernels."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _core
from fastdist._backend.compiled import kernels
from fastdist._backend.layers import matrices, windows
from fastdist._backend.protocol import (
    NOWHERE,
    Array,
    Backend,
    Destinations,
    Operands,
    OptimizerStep,
    Running,
    Statistics,
    Window,
)
from fastdist._util.threads import get_num_threads

_NOTHING_TO_DO = contextlib.nullcontext()


@functools.cache
def _overflow(dtype: np.dtype[Any]) -> float:
    """Return the least magnitude that rounds to infinity."""
    limits = {"float16": 2**16 - 2**4, "bfloat16": 2**128 - 2**119, "float32": 2**128 - 2**103}
    return float(limits.get(dtype.name, "inf"))


class Cpu(Backend):
    name = "cpu"
    xp: Any = np
    empty: Any = staticmethod(_core.aligned_empty)
    empty_pinned: Any = empty

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        return _NOTHING_TO_DO

    def put(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        return array

    def synchronize(self) -> None:
        pass

    def forward(self, operands: Operands, statistics: Statistics | None, y: Array) -> Statistics:
        known = None if statistics is None else statistics.packed
        packed = kernels[operands.x.dtype].forward(operands, known, y, get_num_threads())
        return statistics or Statistics(packed)

    def inference(self, operands: Operands, mean: Array, variance: Array, y: Array) -> Statistics:
        packed = np.zeros((3, len(mean)))
        packed[0], packed[1] = mean, variance
        return self.forward(operands, Statistics(packed, True), y)

    def backward(
        self,
        operands: Operands,
        statistics: Statistics,
        dy: Array,
        sums: Array,
        dx: Array,
        dresidual: Array,
        destinations: Destinations = NOWHERE,
    ) -> Array:
        threads = get_num_threads()
        dgamma, dbeta = destinations
        sums = kernels[dy.dtype].backward(operands, statistics.packed, dy, sums, dx, dresidual, threads)
        if dgamma is not None:
            dgamma.take(sums[0])
        if dbeta is not None:
            dbeta.take(sums[1])
        return sums

    def sum_by_grain(
        self, operands: Operands, edges: Array, statistics: Statistics | None = None, dy: Array = None
    ) -> Array:
        known = None if statistics is None else statistics.packed
        return kernels[operands.x.dtype].sum_by_grain(operands, known, dy, edges, get_num_threads())

    def merge(self, parts: Array, between: bool) -> Statistics:
        return Statistics(_core.merge_statistics(parts, between))

    def track(self, batch: Statistics, running: Running, warning: str) -> None:
        count = batch.packed.item(2, 0) if batch.packed.size else 0
        if count == 0:
            return
        rate = 1 / (int(running.batches) + 1) if running.rate is None else running.rate
        arrays = running.mean, running.variance
        limits = _overflow(running.mean.dtype), _overflow(running.variance.dtype)
        factor = count / (count - 1) if running.unbiased and count > 1 else 1
        if not _core.move_statistics(batch.packed, arrays, limits, rate, factor):
            if warning:
                warnings.warn(warning, RuntimeWarning, stacklevel=2)
        elif running.batches is not None:
            running.batches[()] += 1

    def average(
        self,
        targets: list[Array],
        values: list[Any],
        rates: list[float],
        dtype: Any,
        remainders: list[Array] | None = None,
    ) -> bool:
        return kernels[dtype].average(targets, values, rates, dtype, remainders, get_num_threads())

    def optimize(
        self,
        step: OptimizerStep,
        parameters: Sequence[Array],
        gradients: Sequence[Array],
        slots: Sequence[Sequence[Array]],
        averages: Sequence[Array] = (),
        others: Sequence[Array] = (),
    ) -> None:
        threads, count = get_num_threads(), len(parameters)
        rows = itertools.zip_longest(parameters, gradients, slots, averages[:count])
        for parameter, gradient, own_slots, average in rows:
            kernels[parameter.dtype].optimize(step, parameter, gradient, own_slots, average, threads)
        if others:
            rates = [step.average_rate] * len(others)
            self.average(list(averages[count:]), list(others), rates, others[0].dtype)

    def cross_entropy(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        return kernels[logits.dtype].cross_entropy(logits, labels)

    product: Any = staticmethod(matrices.product)
    transposed_product: Any = staticmethod(matrices.transposed_product)
    transposed_products: Any = staticmethod(matrices.transposed_products)
    takes_rectified: Any = staticmethod(windows.takes_rectified)
    convolve: Any = staticmethod(windows.convolve)
    input_gradient: Any = staticmethod(windows.input_gradient)
    weight_gradient: Any = staticmethod(windows.weight_gradient)
    weight_gradients: Any = staticmethod(windows.weight_gradients)

    def max_pool(self, window: Window, images: Array, pooled: Array, winners: Array) -> None:
        kernels[images.dtype].max_pool(window, images, pooled, winners, get_num_threads())

    def max_unpool(self, window: Window, pooled: Array, winners: Array, images: Array) -> None:
        kernels[images.dtype].max_unpool(window, pooled, winners, images, get_num_threads())

    def coefficients(self, operands: Operands, statistics: Statistics, sums: Array = None) -> Array:
        """Return the table by which other kernels apply a batch norm or, with backward's sums, undo it."""
        return kernels[operands.x.dtype].coefficients(operands, statistics.packed, sums)

    def unpool_through_norm(
        self, window: Window, operands: Operands, statistics: Statistics, sums: Array, dy: Array, dx: Array
    ) -> None:
        """Do `max_unpool` and then `backward` in one pass, where every gamma is positive. `dx` may be x."""
        x, coefficients = operands.x, self.coefficients(operands, statistics, sums)
        kernels[x.dtype].unpool_through_norm(
            window, x, coefficients, operands.relu, dy, dx, get_num_threads()
        )


CPU = Cpu()
