"""One update of an exponential moving average of many arrays."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import fastdist as fd
from bench.cases import noise
from bench.options import Options
from bench.processes import on_threads
from bench.tables import OURS, Table, Target, counted
from bench.timing import Contender, race

SECTIONS = ("ema",)
DECAY = 0.99
SMALL, MIDDLING, RESNET = "200 small arrays", "200 of about 1,000 values", "ResNet-50"

Shapes = Sequence[tuple[int, ...]]


def resnet50_shapes() -> list[tuple[int, ...]]:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))  # the first block's shortcut
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    with_batch_norms = [shape for weight in convolutions for shape in (weight, weight[:1], weight[:1])]
    return [*with_batch_norms, (1000, channels), (1000,)]


# Every average starts at zero, so that the check on the first update sees the decay and the values alone.


def _fastdist(shapes: Shapes) -> Contender:
    ema = fd.ExponentialMovingAverage(DECAY)
    weights = {str(index): np.zeros(shape, np.float32) for index, shape in enumerate(shapes)}
    ema.apply(weights)
    for array in weights.values():
        array += noise(array.shape, 0)
    return Contender(partial(ema.apply, weights), lambda _: [np.asarray(ema.average(n)) for n in weights])


def _torch(shapes: Shapes) -> Contender:
    import torch

    weights = [torch.tensor(noise(shape, 0)) for shape in shapes]
    shadows = [torch.zeros(shape) for shape in shapes]
    call = partial(torch._foreach_lerp_, shadows, weights, 1 - DECAY)
    return Contender(call, lambda _: [shadow.numpy() for shadow in shadows])


def _numpy(shapes: Shapes) -> Contender:
    weights = [noise(shape, 0) for shape in shapes]
    shadows = [np.zeros_like(weight) for weight in weights]

    def call() -> None:
        for shadow, weight in zip(shadows, weights, strict=True):
            shadow += (weight - shadow) * (1 - DECAY)

    return Contender(call, lambda _: shadows)


def measure(options: Options, threads: int) -> Iterator[Table]:
    targets = [Target(3, SMALL), Target(3, MIDDLING), Target(0.95, RESNET)]
    table = Table("moving average", counted(threads, "thread"), {}, targets, rivals=["torch"])
    table.note = "The small arrays have 64 to 512 values. torch is `torch._foreach_lerp_`."
    entries = {OURS: _fastdist} | {
        n: f for n, f in (("torch", _torch), ("numpy", _numpy)) if n in options.peers
    }
    models: dict[str, Shapes] = {
        SMALL: [(64 << index % 4,) for index in range(200)],
        MIDDLING: [(900 + index,) for index in range(200)],
        RESNET: resnet50_shapes()[: 12 if options.quick else None],
    }
    for label, shapes in models.items():
        table.rows[label] = race({name: make(shapes) for name, make in entries.items()}, options, rounds=15)
    yield table


def run(options: Options) -> Iterator[Table]:
    return on_threads(measure, options)
