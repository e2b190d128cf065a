"""Devices: the few primitives that each supplies, and the arrays that they take."""

from fastdist._backend.cpu import CPU
from fastdist._backend.devices import backend_for, backend_named, move
from fastdist._backend.protocol import Array, Backend, Operands, OptimizerStep, Shape, Window

__all__ = [
    "CPU",
    "Array",
    "Backend",
    "Operands",
    "OptimizerStep",
    "Shape",
    "Window",
    "backend_for",
    "backend_named",
    "move",
]
