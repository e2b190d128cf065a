"""The batch-norm shapes, and the same inputs for every contender."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bench.options import Options

EPSILON = 1e-5
MATRICES = [(256, 1024), (4096, 512)]
IMAGES = [(32, 64, 56, 56), (32, 256, 14, 14), (32, 512, 7, 7), (64, 32, 28, 28), (32, 3, 224, 224)]
QUICK_SHAPES = [(32, 24), (4, 8, 6, 6)]


@dataclass(frozen=True)
class Case:
    sizes: tuple[int, ...]  # N, C, then any further axes
    channels_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes, in the order in which the axes lie in memory."""
        batch, channels, *rest = self.sizes
        return (batch, *rest, channels) if self.channels_last else self.sizes

    @property
    def channel_axis(self) -> int:
        return len(self.sizes) - 1 if self.channels_last else 1

    @property
    def extents(self) -> tuple[int, int, int]:
        """The elements before the channel axis, along it and after it."""
        axis = self.channel_axis
        return math.prod(self.shape[:axis]), self.sizes[1], math.prod(self.shape[axis + 1 :])

    @property
    def label(self) -> str:
        sizes = "×".join(map(str, self.sizes))
        if len(self.sizes) == 2:
            return sizes
        return f"{sizes} last" if self.channels_last else f"{sizes} first"


@dataclass(frozen=True)
class Inputs:
    case: Case
    x: NDArray[Any]
    dy: NDArray[Any]
    residual: NDArray[Any] | None  # with one, the work is batch norm + residual + ReLU
    gamma: NDArray[np.float32]
    beta: NDArray[np.float32]


def cases(options: Options, shapes: Sequence[tuple[int, ...]] = (*MATRICES, *IMAGES)) -> list[Case]:
    """Return the given shapes in each layout, unless the command line asks for others."""
    chosen = [tuple(shape) for shape in options.shapes] or (QUICK_SHAPES if options.quick else shapes)
    layouts = [layout == "last" for layout in options.layouts]
    return [Case(sizes, last) for sizes in chosen for last in (layouts if len(sizes) > 2 else [False])]


def drawn_cases(count: int, seed: int = 0) -> list[Case]:
    """Draw matrices and images of 0.5 to 50 MB, with sizes that nothing was tuned for."""
    random, found = np.random.default_rng(seed), list[Case]()

    def between(low: float, high: float) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    while len(found) < count:
        sides = (between(4, 112),) * 2 if random.random() < 0.8 else ()
        channels = 8 * between(2, 64 if sides else 512)
        batch = between(0.5e6, 50e6) // (4 * channels * math.prod(sides))
        if batch >= 4 and batch * channels * math.prod(sides) >= 0.5e6 / 4:
            found.append(Case((batch, channels, *sides), bool(sides) and random.random() < 0.5))
    return sorted(found, key=lambda case: math.prod(case.sizes))


@functools.cache
def _noise(seed: int) -> NDArray[np.float32]:
    # Repeated, since drawing every value would take longer than the timing. A prime length misses all axes.
    return np.random.default_rng(seed).standard_normal(100_003, np.float32)


def noise(shape: Sequence[int], seed: int) -> NDArray[np.float32]:
    return np.resize(_noise(seed), shape).copy()


def inputs_for(case: Case, dtype: DTypeLike = np.float32, *, fused: bool = False, seed: int = 0) -> Inputs:
    x = noise(case.shape, seed) + 0.5
    # dy follows x: with independent noise, a backward pass that ignored the statistics would agree too.
    dy = noise(case.shape, seed + 1) + x
    residual = noise(case.shape, seed + 2).astype(dtype, copy=False) if fused else None
    gamma, beta = (np.linspace(low, low + 1, case.sizes[1], dtype=np.float32) for low in (0.5, -0.5))
    return Inputs(case, x.astype(dtype, copy=False), dy.astype(dtype, copy=False), residual, gamma, beta)
