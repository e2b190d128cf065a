"""Two emulated GPUs: a stand-in for CuPy, whose kernels run on the host."""

import contextlib
import functools
import importlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from fastdist._backend import cuda
from tests.cuda.emulator.machine import COMPILER

HERE = Path(__file__).resolve().parent

_modules, _backends = {}, {}


@functools.cache
def _can_compile():
    if sys.platform != "linux" or shutil.which(COMPILER) is None:
        return False
    if platform.machine() != "aarch64" and "fma" not in Path("/proc/cpuinfo").read_text().split():
        return False
    version = subprocess.run([COMPILER, "-dumpversion"], capture_output=True, text=True, check=True).stdout
    return int(version.partition(".")[0]) >= 12  # for _Float16


def require():
    if not _can_compile():
        pytest.skip(f"the GPU emulator needs Linux, {COMPILER} 12 or later, and aarch64 or x86-64 with FMA")


def environment():
    """Makes `import cupy` find the stand-in in a child process."""
    require()
    paths = [HERE, HERE.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


@contextlib.contextmanager
def installed():
    """The stand-in is `cupy` in this process for a while, even if the real one is loaded."""
    require()
    others = _take_modules()
    sys.modules.update(_modules)
    try:
        with mock.patch.object(sys, "path", [str(HERE), *sys.path]):
            cupy = importlib.import_module("cupy")
        cupy.cuda.Device(0).use()  # or this thread would keep whichever GPU a test selects first
        with mock.patch.object(cuda, "_backends", _backends):
            yield cupy
    finally:
        _modules.update(_take_modules())
        sys.modules.update(others)


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "cupy"}
