"""One replica's accumulated gradient of one variable."""

from collections.abc import Iterable
from typing import Any

from fastdist._backend import Array, Backend, Destination, Shape
from fastdist._comm.transports.base import Shard


class Gradient:
    """One replica's share of a gradient. The replicas' shares add up to the gradient of the global batch.

    Clearing only sets a flag, so that a step's first product can be written instead of added. After a
    reproducible sum, a replica has the whole gradient in its shard of the array, and the rest counts as zero.
    """

    __slots__ = ("array", "backend", "cleared", "divided", "exposed")

    def __init__(self, backend: Backend, shape: Shape, dtype: Any) -> None:
        self.backend, self.array = backend, backend.empty(shape, dtype)
        self.cleared = True  # zero, whatever the array holds
        self.divided: Shard | None = None  # only this part of the array means anything
        self.exposed = False  # a user may hold the array, so it has to hold the truth

    def read(self) -> Array:
        """Return the array, after writing any zeros that were only implied."""
        if self.cleared:
            self.set(0)
        elif self.divided is not None:
            flat = self.array.reshape(-1)
            part = self.divided.part_of(self.array.shape) if self.divided.counts else slice(0, 0)
            flat[: part.start] = flat[part.stop :] = 0
            self.divided = None
        return self.array

    def set(self, value: Array) -> None:
        with self.backend.activate():
            self.array[...] = value
        self.cleared, self.divided = False, None

    def add(self, value: Array) -> None:
        if self.cleared:
            self.set(value)
        else:
            self.read()[...] += value

    def destination(self) -> Destination:
        """Return where a kernel is to put a share that it is about to compute."""
        if self.cleared:
            self.cleared = False
            return Destination(self.array)
        return Destination(self.read(), add=True)

    def add_product(self, x: Array, dy: Array, shard: Shard | None = None) -> None:
        """Add the share x.T @ dy or, with a `shard`, this replica's rows of the whole x.T @ dy."""
        rows = slice(None) if shard is None else shard.rows_of(x.shape[1])
        x = x[:, rows]
        if self.cleared:
            self.backend.transposed_product(x, dy, self.array[rows])
            self.cleared, self.divided = False, shard
            return
        more = self.backend.empty((x.shape[1], dy.shape[1]), self.array.dtype)
        self.backend.transposed_product(x, dy, more)
        if shard is None:
            self.add(more)
        else:
            self.add_part(shard, more.reshape(-1))

    def add_part(self, shard: Shard, values: Array) -> None:
        """Add this replica's flat part of a sum over all the replicas' examples."""
        part = self.array.reshape(-1)[shard.part_of(self.array.shape)]
        if self.cleared:
            part[...] = values
            self.cleared, self.divided = False, shard
        elif self.divided is not None or shard.counts:
            part += values.astype(part.dtype, copy=False)

    def move_into(self, array: Array) -> None:
        """Keep the gradient in another array from now on."""
        before = None if self.cleared else self.read()
        self.array = array
        if before is not None:
            self.set(before)


def clear(gradients: Iterable[Gradient]) -> None:
    for gradient in gradients:
        gradient.cleared, gradient.divided = True, None
        if gradient.exposed:
            gradient.set(0)
