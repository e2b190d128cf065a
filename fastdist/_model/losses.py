"""Recognising the built-in losses, and computing any loss over the global batch."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from fastdist import nn
from fastdist._backend import Array, backend_for
from fastdist._comm import Group
from fastdist._strategy.cluster import entered

Loss: TypeAlias = Callable[[Array, Array], tuple[Any, Array]]
BUILT_IN: dict[str, Loss] = {
    loss.__name__: loss for loss in (nn.softmax_cross_entropy, nn.mean_squared_error)
}


def name_of(loss: Loss | None) -> str | None:
    return next((name for name, known in BUILT_IN.items() if known is loss), None)


def is_cross_entropy(loss: Loss) -> bool:
    return (loss.func if isinstance(loss, functools.partial) else loss) is nn.softmax_cross_entropy


def is_squared_error(loss: Loss | None) -> bool:
    return loss is nn.mean_squared_error


def global_loss(
    loss: Loss, outputs: Array, y: Array, weights: Array | None, own: slice, group: Group
) -> tuple[Any, Array]:
    """Return the loss, and its gradient for this rank's outputs, the rows `own` of the global batch.

    A user's loss may take a plain mean, or compare examples. So it sees the whole batch, as in one process.
    """
    if loss in BUILT_IN.values():
        built_in: Any = loss
        if weights is not None and is_squared_error(loss):  # which weighs each value
            weights = weights.reshape(len(weights), *[1] * (y.ndim - 1))
        return built_in(outputs, y, weights)
    outputs, y = group.all_gather(outputs), group.all_gather(y)
    with entered(None):
        value, gradient = loss(outputs, backend_for(outputs).put(y))
    return value, gradient[own]
