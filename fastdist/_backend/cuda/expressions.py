"""The primitives that are plain array expressions. `xp` is CuPy, and NumPy runs them just as well."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastdist._backend.protocol import Array, OptimizerStep, Window


def merge(xp: Any, parts: Array, between: bool) -> Array:
    means, variances, counts = parts[:, 0], parts[:, 1], parts[:, 2]
    whole = xp.empty_like(parts[0])
    whole[2] = counts.sum(axis=0)
    weights = counts / xp.maximum(whole[2], 1)
    whole[0] = (weights * means).sum(axis=0)
    spread = weights * (means - whole[0]) * (means - whole[0]) if between else 0
    whole[1] = (weights * variances + spread).sum(axis=0)
    return whole


def optimize(xp: Any, step: OptimizerStep, parameter: Array, gradient: Array, slots: Sequence[Array]) -> None:
    parameter, g, *slots = (array.reshape(-1) for array in (parameter, gradient, *slots))
    if step.gradient_scale != 1:
        g = g * step.gradient_scale
    if step.weight_decay != 0:
        g = g + step.weight_decay * parameter
    if step.rule == "adam":
        first, second = slots
        first += (g - first) * step.first_rate
        second += (g * g - second) * step.second_rate
        g = first / (xp.sqrt(second) * step.second_correction + step.epsilon)
    elif step.rule == "adagrad":
        (squares,) = slots
        squares += g * g
        g = g / (xp.sqrt(squares) + step.epsilon)
    elif slots:
        (momentum,) = slots
        momentum *= step.momentum
        momentum += g
        g = g + step.momentum * momentum if step.nesterov else momentum
    if step.shrink != 1:
        parameter *= step.shrink
    parameter -= step.rate * g


def im2col(window: Window, images: Array, patches: Array) -> None:
    if any(_overhangs(window, images)):
        patches.fill(0)
    for pixels, places in _pairs(window, images, patches):
        places[...] = pixels


def col2im(window: Window, patches: Array, images: Array) -> None:
    images.fill(0)
    for pixels, places in _pairs(window, images, patches):
        pixels += places


def max_pool(xp: Any, window: Window, images: Array) -> tuple[Array, Array]:
    corner, *others = _pooled_pixels(window, images)
    pooled = corner.copy()
    winners = xp.zeros(pooled.shape, np.min_scalar_type(len(others)))
    for place, pixels in enumerate(others, 1):
        better = (pixels > pooled) | xp.isnan(pixels)
        xp.copyto(pooled, pixels, where=better)
        xp.copyto(winners, winners.dtype.type(place), where=better)
    return pooled, winners


def max_unpool(xp: Any, window: Window, pooled: Array, winners: Array, images: Array) -> None:
    images.fill(0)
    for place, pixels in enumerate(_pooled_pixels(window, images)):
        xp.copyto(pixels, pooled, where=winners == place)


def _pooled_pixels(window: Window, images: Array) -> Iterator[Array]:
    """For each place in the window, a view of the pixels that it covers."""
    for (_, rows), (_, columns) in itertools.product(*(_spans(window, images, axis) for axis in (0, 1))):
        yield images[:, rows, columns]


def _pairs(window: Window, images: Array, patches: Array) -> Iterator[tuple[Array, Array]]:
    """For each place in the window, views of the pixels that it covers and of their copies in the patches."""
    patches = patches.reshape(len(images), *window.output, *window.size, images.shape[3])
    for y, (out_rows, rows) in enumerate(_spans(window, images, 0)):
        for x, (out_columns, columns) in enumerate(_spans(window, images, 1)):
            yield images[:, rows, columns], patches[:, out_rows, out_columns, y, x]


def _spans(window: Window, images: Array, axis: int) -> list[tuple[slice, slice]]:
    """For each place along one side of the window: the outputs where it is not on padding, and its pixels."""
    stride, spans = window.stride[axis], []
    for offset in range(-window.padding[axis], window.size[axis] - window.padding[axis]):
        first = max(0, -(offset // stride))
        stop = max(first, min(window.output[axis], (images.shape[1 + axis] - 1 - offset) // stride + 1))
        spans.append((slice(first, stop), slice(first * stride + offset, stop * stride + offset, stride)))
    return spans


def _overhangs(window: Window, images: Array) -> Iterator[bool]:
    for axis in (0, 1):
        yield any(outputs != slice(0, window.output[axis]) for outputs, _ in _spans(window, images, axis))
