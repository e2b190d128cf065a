"""From what users pass to arrays that a back end can read or write."""

import contextlib
import functools
import sys
import types
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from fastdist._backend.cpu import CPU
from fastdist._backend.devices import backend_for, is_gpu_array, move
from fastdist._backend.protocol import Array, Backend, Shape

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_SCALARS = (int, float, complex, str, np.generic)
_MOST_AXES = 64  # NumPy's limit, which also ends the search of a list that holds itself


@functools.cache
def is_float(dtype: np.dtype[Any]) -> bool:
    """Return whether the kernels have this dtype."""
    return dtype.isnative and dtype.name in ("float32", "float64", "float16", "bfloat16")


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


@functools.cache
def compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which the kernels compute with values of this one."""
    return FLOAT32 if is_half(dtype) else dtype


def as_array(name: str, value: Any) -> Array:
    """Return a NumPy or CuPy array of numbers, aligned and in native byte order."""
    if type(value) is not np.ndarray:
        if is_gpu_array(value):
            return value
        if hasattr(value, "_as_array"):
            return value._as_array()  # a Variable, whose array may be on a GPU
        if isinstance(value, list | tuple):
            refuse_masked(name, value)
        try:
            value = np.asanyarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} cannot be read as an array: {error}") from error
        if type(value) is not np.ndarray:
            refuse_masked(name, value)
            value = np.asarray(value)
    if value.dtype.kind not in "fiubc" and not is_float(value.dtype):
        found = f"is {value.item()!r}" if value.ndim == 0 else f"has dtype {value.dtype}"
        raise TypeError(f"{name} {found}, but must be an array of numbers.")
    if not (value.dtype.isnative and value.flags.aligned):
        return value.astype(value.dtype.newbyteorder("="))
    return value


def refuse_masked(name: str, value: Any) -> None:
    """Raise if `value` is or holds a masked array, which `np.asarray` would strip of its mask."""
    masked = sys.modules.get("numpy.ma")  # nobody has such an array without having imported this
    if masked is not None and _holds_masked(value, masked.MaskedArray, _MOST_AXES):
        verb = "holds" if isinstance(value, list | tuple | dict) else "is"
        raise TypeError(
            f"{name} {verb} a masked array, whose hidden values would count. Pass a plain array; where "
            "the call takes mask=, pass that too, with True for the positions that count."
        )


def _holds_masked(value: Any, masked_array: type, depth: int) -> bool:
    if isinstance(value, list | tuple):
        if depth == 0 or all(issubclass(kind, _SCALARS) for kind in set(map(type, value))):
            return False
        return any(_holds_masked(item, masked_array, depth - 1) for item in value)
    if isinstance(value, dict):
        return _holds_masked(list(value.values()), masked_array, depth)
    if not isinstance(value, np.ndarray) and hasattr(value, "__array__") and not hasattr(value, "_as_array"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # the caller's own conversion says why
            value = np.asanyarray(value)
    return isinstance(value, masked_array)


def as_floats(name: str, value: Any) -> Array:
    """Do as `as_array`, and give a dtype that the kernels have. Integers become float64."""
    if type(value) is np.ndarray and is_float(value.dtype) and value.flags.aligned:
        return value
    array = value if is_gpu_array(value) else as_array(name, value)
    if is_float(array.dtype):
        return array
    if array.dtype.kind not in "iub":
        raise TypeError(
            f"{name} has dtype {array.dtype}. Convert it to float32, float64, float16 or bfloat16."
        )
    with backend_for(array).activate():
        return array.astype(FLOAT64)


def floats_on(backend: Backend, name: str, value: Any, other: str) -> Array:
    """Return `value` as floats on `backend`, which is the device of the argument called `other`."""
    return beside(backend, name, value, as_floats(name, value), other)


def beside(backend: Backend, name: str, value: Any, array: Array, other: str) -> Array:
    """Return `array`, made from `value`, on the device of `other`. Only lists and scalars are moved there."""
    found = backend_for(array)
    if found is backend:
        return array
    if found is CPU and (isinstance(value, list | tuple) or np.isscalar(value)):
        return backend.put(array)
    raise ValueError(
        f"{name} is on {found.name}, but {other} is on {backend.name}. Move them to one device, "
        "with cupy.asarray or cupy.asnumpy."
    )


def check_writable(name: str, array: Any) -> None:
    if not isinstance(array, np.ndarray):
        if not is_gpu_array(array):
            raise TypeError(f"{name} is a {type(array).__name__}, but must be an array to write into.")
    elif not array.flags.writeable:
        raise ValueError(f"{name} is read-only. Pass a writable array, such as a copy.")
    elif type(array) is not np.ndarray:
        refuse_masked(name, array)
    if not array.flags.c_contiguous and _overlaps_itself(array):
        raise ValueError(
            f"{name} has shape {array.shape} and strides {array.strides}, so its elements overlap each "
            "other. Pass a copy."
        )


def _overlaps_itself(array: Array) -> bool:
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False


def check_out(name: str, out: Any, shape: Shape, dtype: np.dtype[Any], backend: Backend) -> None:
    check_writable(name, out)
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"{name} has shape {out.shape} and dtype {out.dtype}, but must have the result's: "
            f"{shape} and {dtype}."
        )
    beside(backend, name, out, out, "the input")


def overlap(a: Array, b: Array) -> bool:
    """Return whether two arrays on one device share memory."""
    if not isinstance(a, np.ndarray):
        a, b = _outline(a), _outline(b)
    return np.may_share_memory(a, b) and np.shares_memory(a, b)


def _outline(array: Array) -> Array:
    """Return a NumPy array at a device array's addresses, never to be read.

    CuPy's own exact test sorts every address on the GPU and waits for the result, and its quick one misses
    two views of one PyTorch tensor.
    """
    interface = {
        "version": 3,
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
        "data": (array.data.ptr or 1, True),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def same_elements(a: Array, b: Array) -> bool:
    """Return whether each index means the same memory in both."""
    return a is b or (
        (a.shape, a.dtype, address_of(a)) == (b.shape, b.dtype, address_of(b))
        and all(size == 1 or s == t for size, s, t in zip(a.shape, a.strides, b.strides, strict=True))
    )


def address_of(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def c_ordered(array: Array, dtype: np.dtype[Any] | None = None) -> Array:
    """Return the array itself if it is C-ordered and has that dtype, otherwise such a copy."""
    if array.flags.c_contiguous and (dtype is None or array.dtype == dtype):
        return array
    return copy_of(array, dtype)


def copy_of(array: Array, dtype: np.dtype[Any] | None = None, strides: Shape | None = None) -> Array:
    return filled(backend_for(array), array, array.shape, array.dtype if dtype is None else dtype, strides)


def filled(backend: Backend, value: Any, shape: Shape, dtype: Any, strides: Shape | None = None) -> Array:
    array = backend.empty(shape, dtype, strides)
    with backend.activate():
        array[...] = value
    return array


def overwrite(target: Array, value: Array) -> None:
    """Give `target` the values of an array on any device."""
    backend = backend_for(target)
    with backend.activate():
        target[...] = move(value, backend)


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def checksum(array: Array) -> int:
    """Return the CRC-32 of an array's values, whatever its device and its order in memory."""
    return zlib_ng.crc32(as_bytes(np.ascontiguousarray(move(array, CPU))).data)


def in_pieces(array: Array, most: int) -> list[Array]:
    """Return views of at most so many rows each."""
    return [array[start : start + most] for start in range(0, len(array), most)]
