from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAILBOX_BYTES: int
HEADER_BYTES: int
DIRECT_BYTES: int

def instruction_sets() -> list[str]: ...
def aligned_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None = None
) -> NDArray[Any]: ...
def batch_sizes(examples: int, parts: int, rotation: int) -> NDArray[np.int64]: ...
def permutation(size: int, seed: int, epoch: int) -> NDArray[np.int64]: ...
def sum_of_two(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Of like, flat, dense float32 or float64 arrays. Unlike NumPy's, it never warns."""

def can_sum_into(source: object, target: object) -> bool:
    """Whether these are like C-ordered float32 or float64 arrays, in the same or in separate memory."""

def merge_statistics(parts: NDArray[np.float64], between: bool) -> NDArray[np.float64]: ...
def expand_table(
    cells: NDArray[Any], kinds: NDArray[np.intp], starts: NDArray[np.intp], bins: NDArray[Any]
) -> NDArray[Any]:
    """Return the inputs for C-ordered rows of float32 or float64 cells. `starts` ends with their number.

    `bins` has the cells' dtype, and three rows: each input's lower edge, its slope and its mean.
    """

def sum_rows(matrix: NDArray[Any], edges: NDArray[np.intp]) -> NDArray[np.float64]:
    """The sum of each run of a C-ordered float32 or float64 matrix's rows, taken in order."""

def cos_pi(x: float) -> float:
    """Return cos(πx). This and the next two give the same bits on any CPU."""

def power(base: float, exponent: int) -> float: ...
def box_muller(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """Turn two C-ordered arrays of uniform values into normal ones, in the first."""

def parent_of(left: int, right: int) -> int:
    """Return the node whose children these are, or 0."""

def roots(table: NDArray[Any], statistics: bool = False) -> NDArray[Any]:
    """Return a new table of the largest subtrees that a C-ordered table's rows complete. It spoils `table`.

    Rows are added, or merged as packed statistics.
    """

def total(table: NDArray[Any], statistics: bool = False) -> NDArray[Any]:
    """Return the values of the whole tree, from a table that covers it, in which they are left."""

class Buffers:
    """Large arrays whose memory is used again once nothing refers to it."""

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None = None
    ) -> NDArray[Any]: ...

class Gate:
    """A barrier in zeroed shared memory, `size * MAILBOX_BYTES` long, to which each rank brings a header."""

    @property
    def meetings(self) -> int: ...
    def __init__(self, memory: NDArray[np.uint8], rank: int, size: int, crowded: bool) -> None: ...
    def arrive(self, header: bytes) -> None: ...
    def meet(self, header: bytes) -> bool:
        """Arrive, and say whether everyone else did within 50 ms, with the same header."""
    def unanimous(self) -> bool: ...
    def headers(self) -> list[bytes | None]:
        """What each rank brought to this meeting; None for one that has not arrived."""

class Slots:
    def __init__(
        self,
        gate: Gate,
        slots: NDArray[np.uint8],
        settle: Callable[[str], object],
        combine: Callable[[NDArray[Any], str], NDArray[Any]],
    ) -> None:
        """`slots` is (2, size, bytes): shared memory for the data of even and of odd meetings.

        `settle(what)` ends a meeting that `Gate.meet` could not. `combine(rows, op)` gives a new array, for
        all but sums of float32 and float64.
        """
    def reduce(self, source: NDArray[Any], target: NDArray[Any], op: str, header: bytes, what: str) -> None:
        """The arrays are flat, contiguous, aligned and alike, and may be the same."""
    def gather(self, rows: NDArray[Any], header: bytes, what: str) -> NDArray[Any]:
        """Return the ranks' rows of a C-ordered matrix, in rank order."""

def move_statistics(
    batch: NDArray[np.float64],
    running: tuple[Any, Any],
    limits: tuple[float, float],
    rate: float,
    factor: float,
) -> bool:
    """Move the mean and the variance, the batch's having the `factor`. False, and no change, past a limit."""
