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
    """Its members are processes. A GPU's arrays travel through pinned host memory."""

    _generation: int  # of the process that made it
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
        call(transport.reduce, staged := _staged(source), staged, op, what)
        overwrite(target, staged)

    def _gather(self, array: Array, what: str) -> Array:
        (transport, call), row_shape = self._route(what), array.shape[1:]
        own = as_bytes(_staged(array)).reshape(len(array), math.prod(row_shape) * array.itemsize)
        rows = call(transport.gather, own, what)
        return backend_for(array).put(rows.reshape(-1).view(array.dtype).reshape(len(rows), *row_shape))

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        (transport, call), backend = self._route(what), backend_for(array)
        if self.rank == root:
            call(transport.broadcast, as_bytes(_staged(result := copy_of(array))), root, what)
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
    gpu = backend_for(array)
    return array if gpu is CPU else gpu.to_host(array, out=gpu.empty_pinned(array.shape, array.dtype))
