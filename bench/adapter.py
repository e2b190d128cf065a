"""`fastdist.torch` inside PyTorch."""

import re
from collections.abc import Iterator
from functools import partial

from bench.cases import IMAGES, MATRICES, Case, cases, inputs_for
from bench.options import Options
from bench.processes import on_ranks, on_threads, output_of
from bench.tables import MEAN, OURS, Measurement, Table, Target, counted
from bench.timing import race

SECTIONS = ("module", "resnet", "ddp", "fit", "fit-memory")
DDP = "unsynchronized DDP"
NETWORKS = ("mlp", "ResNet-20", "depthwise-separable")
CONVERTED, FUSED = "DDP training step after convert", "DDP training step with fuse=True and the hook"
SAME_BITS, ANY_BITS = "fd.fit's training step", "fd.fit's training step with reproducible=False"
# The least speedups.
BOUNDS = {
    CONVERTED: dict(zip(NETWORKS, (0.9, 0.95, 0.95), strict=True)),
    FUSED: dict(zip(NETWORKS, (1.15, 1.0, 1.15), strict=True)),
    SAME_BITS: dict(zip(NETWORKS, (1.0, 0.9, 0.9), strict=True)),
    ANY_BITS: dict.fromkeys(NETWORKS[1:], 1.0),
}


def measure(options: Options, threads: int) -> Iterator[Table]:
    from bench.contenders import modules

    setting = counted(threads, "thread")
    images = [case for case in cases(options, IMAGES) if len(case.sizes) > 2]
    groups = [
        ("contiguous", [case for case in images if not case.channels_last], [Target(2, MEAN)]),
        ("channels-last", [case for case in images if case.channels_last], [Target(1.3, MEAN)]),
        ("2-D", [case for case in cases(options, MATRICES) if len(case.sizes) == 2], []),
    ]
    for layout, chosen, targets in groups:
        if chosen and options.wants("module"):
            rows = {case.label: race(modules.batch_norm(inputs_for(case)), options) for case in chosen}
            yield Table(f"torch module through autograd, {layout}", setting, rows, [*targets, Target(1.1)])

    if options.wants("resnet"):
        table = Table("ResNet-18 training step after convert", setting, targets=[Target(1)])
        for layout in options.layouts:
            case = Case((4, 3, 64, 64) if options.quick else (8, 3, 224, 224), layout == "last")
            # Twenty layers magnify rounding in the first one's gradient.
            table.rows[case.label] = race(modules.resnet_step(case), options, tolerance=5e-2, rounds=5)
        yield table


def _slowest(seconds: float) -> float:
    import torch

    value = torch.tensor(seconds, dtype=torch.float64)
    torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MAX)
    return value.item()


def measure_steps(options: Options, ranks: int) -> Iterator[Table]:
    """Time the wanted ways, which all take turns with one DDP."""
    from bench.contenders import ddp, fit_modules

    ways = {
        CONVERTED: ("ddp", partial(ddp.step, converted=True)),
        FUSED: ("ddp", partial(ddp.step, converted=True, fused=True)),
        SAME_BITS: ("fit", partial(fit_modules.step, reproducible=True)),
        ANY_BITS: ("fit", partial(fit_modules.step, reproducible=False)),
    }
    steps = {title: step for title, (section, step) in ways.items() if options.wants(section)}
    note = f"Under torchrun: global batches of {ddp.BATCH_SIZE}, channels-last, Adam, and one thread a rank."
    tables = [Table(title, counted(ranks, "rank"), note=note) for title in steps]
    with ddp.process_group() as rank:
        for name in NETWORKS:
            entries = {title: step(name, options.quick) for title, step in {DDP: ddp.step, **steps}.items()}
            # DDP normalises each rank's rows by themselves, so its loss is close and no more.
            times = race(entries, options, tolerance=5e-2, rounds=15, stretch=15, slowest=_slowest)
            del entries
            for table in tables:
                table.rows[name] = {OURS: times[table.title], DDP: times[DDP]}
                bound = BOUNDS[table.title].get(name)
                if bound:
                    table.targets.append(Target(bound, name))
        if rank == 0:
            yield from tables


def memory(options: Options, ranks: int) -> Iterator[Table]:
    """Every measurement is a launch of its own, without the tuned allocator, which hoards memory."""

    def peak(way: str, name: str) -> Measurement:
        command = ["-m", "bench.contenders.fit_modules", way, name, *["--quick"] * options.quick]
        launches = (
            "".join(output_of(command, ranks=ranks, tuned=False, torchrun=True))
            for _ in range(options.rounds_or(3, quick=1))
        )
        return Measurement.of([max(map(int, re.findall(r"@peak (\d+)", log))) for log in launches])

    # Starting torch is most of a quick run.
    names, ways = (NETWORKS[:1], ["same-bits"]) if options.quick else (NETWORKS, ["same-bits", "any-bits"])
    theirs, targets = (
        {name: peak("ddp", name) for name in names},
        [Target(1.2, name) for name in NETWORKS[1:]],
    )
    note = "The largest resident set of any rank. Only fit also measures the statistics and copies the model."
    for way, title in zip(ways, (SAME_BITS, ANY_BITS), strict=False):
        rows = {name: {OURS: peak(way, name), DDP: theirs[name]} for name in names}
        title = title.replace("training step", "peak memory per rank")
        yield Table(title, counted(ranks, "rank"), rows, targets, "share", "bytes", note=note)


def run(options: Options) -> Iterator[Table]:
    if "torch" not in options.peers:
        return
    if options.wants("module") or options.wants("resnet"):
        yield from on_threads(measure, options)
    if options.wants("ddp") or options.wants("fit"):
        yield from on_ranks(measure_steps, options, 2, torchrun=True)
    # CI's quick run has no time for these launches, unless they are asked for by name.
    if "fit-memory" in options.sections or not (options.sections or options.quick):
        for ranks in options.ranks or [2]:
            yield from memory(options, ranks)
