# Every <instruction set>_<dtype> module in this folder. _backend/protocol.py says what the calls mean.

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.protocol import Operands, OptimizerStep, Window

_Array: TypeAlias = NDArray[Any]

threaded: bool

def forward(operands: Operands, statistics: _Array | None, y: _Array | None, threads: int) -> _Array: ...
def backward(
    operands: Operands,
    statistics: _Array,
    dy: _Array,
    sums: _Array | None,
    dx: _Array | None,
    dresidual: _Array | None,
    threads: int,
) -> _Array: ...
def average(
    targets: list[_Array], values: list[Any], rates: list[float], dtype: np.dtype[Any], threads: int
) -> bool: ...
def optimize(
    step: OptimizerStep, parameter: _Array, gradient: _Array, slots: Sequence[_Array], threads: int
) -> None: ...
def im2col(window: Window, images: _Array, patches: _Array, threads: int) -> None: ...
def col2im(window: Window, patches: _Array, images: _Array, threads: int) -> None: ...
def max_pool(window: Window, images: _Array, pooled: _Array, winners: _Array, threads: int) -> None: ...
def max_unpool(window: Window, pooled: _Array, winners: _Array, images: _Array, threads: int) -> None: ...
