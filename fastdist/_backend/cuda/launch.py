"""From the .cu files to running kernels. Each variant is compiled when first used, and CuPy caches it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastdist._backend.protocol import Array

THREADS = 512
BLOCKS_PER_MULTIPROCESSOR = 2  # which leaves a thread 64 registers
DTYPES = ("float32", "float64", "float16", "bfloat16")
OPTIONS = ("--std=c++17",)


@dataclass(frozen=True, eq=False)
class Program:
    """Source files, and the macros that make one variant of them. Make each variant only once."""

    files: tuple[str, ...]
    macros: tuple[tuple[str, object], ...]

    def source(self) -> str:
        macros = (
            ("THREADS", THREADS),
            ("BLOCKS_PER_MULTIPROCESSOR", BLOCKS_PER_MULTIPROCESSOR),
            *self.macros,
        )
        lines = [f"#define {name} {value}" for name, value in macros]
        for name in ("elements.cu", *self.files):
            lines += [f'#line 1 "{name}"', Path(__file__).with_name(name).read_text(encoding="utf-8")]
        return "\n".join(lines)


class Launcher:
    """Runs kernels on the current stream of the current device, which must always be the same device."""

    def __init__(self, cupy: Any, multiprocessors: int) -> None:
        self.cupy, self.resident_blocks = cupy, multiprocessors * BLOCKS_PER_MULTIPROCESSOR
        self._kernels: dict[tuple[Program, str], tuple[Any, np.dtype[Any]]] = {}

    def __call__(self, program: Program, name: str, blocks: int, argument: bytes) -> None:
        """Every kernel takes one struct, and `argument` is its bytes."""
        key = program, name
        if key not in self._kernels:
            module = self.cupy.RawModule(code=program.source(), options=OPTIONS)
            self._kernels[key] = module.get_function(name), np.dtype((np.void, len(argument)))
        kernel, struct = self._kernels[key]
        # CuPy passes a NumPy array of one item by value.
        kernel((blocks,), (THREADS,), (np.frombuffer(argument, struct),))


def address(array: Array) -> int:
    return 0 if array is None else array.data.ptr


def vector(array: Array) -> tuple[int, int, int]:
    """The fields of a Vector in elements.cu."""
    return (0, 0, 0) if array is None else (array.data.ptr, array.strides[0], _type_number(array.dtype))


@functools.cache
def _type_number(dtype: np.dtype[Any]) -> int:
    return DTYPES.index(dtype.name)
