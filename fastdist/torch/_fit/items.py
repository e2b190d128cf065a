"""A map-style Dataset of (x, y), read as the trainer's arrays."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data.dataset import Dataset, Split
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Scaling, host_array, numbers_in
from fastdist._data.records import TensorInputs, parts_of, records, shape_of
from fastdist._data.targets import Values
from fastdist._ops.partition import rows_of
from fastdist._wording import warn
from fastdist.torch._fit import generators
from fastdist.torch._fit.tensors import widened

_COMPARED = 8  # examples that every rank reads
_BLOCK_VALUES = 1 << 20


def check_map_style(data: Any, name: str) -> None:
    if isinstance(data, DataLoader):
        raise DataError(f"{name} is a DataLoader, but fit makes the batches itself. Pass its dataset.")
    if isinstance(data, IterableDataset):
        raise DataError(f"{name} is an IterableDataset, but must have __len__ and __getitem__.")


class Items:
    """Stands for the array of the examples' x. Each is read with random numbers that its key decides."""

    base = None

    def __init__(self, source: Any, name: str) -> None:
        self._source, self.name = source, name
        if len(source) == 0:
            raise DataError(f"{name} has no examples.")
        with generators.kept():
            self._first = x, y = self._pair(0, ("example", 0))
        self.shape, self.dtype, self.y_shape = (len(source), *x.shape), x.dtype, y.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> NDArray[Any]:
        return self.read(range(len(self))[rows] if isinstance(rows, slice) else rows)[0]

    def examples(self) -> Examples:
        return Examples(self.name, self, shape_of(self))

    def read(self, rows: Iterable[int], keys: Iterable[generators.Key] | None = None) -> list[NDArray[Any]]:
        """Return their x and their y. Without keys, an example is always the same."""
        rows = list(map(int, rows))
        batches = [np.empty((len(rows), *first.shape), first.dtype) for first in self._first]
        with generators.kept():
            for place, key in enumerate(keys or [("example", row) for row in rows]):
                for part, batch, array in zip("xy", batches, self._pair(rows[place], key), strict=True):
                    if (array.shape, array.dtype) != (batch.shape[1:], batch.dtype):
                        raise DataError(
                            f"{self.name}[{rows[place]}] has {part} of {_kind(array.dtype, array.shape)}, "
                            f"but the first example has {_kind(batch.dtype, batch.shape[1:])}. Make them all "
                            "alike, as by resizing or padding."
                        )
                    batch[place] = array
        return batches

    def blocks(self, rows: range) -> Iterator[tuple[range, NDArray[Any], NDArray[Any]]]:
        """Give a few of the rows at a time, with their x and their y."""
        step = max(1, _BLOCK_VALUES // (math.prod(self.examples().shape) + math.prod(self.y_shape)))
        for start in range(0, len(rows), step):
            x, y = self.read(block := rows[start : start + step])
            yield block, x, y

    def _pair(self, row: int, key: generators.Key) -> tuple[NDArray[Any], NDArray[Any]]:
        generators.seed(key)
        item, name = self._source[row], f"{self.name}[{row}]"
        if not isinstance(item, tuple | list) or len(item) != 2:
            length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            raise DataError(
                f"{name} is a {type(item).__name__}{length}, but must be a pair, (x, y). For a module with "
                "several inputs, x is a tuple or a dict."
            )
        x, y = item
        if (parts := parts_of(x)) is None:
            return _numbers(x, f"{name}'s x"), _numbers(y, f"{name}'s y")
        parts = {part: _numbers(value, f"{name}'s x[{part}]")[None] for part, value in parts.items()}
        return records(parts, name).reshape(()), _numbers(y, f"{name}'s y")


def _numbers(value: Any, name: str) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = widened(value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
        array = host_array(value, name)
        if array.dtype.kind in "biuf":
            return array
    kind = f"of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise DataError(
        f"{name} is {kind}, but must be a tensor, an array or a number. Convert it in __getitem__."
    )


def _kind(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return str(dtype) if dtype.names else f"{dtype} {shape}"


@dataclass(frozen=True)
class Fields:
    """Stands for the array of some examples' y, where each is as large as a picture."""

    items: Items
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.items.y_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, np.ndarray):
            return Fields(self.items, self.rows[rows])
        return self.items.read(self.rows[rows])[1] if isinstance(rows, slice) else self[rows : rows + 1][0]


def dataset_of_items(data: Any, validation: Any, group: Group) -> Dataset:
    """Read every example once, on one rank or another, to check it and to keep its y. A collective."""
    with failing_together(group, DataError):
        train, test = Items(data, "data"), None if validation is None else Items(validation, "validation")
        if len(train) < 2:
            raise DataError("data has one example; training needs at least two.")
        if test is not None and _outline(test)[1:] != _outline(train)[1:]:
            raise DataError(f"validation has {_outline(test)[1]}, but data has {_outline(train)[1]}.")
    both = [train] if test is None else [train, test]
    _compare(both, group)
    (first, scaling), *others = (split_of(items, group) for items in both)
    splits = [first, *(split for split, _ in others)]
    # A Dataset may have randomness of its own, which leaves only its labels to know it by.
    facts = [(_outline(s.examples.stored), _labels(s.targets).tolist()) for s in splits]
    checksum = f"{zlib.crc32(repr(facts).encode()):08x}"
    inputs, targets = TensorInputs.of(first.examples, scaling), Values(train.y_shape, [])
    return Dataset(first, splits[1] if others else None, inputs, targets, checksum)


def split_of(items: Items, group: Group) -> tuple[Split, Scaling]:
    """Return the examples with their targets, and the range of x. A collective."""
    own, is_field = range(len(items))[rows_of(group.rank, group.size, len(items))], len(items.y_shape) > 1
    kept, low, high = [items.read(())[1]], np.inf, -np.inf
    with failing_together(group, DataError):
        for rows, x, y in items.blocks(own):
            values = numbers_in(x)
            for part, array in ("x", values), ("y", y):
                if (bad := np.flatnonzero(~np.isfinite(array).reshape(len(rows), -1).all(axis=1))).size:
                    raise DataError(
                        f"{items.name}[{rows[bad[0]]}] has NaN or an infinity in its {part}. Every value "
                        "must be finite: fill it in, or remove the example."
                    )
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            kept.append(y[:0].copy() if is_field else y)
    least, high = group.all_reduce(np.array([-low, high]), "max").tolist()
    targets: Any = (
        Fields(items, np.arange(len(items))) if is_field else group.all_gather(np.concatenate(kept))
    )
    return Split(items.examples(), targets), Scaling(-least, high)


def _outline(items: Items) -> tuple[int, str]:
    return len(items), f"x of {_kind(items.dtype, items.shape[1:])} and y of shape {items.y_shape}"


def _labels(y: Any) -> NDArray[Any]:
    return y if y.ndim == 1 and y.dtype.kind != "f" else np.empty(0)


def _compare(both: list[Items], group: Group) -> None:
    """Have every rank read a few examples twice, to find copies that differ and generators of their own."""
    with failing_together(group, DataError):
        reads = [[items.read(items.examples().sample(_COMPARED)) for items in both] for _ in range(2)]
    outline = [list(map(_outline, both)), [_labels(y).tolist() for _, y in reads[0]]]
    digests = [zlib.crc32(b"".join(a.tobytes() for pair in read for a in pair)) for read in reads]
    outlines, all_digests = zip(*gather_json(group, [outline, digests]), strict=True)
    if rank := next((rank for rank, other in enumerate(outlines) if other != outlines[0]), 0):
        raise DataError(
            f"there is different data on ranks 0 and {rank}. Give all the same Dataset, and seed whatever "
            "splits it."
        )
    if np.ptp(all_digests) and group.rank == 0:
        warn(
            "An example differs from one reading to the next, or between the ranks, so this run cannot be "
            "repeated. Let the Dataset draw from the global generators of torch, NumPy or Python, and seed "
            "whatever splits it.",
            stacklevel=6,
        )


def paired(x: Any, y: Any, name: str) -> Any:
    """Return a Dataset of a module's several inputs, which are a tuple or a dict of arrays, and y."""
    parts: Any = {key: _numbers(value, f"{name}'s x[{key}]") for key, value in (parts_of(x) or {}).items()}
    if len(rows := records(parts, name)) != len(y := _numbers(y, f"{name}'s y")):
        raise DataError(f"{name} has {len(rows)} examples, but {len(y)} in its y. Make the lengths equal.")
    return torch.utils.data.StackDataset(torch.utils.data.StackDataset(**parts), y)
