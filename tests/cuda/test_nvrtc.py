"""NVIDIA's compiler accepts every variant of the kernels. The default run tries a few."""

import itertools
import re

import pytest

from fastdist._backend.cuda import batch_norm, cross_entropy, geometry, launch, statistics, tables, windows
from tests.cuda import nvrtc
from tests.cuda.emulator.machine import kernel_names
from tests.cuda.kernel_cases import DTYPES

ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
QUICK = {
    "float16-4-rows-sm_90",
    "bfloat16-4-planes-sm_80",
    "float32-tables-sm_80",
    "float64-statistics-sm_90",
    "float32-windows-sm_90",
}


def variants():
    for dtype, architecture in itertools.product(DTYPES, ("sm_80", "sm_90")):
        programs = {"tables": tables.program(dtype), "windows": windows.program(dtype)}
        if dtype.itemsize > 2:
            programs["cross-entropy"] = cross_entropy.program(dtype)
        if dtype == "float64":
            programs["statistics"] = statistics.PROGRAM
        for lanes, layout in itertools.product((1, geometry.widest_pack(dtype.itemsize)), ("rows", "planes")):
            programs[f"{lanes}-{layout}"] = batch_norm.program(dtype, lanes, layout == "rows")
        for name, program in programs.items():
            name = f"{dtype}-{name}-{architecture}"
            marks = [] if name in QUICK else [pytest.mark.slow]
            if architecture == "sm_90":
                marks.append(pytest.mark.ci)
            yield pytest.param(program, architecture, id=name, marks=marks)


@pytest.mark.parametrize(("program", "architecture"), list(variants()))
def test_it_compiles_to_wide_loads_without_atomics_spills_or_warnings(program, architecture):
    source = program.source()
    options = (*launch.OPTIONS, *ADDED_BY_CUPY, "--ptxas-options=-v")
    cubin, ptx, log = nvrtc.compile_for(architecture, source, options)
    assert cubin.startswith(b"\x7fELF")
    assert [line for line in log.splitlines() if "ptxas info" not in line and "spill" not in line] == []
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * len(kernel_names(source))
    assert re.findall(r"\.entry (\w+)", ptx) == kernel_names(source)
    assert not re.search(r"\s(atom|red)\.", ptx)
    assert ".local" not in ptx, "an array has left the registers"
    if dict(program.macros).get("LANES", 0) > 1 or "tables.cu" in program.files:
        assert re.search(r"ld\.global\.v[24]", ptx)
        assert re.search(r"st\.global\.v[24]", ptx)
