"""The two kinds of GPU that tests run on."""

import contextlib

import pytest

from fastdist._backend import cuda
from tests.cuda import emulator

KINDS = ["emulated", pytest.param("real", marks=pytest.mark.gpu)]


def require_real():
    try:
        cuda.device_count()
    except RuntimeError as error:
        pytest.skip(str(error).partition(". ")[0])


def require_hardware():
    """For what is too large for the emulator, which passes for a real GPU under `EMULATE=1 .ci/gpu`."""
    require_real()
    if cuda.backend(0).xp.__version__.endswith("+emulated"):
        pytest.skip("it needs more than an emulated GPU")


@contextlib.contextmanager
def cupy_of(kind):
    if kind == "emulated":
        with emulator.installed() as cupy:
            yield cupy
    else:
        require_real()
        yield cuda.backend(0).xp


def environment_for(kind):
    """For a child process that uses this kind of GPU."""
    if kind == "emulated":
        return emulator.environment()
    require_real()
    return {}
