"""Outputs and targets that are tuples, dicts or dataclasses of tensors, such as Transformers' ModelOutput."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from fastdist._model.errors import SettingError


def mapped(function: Callable[[Tensor], Any], structure: Any) -> Any:
    """Return a copy of the structure in which each tensor is replaced by the function's result for it."""
    if isinstance(structure, Tensor):
        return function(structure)
    entries = _entries(structure)
    if not entries:
        return structure
    results = {key: mapped(function, value) for key, value in entries.items()}
    if hasattr(structure, "_fields"):
        return type(structure)(*results.values())
    if isinstance(structure, tuple | list):
        return type(structure)(list(results.values()))
    if isinstance(structure, Mapping) and not isinstance(structure, MutableMapping):
        return results
    changed = copy.copy(structure)
    for key, result in results.items():
        if isinstance(changed, MutableMapping):
            changed[key] = result
        else:
            object.__setattr__(changed, key, result)  # the dataclass may be frozen
    return changed


def tensors_in(structure: Any) -> list[Tensor]:
    """Return the tensors in the order in which `mapped` meets them."""
    if isinstance(structure, Tensor):
        return [structure]
    return [tensor for value in _entries(structure).values() for tensor in tensors_in(value)]


def _entries(structure: Any) -> Mapping[Any, Any]:
    """Return a container's entries by key, position or field name. Anything else has none."""
    if isinstance(structure, Mapping):
        return structure
    if isinstance(structure, tuple | list):
        return dict(enumerate(structure))
    if dataclasses.is_dataclass(structure) and not isinstance(structure, type):
        return {field.name: getattr(structure, field.name) for field in dataclasses.fields(structure)}
    return {}


def logits_in(outputs: Any) -> Tensor | None:
    """Return the entry that is named `logits`, if there is one."""
    found = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
    return found if isinstance(found, Tensor) else None


def main_output(outputs: Any, examples: int | None = None) -> Tensor:
    """Return the outputs' `logits`, or else their first tensor. It must have a row for each example."""
    main = logits_in(outputs)
    if main is None:
        main = next(iter(tensors_in(outputs)), None)
    if main is None or not main.is_floating_point():
        found = (
            f"a {type(outputs).__name__} without a tensor" if main is None else f"a tensor of {main.dtype}"
        )
        raise SettingError(
            f"The network returns {found}, but must return a tensor of floats, or a tuple or a dict that has "
            "one first or as its 'logits'."
        )
    if examples is not None and main.shape[:1] != (examples,):
        raise SettingError(
            f"The network turns {examples} examples into shape {tuple(main.shape)}, but must keep them on "
            "the first axis. A bare squeeze() drops that axis if there is one example."
        )
    return main
