"""The array class. It has what CuPy's has and no more, and refuses what CuPy's refuses."""

import operator
import types

import numpy as np
from cupy import cuda


def wrap(result, device=None):
    """Even a reduction gives an array."""
    if isinstance(result, tuple | list):
        return type(result)(wrap(item, device) for item in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    array = object.__new__(ndarray)
    array._values, array._device = np.asarray(result), cuda.current() if device is None else device
    if array._values.dtype.kind not in "biufc" and array._values.dtype.name != "bfloat16":
        raise ValueError(f"Unsupported dtype {array._values.dtype}")
    return array


def operand(value):
    """An argument of a kernel on the current device."""
    if isinstance(value, ndarray):
        if value._device != cuda.current():
            raise ValueError(
                f"The device where the array resides ({value._device}) is different from the current "
                f"device ({cuda.current()})."
            )
        cuda.get_current_stream().catch_up()
        return value._values
    if isinstance(value, tuple | list):
        return type(value)(map(operand, value))
    if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def computing(function, *, elementwise=False, waits=False):
    """NumPy's function as one of the device, which never warns."""

    def call(*args, **kwargs):
        if elementwise and any(isinstance(arg, list | tuple) for arg in args):
            raise TypeError("Unsupported type <class 'list'>")
        if elementwise and "where" in kwargs and function is not np.copyto:
            raise TypeError("Wrong arguments {'where': ...}")
        with np.errstate(all="ignore"):
            result = function(*operand(args), **{key: operand(value) for key, value in kwargs.items()})
        if function is not np.ndarray.astype or result is not args[0]._values:
            cuda.launches.append(function.__name__)
        if waits:
            cuda.get_current_stream().synchronize(function.__name__)
        same = [a for a in (*args, *kwargs.values()) if isinstance(a, ndarray) and a._values is result]
        return same[0] if same else wrap(result)

    return call


def viewing(function):
    """A view needs no kernel, so any device may be current. Where it takes a copy, it does need one."""

    def call(array, *args, **kwargs):
        result = function(array._values, *args, **kwargs)
        if result.size > 0 and not np.may_share_memory(result, array._values):
            result = function(operand(array), *args, **kwargs)
            cuda.launches.append("copy")
            return wrap(result, array._device)
        view = wrap(result, array._device)
        view._base = array if array.base is None else array.base
        return view

    return call


def poisoned(shape, dtype, order="C"):
    """Fresh memory holds NaN, so that reading it shows."""
    values = np.empty(shape, dtype, order)
    values.ravel("K").view(np.uint8)[...] = 0xFF
    return values


class _Pointer:
    def __init__(self, array):
        self._values, self.device_id = array._values, array._device

    @property
    def ptr(self):
        return cuda.expose(self._values, self.device_id)


class ndarray:
    __slots__ = ("__weakref__", "_base", "_device", "_values")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        if memptr is None:
            assert strides is None, "strides without memory are not emulated"
            cuda.select(cuda.current())
            self._values, self._device = poisoned(shape, dtype, order), cuda.current()
        else:
            self._values, self._device = np.ndarray(shape, dtype, memptr.bytes, 0, strides), memptr.device_id

    device = property(lambda self: cuda.Device(self._device))
    base = property(lambda self: getattr(self, "_base", None))
    data = property(_Pointer)
    T = property(viewing(np.transpose))
    real = property(viewing(np.real))

    @property
    def flags(self):
        names = ("c_contiguous", "f_contiguous", "owndata", "fnc", "forc")
        return types.SimpleNamespace(**{name: getattr(self._values.flags, name) for name in names})

    @property
    def __cuda_array_interface__(self):
        """mpi4py takes this, and ignores the stream."""
        if cuda.get_current_stream(self._device).busy:
            raise RuntimeError("A buffer was handed over while its stream may still be at work.")
        return {**self._values.__array_interface__, "version": 3, "stream": 1}

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        import cupy

        known = method == "__call__" and hasattr(cupy, ufunc.__name__)
        kwargs = {key: value[0] if key == "out" else value for key, value in kwargs.items()}
        return getattr(cupy, ufunc.__name__)(*inputs, **kwargs) if known else NotImplemented

    def __array_function__(self, function, kinds, args, kwargs):
        import cupy

        known = hasattr(cupy, function.__name__) and all(kind is ndarray for kind in kinds)
        return getattr(cupy, function.__name__)(*args, **kwargs) if known else NotImplemented

    def _read(self, reason):
        cuda.get_current_stream(self._device).synchronize(reason)
        return self._values

    def get(self, stream=None, order="C", out=None, blocking=True):
        with self.device:
            return self._get(order, out, blocking)

    def _get(self, order, out, blocking):
        queue = cuda.get_current_stream()
        cuda.launches.append("get")
        if out is None:
            out = poisoned(self.shape, self.dtype, "F" if order in "AF" and self.flags.fnc else "C")
        elif type(out) is not np.ndarray or (out.shape, out.dtype) != (self.shape, self.dtype):
            raise TypeError("out must be a NumPy array of the same shape and dtype")
        elif not out.flags.forc:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        queue.catch_up()
        snapshot = self._values.copy()
        queue.delay_copy_to_host(lambda: np.copyto(out, snapshot))
        if blocking:
            queue.synchronize("get")
        return out

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError("arr must be a NumPy array of the same shape and dtype")
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        operand(self)[...] = arr
        cuda.launches.append("set")

    def copy(self, order="C"):
        """Onto the current device, on whose stream it runs, wherever the array is."""
        cuda.get_current_stream().catch_up()
        cuda.launches.append("copy")
        return wrap(self._values.copy(order))

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        parts, basic = _index(key)
        if basic:
            return wrap(self._values[parts], self._device)
        cuda.launches.extend(["take"] * _index_launches(parts))
        return wrap(operand(self)[parts])

    def __setitem__(self, key, value):
        parts, basic = _index(key)
        if not isinstance(value, ndarray) and basic and np.ndim(value) > 0:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            operand(self)[parts] = operand(value) if isinstance(value, ndarray) else value
        cuda.launches.extend(["assign"] * _index_launches(parts))


def _index(key):
    """Host arrays and lists may be indices. A boolean one has to be counted, which waits."""
    parts = [operand(p) if isinstance(p, ndarray) else p for p in (key if isinstance(key, tuple) else [key])]
    arrays = [np.asarray(part) for part in parts if isinstance(part, np.ndarray | list)]
    if any(array.dtype == bool for array in arrays):
        cuda.get_current_stream().synchronize("boolean index")
    return (*parts, *[...] * all(part is not ... for part in parts)), not arrays


def _index_launches(parts):
    """CuPy combines several arrays of indices into one: a fill, and a kernel for each."""
    arrays = sum(isinstance(part, np.ndarray | list) for part in parts)
    return 1 if arrays < 2 else 2 + arrays


def _reading(name):
    return lambda self, *args: getattr(self._read(name), name)(*args)


for _name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in ("reshape", "transpose", "swapaxes", "ravel", "squeeze", "view"):
    setattr(ndarray, _name, viewing(getattr(np.ndarray, _name)))
for (
    _name
) in "astype fill flatten take repeat max argmax min argmin clip sum cumsum mean var std all any dot".split():  # noqa: SIM905
    setattr(ndarray, _name, computing(getattr(np.ndarray, _name)))
for _name in "item tolist tobytes __bool__ __int__ __float__ __repr__ __str__ __format__".split():  # noqa: SIM905
    setattr(ndarray, _name, _reading(_name))
for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(ndarray, _form, computing(getattr(np.ndarray, _form), elementwise=True))
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", computing(getattr(np.ndarray, f"__{_name}__"), elementwise=True))
