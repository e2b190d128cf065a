"""A sequence of examples, such as a list or a torch Dataset, which is read only as it is needed."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Scaling, host_array, numbers_in
from fastdist._data.records import parts_of, records, shape_of
from fastdist._model.errors import SettingError, explained
from fastdist._ops.partitioning import rows_of
from fastdist._util.wording import warn
from fastdist.torch._passes import generators
from fastdist.torch._tensors import widened

Pair = tuple[NDArray[Any], NDArray[Any]]  # x and y, each an array, or records with a field for each part

_SAMPLED = 192  # the number of examples by which a run knows a sequence
_BLOCK = 8  # how many of them are read together


def as_array(value: Any, name: str, *, is_batch: bool = True) -> NDArray[Any]:
    """Return a tensor or the like as an array, and a tuple or a dict of them as records."""
    parts = parts_of(value)
    if parts is None:
        return _numbers(value, name)
    if isinstance(value, Mapping):
        parts = {key: part for key, part in parts.items() if part is not None}
    arrays = {key: _numbers(part, f"{name}[{key}]") for key, part in parts.items()}
    if is_batch:
        return records(arrays, name)
    return records({key: array[None] for key, array in arrays.items()}, name).reshape(())


def _numbers(value: Any, name: str) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = widened(value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
        try:
            value = host_array(value, name)
        except DataError as error:
            raise DataError(f"{error} Give its rows one length, as by padding them.") from None
        if value.dtype.kind in "biuf":
            return value
    kind = f"of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise DataError(
        f"{name} is {kind}, but must be a tensor, an array or a number. Convert it in __getitem__, or in "
        "collate."
    )


def x_and_y(item: Any, name: str) -> tuple[Any, Any]:
    """Return the x and the y of an example, or of a collated batch."""
    if isinstance(item, Mapping):
        if "labels" not in item or len(item) < 2:
            raise DataError(
                f"{name} has the keys {list(item)}, but needs 'labels', which is y, and the network's inputs."
            )
        return {key: value for key, value in item.items() if key != "labels"}, item["labels"]
    if not isinstance(item, tuple | list) or len(item) != 2:
        length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise DataError(
            f"{name} is a {type(item).__name__}{length}, but must be a pair, (x, y), or a dict with "
            "'labels'. For a module with several inputs, x is a tuple or a dict."
        )
    return item[0], item[1]


class ExampleSequence:
    """A user's sequence of examples, which stands in for the array of their x.

    Each example is read with random numbers that its place decides. With a collator, `shape` and `dtype` are
    only those of the first few examples.
    """

    base = None

    def __init__(self, source: Any, name: str, collate: Callable[[list[Any]], Any] | None) -> None:
        self._source, self.name, self.collate = source, name, collate
        if len(source) == 0:
            raise DataError(f"{name} has no examples.")
        self._first: Pair | None = None
        x, y = self.read(range(min(len(source), 1 if collate is None else 2)))
        self._first = x[:0], y[:0]
        self.shape, self.dtype = (len(source), *x.shape[1:]), x.dtype
        self.y_shape, self.y_dtype = shape_of(y), y.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> NDArray[Any]:
        return self.read(range(len(self))[rows] if isinstance(rows, slice) else rows)[0]

    def examples(self) -> Examples:
        return Examples(self.name, self, shape_of(self))

    def read(self, rows: Iterable[int], step: tuple[int, int] | None = None, first: int = 0) -> Pair:
        """Return some examples as a batch.

        In training, `step` is the seed and the step, and `first` is the place of the first of these rows in
        the global batch. Without them, the same rows always give the same batch.
        """
        places = list(map(int, rows))
        if not places and self._first is not None:
            return self._first
        with generators.kept():
            if self.collate is None:
                pairs = []
                for place, row in enumerate(places, first):
                    pairs.append(self._pair(self._item(row, step, place), row))
                return self._stacked(pairs, places)
            examples = [self._item(row, step, place) for place, row in enumerate(places, first)]
            generators.seed(("collate", places[0]) if step is None else (step[0], "collate", step[1]))
            return self._collated(self.collate, examples)

    def _item(self, row: int, step: tuple[int, int] | None, place: int) -> Any:
        if type(self._source) not in (list, tuple):  # which run no code
            generators.seed(("example", row) if step is None else (step[0], "example", step[1], place))
        item = self._source[row]
        return dict(item) if type(item) is dict else item  # a collator may pop or rename its entries

    def _pair(self, item: Any, row: int) -> Pair:
        name = f"{self.name}[{row}]"
        x, y = x_and_y(item, name)
        # Copies, since a Dataset may fill the same memory for its next example.
        x = as_array(x, f"{name}'s x", is_batch=False).copy()
        return x, as_array(y, f"{name}'s y", is_batch=False).copy()

    def _stacked(self, pairs: Sequence[Pair], places: Sequence[int]) -> Pair:
        """Return the examples as one batch, having checked that all are alike and finite."""
        batches = []
        for index, part in enumerate("xy"):
            arrays = [pair[index] for pair in pairs]
            first = arrays[0][None] if self._first is None else self._first[index]
            for row, array in zip(places, arrays, strict=True):
                if (array.shape, array.dtype) != (first.shape[1:], first.dtype):
                    raise DataError(
                        f"{self.name}[{row}] has {part} of {_kind(array.dtype, array.shape)}, but the first "
                        f"example has {_kind(first.dtype, first.shape[1:])}. Make them all alike, or pass a "
                        "collate that pads them."
                    )
            batches.append(np.stack(arrays))
            is_finite = np.isfinite(numbers_in(batches[-1])).reshape(len(arrays), -1).all(axis=1)
            if not is_finite.all():
                raise DataError(
                    f"{self.name}[{places[is_finite.argmin()]}] has NaN or an infinity in its {part}. Every "
                    "value must be finite: fill it in, or remove the example."
                )
        return batches[0], batches[1]

    def _collated(self, collate: Callable[[list[Any]], Any], examples: list[Any]) -> Pair:
        count = len(examples)
        with explained(f"collate fails on {count} examples of {self.name}"):
            batch = collate(examples)
        x, y = x_and_y(batch, "collate's result")
        if type(x) is list and x and all(isinstance(part, torch.Tensor) for part in x):
            x = tuple(x)  # as torch's default_collate gives several inputs
        if type(y) is list and y and all(isinstance(part, torch.Tensor) and part.ndim for part in y):
            y = tuple(y)
        pair = as_array(x, "collate's x"), as_array(y, "collate's y")
        for part, array in zip("xy", pair, strict=True):
            if array.shape[:1] != (count,):
                raise DataError(
                    f"collate turns {count} examples into {part} of shape {array.shape}, but must return a "
                    "row for each example."
                )
        return pair


def _kind(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return str(dtype) if dtype.names else f"{dtype} {shape}"


@dataclass(frozen=True)
class UnreadTargets:
    """Stands in for the array of some examples' y, which are read only with their x."""

    items: ExampleSequence
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.items.y_shape

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> "UnreadTargets":
        return UnreadTargets(self.items, self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        blocks = [self.rows[start : start + _BLOCK] for start in range(0, max(1, len(self)), _BLOCK)]
        return np.concatenate([self.items.read(block)[1] for block in blocks], dtype=dtype)

    def read_together(self, group: Group) -> NDArray[Any]:
        """Return all the targets, of which each rank reads a share. A collective."""
        blocks = rows_of(group.rank, group.size, math.ceil(len(self) / _BLOCK))
        with failing_together(group, DataError, SettingError):
            own = np.asarray(self[blocks.start * _BLOCK : blocks.stop * _BLOCK])
        return group.all_gather(own)


class Sample(NamedTuple):
    """What a fixed sample shows of a sequence."""

    checksum: int
    scaling: Scaling
    labels: NDArray[np.int64]  # those that occur in it, if each example's y is one whole number


def sample_of(items: ExampleSequence, group: Group) -> Sample:
    """Read the sample, with each rank taking a share. A collective."""
    rows = items.examples().sample(_SAMPLED)
    blocks = [rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK)]
    is_repeatable = _is_repeatable(items, blocks[0], group)
    found = []
    with failing_together(group, DataError, SettingError):
        for block in blocks[rows_of(group.rank, group.size, len(blocks))]:
            x, y = items.read(block)
            values = numbers_in(x)
            values = values[np.isfinite(values)].astype(np.float64)
            limits = (values.min(), values.max()) if values.size else (0.0, 0.0)
            found.append([_checksum(x, y) if is_repeatable else 0, *limits, _labels(y)])
    summaries = [summary for of_rank in gather_json(group, found) for summary in of_rank]
    checksums, lows, highs, labels = zip(*summaries, strict=True)
    checksum = zlib.crc32(repr([len(items), checksums, labels]).encode())
    occurring = np.array(sorted({label for block in labels for label in block}), np.int64)
    return Sample(checksum, Scaling(min(lows) + 0.0, max(highs) + 0.0), occurring)


def _checksum(x: NDArray[Any], y: NDArray[Any]) -> int:
    return zlib.crc32(y.tobytes(), zlib.crc32(x.tobytes()))


def _labels(y: NDArray[Any]) -> list[int]:
    return y.tolist() if y.ndim == 1 and y.dtype.kind in "iu" else []


def _is_repeatable(items: ExampleSequence, rows: NDArray[np.int64], group: Group) -> bool:
    """Return whether a few examples are the same at two readings, and on every rank. A collective.

    It raises if the ranks have different sequences, and warns if the examples draw from a generator of their
    own.
    """
    with failing_together(group, DataError, SettingError):
        readings = [items.read(rows) for _ in range(2)]
    outline = [len(items), _labels(readings[0][1])]
    if items.collate is None:
        outline.append([_kind(items.dtype, items.shape[1:]), items.y_shape])
    own_checksums = [_checksum(x, y) for x, y in readings]
    outlines, checksums = zip(*gather_json(group, [outline, own_checksums]), strict=True)
    for rank, other in enumerate(outlines):
        if other != outlines[0]:
            raise DataError(
                f"there is different {items.name} on ranks 0 and {rank}. Give all the same examples, and "
                "seed whatever splits them."
            )
    if np.ptp(checksums) and group.rank == 0:
        warn(
            f"An example of {items.name} differs from one reading to the next, or between the ranks, so this "
            "run cannot be repeated. Let the Dataset and collate draw from the global generators of torch, "
            "NumPy or Python, and seed whatever splits it.",
            stacklevel=8,
        )
    return not np.ptp(checksums)
