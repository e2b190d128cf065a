"""Batch norm in one process."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bench.cases import IMAGES, Case, cases, drawn_cases, inputs_for
from bench.contenders import libraries, with_fastdist
from bench.contenders.copy import best_copy
from bench.options import Options
from bench.processes import on_threads
from bench.tables import MEAN, OURS, Table, Target, counted
from bench.timing import check_agreement, interleave, race

LARGEST = IMAGES[0]
OVER_20_MB = [LARGEST, (64, 3, 224, 224), (16384, 512), (128, 64, 56, 56)]
CACHED = [(512, 768), (16, 96, 35, 35), (128, 64, 8, 8), (32, 128, 16, 16)]
ON_ANY_SHAPE = [Target(1.55, MEAN), Target(1.1)]
GROWTH = (1, 2, 5, 10)
APART = Case(IMAGES[-1], channels_last=True).label  # every peer is very slow on three channels last


def against_all(
    options: Options, threads: int, chosen: list[Case], title: str, targets: Callable[[str], list[Target]]
) -> Iterator[Table]:
    contenders = libraries(options, "torch", "tensorflow", "jax", "numpy")
    for direction in ("forward", "backward"):
        table = Table(title.format(direction), counted(threads, "thread"), targets=targets(direction))
        for case in chosen:
            inputs = inputs_for(case)
            entries = {name: getattr(library, direction)(inputs) for name, library in contenders.items()}
            table.rows[case.label] = race(entries, options, rounds=7)
        yield table


def float32(options: Options, threads: int) -> Iterator[Table]:
    def targets(direction: str) -> list[Target]:
        mean = Target(1.85 if direction == "forward" else 1.7, MEAN, without=APART)
        return [mean, Target(1.3), Target(1.5, MEAN, "torch", APART)]

    return against_all(options, threads, cases(options), "float32 {}", targets)


def cached(options: Options, threads: int) -> Iterator[Table]:
    return against_all(options, threads, cases(options, CACHED), "1 to 8 MB, {}", lambda _: ON_ANY_SHAPE)


def drawn(options: Options, threads: int) -> Iterator[Table]:
    chosen = cases(options) if options.quick or options.shapes else drawn_cases(20)
    return against_all(options, threads, chosen, "shapes drawn at random, {}", lambda _: ON_ANY_SHAPE)


def out(options: Options, threads: int) -> Iterator[Table]:
    for direction, bound in (("forward", 1.4), ("backward", 2.3)):
        table = Table(f"{direction} with out=", counted(threads, "thread"), {}, [Target(bound)], "cost")
        for case in cases(options, OVER_20_MB):
            inputs, entry = inputs_for(case), getattr(with_fastdist, direction)
            target = np.zeros_like(inputs.x)
            given, allocating = entry(inputs, out=target).call, entry(inputs)
            given()
            check_agreement({"allocating": allocating.read(allocating.call())[:1], "out=": [target]}, 0)
            calls = {OURS: given, "copy": best_copy(inputs.x, target, options, threads)}
            table.rows[case.label] = interleave(calls, options.rounds_or(7), options.turn_seconds)
        yield table


def fused(options: Options, threads: int) -> Iterator[Table]:
    title = "BN + residual + ReLU, forward and backward"
    targets = [Target(2, MEAN, without=APART), Target(2.5, MEAN)]
    table = Table(title, counted(threads, "thread"), {}, targets, rivals=["torch"])
    for case in cases(options):
        inputs = inputs_for(case, fused=True)
        entries = {name: library.both(inputs) for name, library in libraries(options, "torch").items()}
        # Compiling takes many seconds a shape.
        if "torch.compile" in options.peers and (options.shapes or options.quick or case.sizes == LARGEST):
            from bench.contenders import with_torch

            entries["torch.compile"] = with_torch.both(inputs, compiled=True)
        # torch's float32 sums drift on long channels-last axes, which flips ReLUs and moves dx by 2%.
        table.rows[case.label] = race(entries, options, tolerance=5e-2, rounds=7)
    yield table


def half(options: Options, threads: int) -> Iterator[Table]:
    import ml_dtypes

    for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
        targets = [Target(1.5, MEAN, without=APART)]
        table = Table(f"{dtype.name} forward and backward", counted(threads, "thread"), targets=targets)
        for case in cases(options):
            inputs = inputs_for(case, dtype)
            entries = {name: library.both(inputs) for name, library in libraries(options, "torch").items()}
            table.rows[case.label] = race(entries, options, tolerance=2e-2, rounds=7)
        yield table


def small(options: Options, threads: int) -> Iterator[Table]:
    inputs = inputs_for(Case((16, 8)))
    entries = {OURS: with_fastdist.forward(inputs)}
    if "torch" in options.peers:
        from bench.contenders import with_torch

        entries["F.batch_norm"] = with_torch.functional(inputs)
    rows = {inputs.case.label: race(entries, options, rounds=21)}
    yield Table("a small batch, forward", counted(threads, "thread"), rows, [Target(1.2)])


def growth(options: Options, threads: int) -> Iterator[Table]:
    note = "`linear` scales the time of the smallest batch, which may have help from the cache."
    title = "growth with the batch, forward and backward"
    table = Table(title, counted(threads, "thread"), {}, [Target(1.25)], "cost", note=note)
    for case in cases(options, [LARGEST]):
        grown = [replace(case, sizes=(case.sizes[0] * factor, *case.sizes[1:])) for factor in GROWTH]
        calls = {each.label: with_fastdist.both(inputs_for(each)).call for each in grown}
        times = interleave(calls, options.rounds_or(5), options.turn_seconds)
        for factor, (label, time) in zip(GROWTH, times.items(), strict=True):
            table.rows[label] = {OURS: time, "linear": times[case.label].times(factor)}
    yield table


SECTIONS = {
    section.__name__: section for section in (float32, cached, drawn, out, fused, half, small, growth)
}


def measure(options: Options, threads: int) -> Iterator[Table]:
    for name in filter(options.wants, SECTIONS):
        yield from SECTIONS[name](options, threads)


def run(options: Options) -> Iterator[Table]:
    return on_threads(measure, options)
