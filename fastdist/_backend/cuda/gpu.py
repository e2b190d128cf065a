"""One GPU. All work is queued on CuPy's current stream; only copies that leave the GPU wait for it."""

import atexit
import collections
import contextlib
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.cuda import average, batch_norm, expressions, windows
from fastdist._backend.cuda.launch import Launcher
from fastdist._backend.protocol import Array, Operands, OptimizerStep, Shape, Window


class Gpu:
    def __init__(self, cupy: Any, index: int) -> None:
        self.name, self.xp = f"gpu:{index}", cupy
        self._device = cupy.cuda.Device(index)  # its `with` keeps a stack for each thread
        self._launch = Launcher(cupy)
        self._doubts: collections.deque[tuple[Any, NDArray[Any], str]] = collections.deque()
        self._doubts_lock = threading.Lock()
        atexit.register(self._settle_doubts_at_exit)

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        return self._device

    def put(self, array: Array) -> Array:
        if not isinstance(array, self.xp.ndarray):
            with self._device:
                return self.xp.array(array)
        if array.device.id == self._device.id:
            return array
        # CuPy queues a copy between GPUs on the receiver's stream, with no regard for the sender's.
        with array.device:
            array = array if array.flags.c_contiguous else array.copy()
            self.xp.cuda.get_current_stream().synchronize()
        with self._device:
            copy = array.copy()
        self.synchronize()
        return copy

    def to_host(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        with self._device:
            host = array.get(order="A", out=out)
        self._settle_doubts()
        return host

    def empty(self, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None) -> Array:
        with self._device:
            if strides is None or 0 in shape:
                return self.xp.empty(shape, dtype)
            memory = self.xp.cuda.alloc(math.prod(shape) * dtype.itemsize)
            return self.xp.ndarray(shape, dtype, memory, strides)

    def empty_pinned(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Host memory that the GPU reads and writes directly. It comes from CuPy's pool."""
        if 0 in shape:
            return np.empty(shape, dtype)
        with self._device:
            memory = self.xp.cuda.alloc_pinned_memory(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, memory)

    def synchronize(self) -> None:
        with self._device:
            self.xp.cuda.get_current_stream().synchronize()
        self._settle_doubts()

    def screen(
        self, values: list[Array], old: list[Array], counts: Array, warning: str
    ) -> tuple[list[Array], Array]:
        xp = self.xp
        with self._device, np.errstate(all="ignore"):
            rows = xp.empty((len(old), *old[0].shape), old[0].dtype)
            for row, value in enumerate(values):
                rows[row] = value
            finite = xp.isfinite(rows).all()
            usable = finite & (counts > 0)
            self._warn_unless(finite, warning)
            return list(xp.where(usable, rows, xp.array(old))), usable

    def _warn_unless(self, fine: Array, message: str) -> None:
        """The flag travels to the host behind the queued work, and a later call looks at it."""
        self._settle_doubts()
        flag = self.empty_pinned(fine.shape, fine.dtype)
        with self._device:
            fine.get(out=flag, blocking=False)
            self._doubts.append((self.xp.cuda.get_current_stream().record(), flag, message))

    def _settle_doubts(self) -> None:
        with self._doubts_lock:
            arrived = []
            while self._doubts and self._doubts[0][0].done:
                arrived.append(self._doubts.popleft())
        for _, fine, message in arrived:
            if not fine:
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _settle_doubts_at_exit(self) -> None:
        for event, _, _ in list(self._doubts):
            event.synchronize()
        self._settle_doubts()

    def forward(self, operands: Operands, statistics: Array, y: Array) -> Array:
        with self._device:
            return batch_norm.forward(self._launch, operands, statistics, y)

    def backward(
        self, operands: Operands, statistics: Array, dy: Array, sums: Array, dx: Array, dresidual: Array
    ) -> Array:
        with self._device:
            return batch_norm.backward(self._launch, operands, statistics, dy, sums, dx, dresidual)

    def average(self, targets: list[Array], values: list[Any], rates: list[float], dtype: Any) -> bool:
        with self._device:
            return average.average(self._launch, targets, values, rates, dtype)

    def merge(self, parts: Array, between: bool) -> Array:
        with self._device:
            return expressions.merge(self.xp, parts, between)

    def optimize(
        self, step: OptimizerStep, parameter: Array, gradient: Array, slots: Sequence[Array]
    ) -> None:
        with self._device:
            expressions.optimize(self.xp, step, parameter, gradient, slots)

    def product(self, a: Array, b: Array, out: Array, blas: bool) -> None:
        with self._device:
            self.xp.matmul(a, b, out=out)

    def convolve(self, window: Window, images: Array, weight: Array) -> Array:
        with self._device:
            return windows.convolve(self.xp, window, images, weight)

    def weight_gradient(self, window: Window, images: Array, dy: Array) -> Array:
        with self._device:
            return windows.weight_gradient(self.xp, window, images, dy)

    def input_gradient(self, window: Window, dy: Array, weight: Array, shape: Shape) -> Array:
        with self._device:
            return windows.input_gradient(self.xp, window, dy, weight, shape)

    def max_pool(self, window: Window, images: Array) -> tuple[Array, Array]:
        with self._device:
            return windows.max_pool(self.xp, window, images)

    def max_unpool(self, window: Window, pooled: Array, winners: Array, images: Array) -> None:
        with self._device:
            windows.max_unpool(self.xp, window, pooled, winners, images)
