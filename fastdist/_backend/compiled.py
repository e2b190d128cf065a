"""The compiled kernels, of the best instruction set that this CPU has."""

import importlib
import os
import platform
from typing import Any

import numpy as np

from fastdist import _core


def _choose_instruction_set() -> str:
    available = _core.instruction_sets()
    wanted = os.environ.get("FASTDIST_ISA", "").strip().lower() or available[-1]
    if wanted not in available:
        raise ImportError(
            f"FASTDIST_ISA is {wanted!r}, but this CPU can run only {', '.join(available)}. "
            "Unset it to get the fastest."
        )
    return wanted


INSTRUCTION_SET = _choose_instruction_set()


class _Modules(dict[np.dtype[Any], Any]):
    """The compiled module of each dtype, which is loaded when it is first needed."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix

    def __missing__(self, dtype: np.dtype[Any]) -> Any:
        name = f"{INSTRUCTION_SET}_{dtype.name}{self._suffix}"
        self[dtype] = importlib.import_module(f"fastdist._kernels.{name}")
        return self[dtype]


kernels = _Modules("")  # see _kernels/vector.pyi
layer_kernels = _Modules("_layers")  # see _kernels/layers.pyi; only for float32 and float64


def fuses_multiply_add() -> bool:
    """Return whether the kernels in use fuse multiply-adds. All the kernels that do give the same bits."""
    return INSTRUCTION_SET != "baseline" or platform.machine() in ("aarch64", "arm64")


def use_instruction_set(name: str) -> None:
    global INSTRUCTION_SET
    INSTRUCTION_SET = name
    kernels.clear()
    layer_kernels.clear()


def use_baseline() -> None:
    """Round as a rank without fused multiply-add does from now on, or copies of a weight would drift."""
    use_instruction_set("baseline")
