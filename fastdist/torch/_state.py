"""The tensors of a model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's layers by their paths, each of which ends in a dot unless it is empty.

    This takes a third of the time of `named_modules`, which a small step notices.
    """
    layers: dict[str, nn.Module] = {}
    seen: set[int] = set()

    stack = [("", model)]
    while stack:
        prefix, layer = stack.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            layers[prefix] = layer
            for name, child in reversed(list(layer._modules.items())):
                if child is not None:
                    stack.append((f"{prefix}{name}.", child))
    return layers


def members_of(layers: Mapping[str, nn.Module], kind: str) -> dict[str, Tensor]:
    """Return the layers' "_parameters" or "_buffers" by name. A shared one appears once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, layer in layers.items():
        for name, tensor in getattr(layer, kind).items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = prefix + name, tensor
    return dict(found.values())


def tensors_of(model: nn.Module, *, only_persistent: bool = False) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A shared one appears once."""
    check_model(model)
    layers = layers_of(model)
    tensors = members_of(layers, "_parameters") | members_of(layers, "_buffers")
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"model's {name} is lazy and has no shape yet. Run one forward pass first.")
    if only_persistent:
        for prefix, layer in layers.items():
            for name in layer._non_persistent_buffers_set:
                tensors.pop(prefix + name, None)
    return tensors
