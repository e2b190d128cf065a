"""Launches cross_entropy.cu."""

import functools
import struct
from typing import Any

import numpy as np

from fastdist._backend.cuda.geometry import ceil_divide
from fastdist._backend.cuda.launch import THREADS, Launcher, Program, address
from fastdist._backend.protocol import Array

_ROWS = struct.Struct("=6q")


@functools.cache
def program(dtype: np.dtype[Any]) -> Program:
    return Program(("cross_entropy.cu",), (("ELEMENT", dtype.name),))


def cross_entropy(launch: Launcher, logits: Array, labels: Array) -> tuple[Array, Array]:
    losses, gradient = (launch.cupy.empty(shape, logits.dtype) for shape in (labels.shape, logits.shape))
    if len(logits) > 0:
        argument = _ROWS.pack(*map(address, (logits, labels, losses, gradient)), *logits.shape)
        launch(program(logits.dtype), "cross_entropy", ceil_divide(32 * len(logits), THREADS), argument)
    return losses, gradient
