"""Tensors as arrays over the same memory, and back: NumPy's on a CPU, CuPy's on a GPU."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fastdist._backend import CPU, Array
from fastdist._threads import limited_to


def to_array(tensor: Tensor) -> Array:
    """Call it with gradients off, and inside `computing_on`."""
    if tensor.dtype is torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(_bfloat16())
    return tensor.numpy() if tensor.is_cpu else _cupy().from_dlpack(tensor.detach())


def to_tensor(array: Array) -> Tensor:
    """For any dtype but bfloat16."""
    return torch.from_numpy(array) if type(array) is np.ndarray else from_dlpack(array)


def empty_like(tensor: Tensor, array: Array) -> tuple[Tensor, Array]:
    """New memory that lies as the dense `tensor` and its `array` do, in both forms."""
    if not tensor.is_cpu or tensor.dtype is torch.bfloat16 or array.size == 0:
        result = torch.empty_like(tensor)
        return result, to_array(result)
    # NumPy asks for huge pages, which makes the first write to a large output much cheaper.
    array = CPU.empty(array.shape, array.dtype, array.strides)
    return torch.from_numpy(array), array


def computing_on(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """Make the kernels use what torch would for this tensor: its threads, or its device and stream."""
    if tensor.is_cpu:
        return limited_to(torch.get_num_threads())
    if not tensor.is_cuda:
        raise ValueError(f"input is on {tensor.device}, but must be on a CPU or a CUDA device.")
    return _on_current_stream(tensor.device.index)


@dataclass(frozen=True)
class _Stream:
    """Older versions of torch's streams lack the protocol by which CuPy borrows one."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextlib.contextmanager
def _on_current_stream(device: int) -> Iterator[None]:
    """On one stream, the two libraries' kernels and their reuse of freed memory need no synchronization."""
    cuda = _cupy().cuda
    handle = torch.cuda.current_stream(device).cuda_stream
    # torch exports a tensor only from its current device, and CuPy's current stream is per device.
    with torch.cuda.device(device), cuda.Device(device), cuda.Stream.from_external(_Stream(handle)):
        yield


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "Training fastdist's batch norm on CUDA tensors needs CuPy 14 or later. Install the build for "
            "your CUDA, such as `pip install cupy-cuda12x`, or move the model to the CPU."
        ) from error
    return cupy


@functools.cache
def _bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError as error:
        raise RuntimeError("bfloat16 tensors need ml_dtypes. Run `pip install ml_dtypes`.") from error
    return np.dtype(ml_dtypes.bfloat16)
