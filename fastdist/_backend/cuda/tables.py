"""Launches tables.cu."""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastdist._backend.cuda.geometry import ceil_divide
from fastdist._backend.cuda.launch import Launcher, Program, address
from fastdist._backend.protocol import Array, OptimizerStep

CAPACITY = 80  # arrays in one launch: a kernel's argument may have 4,096 bytes
BLOCK_ELEMENTS = 4096
_COUNT, _STEP = struct.Struct("=q"), struct.Struct("=2q9d")
_AVERAGE, _PARAMETER = struct.Struct("=5qd"), struct.Struct("=6q")
_RULES = ("sgd", "adam", "adagrad")


@functools.cache
def program(dtype: np.dtype[Any]) -> Program:
    macros = (("ELEMENT", dtype.name), ("CAPACITY", CAPACITY), ("BLOCK_ELEMENTS", BLOCK_ELEMENTS))
    return Program(("tables.cu",), macros)


def average(
    launch: Launcher,
    targets: list[Array],
    values: list[Any],
    rates: list[float],
    dtype: Any,
    remainders: list[Array] | None = None,
) -> bool:
    kept: list[Array] = remainders or [None] * len(targets)
    items = list(zip(targets, kept, values, rates, strict=True))
    if not all(_lies_like(value, target, dtype, launch.cupy) for target, _, value, _ in items):
        return False
    rows = [(arrays[0].size, *map(address, arrays), rate) for *arrays, rate in items if rate]
    for blocks, table in _tables(_AVERAGE, rows):
        launch(program(dtype), "average", blocks, table)
    return True


def optimize(
    launch: Launcher,
    step: OptimizerStep,
    parameters: Sequence[Array],
    gradients: Sequence[Array],
    slots: Sequence[Sequence[Array]],
    averages: Sequence[Array] = (),
    others: Sequence[Array] = (),
) -> None:
    settings = _STEP.pack(
        *(_RULES.index(step.rule), step.nesterov),
        *(step.rate, step.gradient_scale, step.weight_decay, step.shrink, step.epsilon, step.momentum),
        *(step.first_rate, step.second_rate, step.second_correction),
    )
    rows = [
        (parameter.size, *map(address, (parameter, gradient, *own, None, None)[:4]))
        for parameter, gradient, own in zip(parameters, gradients, slots, strict=True)
    ]
    for blocks, table in _tables(_PARAMETER, rows):
        launch(program(parameters[0].dtype), "optimize", blocks, settings + table)
    if averages:
        rates = [step.average_rate] * len(averages)
        average(launch, [*averages], [*parameters, *others], rates, averages[0].dtype)


def _tables(item: struct.Struct, rows: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, bytes]]:
    """The blocks and the table of each launch. A row starts with its array's size."""
    rows = [row for row in rows if row[0] > 0]
    for start in range(0, len(rows), CAPACITY):
        items, blocks = [], 0
        for row in rows[start : start + CAPACITY]:
            items.append(item.pack(blocks, *row))
            blocks += ceil_divide(row[0], BLOCK_ELEMENTS)
        yield blocks, _COUNT.pack(len(items)) + b"".join(items).ljust(CAPACITY * item.size, b"\0")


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
