"""Matrix products by the direct method, which takes the rows of a matrix as one line of pixels.

An element's terms are added in an order that their number alone decides. So a row has the same bits whatever
rows are beside it and however many threads there are, which BLAS does not promise.
"""

import functools

import numpy as np

from fastdist._backend.compiled import layer_kernels
from fastdist._backend.layers import choices
from fastdist._backend.layers.geometry import Geometry
from fastdist._backend.layers.layouts import Array, is_adjacent
from fastdist._backend.layers.methods import Direct
from fastdist._backend.layers.schedule import Leaves, Schedule, Sum, schedule_for
from fastdist._threads import get_num_threads

_ONE_TAP = np.zeros((1, 3), np.intp)


def product(a: Array, b: Array, out: Array) -> None:
    """Set the C-ordered `out` to a @ b. `b` is C- or Fortran-ordered."""
    if a.size == 0 or b.size == 0:
        out.fill(0)
        return
    blocking, threads = choices.direct_blocking(), get_num_threads()
    layer_kernels(a.dtype).convolve(
        _as_line(a), b.T[:, None], None, out[None, None], _ONE_TAP, (1, 1), blocking, threads
    )


def transposed_product(a: Array, b: Array, out: Array) -> None:
    """Set the C-ordered `out` to a.T @ b."""
    if a.size == 0 or b.size == 0:
        out.fill(0)
        return
    blocking, threads = choices.direct_blocking(), get_num_threads()
    layer_kernels(a.dtype).weight_gradient(
        _as_line(b), _as_line(a), out, _ONE_TAP, (1, 1), _as_one_grain(len(a)), blocking, threads
    )


def transposed_products(a: Array, b: Array, leaves: Leaves) -> list[Sum]:
    """Return a.T @ b for each subtree of the grains, whose edges count rows."""
    if len(a) == 0:
        return []
    return _linear(b.shape[1], a.shape[1]).weight_gradient(_as_line(b), _as_line(a), leaves, False)


def _as_line(matrix: Array) -> Array:
    return (matrix if is_adjacent(matrix, 1) else np.ascontiguousarray(matrix))[None, None]


@functools.lru_cache(maxsize=256)
def _as_one_grain(rows: int) -> Schedule:
    return schedule_for(Leaves((1,), (0, rows)), choices.ROWS_OF_A_PRODUCT, 1)


@functools.lru_cache(maxsize=256)
def _linear(inputs: int, outputs: int) -> Direct:
    return Direct(Geometry(inputs, outputs))
