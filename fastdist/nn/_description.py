"""A network of built-in layers as JSON, and back. No code is stored or run."""

from typing import Any

from fastdist.nn._batch_norm import BatchNorm
from fastdist.nn._containers import Residual, Sequential
from fastdist.nn._dropout import Dropout
from fastdist.nn._layer import Layer, named_variables
from fastdist.nn._linear import Conv1D, Conv2D, Dense
from fastdist.nn._plain import Flatten, GlobalAveragePool, MaxPool1D, MaxPool2D, ReLU

_WEIGHTED = (Dense, Conv1D, Conv2D)
_OTHERS = (Sequential, Residual, BatchNorm, Dropout, MaxPool1D, MaxPool2D, ReLU, Flatten, GlobalAveragePool)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*_WEIGHTED, *_OTHERS)}


class OwnLayerError(ValueError):
    """A layer that only its user's code can make. The argument is its class's name."""


def describe(layer: Any) -> Any:
    """Return its class under "layer", and its arguments. A subclass that only has its own __init__ passes."""
    if isinstance(layer, list):
        return list(map(describe, layer))
    if not isinstance(layer, Layer):
        return layer
    kind: Any = next((base for base in type(layer).__mro__ if base in _KINDS.values()), None)
    methods = ("__call__", "forward", "backward")
    if kind is None or any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(kind, name) for name in methods
    ):
        raise OwnLayerError(type(layer).__name__)
    arguments = {name: describe(value) for name, value in kind._arguments(layer).items()}
    parts = {*arguments, *kind._parameters}
    unknown = kind is not BatchNorm and {path.partition(".")[0] for path in named_variables(layer)} - parts
    if unknown or arguments.get("dtype", "float32") not in ("float32", "float64"):
        raise OwnLayerError(type(layer).__name__)
    return {"layer": kind.__name__, **arguments}


def build(description: dict[str, Any]) -> Layer:
    """Make the network that `describe` described, with the weights of a fixed seed, to be loaded over."""
    arguments = dict(description)
    kind = _KINDS[arguments.pop("layer")]
    if kind is Sequential:
        return Sequential(*map(build, arguments["layers"]))
    if kind is Residual:
        return Residual(build(arguments["body"]), arguments["shortcut"] and build(arguments["shortcut"]))
    return kind(**arguments, **({"seed": 0} if kind in _WEIGHTED else {}))
