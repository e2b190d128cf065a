"""A network of built-in layers as JSON, and back. No code is stored or run."""

from collections.abc import Callable
from typing import Any

from fastdist.nn._batch_norm import BatchNorm
from fastdist.nn._containers import Residual, Sequential
from fastdist.nn._dropout import Dropout
from fastdist.nn._layer import Layer, named_variables
from fastdist.nn._linear import Conv1D, Conv2D, Dense
from fastdist.nn._plain import Flatten, GlobalAveragePool, MaxPool1D, MaxPool2D, ReLU


class OwnLayerError(ValueError):
    """A layer that only its user's code can make. The argument is its class's name."""


def _linear(layer: Any, *names: str) -> dict[str, Any]:
    sizes = dict(zip(names, layer.weight.shape[-2:], strict=True))
    return sizes | {"bias": layer.bias is not None, "dtype": layer.weight.dtype.name}


def _convolution(layer: Any, axes: int) -> dict[str, Any]:
    size, stride = layer.weight.shape[:-2], layer._stride[-axes:]
    window = (
        {"kernel_size": size, "stride": stride} if axes > 1 else {"kernel_size": size[0], "stride": stride[0]}
    )
    return _linear(layer, "in_channels", "out_channels") | window | {"padding": layer._padding}


def _batch_norm(layer: Any) -> dict[str, Any]:
    bounds = zip(("rmin", "rmax", "dmax"), layer._bounds, strict=True)
    return {
        "channels": layer.moving_mean.shape[0],
        "channel_axis": layer._axis,
        "decay": layer._decay,
        "epsilon": layer._epsilon,
        "scale": layer.gamma is not None,
        "center": layer.beta is not None,
        "activation": layer._activation,
        "synchronized": layer._synchronized,
        "unbiased_variance": layer._unbiased,
        "defer_updates": layer._deferred,
        "renorm": layer._renorm,
        "renorm_decay": layer._renorm_decay,
        "renorm_clipping": {key: bound for key, bound in bounds if layer._renorm and bound < float("inf")},
        "dtype": layer.moving_mean.dtype.name,
    }


_ARGUMENTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    Sequential: lambda layer: {"layers": [describe(part) for part in layer.layers]},
    Residual: lambda layer: {
        "body": describe(layer.body),
        "shortcut": None if layer.shortcut is None else describe(layer.shortcut),
    },
    Dense: lambda layer: _linear(layer, "in_features", "out_features"),
    Conv1D: lambda layer: _convolution(layer, 1),
    Conv2D: lambda layer: _convolution(layer, 2),
    BatchNorm: _batch_norm,
    Dropout: lambda layer: {"rate": layer._rate},
    MaxPool1D: lambda layer: {"size": layer._size[1]},
    MaxPool2D: lambda layer: {"size": layer._size},
    **{kind: lambda layer: {} for kind in (ReLU, Flatten, GlobalAveragePool)},
}
_KINDS = {kind.__name__: kind for kind in _ARGUMENTS}


def describe(layer: Layer) -> dict[str, Any]:
    """Its class under "layer", and its arguments. A subclass that only has its own __init__ passes."""
    kind = next((base for base in type(layer).__mro__ if base in _ARGUMENTS), None)
    methods = ("__call__", "forward", "backward")
    if kind is None or any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(kind, name) for name in methods
    ):
        raise OwnLayerError(type(layer).__name__)
    description = {"layer": kind.__name__, **_ARGUMENTS[kind](layer)}
    parts = {"layers", "body", "shortcut", "weight", "bias"}
    unknown = kind is not BatchNorm and {path.partition(".")[0] for path in named_variables(layer)} - parts
    if unknown or description.get("dtype", "float32") not in ("float32", "float64"):
        raise OwnLayerError(type(layer).__name__)
    return description


def build(description: dict[str, Any]) -> Layer:
    """The weights are those of a fixed seed, to be loaded over."""
    arguments = dict(description)
    kind = _KINDS[arguments.pop("layer")]
    if kind is Sequential:
        return Sequential(*map(build, arguments["layers"]))
    if kind is Residual:
        return Residual(build(arguments["body"]), arguments["shortcut"] and build(arguments["shortcut"]))
    return kind(**arguments, **({"seed": 0} if kind in (Dense, Conv1D, Conv2D) else {}))
