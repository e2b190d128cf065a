"""Published networks under `fd.fit` and after `optimize`, beside plain PyTorch, in a launch for each."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bench.options import Options
from bench.processes import output_of
from bench.tables import OURS, Measurement, Table, Target, counted
from bench.timing import check_agreement
from bench.training import has_bfloat16

SECTIONS = ("published", "alternatives", "others", "network-memory")
RESULT_MARK = "@result "
# DDP normalises each rank's rows by themselves, and every way has its own dropout.
LOSS_TOLERANCE = 0.05
QUICK_LOSS_TOLERANCE = 0.25


@dataclass(frozen=True)
class Network:
    builder: str  # in bench/contenders. It takes the number of classes
    example: tuple[int, ...]  # its shape. One axis is of tokens
    batch_size: int
    steps: int  # that are timed
    classes: int = 1000
    labels_pixels: bool = False

    def shrunk(self) -> "Network":
        return replace(self, example=tuple(min(size, 32) for size in self.example), batch_size=16, steps=2)


PUBLISHED = {
    "ResNet-18": Network("resnet:resnet18", (3, 128, 128), 32, 7),
    "ResNet-50": Network("resnet:resnet50", (3, 128, 128), 32, 5),
    "U-Net": Network("architectures:unet", (3, 64, 64), 32, 7, classes=4, labels_pixels=True),
    "MobileNetV2": Network("architectures:mobilenet_v2", (3, 128, 128), 32, 9),
    "Encoder": Network("architectures:Encoder", (64,), 48, 7, classes=10),
}
# The kernels are never tuned to these.
OTHERS = {
    "ConvNeXt-T": Network("architectures:convnext_tiny", (3, 96, 96), 16, 5),
    "DenseNet-121": Network("architectures:densenet121", (3, 96, 96), 16, 5),
    "EfficientNet-B0": Network("architectures:efficientnet_b0", (3, 160, 160), 24, 5),
    "LeNet-5": Network("architectures:lenet5", (1, 32, 32), 256, 51, classes=10),
    "ResNet-20": Network("resnet:resnet20", (3, 32, 32), 128, 11, classes=10),
    "ResNeXt-50": Network("resnet:resnext50", (3, 112, 112), 16, 5),
    "SqueezeNet": Network("architectures:squeezenet", (3, 224, 224), 12, 7),
    "TCN": Network("architectures:temporal_network", (9, 300), 40, 9, classes=6),
    "VGG-11": Network("architectures:vgg11", (3, 32, 32), 100, 7, classes=10),
    "ViT-Ti": Network("architectures:VisionTransformer", (3, 224, 224), 8, 5),
}
NETWORKS = PUBLISHED | OTHERS


class Way(NamedTuple):
    flags: tuple[str, ...]  # of bench.contenders.train_network
    has_ranks: bool = False  # a rank on each core, and otherwise a thread


LOOP, DDP, COMPILED, BFLOAT16 = "one process", "DDP", "torch.compile", "bfloat16 autocast"
FIT, FIT_ALONE, FIT_BFLOAT16 = "fit", "fit in one process", "fit with autocast"
OPTIMIZED, OPTIMIZED_DDP = "optimize", "optimize under DDP"
CHANNELS_FIRST, OPTIMIZED_FIRST = "one process, channels first", "optimize, channels first"
WAYS = {
    LOOP: Way(("loop",)),
    DDP: Way(("loop",), has_ranks=True),
    COMPILED: Way(("loop", "--compile")),
    BFLOAT16: Way(("loop", "--bfloat16")),
    CHANNELS_FIRST: Way(("loop", "--channels-first")),
    FIT: Way(("fit",), has_ranks=True),
    FIT_ALONE: Way(("fit",)),
    FIT_BFLOAT16: Way(("fit", "--bfloat16"), has_ranks=True),
    OPTIMIZED: Way(("loop", "--optimize")),
    OPTIMIZED_DDP: Way(("loop", "--optimize"), has_ranks=True),
    OPTIMIZED_FIRST: Way(("loop", "--optimize", "--channels-first")),
}
PLAIN = (LOOP, DDP)
_PEERS_NOTE = "The plain loops are tuned: channels last, fused AdamW, and for DDP a static graph."


@dataclass(frozen=True)
class Results:
    """Each network's samples a second, or peak bytes, in each way."""

    rows: dict[str, dict[str, Measurement]]
    cores: int

    def table(self, title: str, ours: str, rivals: Sequence[str], *targets: Target, note: str = "") -> Table:
        rows = {
            name: {OURS: row[ours]} | {rival: row[rival] for rival in rivals if rival in row}
            for name, row in self.rows.items()
        }
        return Table(title, counted(self.cores, "core"), rows, list(targets), unit="samples/s", note=note)


def launch(name: str, way: str, cores: int, options: Options, tuned: bool) -> dict[str, float]:
    """Return the slowest rank's step, the largest one's memory, and the mean loss."""
    command = ["-m", "bench.contenders.train_network", name, *WAYS[way].flags]
    if options.quick:
        command.append("--quick")
    if WAYS[way].has_ranks:
        lines = output_of(command, ranks=cores, tuned=tuned, torchrun=WAYS[way].flags[0] == "loop")
    else:
        lines = output_of(command, threads=cores, tuned=tuned)
    ranks = [json.loads(text) for text in re.findall(f"{RESULT_MARK}({{.*?}})", "".join(lines))]
    return {
        "seconds": max(rank["seconds"] for rank in ranks),
        "bytes": max(rank["bytes"] for rank in ranks),
        "loss": sum(rank["loss"] for rank in ranks) / len(ranks),
    }


def measure(names: Sequence[str], ways: list[str], options: Options, memory: bool = False) -> Results:
    """Measure each network in each way. The ways take turns, and each round starts with another.

    `memory` is measured without the tuned allocator, which would hoard it.
    """
    cores, rows = max(options.ranks or [2]), {}
    for name in names:
        batch_size = (NETWORKS[name].shrunk() if options.quick else NETWORKS[name]).batch_size
        samples: dict[str, list[float]] = {way: [] for way in ways}
        for turn in range(options.rounds_or(1 if memory else 3, quick=1)):
            first = turn % len(ways)
            results = {
                way: launch(name, way, cores, options, not memory) for way in ways[first:] + ways[:first]
            }
            losses = {f"{name}'s loss ({way})": [results[way]["loss"]] for way in ways}
            check_agreement(losses, QUICK_LOSS_TOLERANCE if options.quick else LOSS_TOLERANCE)
            for way, result in results.items():
                samples[way].append(result["bytes"] if memory else batch_size / result["seconds"])
        rows[name] = {way: Measurement.of(values) for way, values in samples.items()}
    return Results(rows, cores)


def _targets(*bounds: float) -> list[Target]:
    return [Target(bound, name) for name, bound in zip(PUBLISHED, bounds, strict=True)]


def published(results: Results) -> Iterator[Table]:
    note = f"{_PEERS_NOTE} The encoder's target is for an AMD CPU with AVX-512; on others it is 0.9×."
    yield results.table(
        "fd.fit, with a rank on each core", FIT, PLAIN, *_targets(1.4, 1.15, 1.7, 1.15, 1.5), note=note
    )
    yield results.table(
        "a loop after optimize and convert", OPTIMIZED, PLAIN, *_targets(1.4, 1.2, 1.7, 1.15, 1.5)
    )
    yield results.table("fd.fit in one process", FIT_ALONE, [FIT], *_targets(0.85, 0.85, 0.85, 0.85, 0.7))


def alternatives(results: Results, ways: Sequence[str]) -> Iterator[Table]:
    yield results.table("DDP after optimize and convert", OPTIMIZED_DDP, PLAIN)
    yield results.table("optimize with the channels first", OPTIMIZED_FIRST, [CHANNELS_FIRST])
    if COMPILED in ways:
        yield results.table("fd.fit against torch.compile", FIT, [COMPILED])
    if BFLOAT16 in ways:
        yield results.table("fd.fit in float32 against autocast", FIT, [BFLOAT16])
        yield results.table("fd.fit with autocast", FIT_BFLOAT16, [BFLOAT16])


def others(names: Sequence[str], options: Options) -> Iterator[Table]:
    results = measure(names, [*PLAIN, FIT, OPTIMIZED], options)
    yield results.table("fd.fit on other networks", FIT, PLAIN, Target(0.9), note=_PEERS_NOTE)
    targets = Target(0.97), Target(0.97, rival=LOOP)
    yield results.table("optimize and convert on other networks", OPTIMIZED, PLAIN, *targets)


def memory(names: Sequence[str], options: Options) -> Iterator[Table]:
    results = measure(names, [*PLAIN, FIT, OPTIMIZED], options, memory=True)
    for title, ours, rival in [("a rank of fd.fit", FIT, DDP), ("a loop after optimize", OPTIMIZED, LOOP)]:
        table = results.table(f"peak memory of {title}", ours, [rival], Target(1.2))
        yield replace(table, comparison="share", unit="bytes")


def _chosen(names: Sequence[str], options: Options, quick: str | None) -> list[str]:
    if options.networks:
        return [name for name in names if name in options.networks]
    return [name for name in names if name == quick or not options.quick]


def run(options: Options) -> Iterator[Table]:
    if "torch" not in options.peers:
        return
    # CI's quick run has time for the first section alone, unless the others are asked for by name.
    wanted = [name for name in SECTIONS if options.wants(name)]
    if options.quick and not options.sections:
        wanted = wanted[:1]
    five, ten = _chosen([*PUBLISHED], options, "U-Net"), _chosen([*OTHERS], options, "LeNet-5")

    ways = [*PLAIN, FIT]
    if "published" in wanted:
        ways += [FIT_ALONE, OPTIMIZED]
    if "alternatives" in wanted:
        ways += [OPTIMIZED_DDP, CHANNELS_FIRST, OPTIMIZED_FIRST]
        if COMPILED in options.peers:
            ways.append(COMPILED)
        if has_bfloat16():
            ways += [BFLOAT16, FIT_BFLOAT16]
    if five and ("published" in wanted or "alternatives" in wanted):
        results = measure(five, ways, options)
        if "published" in wanted:
            yield from published(results)
        if "alternatives" in wanted:
            yield from alternatives(results, ways)
    if ten and "others" in wanted:
        yield from others(ten, options)
    if "network-memory" in wanted:
        yield from memory(five + ten, options)
