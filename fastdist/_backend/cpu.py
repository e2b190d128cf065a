"""The CPU back end: NumPy arrays, and the compiled kernels of the best instruction set."""

import contextlib
import functools
import importlib
import itertools
import os
import platform
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _core
from fastdist._backend import products, winograd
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
from fastdist._threads import get_num_threads

_IMAGES_IN_A_RUN, _MOST_RUNS = 4, 32
_CACHED_VALUES = 1 << 18
_NOTHING_TO_DO = contextlib.nullcontext()


def _choose_instruction_set() -> str:
    available = _core.instruction_sets()
    wanted = os.environ.get("FASTDIST_ISA", "").strip().lower() or available[-1]
    if wanted not in available:
        raise ImportError(
            f"FASTDIST_ISA is {wanted!r}, but this CPU can run only {', '.join(available)}. "
            "Unset it to get the fastest."
        )
    return wanted


INSTRUCTION_SET = _choose_instruction_set()


class _Kernels(dict[np.dtype[Any], Any]):
    """The module of each dtype (see _kernels/vector.pyi), loaded when first needed."""

    def __missing__(self, dtype: np.dtype[Any]) -> Any:
        self[dtype] = importlib.import_module(f"fastdist._kernels.{INSTRUCTION_SET}_{dtype.name}")
        return self[dtype]


kernels = _Kernels()


def layer_kernels(dtype: np.dtype[Any]) -> Any:
    """Return the module of _kernels/layers.pyi for float32 or float64."""
    return _load_layer_kernels(INSTRUCTION_SET, dtype)


@functools.cache
def _load_layer_kernels(instruction_set: str, dtype: np.dtype[Any]) -> Any:
    return importlib.import_module(f"fastdist._kernels.{instruction_set}_{dtype.name}_layers")


def fuses_multiply_add() -> bool:
    """Return whether the kernels do. All those that do give the same bits."""
    return INSTRUCTION_SET != "baseline" or platform.machine() in ("aarch64", "arm64")


def use_baseline() -> None:
    """Round as a rank without fused multiply-add does from now on, or copies of a weight would drift."""
    global INSTRUCTION_SET
    INSTRUCTION_SET = "baseline"
    kernels.clear()


def _multiply(dtype: np.dtype[Any]) -> products.Multiply:
    if dtype.char not in "fd":
        raise TypeError(f"A convolution's weight has dtype {dtype}. Give it a float32 or float64 Variable.")
    return functools.partial(kernels[dtype].multiply, threads=get_num_threads())


@functools.cache
def _overflow(dtype: np.dtype[Any]) -> float:
    """The least magnitude that rounds to infinity."""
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
        threads, (dgamma, dbeta) = get_num_threads(), destinations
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
        for arrays in itertools.zip_longest(parameters, gradients, slots, averages[:count]):
            kernels[arrays[0].dtype].optimize(step, *arrays, threads)
        if others:
            self.average([*averages[count:]], [*others], [step.average_rate] * len(others), others[0].dtype)

    def cross_entropy(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        return kernels[logits.dtype].cross_entropy(logits, labels)

    def product(self, a: Array, b: Array, out: Array) -> None:
        if a.dtype.char not in "fd":
            np.matmul(a, b, out=out)
        elif b.flags.c_contiguous:
            kernels[a.dtype].product(a, b, out, get_num_threads())
        else:  # transposing a batch costs less than transposing the weights
            factor, result = self.empty(a.shape[::-1], a.dtype), self.empty(out.shape[::-1], out.dtype)
            _core.transpose(np.ascontiguousarray(a), factor)
            kernels[a.dtype].product(b.T, factor, result, get_num_threads())
            _core.transpose(result, out)

    def products_of_runs(self, x: Array, dy: Array, edges: Array) -> Array:
        if x.dtype.char not in "fd" or len(edges) * x.shape[1] * dy.shape[1] > _CACHED_VALUES:
            return None
        table = self.empty((len(edges) - 1, 1 + x.shape[1] * dy.shape[1]), x.dtype)
        product, threads = kernels[x.dtype].product, get_num_threads()
        for (start, stop), target in zip(itertools.pairwise(edges.tolist()), table[:, 1:], strict=True):
            product(x[start:stop].T, dy[start:stop], target, threads)
        return table

    def convolve(self, window: Window, images: Array, weight: Array, y: Array) -> None:
        multiply = _multiply(weight.dtype)
        if not winograd.applies(window, *weight.shape[2:]):
            products.convolve(multiply, window, images, weight, y)
            return
        points = self.empty((16, weight.size // 9), weight.dtype)
        self.product(winograd.TO_POINTS.astype(weight.dtype), weight.reshape(9, -1), points)
        kernels[y.dtype].winograd(images, points, y, window.padding, get_num_threads())

    def weight_gradient(self, window: Window, images: Array, dy: Array) -> Array:
        if not winograd.applies(window, images.shape[3], dy.shape[3]):
            return products.weight_gradient(_multiply(dy.dtype), window, images, dy)
        runs = min(-(-len(images) // _IMAGES_IN_A_RUN), _MOST_RUNS)  # for the threads, whatever their number
        table = self.weight_gradients(window, images, dy, np.arange(runs + 1) * len(images) // max(runs, 1))
        with np.errstate(all="ignore"):
            return table[:, 1:].sum(axis=0).reshape(3, 3, images.shape[3], dy.shape[3])

    def weight_gradients(self, window: Window, images: Array, dy: Array, edges: Array) -> Array:
        if not winograd.applies(window, images.shape[3], dy.shape[3]):
            return None
        table = self.empty((len(edges) - 1, 1 + 9 * images.shape[3] * dy.shape[3]), dy.dtype)
        kernels[dy.dtype].winograd_gradients(images, dy, edges, table, window.padding, get_num_threads())
        return table

    def input_gradient(self, window: Window, dy: Array, weight: Array, dx: Array) -> None:
        if not winograd.applies(window, *weight.shape[2:]):
            products.input_gradient(_multiply(dy.dtype), window, dy, weight, dx)
            return
        over_dy = Window((3, 3), (1, 1), (2 - window.padding[0], 2 - window.padding[1]), dx.shape[1:3])
        self.convolve(over_dy, dy, np.ascontiguousarray(weight[::-1, ::-1].mT), dx)

    def max_pool(self, window: Window, images: Array, pooled: Array, winners: Array) -> None:
        kernels[images.dtype].max_pool(window, images, pooled, winners, get_num_threads())

    def max_unpool(self, window: Window, pooled: Array, winners: Array, images: Array) -> None:
        kernels[images.dtype].max_unpool(window, pooled, winners, images, get_num_threads())


CPU = Cpu()
