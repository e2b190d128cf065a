"""The `device` fixture: one test body runs on every back end and instruction set."""

import contextlib

import numpy as np
import pytest

from fastdist import _core
from fastdist._backend import compiled
from tests.cuda import gpus


class Host:
    """`put` gives an array (or None) to the device with its memory order; `get` brings one back."""

    name = "cpu"

    def put(self, array):
        return array

    def get(self, array):
        return array


class Gpu:
    name = "gpu:0"

    def __init__(self, cupy):
        self._cupy = cupy

    def put(self, array):
        if array is None:
            return None
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        return self._cupy.asarray(array.transpose(order).copy()).transpose(np.argsort(order).tolist())

    def get(self, array):
        if array is None:
            return None
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        return array.transpose(order.tolist()).get().transpose(np.argsort(order))


@contextlib.contextmanager
def instruction_set(name):
    before = compiled.INSTRUCTION_SET
    compiled.use_instruction_set(name)
    try:
        yield
    finally:
        compiled.use_instruction_set(before)


@pytest.fixture(params=_core.instruction_sets())
def isa(request):
    with instruction_set(request.param):
        yield request.param


@pytest.fixture(params=[*_core.instruction_sets(), *gpus.KINDS])
def device(request):
    if request.param in _core.instruction_sets():
        with instruction_set(request.param):
            yield Host()
    else:
        with gpus.cupy_of(request.param) as cupy:
            yield Gpu(cupy)
