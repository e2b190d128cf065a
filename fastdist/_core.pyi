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

class Gate:
    """A barrier in zeroed shared memory, `size * SEAT_BYTES` long, to which each rank brings a header."""

    @property
    def meetings(self) -> int: ...
    def __init__(self, memory: NDArray[np.uint8], rank: int, size: int, crowded: bool) -> None: ...
    def arrive(self, header: bytes) -> None: ...
    def wait(self, drowsy: bool) -> bool:
        """Whether everyone arrived within 50 ms. A drowsy wait sleeps between looks."""
    def unanimous(self) -> bool: ...
    def headers(self) -> list[bytes | None]:
        """What each rank brought to this meeting; None for one that has not arrived."""
