"""The checkpoints of runs that earlier releases began."""

from typing import Any

from fastdist._migrations.models import input_fields


def run_state(state: dict[str, Any]) -> dict[str, Any]:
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
    return state | {"settings": settings, "inputs": state["inputs"] and input_fields(state["inputs"])}


def data_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what a checkpoint without a `data` entry says of its data."""
    return {
        "fingerprint": checkpoint["settings"]["data"],
        "features": checkpoint.get("features", "plain"),
        "inputs": checkpoint.get("inputs"),
        "former_rules": checkpoint.get("former_rules", True),
    }
