"""A BatchNorm in training and the MaxPool2D after it, taken together.

With a positive gamma, batch norm and ReLU keep each channel's values in order. So pooling can come first,
and then only the values that it chose are normalised, and only they enter backward's sums. Both layers save
what they would have saved alone, and make the same collectives.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from fastdist._backend import CPU, Array, Operands
from fastdist._backend.arrays import FLOAT32, FLOAT64
from fastdist._ops.batch_norm import global_sums
from fastdist.nn._batch_norm import BatchNorm
from fastdist.nn._layer import upstream
from fastdist.nn._plain import MaxPool2D, Pooled

PIECE_BYTES = 1 << 20  # of dx at a time, so that it stays in the cache between its two passes


def applies(norm: Any, pool: Any, x: Any) -> bool:
    if type(norm) is not BatchNorm or type(pool) is not MaxPool2D or norm._renorm:
        return False
    if not (type(x) is np.ndarray and x.ndim == 4 and x.dtype in (FLOAT32, FLOAT64) and x.flags.c_contiguous):
        return False
    # On a GPU, looking at gamma would stall the stream.
    if norm._axis not in (-1, 3) or type(norm.moving_mean._current_array()) is not np.ndarray:
        return False
    return norm.gamma is None or bool((norm.gamma._current_array() > 0).all())


def forward(norm: BatchNorm, pool: MaxPool2D, x: Array) -> Array:
    batch, window = norm._batch_of(x), pool._window(x.shape)
    norm._train(batch, None)
    saved, _ = norm._recall()
    chosen, winners = CPU.max_pool(window, batch.operands.x)
    pool._saved = Pooled(x.shape, x.dtype, window, chosen, winners, saved)
    y = CPU.empty(chosen.shape, chosen.dtype)
    CPU.forward(_with_x(batch.operands, chosen), saved._statistics, y)
    return y


def applied(norm: Any, pool: Any) -> bool:
    """Whether the last forward pass of both was this one."""
    if type(norm) is not BatchNorm or type(pool) is not MaxPool2D:
        return False
    return pool._recall().before_norm is norm._recall()[0]


def backward(norm: BatchNorm, pool: MaxPool2D, dy: Any) -> Array:
    _, _, window, chosen, winners, saved = pool._recall()
    operands, statistics = saved._batch.operands, saved._statistics
    x, dy = operands.x, upstream(dy, chosen.shape, chosen)
    share = CPU.backward(_with_x(operands, chosen), statistics, dy, None, None, None, norm._destinations())
    sums = global_sums(share, x.dtype, saved._group)
    dx, step = CPU.empty(x.shape, x.dtype), max(1, PIECE_BYTES // (math.prod(x.shape[1:]) * x.itemsize))
    for start in range(0, len(x), step):
        some = slice(start, start + step)
        piece = dx[some]
        CPU.max_unpool(window, dy[some], winners[some], piece)
        CPU.backward(_with_x(operands, x[some]), statistics, piece, sums, piece, None)
    return dx


def _with_x(operands: Operands, x: Array) -> Operands:
    return dataclasses.replace(operands, extents=(math.prod(x.shape[:3]), x.shape[3], 1), x=x)
