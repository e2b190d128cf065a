"""The emulator can fail: each barrier and bounds check of the kernels is removed in turn."""

import re

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._backend import cuda
from fastdist._backend.cuda.launch import Program
from tests.cuda.emulator.machine import KernelFault
from tests.cuda.kernel_cases import SHAPES, check, check_averages

SLOW = [pytest.mark.slow, pytest.mark.ci]  # each mutant takes a compilation


def batch_norm(name):
    return lambda cupy: check(cupy, SHAPES[name])


def averages(cupy):
    check_averages(cupy, [50], skip=1)


def merge(cupy):
    cuda.backend(0).merge(cupy.ones((2, 3, 5)), True)


def layer(cupy):
    strategy = fd.OneDeviceStrategy("gpu:0")
    with strategy.scope():
        norm = nn.BatchNorm(5)
    strategy.run(norm, (cupy.ones((2, 5), np.float32),))


def loss(cupy):
    nn.softmax_cross_entropy(cupy.ones((3, 5)), [0, 1, 2])


ROWS, CHUNKS = batch_norm("rows, packed, one launch"), batch_norm("rows, packed, chunks")
PLANES = batch_norm("planes, packed, chunks")


def mutant(name, text, replacement, fault, case=ROWS, *, number=0, marks=SLOW):
    return pytest.param(text, number, replacement, fault, case, id=name, marks=marks)


BARRIER, SHARED, BOUNDS = "__syncthreads();", "shared memory", "out of bounds"
MUTANTS = [
    mutant("barrier after the warps' totals", BARRIER, "", SHARED, marks=()),
    mutant("barrier after the teams' totals", BARRIER, "", SHARED, number=1),
    mutant("barrier after the coefficients", BARRIER, "", SHARED, number=2),
    mutant("barrier after the threads' moments", BARRIER, "", SHARED, number=3),
    mutant("barrier after the threads' sums", BARRIER, "", SHARED, number=4),
    mutant("last chunk", "rest < most ? rest : most", "most", BOUNDS, PLANES, marks=()),
    mutant("last tile", " && first_value() < t.pitch", "", BOUNDS),
    mutant("loads ahead", "item.inside = cursor.index < cursor.length", "item.inside = true", BOUNDS),
    mutant("teams of the last tile", " && channel < tile.t.channels", "", BOUNDS),
    mutant("coefficients read", "tile.is_busy() ? tile_coefficients", "true ? tile_coefficients", SHARED),
    mutant("partials merged", "exists && i < tile.t.chunks", "i < tile.t.chunks", BOUNDS, CHUNKS),
    mutant(
        "end of an average", "item.size - start < BLOCK_ELEMENTS ?", "false ?", BOUNDS, averages, marks=()
    ),
    mutant("alignment of an average", " && starts_a_pack(value)", "", "misaligned", averages),
    mutant("channels merged", "if (c >= p.channels) return;", "", BOUNDS, merge),
    mutant("channels tracked", "c < p.channels; c += THREADS", "c < THREADS; c += THREADS", BOUNDS, layer),
    mutant("rows of a loss", "if (row >= p.count) return;", "", BOUNDS, loss),
]


@pytest.mark.parametrize(("text", "number", "replacement", "fault", "case"), MUTANTS)
def test_a_broken_kernel_is_caught(emulated, monkeypatch, text, number, replacement, fault, case):
    intact = Program.source

    def broken(program):
        source = intact(program)
        places = list(re.finditer(re.escape(text), source))
        if not places:  # another program
            return source
        place = places[number]
        return source[: place.start()] + replacement + source[place.end() :]

    monkeypatch.setattr(Program, "source", broken)
    monkeypatch.setattr(cuda, "_backends", {})
    with pytest.raises(KernelFault, match=fault):
        case(emulated)


def test_the_stand_in_refuses_what_cupy_refuses(emulated):
    here, host = emulated.ones(3), np.ones(3)
    with emulated.cuda.Device(1):
        there = emulated.ones(3)
    for mixing in (
        np.asarray,
        host.__iadd__,
        lambda a: a + host,
        lambda a: host * a,
        lambda a: a - [1, 2, 3],
    ):
        with pytest.raises(TypeError):
            mixing(here)
    with pytest.raises(ValueError, match="non-scalar"):
        here[...] = host
    with pytest.raises(ValueError, match="different from the current device"):
        there + 1
    assert emulated.cuda.waits == []
    assert (float(here.sum()), bool(here.all()), here.get().tolist()) == (3, True, [1, 1, 1])
    assert len(emulated.cuda.waits) == 3
