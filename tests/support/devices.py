"""The `device` fixture: one test body runs on every back end and instruction set."""

import contextlib

import pytest

from fastdist import _core
from fastdist._backend import cpu


class Host:
    """`put` gives an array (or None) to the device with its memory order; `get` brings one back."""

    name = "cpu"

    def put(self, array):
        return array

    def get(self, array):
        return array


@contextlib.contextmanager
def instruction_set(name):
    before, cpu.INSTRUCTION_SET = cpu.INSTRUCTION_SET, name
    cpu.kernels.clear()
    try:
        yield
    finally:
        cpu.INSTRUCTION_SET = before
        cpu.kernels.clear()


@pytest.fixture(params=_core.instruction_sets())
def isa(request):
    with instruction_set(request.param):
        yield request.param


@pytest.fixture(params=_core.instruction_sets())
def device(request):
    with instruction_set(request.param):
        yield Host()
