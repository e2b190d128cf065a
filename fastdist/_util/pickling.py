"""The names that pickles record. They are the public ones, so that the inside can move."""

import types
from typing import Any


def publish(namespace: dict[str, Any], *parts: Any) -> None:
    """Make a public module the home of its `__all__`, and of the private `parts` that pickles mention."""
    for part in parts:
        part.__qualname__ = f"_{part.__name__.lstrip('_')}"
        namespace[part.__qualname__] = part
    for item in (*map(namespace.get, namespace["__all__"]), *parts):
        if not isinstance(item, types.ModuleType):
            item.__module__ = namespace["__name__"]
