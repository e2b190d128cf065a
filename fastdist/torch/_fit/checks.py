"""What `fit` refuses in a call for a PyTorch module, before the first step."""

import inspect
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from fastdist._data.dataset import Dataset
from fastdist._fit.callbacks import check_stateful
from fastdist._fit.protocols import FitArguments
from fastdist._model.errors import SettingError, explained
from fastdist._model.losses import is_cross_entropy
from fastdist._util.wording import listed, setting
from fastdist.torch._fit.batches import LoadedBatch, Loader
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.optimizer import parameters_of, trained_by
from fastdist.torch._passes.runner import ModuleRunner
from fastdist.torch._structures import main_output, tensors_in

_WRAPPERS = "DistributedDataParallel", "DataParallel", "ScriptModule", "OptimizedModule"


def check_call(call: FitArguments) -> None:
    """Check the module, the optimizer and the schedule, without running any of them."""
    _check_module(call.network, call.device)
    _check_optimizer(call.optimizer, call.network)
    _check_schedule(call)


def check_weights(data: Dataset, objective: Objective) -> None:
    if data.train.weights is not None and not objective.takes_weights(data.targets):
        raise SettingError(
            f"{setting('weights')} is for the mean squared error, and for the mean cross entropy of one "
            "label an example with no weight of its own. Another loss can take weights as a part of y."
        )


def first_outputs(runner: ModuleRunner, batch: LoadedBatch) -> Any:
    """Run the module in eval() on a few examples."""
    args, kwargs = batch.inputs()
    with runner.evaluating() as forward:
        with explained(f"The network cannot take the examples, of {_shapes(kwargs or args)}"):
            outputs = forward(*args, **kwargs)
        main_output(outputs, len(batch))
    return outputs


def check_validation(runner: ModuleRunner, loader: Loader, data: Dataset) -> None:
    """Run the module and the loss on two of the examples to be scored, whose shapes may be new."""
    if data.test is None:
        return
    batch = loader.batch(data.test, np.arange(min(2, len(data.test))))
    args, kwargs = batch.inputs()
    y = batch.targets()
    with runner.evaluating() as forward:
        with explained(f"The network cannot take the examples, of {_shapes(kwargs or args)}"):
            outputs = forward(*args, **kwargs)
        with explained(f"loss cannot compare outputs of {_shapes(outputs)} with y of {_shapes(y)}"):
            batch.loss(outputs, y)


def check_default_loss(call: FitArguments, batch: LoadedBatch, outputs: Any, objective: Objective) -> None:
    """Refuse targets on which the cross entropy would run without a complaint, and learn nothing of use."""
    y, logits = batch.targets(), main_output(outputs)
    if not objective.is_cross_entropy or not isinstance(y, Tensor):
        return
    if y.is_floating_point() and is_cross_entropy(call.loss):
        are_probabilities = y.ndim == logits.ndim > 1 and y.shape[1] > 1 and bool((y >= 0).all())
        if not are_probabilities or not ((y.sum(1) - 1).abs() < 1e-2).all():
            raise SettingError(
                f"y holds fractions of shape {tuple(y.shape[1:])} that are no probabilities of classes, but "
                "the default loss is the cross entropy. Pass a loss, such as loss=torch.nn.MSELoss(), or "
                "give the labels as integers."
            )
    if y.ndim == 2 and objective.class_axis == -1 and _predicts_next_token(call.network):
        counted = y != objective.ignored_label
        tokens = [tensor for tensor in tensors_in(batch.inputs()) if tensor.shape == y.shape]
        if counted.any() and any(torch.equal(tensor[counted].long(), y[counted].long()) for tensor in tokens):
            raise SettingError(
                "The labels are the network's own input tokens, which Transformers would shift by one, but "
                "the loss compares each position as it is. Shift them in collate, or in a loss of your own."
            )


def _predicts_next_token(module: nn.Module) -> bool:
    can_generate = getattr(module, "can_generate", None)
    is_encoder_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    return callable(can_generate) and can_generate() and not is_encoder_decoder


def extra_parameters(call: FitArguments) -> list[Tensor]:
    """Return the optimizer's parameters that are not the module's, and so should be the loss's."""
    own = set(call.network.parameters())
    return [parameter for parameter in parameters_of(call.optimizer) if parameter not in own]


def check_extra_parameters(call: FitArguments, reached: Collection[Tensor]) -> None:
    """Refuse an optimizer that trains a parameter which neither the module nor the loss uses."""
    of_loss = set(call.loss.parameters()) if isinstance(call.loss, nn.Module) else set()
    unused = [p for p in extra_parameters(call) if p.requires_grad and p not in reached and p not in of_loss]
    if unused:
        raise SettingError(
            f"optimizer has {len(unused)} parameters that are not the network's, and that the loss does not "
            f"use, such as one of shape {tuple(unused[0].shape)}. Create it from this network's."
        )


def _shapes(structure: Any) -> str:
    tensors = tensors_in(structure)
    return listed((f"{str(t.dtype).removeprefix('torch.')} {tuple(t.shape)}" for t in tensors), 5)


def check_state(call: FitArguments) -> None:
    """Check the module once its lazy layers have their tensors."""
    for name, value in call.network.state_dict().items():
        if not torch.is_tensor(value):
            raise SettingError(f"A model file holds only tensors, but the network's state has {name}.")
    if call.optimizer is not None and not trained_by(call.optimizer, call.network):
        check_extra_parameters(call, reached=set())
    if call.optimizer is None or not trained_by(call.optimizer, call.network):
        raise SettingError("The network has nothing to train: it has no parameters, or all are frozen.")


def _check_schedule(call: FitArguments) -> None:
    settings, optimizer = call.settings, call.optimizer
    groups = [] if optimizer is None else optimizer.param_groups
    if settings.scheduler is not None:
        _check_scheduler(settings.scheduler, optimizer)
    elif settings.schedule != "constant" and any(group.get("lr") is None for group in groups):
        raise SettingError("schedule scales the learning rate, but the optimizer has none. Leave it out.")
    elif call.resume and any("initial_lr" in group for group in groups):
        is_saved = any(_schedules(item, optimizer) for item in settings.state.values())
        if not is_saved:
            raise SettingError(
                "optimizer has a scheduler (its groups have initial_lr), which a resumed run would start "
                "again. Pass it as schedule, to be stepped after each step; or if you step it yourself, as "
                "state={'scheduler': scheduler}."
            )


def _check_scheduler(scheduler: Any, optimizer: Any) -> None:
    name = type(scheduler).__name__
    needs_metric = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    if needs_metric or not isinstance(scheduler, lr_scheduler.LRScheduler):
        kind = f"the class {scheduler.__name__}" if isinstance(scheduler, type) else f"a {name}"
        raise TypeError(
            f"schedule is {kind}, but must be an LRScheduler whose step() takes nothing. Step any other in "
            "on_step or on_epoch, and pass it in state."
        )
    if scheduler.optimizer is not optimizer:
        raise SettingError(
            f"schedule is a {name} of another optimizer than the run's. Pass optimizer=schedule.optimizer."
        )
    check_stateful("schedule", scheduler)


def _schedules(item: Any, optimizer: Any, depth: int = 2) -> bool:
    """Return whether an object is a scheduler of the optimizer, or holds one."""
    if getattr(item, "optimizer", None) is optimizer:
        return True
    parts = item if isinstance(item, list | tuple) else getattr(item, "__dict__", {}).values()
    return depth > 0 and any(_schedules(part, optimizer, depth - 1) for part in parts)


def _check_module(module: nn.Module, device: str) -> None:
    kinds = {kind.__name__ for part in module.modules() for kind in type(part).__mro__}
    for wrapper in _WRAPPERS:
        if wrapper in kinds:
            raise TypeError(f"network has torch's {wrapper}. Pass the plain module that it was made from.")
    for path, layer in module.named_modules():
        if layer._compiled_call_impl is not None:
            name = f"network.{path}" if path else "network"
            raise TypeError(
                f"{name} has been given compile(), but fit runs a module as it is "
                "written, on its own kernels. Leave that call out."
            )
    if device == "cpu" and not all(parameter.is_cpu for parameter in module.parameters()):
        raise SettingError(f"network is not on the CPU. Move it there, or pass {setting('device', 'gpu')}.")
    if (
        torch.is_autocast_enabled("cpu")
        or torch.is_autocast_enabled("cuda")
        or torch.is_inference_mode_enabled()
    ):
        raise SettingError(
            "fit was called under autocast or inference_mode. Enter autocast in the network's forward."
        )


def _check_optimizer(optimizer: Any, module: nn.Module) -> None:
    if optimizer is None:
        return
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}, but for a PyTorch module must be one such as "
            "torch.optim.Adam(network.parameters())."
        )
    needed = [p for p in inspect.signature(type(optimizer).step).parameters.values() if p.default is p.empty]
    if "closure" in (parameter.name for parameter in needed) or isinstance(optimizer, torch.optim.SparseAdam):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}, which needs a closure or sparse gradients. Use one "
            "such as torch.optim.Adam."
        )
