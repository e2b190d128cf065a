"""A PyTorch optimizer under the trainer: its steps, and the settings that `on_epoch` may change."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def trained_by(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters that a step changes, by name."""
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return {name: p for name, p in module.named_parameters() if p.requires_grad and p in held}


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups
    ]


class Controls:
    """An optimizer, with which layers train. A checkpoint holds it.

    A resumed run goes on with the settings that it had reached, but for those that the call now gives
    otherwise than the call before.
    """

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._module, self._optimizer = module, optimizer
        self._asked = copy.deepcopy(self._settings())

    @property
    def learning_rate(self) -> float:
        """That of the first group."""
        return float(self._optimizer.param_groups[0]["lr"])

    def step(self, parameters: list[Tensor], gradients: Sequence[Tensor | None], rate_factor: float) -> None:
        groups = self._optimizer.param_groups
        rates = [group["lr"] for group in groups]
        try:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            for group in groups:
                group["lr"] = group["lr"] * rate_factor
            self._optimizer.step()
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            for parameter in parameters:
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        settings = {"asked": self._asked, "reached": self._settings()}
        return {"learning_rate": self.learning_rate, "torch": self._optimizer.state_dict(), **settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["torch"])
        *groups, modes, wanted = (
            reached | {name: value for name, value in now.items() if before.get(name) != value}
            for now, before, reached in zip(self._asked, state["asked"], state["reached"], strict=True)
        )
        for group, settings in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(settings)
        for path, layer in self._module.named_modules():
            layer.training = modes[path]
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad_(wanted[name])

    def _settings(self) -> list[dict[str, Any]]:
        return [
            *settings_of(self._optimizer),
            {path: layer.training for path, layer in self._module.named_modules()},
            {name: parameter.requires_grad for name, parameter in self._module.named_parameters()},
        ]
