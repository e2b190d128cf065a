"""A strict stand-in for the part of CuPy 14 that fastdist uses. NumPy computes; machine.py runs kernels.

Device arrays do not mix with host arrays or with those of another device, and `cuda.waits` lists every
call that would make the host wait for the GPU. `cuda.launches` has an entry for each operation on the GPU.
Before adding a name, check that CuPy has it, with the same arguments, and whether it waits.
"""

import functools

import numpy as np
from cupy import cuda
from cupy._array import computing, ndarray, operand, viewing, wrap

from tests.cuda.emulator import machine

__version__ = "14.0.0+emulated"

_ELEMENTWISE = """
    abs absolute add copyto divide equal exp greater greater_equal isfinite isinf isnan less less_equal log
    logical_and logical_not logical_or matmul maximum minimum multiply negative not_equal reciprocal sign sqrt
    square subtract tanh true_divide clip dot vdot take_along_axis put_along_axis
"""
_OTHERS = """
    all any arange argmax concatenate count_nonzero einsum full full_like max mean min ones ones_like stack
    sum take zeros zeros_like
"""
globals().update({name: computing(getattr(np, name), elementwise=True) for name in _ELEMENTWISE.split()})
globals().update({name: computing(getattr(np, name)) for name in _OTHERS.split()})
globals().update({name: viewing(getattr(np, name)) for name in ("broadcast_to", "expand_dims", "moveaxis")})
nonzero, flatnonzero = computing(np.nonzero, waits=True), computing(np.flatnonzero, waits=True)
float16, float32, float64, int32, int64 = np.float16, np.float32, np.float64, np.int32, np.int64


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype, dtype=None):
    values = np.empty_like(prototype._values, dtype)
    return ndarray(values.shape, values.dtype, cuda.alloc(values.nbytes), values.strides)


def where(condition, x, y):
    """CuPy has no bfloat16 version of this."""
    result = computing(np.where, elementwise=True)(condition, x, y)
    return result.astype(np.float32) if result.dtype.name == "bfloat16" else result


def array(obj, dtype=None, copy=True):
    """A host array arrives in C or Fortran order, and in native byte order."""
    if isinstance(obj, ndarray):
        obj = obj if obj.device.id == cuda.current() else obj.copy("K")
        return obj.astype(dtype or obj.dtype, copy=bool(copy))
    cuda.select(cuda.current())
    cuda.launches.append("array")
    if isinstance(obj, list | tuple) and obj and isinstance(obj[0], ndarray):
        return wrap(np.array(operand(obj), dtype))
    host = np.asarray(obj, dtype)
    native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
    return wrap(np.array(host, native, order="F" if host.flags.fnc else "C"))


def asarray(a, dtype=None):
    return array(a, dtype, copy=None)


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else computing(np.ascontiguousarray)(a)


def asnumpy(a):
    if not isinstance(a, ndarray):
        return np.asarray(a)
    with a.device:
        return a.get()


def shape(a):
    return a.shape


def ndim(a):
    return a.ndim


class RawModule:
    def __init__(self, *, code, options=()):
        self._module = machine.module(code)

    def get_function(self, name):
        return functools.partial(self._launch, name, cuda.current())

    def _launch(self, name, device, grid, block, args):
        (blocks,), (threads,), (argument,) = grid, block, args
        assert type(argument) is np.ndarray and argument.size == 1, "only a struct by value is emulated"
        assert device == cuda.current(), "a kernel belongs to the device for which it was loaded"
        cuda.get_current_stream().catch_up()
        cuda.launches.append(name)
        # An address counts only if it is that of a live array on this device.
        words = np.frombuffer(argument.tobytes(), np.uint64).tolist()
        known = filter(None, (cuda.exposed().get(word) or cuda.mapped.get(word) for word in words))
        ranges = [bounds for _, where, bounds in known if where in (device, None)]
        self._module.launch(name, blocks, threads, argument.tobytes(), ranges)
