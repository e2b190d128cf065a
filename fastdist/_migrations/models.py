"""Model files and pickled models of earlier releases."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]


def input_fields(fields: Fields) -> Fields:
    """Upgrade an encoding. Before format 3, every picture was cut to 8 bits."""
    return {"missing": [], **fields} if fields["kind"] == "table" else {"depth": 8, **fields}


def model_fields(fields: Fields, weights: Mapping[str, Any]) -> Fields:
    """Upgrade the fields of a model's file or pickle."""
    fields = _from_format_1(fields, weights) if "architecture" in fields else fields
    return {"trained_on": None} | fields | {"inputs": input_fields(fields["inputs"])}


def _from_format_1(fields: Fields, weights: Mapping[str, Any]) -> Fields:
    """Format 1 named one of two networks, whose sizes the weights give."""
    dtype, shape = fields["architecture"]["dtype"], fields["architecture"]["example_shape"]
    hidden = ["Conv2D", "BatchNorm", "MaxPool2D"] * 2 + ["Flatten", "Dense", "BatchNorm"]
    if fields["architecture"]["name"] == "mlp":
        hidden = ["Flatten", *["Dense", "BatchNorm"] * 2]
    shapes = {name: array.shape for name, array in weights.items()}
    layers: list[dict[str, Any]] = []
    for place, kind in enumerate([*hidden, "Dense"]):
        sizes = shapes.get(f"layers.{place}.{'gamma' if kind == 'BatchNorm' else 'weight'}", ())
        arguments: dict[str, Any] = {"size": 2} if kind == "MaxPool2D" else {}
        if kind == "BatchNorm":
            arguments = {"channels": sizes[0], "activation": "relu"}
        elif kind == "Dense":
            arguments = {"in_features": sizes[0], "out_features": sizes[1], "bias": place == len(hidden)}
        elif kind == "Conv2D":
            arguments = {"in_channels": sizes[2], "out_channels": sizes[3], "kernel_size": 3, "bias": False}
        arguments |= {"dtype": dtype} if sizes else {}
        layers.append({"layer": kind, **arguments})
    return {
        "network": {"layer": "Sequential", "layers": layers},
        "inputs": {
            "kind": "array",
            "shape": shape,
            "stored_shape": shape,
            "scaling": fields["scaling"],
            "dtype": dtype,
        },
        "targets": {"kind": "classes", "name": "label", **fields["classes"]},
        "loss": "softmax_cross_entropy",
        "history": [],
    }
