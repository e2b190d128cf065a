from typing import Any

import numpy as np
from numpy.typing import NDArray

SEAT_BYTES: int
HEADER_BYTES: int

def instruction_sets() -> list[str]: ...
def aligned_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None = None
) -> NDArray[Any]: ...
def batch_sizes(examples: int, parts: int, rotation: int) -> NDArray[np.int64]: ...
def permutation(size: int, seed: int, epoch: int) -> NDArray[np.int64]: ...
def add_rows(rows: list[NDArray[Any]], total: NDArray[Any]) -> bool:
    """Sum contiguous float32 or float64 rows in order. False, and nothing done, for other dtypes."""

def can_sum_into(source: object, target: object) -> bool:
    """Whether these are like C-ordered float32 or float64 arrays, in the same or in separate memory."""

def merge_statistics(parts: NDArray[np.float64], between: bool) -> NDArray[np.float64]: ...

class Gate:
    """A barrier in zeroed shared memory, `size * SEAT_BYTES` long, to which each rank brings a header."""

    @property
    def meetings(self) -> int: ...
    def __init__(self, memory: NDArray[np.uint8], slots: NDArray[np.uint8], rank: int, crowded: bool) -> None:
        """`slots` is (2, size, bytes): shared memory for the data of even and of odd meetings."""
    def arrive(self, header: bytes) -> None: ...
    def meet(self, header: bytes) -> bool:
        """Arrive, and say whether everyone else did within 50 ms, with the same header."""
    def sum(self, header: bytes, source: NDArray[Any], target: NDArray[Any]) -> bool | None:
        """Post `source`, `meet`, and if that succeeds add up the slots. None, and nothing done, unless the
        dtype is float32 or float64."""
    def unanimous(self) -> bool: ...
    def headers(self) -> list[bytes | None]:
        """What each rank brought to this meeting; None for one that has not arrived."""
