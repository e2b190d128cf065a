"""Examples that are read only as they are needed, as from an h5py data set."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError

# Arrays, tensors, DataFrames, Series and Variables are in memory, and each has one of these attributes.
_IN_MEMORY = ("__array_interface__", "__dlpack__", "__cuda_array_interface__", "columns", "iloc", "numpy")


def is_lazy(x: Any) -> bool:
    """Return whether `x` is a sequence of examples that is not already in memory."""
    if isinstance(x, list | tuple | range | str | bytes | memoryview | Mapping):
        return False
    is_sequence = hasattr(type(x), "__len__") and hasattr(type(x), "__getitem__")
    in_memory = any(hasattr(type(x), name) for name in _IN_MEMORY)
    return is_sequence and not in_memory and getattr(x, "shape", None) != ()


class LazyRows:
    """Wraps an object with `__len__` and `__getitem__`, so that `Examples` can use it as an array."""

    base = None

    def __init__(self, source: Any, name: str, as_array: Callable[[Any, str], NDArray[Any]]) -> None:
        self._source, self._name, self._as_array = source, name, as_array
        try:
            count = len(source)
        except TypeError as error:
            raise DataError(f"{name} cannot be read as an array: {error}") from error
        first = as_array(source[0], f"{name}[0]") if count else as_array(source, name)
        self.shape: tuple[int, ...] = (count, *first.shape) if count else first.shape
        self.dtype, self.ndim = first.dtype, len(self.shape)
        self._takes_slices = getattr(source, "shape", None) == self.shape and hasattr(source, "dtype")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> NDArray[Any]:
        if isinstance(rows, slice) and self._takes_slices:
            start, stop, _ = rows.indices(len(self))
            return self._as_array(self._source[start:stop], self._name)
        places = range(len(self))[rows] if isinstance(rows, slice) else rows.tolist()
        items = list(map(self._item, places))
        return np.stack(items) if items else np.empty((0, *self.shape[1:]), self.dtype)

    def _item(self, row: int) -> NDArray[Any]:
        item = self._as_array(self._source[row], f"{self._name}[{row}]")
        if (item.shape, item.dtype) != (self.shape[1:], self.dtype):
            raise DataError(
                f"{self._name}[{row}] is {item.dtype} of shape {item.shape}, but the first example is "
                f"{self.dtype} of shape {self.shape[1:]}. Make them all alike."
            )
        return item
