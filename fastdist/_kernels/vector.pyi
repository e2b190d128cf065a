# Every <instruction set>_<dtype> module in this folder. _backend/protocol.py says what the calls mean.

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.protocol import Operands, OptimizerStep, Window

_Array: TypeAlias = NDArray[Any]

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
def sum_by_grain(
    operands: Operands, statistics: _Array | None, dy: _Array | None, edges: _Array, threads: int
) -> _Array: ...
def coefficients(operands: Operands, statistics: _Array, sums: _Array | None) -> _Array: ...
def average(
    targets: list[_Array],
    values: list[Any],
    rates: list[float],
    dtype: np.dtype[Any],
    remainders: list[_Array] | None,
    threads: int,
) -> bool: ...
def optimize(
    step: OptimizerStep,
    parameter: _Array,
    gradient: _Array,
    slots: Sequence[_Array],
    average: _Array | None,
    threads: int,
) -> None: ...
def cross_entropy(logits: _Array, labels: _Array) -> tuple[_Array, _Array]: ...
def max_pool(
    window: Window, images: _Array, pooled: _Array, winners: _Array | None, threads: int
) -> None: ...
def max_unpool(window: Window, pooled: _Array, winners: _Array, images: _Array, threads: int) -> None: ...
def unpool_through_norm(
    window: Window, x: _Array, coefficients: _Array, relu: bool, dy: _Array, dx: _Array, threads: int
) -> None: ...
