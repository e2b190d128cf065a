"""Model files and pickled models of earlier releases."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]


_SCALE = ("mean", "deviation", "edges", "centres", "flags_missing")
_USUAL_RARE_SHARE = 0.1  # format 3 listed the rare categories, but did not count their rows


def input_fields(fields: Fields) -> Fields:
    """Upgrade an encoding. Before format 3, every picture was cut to 8 bits."""
    if fields["kind"] != "table":
        return {"depth": 8, **fields}
    if "features" not in fields:
        return fields
    others = {name: value for name, value in fields.items() if name != "features"}
    return {"missing": [], **others, "columns": _columns(fields["features"]), "target_notations": []}


def _columns(features: list[Fields]) -> list[Fields]:
    """Upgrade a table's features to columns.

    Before format 4, all kinds of column had the same fields, and each part of a date stood alone.
    """
    columns: list[Fields] = []
    for feature in map(dict, features):
        name = feature["name"]
        scale = {key: feature[key] for key in _SCALE if key in feature}
        if feature.get("categories") is not None:
            share = _USUAL_RARE_SHARE if feature.get("rare") else 0.0
            columns.append(
                {"kind": "category", "name": name, "categories": feature["categories"], "rare_share": share}
            )
        elif feature.get("part") is None:
            columns.append({"kind": "number", "name": name, "scale": scale, "notation": {}})
        else:
            if not columns or (columns[-1]["kind"], columns[-1]["name"]) != ("date", name):
                columns.append(
                    {"kind": "date", "name": name, "parts": [], "format": feature.get("date_format")}
                )
            columns[-1]["parts"].append({"name": feature["part"], "scale": scale})
    return columns


def model_fields(fields: Fields, weights: Mapping[str, Any]) -> Fields:
    """Upgrade the fields of a model's file or pickle."""
    if "architecture" in fields:
        fields = _from_format_1(fields, weights)
    return {"trained_on": None} | fields | {"inputs": input_fields(fields["inputs"])}


def _from_format_1(fields: Fields, weights: Mapping[str, Any]) -> Fields:
    """Upgrade format 1, which named one of two networks. The weights give the layers' sizes."""
    dtype, shape = fields["architecture"]["dtype"], fields["architecture"]["example_shape"]
    hidden = ["Conv2D", "BatchNorm", "MaxPool2D"] * 2 + ["Flatten", "Dense", "BatchNorm"]
    if fields["architecture"]["name"] == "mlp":
        hidden = ["Flatten", *["Dense", "BatchNorm"] * 2]
    shapes = {name: array.shape for name, array in weights.items()}
    layers: list[dict[str, Any]] = []
    for place, kind in enumerate([*hidden, "Dense"]):
        variable = "gamma" if kind == "BatchNorm" else "weight"
        sizes = shapes.get(f"layers.{place}.{variable}", ())
        arguments: dict[str, Any] = {"size": 2} if kind == "MaxPool2D" else {}
        if kind == "BatchNorm":
            arguments = {"channels": sizes[0], "activation": "relu"}
        elif kind == "Dense":
            arguments = {"in_features": sizes[0], "out_features": sizes[1], "bias": place == len(hidden)}
        elif kind == "Conv2D":
            arguments = {"in_channels": sizes[2], "out_channels": sizes[3], "kernel_size": 3, "bias": False}
        if sizes:
            arguments["dtype"] = dtype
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
