"""The CUDA back end: CuPy arrays, and the kernels in this folder. CuPy loads when a GPU is first named."""

from typing import Any

from fastdist._backend.cuda.borrowed import Borrowed
from fastdist._backend.cuda.gpu import Gpu

__all__ = ["Borrowed", "Gpu", "backend", "device_count"]

_INSTALL = (
    "Install it with `pip install 'cupy-cuda13x[ctk]>=14'`, or cupy-cuda12x for a driver or a PyTorch of "
    "CUDA 12; or use the CPU."
)
_backends: dict[int, Gpu] = {}


def backend(index: int) -> Gpu:
    if index not in _backends:
        count = device_count()
        if index >= count:
            names = ", ".join(f"'gpu:{i}'" for i in range(count))
            raise ValueError(
                f"The device 'gpu:{index}' does not exist: this process sees only {names}. "
                "CUDA_VISIBLE_DEVICES, if it is set, hides the others and numbers the rest from 0."
            )
        _backends.setdefault(index, Gpu(_cupy(), index))  # of two racing threads, the first wins
    return _backends[index]


def device_count() -> int:
    """At least one: having none is an error."""
    runtime = _cupy().cuda.runtime
    try:
        count: int = runtime.getDeviceCount()
        cause = "CUDA counts no devices"
    except RuntimeError as error:
        count, cause = 0, str(error)
    if count == 0:
        raise RuntimeError(
            f"A GPU was asked for, but none is usable ({cause}). Check that `nvidia-smi` lists one, with a "
            "driver new enough for your CuPy, and that CUDA_VISIBLE_DEVICES does not hide it; or use the "
            "device 'cpu'."
        )
    return count


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f"A GPU needs CuPy, which cannot be imported ({error}). {_INSTALL}") from None
    if int(cupy.__version__.partition(".")[0]) < 14:
        raise RuntimeError(f"A GPU needs CuPy 14 or later, but this is CuPy {cupy.__version__}. {_INSTALL}")
    return cupy
