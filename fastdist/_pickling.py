"""The names that pickles record. They are the public ones, so that the inside can move."""

import sys
import types
from typing import Any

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


def publish(namespace: dict[str, Any], *parts: Any) -> None:
    """Make a public module the home of its `__all__`, and of the private `parts` that pickles mention."""
    for part in parts:
        part.__qualname__ = f"_{part.__name__.lstrip('_')}"
        namespace[part.__qualname__] = part
    for item in (*map(namespace.get, namespace["__all__"]), *parts):
        if not isinstance(item, types.ModuleType):
            item.__module__ = namespace["__name__"]


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[old] = sys.modules[new]
