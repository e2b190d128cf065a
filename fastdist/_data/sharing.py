"""One decoded copy of the data for all the ranks of a host."""

import contextlib
import functools
import math
import mmap
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._comm.memory import SharedFile, open_shared
from fastdist._data.errors import DataError
from fastdist._util.files import MissingPackageError, reason
from fastdist._util.limits import memory_limits

Arrays: TypeAlias = dict[str, NDArray[Any]]
READ_ERRORS = (DataError, MissingPackageError)
_ADDRESSES = 1 << 44  # of the shared file, whose pages exist only once they are written


@dataclass(frozen=True)
class PendingArray:
    """An array that has yet to be decoded. `fill(array, part, parts)` writes one of so many parts."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Callable[[NDArray[Any], int, int], None]
    order: Literal["C", "F"] = "C"
    advice: str = "Save it as .npy, which is mapped."


class HostReaders:
    """The ranks that read one file on one machine. Its methods are collectives of the whole group."""

    def __init__(self, group: Group, file: SharedFile | None, ranks: list[int]) -> None:
        self._group = group
        self._file = file
        self._ranks = ranks
        self._used = 0  # bytes of the shared file

    def decode(self, planned: dict[str, NDArray[Any] | PendingArray]) -> Arrays:
        """Return the arrays, with the pending ones decoded. The host's ranks share the work."""
        place, size = self._ranks.index(self._group.rank), len(self._ranks)
        pending = {key: item for key, item in planned.items() if isinstance(item, PendingArray)}
        with failing_together(self._group, *READ_ERRORS):
            _check_memory(list(pending.values()))
            arrays = {key: self._allocate(item) for key, item in pending.items()}
            # Part 0 does all of an array that cannot be divided, so the ranks take turns to be part 0.
            for turn, (key, item) in enumerate(pending.items()):
                item.fill(arrays[key], (place - turn) % size, size)
        return {key: arrays[key] if isinstance(item, PendingArray) else item for key, item in planned.items()}

    def first(self, find: Callable[[], Any]) -> Any:
        """Call `find` on the host's first rank, and return its result, which must be JSON, on every rank."""
        found = None
        with failing_together(self._group, *READ_ERRORS):
            if self._group.rank == self._ranks[0]:
                found = find()
        return gather_json(self._group, found)[self._ranks[0]]

    def once(self, read: Callable[[], tuple[Arrays, Any]]) -> tuple[Arrays, Any]:
        """Call `read` on the host's first rank, and return its arrays and its JSON on every rank."""
        arrays: Arrays = {}  # stays empty on the other ranks

        def read_and_describe() -> Any:
            found, fields = read()
            arrays.update(found)
            return {key: (array.shape, array.dtype.str) for key, array in arrays.items()}, fields

        def planned(key: str, shape: list[int], dtype: str) -> NDArray[Any] | PendingArray:
            if len(self._ranks) == 1:
                return arrays[key]

            def fill(array: NDArray[Any], part: int, parts: int) -> None:
                if key in arrays:
                    array[...] = arrays.pop(key)

            return PendingArray(key, tuple(shape), np.dtype(dtype), fill)

        descriptions, fields = self.first(read_and_describe)
        plan = {key: planned(key, shape, dtype) for key, (shape, dtype) in descriptions.items()}
        return self.decode(plan), fields

    def _allocate(self, item: PendingArray) -> NDArray[Any]:
        size = max(1, math.prod(item.shape) * item.dtype.itemsize)
        try:
            if self._file is None or len(self._ranks) == 1:
                memory: Any = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            else:
                memory = self._file.map(size, self._used)
                padding = -size % mmap.ALLOCATIONGRANULARITY
                self._used += size + padding
        except OSError as error:
            raise DataError(
                f"{item.name} does not fit in memory: it takes {size / 1e9:,.1f} GB ({reason(error)}). "
                f"{item.advice}"
            ) from error
        try:
            return np.ndarray(item.shape, item.dtype, memory, order=item.order)
        except (ValueError, TypeError) as error:
            raise DataError(f"{item.name} is damaged: no array has the shape {item.shape}.") from error


@contextlib.contextmanager
def host_reading(path: Path, group: Group) -> Iterator[HostReaders]:
    """Find the ranks that read this same file on this host. A collective.

    A rank that cannot open their shared memory reads the file for itself.
    """
    source = file = None
    with contextlib.suppress(OSError):
        status = path.stat()
        source = [socket.gethostname(), status.st_dev, status.st_ino]
    gather = functools.partial(gather_json, group)
    identity = source or group.rank  # a rank that cannot find the file matches no other
    first = gather(identity).index(identity)
    if group.size > 1:
        file = open_shared(_ADDRESSES, group.rank, first, gather)
    leaders = gather(group.rank if file is None else first)
    ranks = [rank for rank, leader in enumerate(leaders) if leader == leaders[group.rank]]
    yield HostReaders(group, file, ranks)


def _check_memory(pending: list[PendingArray]) -> None:
    """Refuse arrays that together exceed the available memory, and name the largest."""
    sizes = [math.prod(item.shape) * item.dtype.itemsize for item in pending]
    available = min(memory_limits().values())
    if sum(sizes) > available:
        largest = pending[sizes.index(max(sizes))]
        raise DataError(
            f"{largest.name} does not fit in memory: the data takes {sum(sizes) / 1e9:,.1f} GB, of "
            f"{available / 1e9:,.1f} GB. {largest.advice}"
        )
