"""What MPI's communicators and torch's process groups share: their primitives, over a transport."""

import abc
import math
from typing import Any, NoReturn, Self

import numpy as np

from fastdist._backend import CPU, Array, backend_for
from fastdist._backend.arrays import as_bytes, copy_of, overwrite
from fastdist._comm.claims import Claims
from fastdist._comm.errors import CollectiveError
from fastdist._comm.group import Group, Route
from fastdist._comm.transports.base import Buffer
from fastdist._util import forks


class ProcessGroup(Group):
    """A group whose members are processes. A GPU's arrays travel through pinned host memory."""

    _generation: int  # `forks.generation` in the process that made the group
    _claims: Claims

    @abc.abstractmethod
    def _route(self, what: str) -> Route: ...

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A communicator belongs to its process and cannot be pickled.")

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        transport, call = self._route(what)
        if type(source) is np.ndarray or backend_for(source) is CPU:
            call(transport.reduce, source, target, op, what)
            return
        staged = _staged(source)
        call(transport.reduce, staged, staged, op, what)
        overwrite(target, staged)

    def _gather(self, array: Array, what: str) -> Array:
        transport, call = self._route(what)
        row_shape = array.shape[1:]
        row_bytes = math.prod(row_shape) * array.itemsize
        own = as_bytes(_staged(array)).reshape(len(array), row_bytes)
        rows = call(transport.gather, own, what)
        joined = rows.reshape(-1).view(array.dtype).reshape(len(rows), *row_shape)
        return backend_for(array).put(joined)

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        transport, call = self._route(what)
        backend = backend_for(array)
        if self.rank == root:
            result = copy_of(array)
            call(transport.broadcast, as_bytes(_staged(result)), root, what)
            return result
        staged = backend.empty_pinned(array.shape, array.dtype)
        call(transport.broadcast, as_bytes(staged), root, what)
        return backend.put(staged)

    def _barrier(self, what: str) -> None:
        transport, call = self._route(what)
        call(transport.barrier, what)

    def _claim(self, topic: int, content: object, place: int) -> None:
        self._claims.add(topic, content, place)

    def _refuse_forked_child(self, what: str) -> None:
        if self._generation != forks.generation:
            raise CollectiveError(
                f"A forked child of rank {self.rank}, such as a DataLoader's worker, called {what}. Only the "
                "rank itself can communicate; pass comm=None in the child."
            )


def _staged(array: Array) -> Buffer:
    """Return a host array itself, or a device array's values once the stream has produced them."""
    backend = backend_for(array)
    if backend is CPU:
        return array
    return backend.to_host(array, out=backend.empty_pinned(array.shape, array.dtype))
