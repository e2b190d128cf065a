"""Examples stay as they were stored; only a batch at a time is converted, rearranged and scaled."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._backend import CPU, move
from fastdist._backend.arrays import refuse_masked
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._core import permutation
from fastdist._data.errors import DataError
from fastdist._data.lazy import LazyRows, is_lazy
from fastdist._data.readers.npy import release_pages
from fastdist._util.from_json import require
from fastdist._util.wording import setting

_MOST_COLOURS = 4
_BLOCK_VALUES = 1 << 20
_MOST_AXES, _MOST_VALUES = 30, 1 << 28  # of one example, in a stored encoding


@dataclass(frozen=True)
class Scaling:
    """How examples are scaled for the network.

    With `means`, each column or channel is standardised. Without, `low` goes to 0 and `high` to 1.
    """

    low: float
    high: float
    means: list[float] | None = None
    deviations: list[float] | None = None

    def apply(self, values: NDArray[Any], dtype: str) -> NDArray[Any]:
        if self.means is not None:
            centred = values.reshape(-1, len(self.means)) - np.array(self.means)
            centred /= self.deviations
            return centred.astype(dtype)
        # Where the subtraction is exact, float32 gives the bits that rounding from float64 would.
        exact = np.can_cast(values.dtype, np.float32) and (self.low == 0 or values.dtype.kind != "f")
        work = np.dtype(dtype if exact else np.float64)
        scaled = values.astype(work, order="C")
        if self.low:
            scaled -= self.low
        scaled /= (self.high - self.low) or 1
        return scaled.astype(dtype, copy=False)


@dataclass(frozen=True)
class Survey:
    """What one pass over the examples found: the least value, the largest, and a checksum."""

    low: float
    high: float
    checksum: int


@dataclass(frozen=True)
class Examples:
    """Some rows (by default all) of a stored array, each presented with `shape`, channels last."""

    name: str
    stored: Any  # an array, or LazyRows
    shape: tuple[int, ...]
    channels_first: bool = False
    rows: NDArray[np.int64] | None = None
    known_shape: tuple[int, ...] | None = None  # if it needs no guessing, as for pictures

    @classmethod
    def as_given(cls, x: Any, name: str) -> "Examples":
        """Check `x`, and return its examples in the shape that they have."""
        stored = LazyRows(x, name, host_array) if is_lazy(x) else host_array(x, name)
        if stored.dtype.kind not in "biuf":
            raise DataError(f"{name} has dtype {stored.dtype}; examples must be real numbers.")
        if stored.ndim == 0 or 0 in stored.shape[1:]:
            raise DataError(f"{name} has shape {stored.shape}; it needs a row of values for each example.")
        return cls(name, stored, stored.shape[1:])

    @classmethod
    def of(cls, x: Any, name: str, known_shape: tuple[int, ...] | None = None) -> "Examples":
        """Return the examples of `x` as rows of features or as images, unless they have `known_shape`."""
        stored = cls.as_given(x, name).stored
        if stored.shape[1:] == known_shape:
            return cls(name, stored, stored.shape[1:], known_shape=known_shape)
        shape = stored.shape[1:] or (1,)
        if len(shape) == 3 and _channel_axis(shape) == 0:
            return cls(name, stored, (*shape[1:], shape[0]), channels_first=True)
        return cls(name, stored, (*shape, 1) if len(shape) == 2 else shape)

    def __len__(self) -> int:
        return len(self.stored if self.rows is None else self.rows)

    def only(self, rows: NDArray[np.int64]) -> "Examples":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def as_signals(self) -> "Examples":
        """Return the examples with the shape (length, channels)."""
        if self.stored.ndim not in (2, 3):
            raise DataError(
                f"{self.name} has shape {self.stored.shape}, but signals are (examples, length) or "
                f"(examples, length, channels). Save it so, or use another {setting('form')}."
            )
        length = self.stored.shape[1]
        channels = self.stored.shape[2] if self.stored.ndim == 3 else 1
        return replace(self, shape=(length, channels))

    def as_images(self) -> "Examples":
        """Return the examples with the shape (height, width, channels), or refuse them if unclear."""
        side = math.isqrt(self.shape[0])
        if self.shape == (side * side,):
            return replace(self, shape=(side, side, 1))
        if len(self.shape) != 3:
            raise DataError(
                f"{self.name} has shape {self.stored.shape}, which gives no height and width of an image. "
                f"Save it as (examples, height, width, channels), or use {setting('form', 'any')}."
            )
        if self.stored.ndim == 4 and not self.known_shape and _channel_axis(self.stored.shape[1:]) is None:
            raise DataError(
                f"{self.name} has shape {self.stored.shape}, which is ambiguous: its channels could be first "
                "or last. Pad the images to a square of another size than the channels, or use "
                f"{setting('form', 'any')}."
            )
        return self

    def shaped_as(self, shape: tuple[int, ...], owner: str) -> "Examples":
        """Return the examples with another set's `shape`. Only rows and grey images can be converted."""
        flat, other = sorted((self.shape, shape), key=len)
        is_grey_image = other[2:] == (1,)
        if is_grey_image and flat == (math.prod(other),):
            return replace(self, shape=shape)
        return self.exactly(shape, owner)

    def exactly(self, shape: tuple[int, ...], owner: str) -> "Examples":
        """Return the examples, or raise a DataError unless they have this shape."""
        if self.shape != shape:
            raise DataError(
                f"{self.name} has shape {self.stored.shape}, but {owner} examples of shape {shape}. "
                f"Give it the shape ({', '.join(['examples', *map(str, shape)])})."
            )
        return self

    def batch(self, indices: NDArray[np.int64] | slice, scaling: Scaling, dtype: str | None) -> NDArray[Any]:
        """Return a scaled batch. With None for `dtype`, the values are returned as they were stored."""
        values = self.take(indices)
        if dtype is None:  # a user's layer may write to its input
            return values.copy() if isinstance(indices, slice) else values
        return scaling.apply(values, dtype).reshape(len(values), *self.shape)

    def sample(self, most: int) -> NDArray[np.int64]:
        """Return at most so many rows, in order. They are the same rows in every call."""
        if len(self) <= most:
            return np.arange(len(self))
        # One from each stretch, at random so as to miss no period of the data.
        bounds = np.arange(most + 1) * len(self) // most
        return bounds[:-1] + permutation(most, 0, 0) % np.diff(bounds)

    def digest(self, most_values: int) -> int:
        """Return a checksum of a sample of the examples, so that ranks can compare their copies."""
        rows = self.sample(max(1, most_values // math.prod(self.shape)))
        step = self._block_rows()
        digest = 0
        for start in range(0, len(rows), step):
            digest = zlib.crc32(np.ascontiguousarray(self.take(rows[start : start + step])).data, digest)
            release_pages(self.stored)
        return digest

    def identity(self) -> list[int]:
        """Return the number of examples and a digest, by which a model recognises its training data."""
        return [len(self), self.digest(1 << 16)]

    def place_of(self, row: int) -> int:
        """Return the place of one of these examples in the stored array."""
        return int(row if self.rows is None else self.rows[row])

    def survey(self, group: Group) -> Survey:
        """Read all examples once, and refuse NaN and infinity. The members share the work."""
        step = self._block_rows()
        block_count = (len(self) + step - 1) // step
        blocks = np.zeros((block_count, 3))  # each block's least value, largest value and checksum
        with failing_together(group, DataError):
            for block in range(group.rank, len(blocks), group.size):
                values = numbers_in(self.take(slice(block * step, (block + 1) * step)))
                blocks[block] = float(values.min()), float(values.max()), zlib.crc32(values.data)
                if not np.isfinite(blocks[block]).all():
                    raise self._not_finite(values, block * step)
                release_pages(self.stored)
        lows, highs, checksums = group.all_reduce(blocks).T  # each row is zero on all members but one
        low, high = float(lows.min(initial=np.inf)), float(highs.max(initial=-np.inf))
        # Adding zero turns -0.0 into 0.0, as the sum over several ranks does.
        return Survey(low + 0.0, high + 0.0, zlib.crc32(checksums.tobytes()))

    def _block_rows(self) -> int:
        return max(1, _BLOCK_VALUES // math.prod(self.shape))

    def take(self, indices: NDArray[np.int64] | slice) -> NDArray[Any]:
        """Return examples unscaled, with the channels last. Only a slice may give a view."""
        values = self.stored[indices if self.rows is None else self.rows[indices]]
        return values.transpose(0, 2, 3, 1) if self.channels_first else values

    def _not_finite(self, values: NDArray[Any], start: int) -> DataError:
        with np.errstate(over="ignore"):
            values = values.reshape(len(values), -1).astype(np.float64)
        row, column = np.argwhere(~np.isfinite(values))[0]
        return DataError(
            f"{self.name} has {'NaN' if np.isnan(values[row, column]) else 'an infinity'} in example "
            f"{self.place_of(start + row)}. "
            "Every value must be finite: fill it in, or remove the example."
        )


def require_shape(shape: tuple[int, ...], name: str) -> None:
    """Check the stored shape of an example or of its targets."""
    fits = len(shape) <= _MOST_AXES and min(shape, default=1) > 0 and math.prod(shape) <= _MOST_VALUES
    require(fits, f"{name} must have 1 to {_MOST_VALUES:,} values, along at most {_MOST_AXES} axes")


def numbers_in(batch: NDArray[Any]) -> NDArray[Any]:
    """Return the values in C order. Records, which hold a module's several inputs, become rows."""
    if batch.dtype.names is None:
        return np.ascontiguousarray(batch)
    return np.hstack([batch[name].reshape(len(batch), -1) for name in batch.dtype.names])


def require_unmasked(value: Any, name: str) -> None:
    try:
        refuse_masked(name, value)
    except TypeError as error:
        raise DataError(str(error)) from None


def host_array(value: Any, name: str) -> NDArray[Any]:
    """Return the value as a NumPy array, without copying one that already is."""
    require_unmasked(value, name)
    try:
        return np.asarray(move(value, CPU))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} cannot be read as an array: {error}") from error


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return whether an image's channels are its axis 0 or 2, or None if its shape does not show."""
    first, middle, last = shape
    # Each rule is applied to both ends. The first rule that only one end passes decides.
    rules = (
        (first == 1, last == 1),
        (first <= _MOST_COLOURS, last <= _MOST_COLOURS),
        (middle == last, middle == first),  # the other two axes form a square
    )
    for is_first, is_last in rules:
        if is_first != is_last:
            return 0 if is_first else 2
    return None
