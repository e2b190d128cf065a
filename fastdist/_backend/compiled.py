"""The compiled kernels, of the best instruction set that this CPU has."""

import functools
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


class _Kernels(dict[np.dtype[Any], Any]):
    """The module of each dtype (see _kernels/vector.pyi), loaded when first needed."""

    def __missing__(self, dtype: np.dtype[Any]) -> Any:
        self[dtype] = importlib.import_module(f"fastdist._kernels.{INSTRUCTION_SET}_{dtype.name}")
        return self[dtype]


kernels = _Kernels()


def layer_kernels(dtype: np.dtype[Any]) -> Any:
    """Return the module of _kernels/layers.pyi for float32 or float64."""
    return _load_layer_kernels(INSTRUCTION_SET, dtype)


@functools.cache
def _load_layer_kernels(instruction_set: str, dtype: np.dtype[Any]) -> Any:
    return importlib.import_module(f"fastdist._kernels.{instruction_set}_{dtype.name}_layers")


def fuses_multiply_add() -> bool:
    """Return whether the kernels do. All those that do give the same bits."""
    return INSTRUCTION_SET != "baseline" or platform.machine() in ("aarch64", "arm64")


def use_baseline() -> None:
    """Round as a rank without fused multiply-add does from now on, or copies of a weight would drift."""
    global INSTRUCTION_SET
    INSTRUCTION_SET = "baseline"
    kernels.clear()
