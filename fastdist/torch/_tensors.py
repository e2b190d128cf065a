"""Tensors as arrays over the same memory, and back: NumPy's on a CPU, and `Borrowed` on a GPU."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fastdist._backend import CPU, Array, cuda
from fastdist._util.threads import get_num_threads, limited_to

_AS_IT_IS = contextlib.nullcontext()


def to_array(tensor: Tensor, resizable: bool = False) -> Array:
    """Return an array over the tensor's memory. Call it with gradients off, inside `computing_on`.

    torch fixes the size of a storage that NumPy has seen, but FSDP frees a parameter by resizing it. With
    `resizable`, the tensor's own storage stays free to change.
    """
    if not tensor.is_cpu:
        return _borrowed(tensor)
    if resizable:  # NumPy then sees another storage, over the same memory
        if tensor.is_neg() or not tensor.data_ptr():
            _check_values(tensor, 0)
        tensor = torch._C._from_dlpack(torch._C._to_dlpack(tensor))
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_array_dtype(tensor.dtype))
    return tensor.numpy()


def _check_values(tensor: Tensor, address: int) -> None:
    """Raise unless the tensor's values lie in memory at `address`."""
    if (address == 0 and tensor.numel() > 0) or tensor.is_neg():
        raise ValueError(
            f"A tensor of shape {tuple(tensor.shape)} does not hold its values: its storage was freed, or it "
            "is a lazy view or a wrapper. Pass a plain tensor; under FSDP, call the module that was sharded."
        )


def _borrowed(tensor: Tensor) -> cuda.Borrowed:
    address = tensor.data_ptr()
    _check_values(tensor, address)
    dtype, strides = _dtype_and_strides(tensor.dtype, tensor.stride())
    return cuda.Borrowed(tensor, address, tensor.get_device(), tuple(tensor.shape), strides, dtype)


@functools.lru_cache(maxsize=1024)
def _dtype_and_strides(dtype: torch.dtype, steps: tuple[int, ...]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    return _array_dtype(dtype), tuple(step * dtype.itemsize for step in steps)


def to_tensor(array: Array) -> Tensor:
    """Return a tensor over the array's memory. The dtype must not be bfloat16."""
    if type(array) is cuda.Borrowed:
        return array.owner
    return torch.from_numpy(array) if type(array) is np.ndarray else from_dlpack(array)


def widened(tensor: Tensor) -> Tensor:
    """Return half precision as float32, which NumPy has and in which losses and sums are taken."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def empty_like(tensor: Tensor, array: Array) -> tuple[Tensor, Array]:
    """Return new memory, as a tensor and as an array, laid out like the dense `tensor` and its `array`."""
    if not tensor.is_cpu or tensor.dtype is torch.bfloat16 or array.size == 0:
        result = torch.empty_like(tensor)
        return result, to_array(result)
    # NumPy asks for huge pages, which makes the first write to a large output much cheaper.
    array = CPU.empty(array.shape, array.dtype, array.strides)
    return torch.from_numpy(array), array


def computing_on(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Make the kernels use what torch would for this tensor: its threads, or its device and stream.

    On one stream, the two libraries' kernels and their reuse of freed memory need no synchronization.
    """
    if tensor.is_cpu:
        threads = torch.get_num_threads()
        return _AS_IT_IS if threads == get_num_threads() else limited_to(threads)
    if not tensor.is_cuda:
        raise ValueError(f"input is on {tensor.device}, but must be on a CPU or a CUDA device.")
    index = tensor.get_device()
    gpu = cuda.backend(index)
    handle = torch._C._cuda_getCurrentRawStream(index)
    if gpu.xp.cuda.get_current_stream(index).ptr == handle:
        return gpu.activate()
    return _on_side_stream(gpu, tensor, handle)


@dataclass(frozen=True)
class _Stream:
    """A CUDA stream that CuPy can borrow. Older versions of torch's streams lack that protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextlib.contextmanager
def _on_side_stream(gpu: cuda.Gpu, tensor: Tensor, handle: int) -> Iterator[None]:
    """Make CuPy use one of torch's streams, and torch's allocator, for a block.

    A CUDA graph may be recording the stream, and only torch's allocator keeps memory for a graph's replays.
    """

    def allocate(size: int) -> Any:
        block = tensor.new_empty(size, dtype=torch.uint8)
        memory = runtime.UnownedMemory(block.data_ptr(), size, block, block.get_device())
        return runtime.MemoryPointer(memory, 0)

    runtime = gpu.xp.cuda
    with gpu.activate(), runtime.Stream.from_external(_Stream(handle)), runtime.using_allocator(allocate):
        yield


@functools.cache
def _array_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype is not torch.bfloat16:
        return np.dtype(str(dtype).removeprefix("torch."))
    try:
        import ml_dtypes
    except ImportError as error:
        raise RuntimeError("bfloat16 tensors need ml_dtypes. Run `pip install ml_dtypes`.") from error
    return np.dtype(ml_dtypes.bfloat16)
