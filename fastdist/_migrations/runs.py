"""The checkpoints of runs that earlier releases began."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

VERSION = 2  # of a run's entries. Checkpoints that have none are of version 1


def run_state(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a run's checkpoint. What its release did not store is left out, and so is never compared."""
    return state if "version" in state else _from_version_1(state)


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    # The first release had no schedule, weight decay, weights or augmentation.
    decay = 0.01 if state["settings"].get("optimizer") == "adamw" else 0.0
    defaults = {"schedule": "constant", "weight-decay": decay, "epochs": "a number", "weights": None}
    settings = defaults | state["settings"]
    model = settings.pop("model")
    augment = settings.pop("augment", None)
    decay = settings.pop("weight-decay")
    del settings["data"]
    is_module = "torch" in state["optimizer"]
    if is_module:
        attributes = _module_attributes(state["optimizer"])
    else:
        asked = {"weight_decay": decay}
        if "rate" in state:
            asked["learning_rate"] = state["rate"]
        optimizer = {"asked": asked, "changed": {"learning_rate": state["optimizer"]["learning_rate"]}}
        attributes = {"network": {"asked": {}, "changed": {}}, "optimizer": optimizer}
    return {
        **{name: state[name] for name in ("model", "average", "step", "tally", "history")},
        "optimizer": state["optimizer"] | ({"groups": None} if is_module else {}),
        "command": None if model is None else {"model": model, "augment": augment},
        "settings": settings,
        "data": data_state(state),
        "knew_only_labels": is_module,
        "structure": None,
        "attributes": attributes,
        "probe": {"outputs": None},
        "state": {},
        "plan": None,
        "scheduler": None,
        "loss": {},
        "tensors": {},
        "earlier_history": None,
        "best": state.get("best"),
        "in_on_epoch": state.get("in_on_epoch", False),
        "patient_steps": 20,
        "stopped": None,
    }


def _module_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a module's attributes.

    Version 1 listed each group's settings, the modes and what was trained, both as asked and as reached.
    """

    def named(settings: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
        *groups, modes, trained = settings
        network = {f"{path}.training".removeprefix("."): mode for path, mode in modes.items()}
        network |= {f"{name}.requires_grad": wanted for name, wanted in trained.items()}
        optimizer = {}
        for place, group in enumerate(groups):
            suffix = f" of group {place}" if place else ""
            optimizer["learning_rate" + suffix] = float(group["lr"])
            optimizer |= {name + suffix: value for name, value in group.items() if name != "lr"}
        return {"network": network, "optimizer": optimizer}

    asked, reached = named(stored["asked"]), named(stored["reached"])
    attributes = {}
    for part, first in asked.items():
        changed = {name: value for name, value in reached[part].items() if first.get(name) != value}
        attributes[part] = {"asked": first, "changed": changed}
    return attributes


def has_same_labels(checkpoint: Mapping[str, Any], splits: list[Any]) -> bool:
    """Return whether version 1 would have known a module's Dataset, or its tuple of arrays, by these splits.

    It had only their shapes and all their labels to go by, so those are read this once.
    """
    if not checkpoint.get("knew_only_labels"):
        return False
    facts = []
    for split in splits:
        x, y = split.examples.stored, split.targets
        kind = str(x.dtype) if x.dtype.names else f"{x.dtype} {x.shape[1:]}"
        labels = np.asarray(y) if len(y.shape) == 1 else np.empty(0)
        outline = len(y), f"x of {kind} and y of shape {y.shape[1:]}"
        facts.append((outline, [] if labels.dtype.kind == "f" else labels.tolist()))
    return checkpoint["data"]["fingerprint"][8:] == f"{zlib.crc32(repr(facts).encode()):08x}"


def data_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what a checkpoint without a `data` entry says of its data."""
    return {
        "fingerprint": checkpoint["settings"]["data"],
        "features": checkpoint.get("features", "plain"),
        "inputs": checkpoint.get("inputs"),
        "is_auto": checkpoint["settings"].get("epochs") == "auto",
        "former_rules": checkpoint.get("former_rules", True),
    }
