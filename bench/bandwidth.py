"""The bare passes of driver.pyx in GB/s for each instruction set, and the cores' peak in GFLOP/s."""

import functools
import importlib
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from bench.cases import EPSILON, cases, inputs_for
from bench.contenders import with_numpy
from bench.contenders.copy import best_copy
from bench.options import Options
from bench.processes import BUILD, ROOT, RunError, find_program, on_threads, usable_cores
from bench.tables import Measurement, Table, counted
from bench.timing import check_agreement, interleave
from fastdist import _core

SECTIONS = ("passes",)
# How many arrays each one reads or writes.
TRAFFIC = {"moments": 1, "normalize": 2, "gradient_sums": 2, "input_gradient": 3, "copy": 2}


def _instruction_sets(options: Options) -> list[str]:
    return _core.instruction_sets()[-1 if options.quick else 0 :]


def build(options: Options) -> None:
    """CMake compiles only what has changed."""
    cmake, folder = find_program("cmake"), str(BUILD / "driver")
    targets = [f"driver_{isa}" for isa in _instruction_sets(options)]
    settings = [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Release"]
    for command in (
        [cmake, "-S", str(ROOT / "bench"), "-B", folder, *settings],
        [cmake, "--build", folder, "--parallel", str(len(usable_cores())), "--target", *targets],
    ):
        step = subprocess.run(command, capture_output=True, text=True)
        if step.returncode:
            raise RunError(
                f"the driver did not build; it needs Cython and a C compiler:\n{step.stdout}{step.stderr}"
            )


def _aligned(array: NDArray[Any], extents: tuple[int, ...]) -> NDArray[Any]:
    """Return a copy that starts on a cache line, as fastdist's own outputs do."""
    copy = _core.aligned_empty(extents, array.dtype)
    copy[...] = array.reshape(extents)
    return copy


def _results(passes: Any, shape: tuple[int, ...]) -> list[Any]:
    passes.moments()
    y = passes.normalize().reshape(shape).copy()
    dgamma, dbeta = passes.gradient_sums()
    return [y, passes.input_gradient().reshape(shape), dgamma, dbeta]


def measure(options: Options, threads: int) -> Iterator[Table]:
    sys.path.append(str(BUILD / "driver"))
    drivers = {isa: importlib.import_module(f"driver_{isa}") for isa in _instruction_sets(options)}
    note = (
        "Bytes read and written in float32. Each pass is repeated alone, so small shapes stay in the cache."
    )
    setting = counted(threads, "thread")
    tables = {isa: Table(f"bare passes, {isa}", setting, unit="GB/s", note=note) for isa in drivers}
    for case in cases(options):
        inputs = inputs_for(case)
        inputs.gamma[...], inputs.beta[...] = 1, 0
        entries = with_numpy.forward(inputs), with_numpy.backward(inputs)
        expected = [array for entry in entries for array in entry.read(entry.call())]
        x, dy, out = (_aligned(array, case.extents) for array in (inputs.x, inputs.dy, inputs.x))
        calls = {"copy": best_copy(x, out, options, threads)}
        for isa, driver in drivers.items():
            passes = driver.Passes(x, dy, out, EPSILON, threads)
            check_agreement({"numpy": expected, isa: _results(passes, case.shape)}, 5e-3)
            calls |= {f"{isa} {name}": getattr(passes, name) for name in TRAFFIC if name != "copy"}
        times = interleave(calls, options.rounds_or(5), options.turn_seconds / 2)
        for isa, table in tables.items():
            table.rows[case.label] = {
                name.replace("_", " "): times.get(f"{isa} {name}", times["copy"]).rate(
                    arrays * x.nbytes / 1e9
                )
                for name, arrays in TRAFFIC.items()
            }
    yield from tables.values()


def _measure_peak(options: Options, threads: int) -> Iterator[Table]:
    sys.path.append(str(BUILD / "driver"))
    spin = functools.partial(importlib.import_module(f"driver_{_core.instruction_sets()[-1]}").spin, threads)
    seconds = interleave({"": spin}, options.rounds_or(9), 10 * options.turn_seconds)[""]
    yield Table("", "", {"": {"": seconds.rate(spin() / 1e9)}})


def peak(options: Options, threads: int) -> Measurement:
    build(options)
    (table,) = on_threads(_measure_peak, options, [threads])
    return table.rows[""][""]


def run(options: Options) -> Iterator[Table]:
    build(options)
    return on_threads(measure, options)
