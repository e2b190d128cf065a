"""The primitives that are plain array expressions. `xp` is CuPy, and NumPy runs them just as well."""

from collections.abc import Sequence
from typing import Any

from fastdist._backend.protocol import Array, OptimizerStep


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
