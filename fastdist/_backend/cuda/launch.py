"""From the .cu files to running kernels. Each variant is compiled when first used, and CuPy caches it."""

from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from fastdist._backend.protocol import Array

THREADS = 256
DTYPES = ("float32", "float64", "float16", "bfloat16")
OPTIONS = ("--std=c++17",)


class Program(NamedTuple):
    """Source files, and the macros that make one variant of them."""

    files: tuple[str, ...]
    macros: tuple[tuple[str, object], ...]

    def source(self) -> str:
        folder = resources.files(__package__)
        lines = [f"#define {name} {value}" for name, value in (("THREADS", THREADS), *self.macros)]
        for name in ("elements.cu", *self.files):
            lines += [f'#line 1 "{name}"', (folder / name).read_text(encoding="utf-8")]
        return "\n".join(lines)


class Launcher:
    """Runs kernels on the current stream of the current device, which must always be the same device."""

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._kernels: dict[tuple[Program, str], Any] = {}

    def __call__(self, program: Program, name: str, blocks: int, argument: bytes) -> None:
        """Every kernel takes one struct, and `argument` is its bytes."""
        kernel = self._kernels.get((program, name))
        if kernel is None:
            module = self.cupy.RawModule(code=program.source(), options=OPTIONS)
            kernel = self._kernels[program, name] = module.get_function(name)
        # CuPy passes a NumPy array of one item by value.
        kernel((blocks,), (THREADS,), (np.frombuffer(argument, f"V{len(argument)}"),))


def address(array: Array) -> int:
    return 0 if array is None else array.data.ptr
