"""What variables do to the arrays that they hold."""

from typing import Any

import numpy as np

from fastdist._backend import Array, backend_for


def read_only(array: Array) -> Array:
    view = array.view()
    if isinstance(view, np.ndarray):
        view.flags.writeable = False
    return view


def can_hold(dtype: np.dtype[Any], array: Array) -> bool:
    """Return whether the dtype can hold the values. Floats may be rounded, but not truncated or wrapped."""
    if _kind(array.dtype) > _kind(dtype):
        return False
    if dtype.kind not in "iu" or np.can_cast(array.dtype, dtype) or array.size == 0:
        return True
    values, limits = backend_for(array).to_host(array), np.iinfo(dtype)
    return limits.min <= int(values.min()) and int(values.max()) <= limits.max


def narrowed(integers: Array, dtype: np.dtype[Any]) -> Array:
    """Return exact integers in the dtype of the terms that they were summed from, which must hold them."""
    limits = np.iinfo(dtype)
    extremes = [int(integers.min()), int(integers.max())] if integers.size else []
    for value in extremes:
        if not limits.min <= value <= limits.max:
            raise OverflowError(f"A sum is {value}, which {dtype} cannot hold. Use a wider dtype, or floats.")
    return integers.astype(dtype)


def _kind(dtype: np.dtype[Any]) -> int:
    """Rank a dtype among booleans, integers, floats and complex numbers, in that order."""
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)
