"""A PyTorch optimizer under the trainer: its steps, its scheduler and its stored form."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdist._fit.attributes import is_plain
from fastdist._fit.protocols import RATE
from fastdist._model.errors import SettingError
from fastdist.torch._fit.state import as_tensor
from fastdist.torch._state import layers_of, members_of

# A group's entries that are no settings, or that choose only how a step is computed.
_NOT_COMPARED = {"params", "param_names", "lr", "fused", "foreach", "capturable", "differentiable"}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(optimizer: Optimizer, module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters that a step changes, by name."""
    held = set(parameters_of(optimizer))
    return {name: p for name, p in module.named_parameters() if p.requires_grad and p in held}


def default_optimizer(*owners: Any) -> Optimizer | None:
    """Return Adam over the parameters of those that are modules, or None if there is nothing to train."""
    modules = nn.ModuleList(owner for owner in owners if isinstance(owner, nn.Module))
    parameters = [p for p in modules.parameters() if p.is_floating_point() or p.is_complex()]
    if not any(parameter.requires_grad for parameter in parameters):
        return None
    return torch.optim.Adam(parameters, fused=all(map(_can_be_fused, parameters)))


def _can_be_fused(parameter: Tensor) -> bool:
    """Return whether Adam's fused kernel can update the parameter.

    That kernel takes real numbers, and pairs them with their gradients and slots by address.
    """
    is_channels_last = parameter.ndim == 4 and parameter.is_contiguous(memory_format=torch.channels_last)
    return parameter.is_floating_point() and (parameter.is_contiguous() or is_channels_last)


def settings_of(optimizer: Optimizer, scheduler: Any) -> dict[str, Any]:
    """Return the settings that a resumed run must repeat, and the rates, which it may change."""
    found: dict[str, Any] = {"number of groups": len(optimizer.param_groups)}
    for place, group in enumerate(optimizer.param_groups):
        own = {name: _plain(value) for name, value in group.items() if name not in _NOT_COMPARED}
        own["number of parameters"] = len(group["params"])
        if "initial_lr" not in group:  # otherwise the rate is a scheduler's
            own[RATE] = _plain(group.get("lr"))
        found |= {_in_group(name, place): value for name, value in own.items() if is_plain(value)}
    found["clipping"] = _clipping(optimizer)
    scheduler_state = {} if scheduler is None else scheduler.state_dict()
    for name, value in scheduler_state.items():
        if is_plain(value) and not name.startswith("_") and name != "last_epoch":
            found[f"scheduler's {name}"] = list(value) if isinstance(value, list) else value
    return found


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) and value.numel() == 1 else value


def _in_group(name: str, place: int) -> str:
    return f"{name} of group {place}" if place else name


def _clipping(optimizer: Optimizer) -> str | None:
    """Describe the hooks that clip the gradients, by the numbers that their code refers to."""
    hooks = filter(inspect.isfunction, optimizer._optimizer_step_pre_hooks.values())
    clipping = [hook for hook in hooks if any("clip_grad" in name for name in hook.__code__.co_names)]
    if not clipping:
        return None
    values: list[Any] = []
    for hook in clipping:
        outer = inspect.getclosurevars(hook)
        values += [*hook.__code__.co_consts, *(hook.__defaults__ or ())]
        values += [*outer.nonlocals.values(), *outer.globals.values()]
    return f"a hook with {[float(value) for value in values if type(value) in (int, float)]}"


class ScheduledOptimizer:
    """An optimizer with its scheduler, if it has one, as a run steps and saves them."""

    def __init__(self, module: nn.Module, optimizer: Optimizer, scheduler: Any) -> None:
        self._module = module
        self._optimizer = optimizer
        self._scheduler = scheduler

    @property
    def learning_rate(self) -> float | None:
        """The rate of the first group."""
        rate = self._optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def set_rates(self, settings: Mapping[str, Any]) -> None:
        """Give each group its learning rate from `settings`, which has the form of `settings_of`."""
        for place, group in enumerate(self._optimizer.param_groups):
            name = _in_group(RATE, place)
            if name in settings and isinstance(group["lr"], Tensor):
                group["lr"].fill_(settings[name])
            elif name in settings:
                group["lr"] = settings[name]

    def step(self, rate_factor: float) -> None:
        """Apply the parameters' gradients, and drop them."""
        try:
            if rate_factor == 1:
                self._optimizer.step()
            else:
                self._step_with_factor(rate_factor)
        finally:
            of_module = members_of(layers_of(self._module), "_parameters").values()
            for parameter in (*of_module, *parameters_of(self._optimizer)):
                parameter.grad = None
        if self._scheduler is not None:
            self._scheduler.step()

    def _step_with_factor(self, factor: float) -> None:
        """Take a step with every group's learning rate multiplied by `factor`."""
        groups = list(self._optimizer.param_groups)
        rates = [group["lr"] for group in groups]
        try:
            for group in groups:
                group["lr"] = group["lr"] * factor
            self._optimizer.step()
            if any(group["lr"] != rate * factor for group, rate in zip(groups, rates, strict=True)):
                raise SettingError(
                    "The optimizer's step sets its learning rate, and so does schedule. Leave schedule out."
                )
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._named_parameters().items()}
        groups = [[names[p] for p in group["params"]] for group in self._optimizer.param_groups]
        own = {"learning_rate": self.learning_rate, "torch": self._optimizer.state_dict(), "groups": groups}
        return {
            "optimizer": own,
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
            "loss": {name: parameter.detach() for name, parameter in self._parameters_of_loss().items()},
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parameters = self._named_parameters()
        saved = state["optimizer"]
        for name, value in state["loss"].items():
            parameters[name].copy_(value)
        if saved["groups"] is not None:  # a callback may have added some
            groups = [{"params": [parameters[name] for name in names]} for names in saved["groups"]]
            self._optimizer.param_groups[:] = groups
        slots = {
            index: {name: as_tensor(slot) for name, slot in own.items()}
            for index, own in saved["torch"]["state"].items()
        }
        self._optimizer.load_state_dict(saved["torch"] | {"state": slots})
        indices = [index for group in saved["torch"]["param_groups"] for index in group["params"]]
        for index, parameter in zip(indices, parameters_of(self._optimizer), strict=True):
            self._mend_slots(parameter, slots.get(index, {}))
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])

    def _mend_slots(self, parameter: Tensor, saved: Mapping[str, Any]) -> None:
        """Undo torch's cast to the parameter's dtype, and lay slots out as a fused step expects them."""
        for name, slot in saved.items():
            own = self._optimizer.state[parameter]
            if name == "step" or not isinstance(slot, Tensor) or not isinstance(own.get(name), Tensor):
                continue
            like = parameter if slot.shape == parameter.shape else own[name]
            own[name] = torch.empty_like(like, dtype=slot.dtype, device=own[name].device).copy_(slot)

    def _named_parameters(self) -> dict[str, Tensor]:
        return dict(self._module.named_parameters()) | self._parameters_of_loss()

    def _parameters_of_loss(self) -> dict[str, Tensor]:
        """Return the optimizer's parameters that are not the module's."""
        own = set(self._module.parameters())
        others = [parameter for parameter in parameters_of(self._optimizer) if parameter not in own]
        return {f"loss:{place}": parameter for place, parameter in enumerate(others)}
