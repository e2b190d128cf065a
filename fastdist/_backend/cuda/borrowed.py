"""Another library's memory on a GPU, as an operand of the kernels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdist._backend.protocol import Shape


@dataclass(slots=True, eq=False)
class Borrowed:
    """All that a launch reads of a CuPy array, which takes longer to create than a kernel does to run."""

    owner: Any
    ptr: int
    device_id: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @property
    def data(self) -> "Borrowed":
        return self

    @property
    def size(self) -> int:
        return math.prod(self.shape)
