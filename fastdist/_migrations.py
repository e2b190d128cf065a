"""From what earlier releases stored to what the code reads today. Nothing else knows an old format."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

Fields: TypeAlias = dict[str, Any]

# Pickles from format 1's release name the modules in which things were then defined.
_MOVED = {
    "fastdist._comm.launch": "fastdist._comm.resolve",
    "fastdist._distribute.ema": "fastdist._averages.ema",
    "fastdist._distribute.moving_average": "fastdist._averages.moving_average",
    "fastdist._distribute.normalization": "fastdist._averages.normalization",
    "fastdist._distribute.shadows": "fastdist._averages.shadows",
    "fastdist._distribute.strategies": "fastdist._distribute.presets",
    "fastdist._io": "fastdist._checkpoint",
    "fastdist._io.checkpoint": "fastdist._checkpoint",
    "fastdist.nn._optimizers": "fastdist.nn._update_rules",
}


def keep_old_names() -> None:
    """Let old pickles find the modules that have moved."""
    for old, new in _MOVED.items():
        sys.modules[old] = sys.modules[new]


def variable_state(state: Fields) -> Fields:
    """Upgrade a pickled Variable."""
    return {"_frozen": False} | {k: v for k, v in state.items() if k not in ("_others", "_gradients")}


def averages_state(state: Fields) -> tuple[Fields, dict[Any, float]]:
    """Upgrade pickled averages. Format 1 kept their debiasing weights, the second result, beside them."""
    state = {"_remainders": {}} | state
    return state, state.pop("_weights", {})


def model_ema_state(state: Fields) -> Fields:
    """Upgrade a pickled ModelEma."""
    options = {"_average_buffers": False, "_warmup": False, "_updates": None}
    return options | {"_infinite": set(), "_remainders": {}} | state


def run_state(state: Fields) -> Fields:
    """Upgrade a run's checkpoint. Format 1 had no schedule, weight decay or record of the encoding."""
    settings = state["settings"]
    if "weight-decay" not in settings:
        decay = 0.01 if settings.get("optimizer") == "adamw" else 0.0
        settings = settings | {"schedule": "constant", "weight-decay": decay}
    settings = {"epochs": "a number", "weights": None, "augment": None} | settings
    state = {
        "rate": None,
        "best": None,
        "features": "plain",
        "inputs": None,
        "in_on_epoch": False,
        "former_rules": True,
    } | state
    return state | {"settings": settings, "inputs": state["inputs"] and _inputs(state["inputs"])}


# A run that was begun before format 3 has `former_rules`, for good. Its checkpoint gives the encoding of the
# examples. Their choice, and the targets, must follow these rules to give its fingerprint again. Besides, its
# held-out fifth may take all of a class, it follows no link in an HDF5 file, its pictures have 8 bits, and
# the folders of its splits have exactly the usual names.
FORMER_MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "?", "<NA>")  # even in quotes
FORMERLY_SKIPPED_PICTURES = (".avif",)


def former_label(text: str) -> str:
    """Return a label of text as the former rules spelled it. Labels that are all numbers were numbers."""
    return text.lower() if text.lower() in ("true", "false") else text


def former_moments(columns: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the targets' means and deviations, with the rounding of NumPy's own order of sums."""
    return columns.mean(axis=0), columns.std(axis=0)


def former_column_names(names: list[str]) -> list[str]:
    """Return the names by which a model of format 2 knows these columns: `T` and `t` were `T` and `t_1`."""
    seen: Counter[str] = Counter()
    former = []
    for name in names:
        former.append(f"{name}_{seen[name.lower()]}" if seen[name.lower()] else name)
        seen[name.lower()] += 1
    return former


def _inputs(fields: Fields) -> Fields:
    """Upgrade an encoding. Before format 3, every picture was cut to 8 bits."""
    return {"missing": [], **fields} if fields["kind"] == "table" else {"depth": 8, **fields}


def model_fields(fields: Fields, weights: Mapping[str, Any]) -> Fields:
    """Upgrade the fields of a model's file or pickle."""
    fields = _from_format_1(fields, weights) if "architecture" in fields else fields
    return {"trained_on": None} | fields | {"inputs": _inputs(fields["inputs"])}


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
