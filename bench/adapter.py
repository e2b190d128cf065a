"""`fastdist.torch` inside PyTorch."""

from collections.abc import Iterator

from bench.cases import IMAGES, Case, cases, inputs_for
from bench.options import Options
from bench.processes import on_threads
from bench.tables import Table, Target, counted
from bench.timing import race

SECTIONS = ("module", "resnet")


def measure(options: Options, threads: int) -> Iterator[Table]:
    from bench.contenders import modules

    setting = counted(threads, "thread")
    for last, layout, bound in ((False, "contiguous", 2), (True, "channels-last", 1.3)):
        chosen = [case for case in cases(options, IMAGES) if case.channels_last == last]
        if chosen and options.wants("module"):
            rows = {case.label: race(modules.batch_norm(inputs_for(case)), options) for case in chosen}
            title = f"torch module through autograd, {layout}"
            yield Table(title, setting, rows, [Target(bound, "geometric mean")])

    if options.wants("resnet"):
        table = Table("ResNet-18 training step after convert", setting, targets=[Target(1)])
        for layout in options.layouts:
            case = Case((4, 3, 64, 64) if options.quick else (8, 3, 224, 224), layout == "last")
            # Twenty layers magnify rounding in the first one's gradient.
            table.rows[case.label] = race(modules.resnet_step(case), options, tolerance=5e-2, rounds=5)
        yield table


def run(options: Options) -> Iterator[Table]:
    if "torch" in options.peers:
        yield from on_threads(measure, options)
