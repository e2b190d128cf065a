"""Devices: the few primitives that each supplies, and the arrays that they take."""

from fastdist._backend.cpu import CPU
from fastdist._backend.devices import backend_for, backend_named, move
from fastdist._backend.protocol import (
    NOWHERE,
    Array,
    Backend,
    Destination,
    Destinations,
    Operands,
    OptimizerStep,
    Rectified,
    Running,
    Shape,
    Statistics,
    Window,
)

__all__ = [
    "CPU",
    "NOWHERE",
    "Array",
    "Backend",
    "Destination",
    "Destinations",
    "Operands",
    "OptimizerStep",
    "Rectified",
    "Running",
    "Shape",
    "Statistics",
    "Window",
    "backend_for",
    "backend_named",
    "move",
]
