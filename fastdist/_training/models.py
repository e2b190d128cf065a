"""The trainer's two networks. Model files depend on the order of their layers."""

import itertools
import math
from collections.abc import Callable, Iterator

from fastdist import nn
from fastdist._training.errors import CommandError

Shape = tuple[int, ...]


def build_model(name: str, example_shape: Shape, classes: int, *, dtype: str, seed: int) -> nn.Sequential:
    return nn.Sequential(*MODELS[name](example_shape, classes, dtype, itertools.count(100 * seed)))


def _mlp(shape: Shape, classes: int, dtype: str, seeds: Iterator[int]) -> Iterator[nn.Layer]:
    yield from _dense_layers((math.prod(shape), 512, 256), classes, dtype, seeds)


def _cnn(shape: Shape, classes: int, dtype: str, seeds: Iterator[int]) -> Iterator[nn.Layer]:
    height, width, channels = shape
    if min(height, width) < 4:
        raise CommandError(
            f"--model cnn needs images of at least 4x4, not {height}x{width}. Use --model mlp."
        )
    for inputs, outputs in itertools.pairwise((channels, 32, 64)):
        yield nn.Conv2D(inputs, outputs, 3, bias=False, dtype=dtype, seed=next(seeds))
        yield nn.BatchNorm(outputs, activation="relu", dtype=dtype)
        yield nn.MaxPool2D(2)
    yield from _dense_layers(((height // 4) * (width // 4) * 64, 128), classes, dtype, seeds)


def _dense_layers(widths: Shape, classes: int, dtype: str, seeds: Iterator[int]) -> Iterator[nn.Layer]:
    yield nn.Flatten()
    for inputs, outputs in itertools.pairwise(widths):
        yield nn.Dense(inputs, outputs, bias=False, dtype=dtype, seed=next(seeds))
        yield nn.BatchNorm(outputs, activation="relu", dtype=dtype)
    yield nn.Dense(widths[-1], classes, dtype=dtype, seed=next(seeds))


MODELS: dict[str, Callable[[Shape, int, str, Iterator[int]], Iterator[nn.Layer]]] = {"mlp": _mlp, "cnn": _cnn}
