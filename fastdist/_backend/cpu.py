"""The CPU back end: NumPy arrays, and the compiled kernels of the best instruction set."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _core
from fastdist._backend import products
from fastdist._backend.protocol import Array, Operands, OptimizerStep, Shape, Window
from fastdist._threads import brief_spinning, get_num_threads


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
        with brief_spinning():
            self[dtype] = importlib.import_module(f"fastdist._kernels.{INSTRUCTION_SET}_{dtype.name}")
        return self[dtype]


kernels = _Kernels()


def _multiply(dtype: np.dtype[Any]) -> products.Multiply:
    if dtype.char not in "fd":
        raise TypeError(f"A convolution's weight has dtype {dtype}. Give it a float32 or float64 Variable.")
    return functools.partial(kernels[dtype].multiply, threads=get_num_threads())


class Cpu:
    name = "cpu"
    xp: Any = np
    empty: Any = staticmethod(_core.aligned_empty)

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def put(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> NDArray[Any]:
        return array

    def screen(
        self, values: list[Array], old: list[Array], counts: Array, warning: str
    ) -> tuple[list[Array], Array]:
        with np.errstate(all="ignore"):
            rows = np.array(values, old[0].dtype)
        if np.count_nonzero(np.isfinite(rows)) < rows.size:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
            return old, False
        return (list(rows), True) if counts.size and counts[0] else (old, False)

    def forward(self, operands: Operands, statistics: Array, y: Array) -> Array:
        return kernels[operands.x.dtype].forward(operands, statistics, y, get_num_threads())

    def backward(
        self, operands: Operands, statistics: Array, dy: Array, sums: Array, dx: Array, dresidual: Array
    ) -> Array:
        return kernels[dy.dtype].backward(operands, statistics, dy, sums, dx, dresidual, get_num_threads())

    def merge(self, parts: Array, between: bool) -> Array:
        return _core.merge_statistics(parts, between)

    def average(self, targets: list[Array], values: list[Any], rates: list[float], dtype: Any) -> bool:
        return kernels[dtype].average(targets, values, rates, dtype, get_num_threads())

    def optimize(
        self, step: OptimizerStep, parameter: Array, gradient: Array, slots: Sequence[Array]
    ) -> None:
        kernels[parameter.dtype].optimize(step, parameter, gradient, slots, get_num_threads())

    def product(self, a: Array, b: Array, out: Array, blas: bool) -> None:
        if blas or a.dtype.char not in "fd":
            np.matmul(a, b, out=out)
        else:
            products.product(_multiply(a.dtype), a, b, out)

    def convolve(self, window: Window, images: Array, weight: Array) -> Array:
        return products.convolve(_multiply(weight.dtype), window, images, weight)

    def weight_gradient(self, window: Window, images: Array, dy: Array) -> Array:
        return products.weight_gradient(_multiply(dy.dtype), window, images, dy)

    def input_gradient(self, window: Window, dy: Array, weight: Array, shape: Shape) -> Array:
        return products.input_gradient(_multiply(dy.dtype), window, dy, weight, shape)

    def max_pool(self, window: Window, images: Array) -> tuple[Array, Array]:
        shape = (len(images), *window.output, images.shape[3])
        pooled, winners = self.empty(shape, images.dtype), self.empty(shape, images.dtype)
        kernels[images.dtype].max_pool(window, images, pooled, winners, get_num_threads())
        return pooled, winners

    def max_unpool(self, window: Window, pooled: Array, winners: Array, images: Array) -> None:
        kernels[images.dtype].max_unpool(window, pooled, winners, images, get_num_threads())


CPU = Cpu()
