"""One replica's accumulated gradient of one variable."""

from typing import Any

from fastdist._backend import Array, Backend, Destination, Shape


class Gradient:
    """Clearing only sets a flag, so that a step's first product can be written instead of added."""

    __slots__ = ("array", "backend", "cleared", "exposed")

    def __init__(self, backend: Backend, shape: Shape, dtype: Any) -> None:
        self.backend, self.array = backend, backend.empty(shape, dtype)
        self.cleared = True  # zero, whatever the array holds
        self.exposed = False  # a user may hold the array, so it has to hold the truth

    def read(self) -> Array:
        if self.cleared:
            self.set(0)
        return self.array

    def set(self, value: Array) -> None:
        with self.backend.activate():
            self.array[...] = value
        self.cleared = False

    def add(self, value: Array) -> None:
        if self.cleared:
            self.set(value)
        else:
            self.array += value

    def destination(self) -> Destination:
        """For a kernel that is about to add to this gradient."""
        add, self.cleared = not self.cleared, False
        return Destination(self.array, add)

    def add_product(self, a: Array, b: Array, beside_convolutions: bool) -> None:
        target = self.array if self.cleared else self.backend.empty(self.array.shape, self.array.dtype)
        self.backend.product(a, b, target, beside_convolutions)
        if not self.cleared:
            self.array += target
        self.cleared = False

    def clear(self) -> None:
        self.cleared = True
        if self.exposed:
            self.set(0)

    def move_into(self, array: Array) -> None:
        before, self.array = self.array, array
        if not self.cleared:
            self.set(before)
