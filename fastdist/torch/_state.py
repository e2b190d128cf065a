"""The tensors of a model."""

from typing import Any

from torch import Tensor, nn


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers by name. A shared one appears once."""
    check_model(model)
    tensors: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"model's {name} is lazy and has no shape yet. Run one forward pass first.")
    return tensors
