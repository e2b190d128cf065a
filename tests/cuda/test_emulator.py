"""The emulator can fail: each barrier and bounds check of the kernels is removed in turn."""

import re

import numpy as np
import pytest

from fastdist._backend import cuda
from fastdist._backend.cuda.launch import Program
from tests.cuda.emulator.machine import KernelFault
from tests.cuda.kernel_cases import check, check_averages

ROWS, PLANES = (71, 132, 1), (429, 2, 20)
SLOW = pytest.mark.slow  # each mutant takes a compilation


def mutant(name, text, replacement, fault, case=ROWS, *, number=0, marks=SLOW):
    return pytest.param(text, number, replacement, fault, case, id=name, marks=marks)


BARRIER, SHARED, BOUNDS = "__syncthreads();", "shared memory", "out of bounds"
LAST_TILE = "seat.row > 0 || seat.channel >= p.tiling.channels"
MERGED = "c < p.tiling.channels ? p.tiling.chunks : 0"
MUTANTS = [
    mutant("barrier after the warps' totals", BARRIER, "", SHARED, marks=()),
    mutant("barrier before their reuse", BARRIER, "", SHARED, number=1),
    mutant("barrier after the coefficients", BARRIER, "", SHARED, number=2),
    mutant("last chunk", "if (stop > t.positions) stop = t.positions;", "", BOUNDS, PLANES, marks=()),
    mutant("last tile", "if (seat.channel >= t.channels) stop = 0;", "", BOUNDS),
    mutant("loads ahead", "item.inside = cursor.position < cursor.stop", "item.inside = true", BOUNDS),
    mutant("coefficients written", " && channel < p.tiling.channels", "", BOUNDS),
    mutant("coefficients read", "if (seat.channel < p.tiling.channels) {", "{", SHARED),
    mutant("moments stored", LAST_TILE, "seat.row > 0", BOUNDS),
    mutant("sums stored", LAST_TILE, "seat.row > 0", BOUNDS, number=1),
    mutant("moments merged", MERGED, "p.tiling.chunks", BOUNDS),
    mutant("sums merged", MERGED, "p.tiling.chunks", BOUNDS, number=1),
    mutant("end of an average", "a.size - start < BLOCK_ELEMENTS ?", "false ?", BOUNDS, None, marks=()),
    mutant("alignment of an average", " && starts_a_pack(value)", "", "misaligned", None),
]


@pytest.mark.parametrize(("text", "number", "replacement", "fault", "case"), MUTANTS)
def test_a_broken_kernel_is_caught(emulated, monkeypatch, text, number, replacement, fault, case):
    intact = Program.source

    def broken(program):
        source = intact(program)
        place = list(re.finditer(re.escape(text), source))[number]
        return source[: place.start()] + replacement + source[place.end() :]

    monkeypatch.setattr(Program, "source", broken)
    monkeypatch.setattr(cuda, "_backends", {})
    with pytest.raises(KernelFault, match=fault):
        check(emulated, case) if case else check_averages(emulated, [50], skip=1)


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
