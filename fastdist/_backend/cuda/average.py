"""Launches average.cu."""

import functools
import struct
from typing import Any

import numpy as np

from fastdist._backend.cuda.geometry import ceil_divide
from fastdist._backend.cuda.launch import Launcher, Program, address
from fastdist._backend.protocol import Array

CAPACITY = 100  # arrays in one launch: a kernel's argument may have 4,096 bytes
BLOCK_ELEMENTS = 4096
_COUNT, _ITEM = struct.Struct("=q"), struct.Struct("=4qd")


@functools.cache
def program(dtype: np.dtype[Any]) -> Program:
    macros = (("ELEMENT", dtype.name), ("CAPACITY", CAPACITY), ("BLOCK_ELEMENTS", BLOCK_ELEMENTS))
    return Program(("average.cu",), macros)


def average(
    launch: Launcher, targets: list[Array], values: list[Any], rates: list[float], dtype: Any
) -> bool:
    triples = list(zip(targets, values, rates, strict=True))
    if not all(_lies_like(value, target, dtype, launch.cupy) for target, value, _ in triples):
        return False
    triples = [(target, value, rate) for target, value, rate in triples if rate != 0 and target.size > 0]
    for start in range(0, len(triples), CAPACITY):
        items, blocks = [], 0
        for target, value, rate in triples[start : start + CAPACITY]:
            items.append(_ITEM.pack(address(target), address(value), target.size, blocks, rate))
            blocks += ceil_divide(target.size, BLOCK_ELEMENTS)
        table = _COUNT.pack(len(items)) + b"".join(items).ljust(CAPACITY * _ITEM.size, b"\0")
        launch(program(dtype), "average", blocks, table)
    return True


def _lies_like(value: Any, target: Array, dtype: Any, cupy: Any) -> bool:
    if not isinstance(value, cupy.ndarray) or value.data.device_id != target.data.device_id:
        return False
    if value.dtype != dtype or value.shape != target.shape:
        return False
    if value.strides == target.strides and value.itemsize == target.itemsize:
        return True
    return target.size == 0 or all(
        size == 1 or theirs * target.itemsize == ours * value.itemsize
        for size, theirs, ours in zip(target.shape, value.strides, target.strides, strict=True)
    )
