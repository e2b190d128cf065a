"""From the arguments of `fit` to a module's learner."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fastdist._backend import backend_named
from fastdist._comm import rank_on_host
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Dataset, Split, dataset_as_given
from fastdist._data.errors import DataError
from fastdist._data.inputs import ArrayInputs
from fastdist._data.lazy import is_lazy
from fastdist._data.records import TensorInputs, parts_of
from fastdist._data.targets import Classes
from fastdist._training.checks import check_outputs
from fastdist._training.errors import SettingError
from fastdist._training.protocols import Call, Facts
from fastdist._wording import setting
from fastdist.torch._fit import trial
from fastdist.torch._fit.items import check_map_style, dataset_of_items, paired
from fastdist.torch._fit.learner import ModuleLearner
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.optimizer import settings_of, trained_by
from fastdist.torch._fit.passes import Recipe
from fastdist.torch._fit.tensors import dtype_of, first_float
from fastdist.torch._groups import sending

_WRAPPERS = "DistributedDataParallel", "DataParallel", "ScriptModule", "OptimizedModule"


class ModuleSetup:
    _recipe: Recipe

    def __init__(self, call: Call) -> None:
        self._call, self._module, self._optimizer = call, call.network, call.optimizer
        self._objective = Objective.of(call.loss)
        _check_module(call.network, call.device)
        _check_optimizer(call.optimizer, call.network)

    def dataset(self, data: Any, validation: Any) -> Dataset:
        group, is_given = self._call.group, not isinstance(data, Dataset)
        if is_given:
            data = self._read(data, validation)
        with failing_together(group, SettingError, DataError):
            self._move()
            self._outputs = trial.first_outputs(self._module, data)
            return self._with_classes(data) if is_given and self._objective.is_cross_entropy else data

    def try_out(self, data: Dataset) -> Facts:
        with failing_together(self._call.group, SettingError, DataError):
            return self._try_out(data)

    def _try_out(self, data: Dataset) -> Facts:
        call, module = self._call, self._module
        check_outputs(self._outputs, data.targets)
        if data.train.weights is not None and not self._objective.takes_weights(data.targets):
            raise SettingError(
                f"{setting('weights')} is for the mean squared error, and for the mean cross entropy of one "
                "label an example with no weight of its own. Another loss can take weights as a part of y."
            )
        if extra := [name for name, value in module.state_dict().items() if not torch.is_tensor(value)]:
            raise SettingError(f"A model file holds only tensors, but the network's state has {extra[0]}.")
        if self._optimizer is None and any(p.requires_grad for p in module.parameters()):
            self._optimizer = torch.optim.Adam(
                [p for p in module.parameters() if p.is_floating_point()], fused=True
            )
        if self._optimizer is None or not (trained := trained_by(self._optimizer, module)):
            raise SettingError("The network has nothing to train: it has no parameters, or all are frozen.")
        recipe = Recipe(data, self._objective, call.transform, call.settings.seed, call.reproducible)
        self._recipe, groups = trial.try_out(module, recipe, trained), settings_of(self._optimizer)
        tensors = [*module.named_parameters(), *module.named_buffers()]
        variables: list[Any] = [
            (name, t.shape, t.stride(), t.dtype, name not in trained) for name, t in tensors
        ]
        decays = [group.get("weight_decay", 0.0) for group in groups]
        return Facts(
            sum(parameter.numel() for parameter in module.parameters()),
            dtype_of(module),
            variables,
            f"torch's {type(self._optimizer).__name__}",
            decays if decays[1:] else decays[0],
            [[name, value] for group in groups for name, value in group.items() if isinstance(value, float)],
        )

    def learner(self, data: Dataset) -> ModuleLearner:
        recipe, call = replace(self._recipe, data=data), self._call
        return ModuleLearner(self._module, self._optimizer, recipe, call.group, call.settings)

    def _read(self, data: Any, validation: Any) -> Dataset:
        group = self._call.group
        with failing_together(group, DataError):
            data, validation = _plainly(data, "data"), _plainly(validation, "validation")
            if validation is not None and is_lazy(data) != is_lazy(validation):
                raise DataError("Only one of data and validation is a Dataset. Give both in the same form.")
        if is_lazy(data):
            return dataset_of_items(data, validation, group)
        is_pair = isinstance(data, tuple | list) and len(data) == 2
        classify = self._objective.is_cross_entropy and is_pair and self._are_labels(data[1])
        found = dataset_as_given(data, validation, classify, group)
        assert isinstance(found.inputs, ArrayInputs)
        return replace(found, inputs=TensorInputs.of(found.train.examples, found.inputs.scaling))

    def _are_labels(self, y: Any) -> bool:
        """Return whether each example has one, which counts."""
        y = np.asarray(y.cpu() if torch.is_tensor(y) else y, object if isinstance(y, list) else None)
        return y.ndim == 1 and not (y.dtype.kind in "iO" and (y == self._objective.ignored_label).any())

    def _with_classes(self, data: Dataset) -> Dataset:
        """Take whole numbers as torch does, for the places of the outputs, of which some may never occur."""
        known, outputs = data.targets if isinstance(data.targets, Classes) else None, self._outputs.shape[1:]
        splits = [data.train] if data.test is None else [data.train, data.test]
        labels = [split.targets if known is None else known.decode(split.targets) for split in splits]
        if len(outputs) != 1 or not all(
            y.ndim == 1 and y.dtype.kind in "iu" and self._are_labels(y) for y in labels
        ):
            return data
        low, high = min(y.min() for y in labels), max(y.max() for y in labels)
        if low < 0 or high >= outputs[0]:
            if known is None:
                raise DataError(
                    f"The labels run from {low} to {high}, but with {outputs[0]} outputs must be from 0 to "
                    f"{outputs[0] - 1}. Change them, or the network's last layer."
                )
            return data
        train, *test = (
            Split(split.examples, y.astype(np.int64)) for split, y in zip(splits, labels, strict=True)
        )
        return replace(data, train=train, test=next(iter(test), None), targets=Classes(np.arange(outputs[0])))

    def _move(self) -> None:
        if (name := backend_named(self._call.device, rank_on_host(self._call.group)).name) == "cpu":
            return
        torch.cuda.set_device(device := name.replace("gpu", "cuda"))
        for module in self._module, self._objective.function:
            if isinstance(module, nn.Module):
                module.to(device)
        sending(self._call.group, first_float(self._module))
        if self._optimizer is not None:  # which takes its slots to the parameters
            self._optimizer.load_state_dict(self._optimizer.state_dict())


def _plainly(data: Any, name: str) -> Any:
    """Return a pair of arrays where there is one, which is quicker to read, and otherwise a Dataset."""
    check_map_style(data, name)
    if type(data) is TensorDataset and len(data.tensors) == 2:
        return data.tensors
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    return paired(data[0], data[1], name) if is_pair and parts_of(data[0]) is not None else data


def _check_module(module: nn.Module, device: str) -> None:
    kinds = {kind.__name__ for part in module.modules() for kind in type(part).__mro__}
    if wrapper := next((name for name in _WRAPPERS if name in kinds), None):
        raise TypeError(f"network has torch's {wrapper}. Pass the plain module that it was made from.")
    if name := next((name for name, p in module.named_parameters() if p.is_complex()), None):
        raise TypeError(
            f"network's {name} is complex. Keep it as pairs of floats, and use torch.view_as_complex."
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
    own = set(module.parameters())
    if strangers := [p for group in optimizer.param_groups for p in group["params"] if p not in own]:
        raise SettingError(
            f"optimizer has {len(strangers)} parameters that are not the network's, such as one of shape "
            f"{tuple(strangers[0].shape)}. Create it from this network's."
        )
