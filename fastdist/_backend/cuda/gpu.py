"""One GPU. All work is queued on CuPy's current stream; only copies that leave the GPU wait for it."""

import atexit
import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.cuda import batch_norm, cross_entropy, statistics, tables, windows
from fastdist._backend.cuda.launch import Launcher
from fastdist._backend.protocol import Array, Backend, Running, Shape, Statistics


def _on_device(function: Callable[..., Any]) -> Any:
    """Make a method that calls `function` with this GPU active, and with its launcher in front."""

    def method(self: "Gpu", *args: Any, **options: Any) -> Any:
        with self.activate():
            return function(self._launch, *args, **options)

    return method


@functools.lru_cache(maxsize=1024)
def _c_strides(shape: Shape, itemsize: int) -> Shape:
    """CuPy creates an array in half the time if it is not given the strides."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Gpu(Backend):
    def __init__(self, cupy: Any, index: int) -> None:
        self.name, self.xp = f"gpu:{index}", cupy
        self._device = cupy.cuda.Device(index)  # its `with` keeps a stack for each thread
        self._current_context = cupy.cuda.driver.ctxGetCurrent
        self._launch = Launcher(cupy, cupy.cuda.runtime.getDeviceProperties(index)["multiProcessorCount"])
        # By warning, a flag in pinned memory that a kernel sets, and its address.
        self._flags: dict[str, tuple[NDArray[np.int64], int]] = {}
        atexit.register(self._warn_at_exit)

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        # A thread that has used no GPU counts as being on GPU 0. Going back there would create a context on
        # what may be another rank's GPU, so such a thread stays here.
        if not self._current_context():
            self._device.use()
        return self._device

    def put(self, array: Array) -> Array:
        if not isinstance(array, self.xp.ndarray):
            with self.activate():
                return self.xp.array(array)
        if array.device.id == self._device.id:
            return array
        # CuPy queues a copy between GPUs on the receiver's stream, with no regard for the sender's.
        with self.activate(), array.device:
            array = array if array.flags.c_contiguous else array.copy()
            self.xp.cuda.get_current_stream().synchronize()
        with self.activate():
            copy = array.copy()
        self.synchronize()
        return copy

    def to_host(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        with self.activate():
            host = array.get(order="A", out=out)
        self._warn(list(self._flags))
        return host

    def empty(self, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None) -> Array:
        with self.activate():
            if strides is None or 0 in shape or strides == _c_strides(shape, dtype.itemsize):
                return self.xp.ndarray(shape, dtype)
            memory = self.xp.cuda.alloc(math.prod(shape) * dtype.itemsize)
            return self.xp.ndarray(shape, dtype, memory, strides)

    def empty_pinned(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        if 0 in shape:
            return np.empty(shape, dtype)
        with self.activate():
            memory = self.xp.cuda.alloc_pinned_memory(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, memory)

    def synchronize(self) -> None:
        with self.activate():
            self.xp.cuda.get_current_stream().synchronize()
        self._warn(list(self._flags))

    forward, inference = _on_device(batch_norm.forward), _on_device(batch_norm.inference)
    backward, merge = _on_device(batch_norm.backward), _on_device(statistics.merge)
    average, cross_entropy = _on_device(tables.average), _on_device(cross_entropy.cross_entropy)
    convolve, weight_gradient = _on_device(windows.convolve), _on_device(windows.weight_gradient)
    optimize, input_gradient = _on_device(tables.optimize), _on_device(windows.input_gradient)
    max_pool, max_unpool = _on_device(windows.max_pool), _on_device(windows.max_unpool)

    def track(self, batch: Statistics, running: Running, warning: str) -> None:
        if warning not in self._flags:
            flag = self.empty_pinned((1,), np.dtype(np.int64))
            flag[0] = 0
            self._flags.setdefault(warning, (flag, flag.ctypes.data))
        self._warn([warning])
        with self.activate():
            statistics.track(self._launch, batch, running, self._flags[warning][1])

    def _warn(self, messages: list[str]) -> None:
        """Give those of these warnings whose kernels have run and set their flags."""
        for message in messages:
            flag, _ = self._flags[message]
            if flag[0] and message:
                flag[0] = 0
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _warn_at_exit(self) -> None:
        if self._flags:
            with self.activate():
                self._device.synchronize()
            self._warn(list(self._flags))

    def product(self, a: Array, b: Array, out: Array) -> None:
        with self.activate():
            self.xp.matmul(a, b, out=out)

    def transposed_product(self, a: Array, b: Array, out: Array) -> None:
        self.product(a.T, b, out)
