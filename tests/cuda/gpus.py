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
