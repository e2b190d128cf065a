"""Matrix products, cut to the sizes at which the BLAS in use is fastest."""

import functools

import numpy as np

from fastdist._backend.devices import backend_for
from fastdist._backend.protocol import Array
from fastdist._threads import blas_libraries, get_num_threads

# On these CPUs OpenBLAS has one-thread kernels that neither copy their operands nor clear their output,
# and uses them up to this many multiplications. They are half again as fast while `b` stays in the cache.
_SMALL_KERNEL_CPUS = ("SkylakeX", "Cooperlake", "SapphireRapids")
_SMALL_PRODUCT = 1_000_000
_CACHED_VALUES = 1 << 15


@functools.cache
def _has_small_kernels() -> bool:
    return any(found.get("architecture") in _SMALL_KERNEL_CPUS for found in blas_libraries().info())


def product(a: Array, b: Array, out: Array = None) -> Array:
    """`a @ b` for matrices of one dtype and device. `out` is C-ordered."""
    backend = backend_for(a)
    if out is None:
        out = backend.empty((len(a), b.shape[1]), a.dtype)
    small = backend.xp is np and 0 < b.size <= _CACHED_VALUES and b.flags.c_contiguous
    if not (small and len(a) * b.size > _SMALL_PRODUCT and _has_small_kernels() and get_num_threads() == 1):
        return backend.xp.matmul(a, b, out=out)
    rows = _SMALL_PRODUCT // b.size // 6 * 6  # the kernels take six rows at a time
    stacked = len(a) // rows * rows
    np.matmul(a[:stacked].reshape(-1, rows, len(b)), b, out=out[:stacked].reshape(-1, rows, b.shape[1]))
    if stacked < len(a):
        np.matmul(a[stacked:], b, out=out[stacked:])
    return out
