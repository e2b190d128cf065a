"""From an array or a device's name to its back end."""

import re
import sys
from typing import Any

import numpy as np

from fastdist._backend import cuda
from fastdist._backend.cpu import CPU
from fastdist._backend.protocol import Array, Backend


def is_gpu_array(candidate: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(candidate, cupy.ndarray)


def backend_for(array: Array) -> Backend:
    if type(array) is np.ndarray or not (type(array) is cuda.Borrowed or is_gpu_array(array)):
        return CPU
    return cuda.backend(array.data.device_id)


def backend_named(device: Any, rank_on_host: int = 0) -> Backend:
    """Return the back end of a device. A plain "gpu" deals the host's GPUs out among its ranks."""
    match = re.fullmatch(r"(cpu|gpu)(?::([0-9]+))?", device) if isinstance(device, str) else None
    if match is None:
        raise ValueError(f"The device {device!r} is unknown. Use 'cpu', 'gpu', or 'gpu:N' for GPU number N.")
    if match[1] == "cpu":
        return CPU
    if match[2] is None:
        return cuda.backend(rank_on_host % cuda.device_count())
    return cuda.backend(int(match[2]))


def move(array: Array, backend: Backend) -> Array:
    """Return the array itself if it is on that device, otherwise a copy there."""
    source = backend_for(array)
    if source is backend:
        return array
    return source.to_host(array) if backend is CPU else backend.put(array)
