"""Finding the adapter for a network."""

from collections.abc import Callable
from typing import Any

from fastdist import nn
from fastdist._training import layers
from fastdist._training.protocols import Adapter

# By the name of the networks' base class, so that none is imported before one of its networks exists.
OTHERS: dict[str, Callable[[], Adapter]] = {}


def adapter_of(network: Any) -> Adapter:
    if isinstance(network, nn.Layer):
        return layers
    for kind in type(network).__mro__:
        load = OTHERS.get(f"{kind.__module__}.{kind.__name__}")
        if load is not None:
            return load()
    raise TypeError(
        f"network is a {type(network).__name__}, but must be a fastdist.nn.Layer or a torch.nn.Module."
    )
