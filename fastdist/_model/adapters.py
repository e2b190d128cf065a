"""Telling the kinds of network apart, and finding the adapter that runs a trained one."""

import importlib
from typing import Any

from fastdist import nn
from fastdist._model import layers
from fastdist._model.protocols import ModelAdapter


def is_network(candidate: Any) -> bool:
    """Return whether an object is one of `nn`'s layers or a PyTorch module."""
    # Names are compared, so that asking does not import torch.
    bases = {f"{kind.__module__}.{kind.__name__}" for kind in type(candidate).__mro__}
    return isinstance(candidate, nn.Layer) or "torch.nn.modules.module.Module" in bases


def is_torch_module(network: Any) -> bool:
    """Return whether the network is PyTorch's rather than `nn`'s, or raise TypeError if it is neither."""
    if isinstance(network, nn.Layer):
        return False
    if is_network(network):
        return True
    raise TypeError(
        f"network is a {type(network).__name__}, but must be a fastdist.nn.Layer or a torch.nn.Module."
    )


def model_adapter_of(network: Any) -> ModelAdapter:
    if is_torch_module(network):
        return importlib.import_module("fastdist.torch._fit.adapter")
    return layers
