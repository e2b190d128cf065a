"""Matrix products by the direct method, which takes the rows of a matrix as one line of pixels.

An element's terms are added in an order that their number alone decides. So a row has the same bits whatever
rows are beside it and however many threads there are, which BLAS does not promise.

The values of each row must be adjacent, except that `product` also takes a Fortran-ordered `b`.
"""

import functools

import numpy as np

from fastdist._backend.compiled import layer_kernels
from fastdist._backend.layers import choices
from fastdist._backend.layers.geometry import Geometry
from fastdist._backend.layers.layouts import Array
from fastdist._backend.layers.methods import Direct
from fastdist._backend.layers.schedule import Leaves, Schedule, Sum, schedule_for
from fastdist._util.threads import get_num_threads

_ONE_TAP = np.zeros((1, 3), np.intp)


def product(a: Array, b: Array, out: Array) -> None:
    """Set the C-ordered `out` to a @ b."""
    if a.dtype.char not in "fd" or a.size == 0 or b.size == 0:
        np.matmul(a, b, out=out)
        return
    blocking, threads = choices.direct_blocking(), get_num_threads()
    layer_kernels[a.dtype].convolve(
        a[None, None], b.T[:, None], None, out[None, None], _ONE_TAP, (1, 1), blocking, threads
    )


def transposed_product(a: Array, b: Array, out: Array) -> None:
    """Set the C-ordered `out` to a.T @ b."""
    if a.dtype.char not in "fd" or a.size == 0 or b.size == 0:
        np.matmul(a.T, b, out=out)
        return
    blocking, threads = choices.direct_blocking(), get_num_threads()
    layer_kernels[a.dtype].weight_gradient(
        b[None, None], a[None, None], out, _ONE_TAP, (1, 1), _as_one_grain(len(a)), blocking, threads
    )


def transposed_products(a: Array, b: Array, leaves: Leaves) -> list[Sum]:
    """Return a.T @ b for each subtree of the grains, whose edges count rows."""
    if len(a) == 0:
        return []
    if a.dtype.char not in "fd":  # a user has given the layer a weight of half precision
        a, b = a.astype(np.float32), b.astype(np.float32)
    return _linear(b.shape[1], a.shape[1]).weight_gradient(b[None, None], a[None, None], leaves, False)


@functools.lru_cache(maxsize=256)
def _as_one_grain(rows: int) -> Schedule:
    return schedule_for(Leaves((1,), (0, rows)), 1, choices.ROWS_OF_A_PRODUCT, 1)


@functools.lru_cache(maxsize=256)
def _linear(inputs: int, outputs: int) -> Direct:
    return Direct(Geometry(inputs, outputs))
