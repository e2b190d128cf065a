# Every <instruction set>_<dtype> module in this folder. _backend/protocol.py says what the calls mean.

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.products import Axis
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
def multiply(
    a: _Array,
    a_rows: Axis,
    terms: Axis,
    b: _Array,
    c: _Array,
    c_rows: Axis,
    add: bool = False,
    *,
    threads: int,
) -> None:
    """c[c_rows[i] + j] = the sum over k of a[a_rows[i] + terms[k]] * b[k, j], with `a` and `c` as if flat.

    `b` is C-ordered. With `add`, the sums are added to `c`. Without it, there must be a term.
    """

def product(a: _Array, b: _Array, c: _Array, threads: int) -> None:
    """Do `multiply` for plain matrices. `b` and `c` are C-ordered, and `c` may be flat."""

def winograd(x: _Array, weights: _Array, y: _Array, padding: tuple[int, int], threads: int) -> None:
    """`weights` are transformed: (16, x's channels, y's)."""

def winograd_gradients(
    x: _Array, dy: _Array, edges: _Array, table: _Array, padding: tuple[int, int], threads: int
) -> None:
    """A row of `table`, after its first value, gets the weights' gradient over one run of the images."""

def cross_entropy(logits: _Array, labels: _Array) -> tuple[_Array, _Array]: ...
def max_pool(window: Window, images: _Array, pooled: _Array, winners: _Array, threads: int) -> None: ...
def max_unpool(window: Window, pooled: _Array, winners: _Array, images: _Array, threads: int) -> None: ...
