"""Launches statistics.cu."""

import struct

import numpy as np

from fastdist._backend.cuda.geometry import ceil_divide
from fastdist._backend.cuda.launch import THREADS, Launcher, Program, address, vector
from fastdist._backend.protocol import Array, Running, Statistics

PROGRAM = Program(("statistics.cu",), (("ELEMENT", "float64"),))
_MERGE, _TRACK = struct.Struct("=5q"), struct.Struct("=11qd")


def merge(launch: Launcher, parts: Array, between: bool) -> Statistics:
    parts = launch.cupy.ascontiguousarray(parts)
    count, _, channels = parts.shape
    whole = launch.cupy.empty((3, channels), np.float64)
    if channels > 0:
        argument = _MERGE.pack(address(parts), address(whole), count, channels, between)
        launch(PROGRAM, "merge", ceil_divide(channels, THREADS), argument)
    return Statistics(whole)


def track(launch: Launcher, statistics: Statistics, running: Running, flag: int) -> None:
    """`flag` is the address of an int64 in pinned memory."""
    if running.mean.size > 0:
        argument = _TRACK.pack(
            *(address(statistics.packed), running.mean.size),
            *vector(running.mean),
            *vector(running.variance),
            *(address(running.batches), flag, running.unbiased, -1 if running.rate is None else running.rate),
        )
        launch(PROGRAM, "track", 1, argument)
