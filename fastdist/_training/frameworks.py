"""Which framework a network belongs to."""

from collections.abc import Callable
from typing import Any

from fastdist import nn
from fastdist._training import layers
from fastdist._training.protocols import Framework

# By the name of the networks' base class, so that none is imported before one of its networks exists.
OTHERS: dict[str, Callable[[], Framework]] = {}


def framework_of(network: Any) -> Framework:
    if isinstance(network, nn.Layer):
        return layers
    for kind in type(network).__mro__:
        if load := OTHERS.get(f"{kind.__module__}.{kind.__name__}"):
            return load()
    raise TypeError(
        f"network is a {type(network).__name__}, but must be a fastdist.nn.Layer or a torch.nn.Module."
    )
