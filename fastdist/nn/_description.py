"""A network of built-in layers as JSON, and back. No code is stored or run."""

import reprlib
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from fastdist._util.from_json import require, typed
from fastdist.nn._layer import Layer, named_variables
from fastdist.nn._layers.batch_norm import BatchNorm
from fastdist.nn._layers.convolution import Conv1D, Conv2D
from fastdist.nn._layers.dense import Dense
from fastdist.nn._layers.dropout import Dropout
from fastdist.nn._layers.flatten import Flatten
from fastdist.nn._layers.global_average_pool import GlobalAveragePool
from fastdist.nn._layers.max_pool import MaxPool1D, MaxPool2D
from fastdist.nn._layers.relu import ReLU
from fastdist.nn._layers.residual import Residual
from fastdist.nn._layers.sequential import Sequential

_WEIGHTED = (Dense, Conv1D, Conv2D)
_OTHERS = (Sequential, Residual, BatchNorm, Dropout, MaxPool1D, MaxPool2D, ReLU, Flatten, GlobalAveragePool)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*_WEIGHTED, *_OTHERS)}
# The arguments that give the shape of a layer's largest array.
_SIZES: dict[Any, tuple[str, ...]] = {
    Dense: ("in_features", "out_features"),
    Conv1D: ("kernel_size", "in_channels", "out_channels"),
    Conv2D: ("kernel_size", "in_channels", "out_channels"),
    BatchNorm: ("channels",),
}
_DEEPEST, _MOST_LAYERS = 100, 10_000


class OwnLayerError(ValueError):
    """A layer that only its user's code can make. The argument is its class's name."""


def describe(layer: Any) -> Any:
    """Return a layer as JSON: its class's name under "layer", and its arguments.

    A subclass that only has its own __init__ is described as its built-in base. Any other raises.
    """
    if isinstance(layer, list):
        return list(map(describe, layer))
    if not isinstance(layer, Layer):
        return layer
    kind: Any = next((base for base in type(layer).__mro__ if base in _KINDS.values()), None)
    if kind is None or _overrides_a_pass(layer, kind):
        raise OwnLayerError(type(layer).__name__)
    arguments = {name: describe(value) for name, value in kind._arguments(layer).items()}
    known = {*arguments, *kind._parameters}
    holding_variables = {path.partition(".")[0] for path in named_variables(layer)}
    has_own_variables = kind is not BatchNorm and not holding_variables <= known
    if has_own_variables or arguments.get("dtype", "float32") not in ("float32", "float64"):
        raise OwnLayerError(type(layer).__name__)
    return {"layer": kind.__name__, **arguments}


def _overrides_a_pass(layer: Layer, kind: type[Layer]) -> bool:
    return any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(kind, name)
        for name in ("__call__", "forward", "backward")
    )


def build(description: Any, arrays: Mapping[str, NDArray[Any]]) -> Layer:
    """Make the network that `describe` described, for these arrays to be loaded into.

    The description may come from anyone. One that would take more memory than the arrays raises ValueError.
    """
    _check(description, arrays)
    try:
        return _build(description)
    except TypeError as error:
        raise ValueError(f"a layer has a wrong argument: {error}") from error


def _check(description: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
    layers = [("", description, 1)]
    for prefix, layer, depth in layers:  # the loop appends each container's parts
        name = f"network.{prefix}"[:-1]
        kind = _KINDS.get(typed(str, typed(dict, layer, name).get("layer"), f"{name}.layer"))
        require(kind, f"{name} is a {layer['layer'][:60]!r}, which is no built-in layer")
        layers += ((f"{prefix}{path}.", part, depth + 1) for path, part in _parts(layer, name).items())
        require(depth <= _DEEPEST, f"its layers nest more than {_DEEPEST} deep")
        require(len(layers) <= _MOST_LAYERS, f"it has more than {_MOST_LAYERS:,} layers")
        if kind in _SIZES:
            _check_sizes(layer, name, prefix, arrays)


def _check_sizes(layer: dict[str, Any], name: str, prefix: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Raise unless the layer's arguments give the dtype and shape of its largest stored array."""
    kind = _KINDS[layer["layer"]]
    path = prefix + ("moving_mean" if kind is BatchNorm else "weight")
    require(path in arrays, f"it has no array {path!r}")
    shape: list[Any] = []
    for size in map(layer.get, _SIZES[kind]):
        shape += size if isinstance(size, list | tuple) else [size]
    if kind is Conv2D and len(shape) == 3:  # one number stands for a square kernel
        shape.insert(0, shape[0])
    claimed = layer.get("dtype"), shape
    found = arrays[path].dtype.name, list(arrays[path].shape)
    require(claimed == found, f"{name} claims {reprlib.repr(claimed)}, but {path!r} is {found}")


def _parts(layer: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the descriptions within a layer's, by their paths in a state dict."""
    if layer["layer"] == "Sequential":
        layers = typed(list, layer.get("layers"), f"{name}.layers")
        return {f"layers.{number}": part for number, part in enumerate(layers)}
    if layer["layer"] != "Residual":
        return {}
    parts = {"body": layer.get("body")}
    if layer.get("shortcut") is not None:
        parts["shortcut"] = layer["shortcut"]
    return parts


def _build(layer: dict[str, Any]) -> Layer:
    kind = _KINDS[layer["layer"]]
    if kind in (Sequential, Residual):
        return kind(*map(_build, _parts(layer, "").values()))
    arguments = {name: value for name, value in layer.items() if name != "layer"}
    if kind in _WEIGHTED:
        return kind(**arguments, seed=0)  # so that loading draws nothing from the global seed
    return kind(**arguments)
