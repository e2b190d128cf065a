"""Finding the adapter that trains a network."""

import importlib
from typing import Any

from fastdist._fit import layers
from fastdist._fit.protocols import FitAdapter
from fastdist._model.adapters import is_torch_module


def fit_adapter_of(network: Any) -> FitAdapter:
    if is_torch_module(network):
        return importlib.import_module("fastdist.torch._fit.adapter")
    return layers
