"""The trainer's `Adapter` for PyTorch's modules."""

import atexit
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn

from fastdist._comm import Group, launcher
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Dataset, Inputs
from fastdist._data.errors import DataError
from fastdist._training import attributes
from fastdist._training.checks import check_outputs, require_agreement
from fastdist._training.errors import SettingError
from fastdist._training.protocols import Call, Weights
from fastdist._training.scores import Infer
from fastdist.torch._fit import checks, reading, state, trial
from fastdist.torch._fit.export import onnx_model as onnx_model
from fastdist.torch._fit.learner import ModuleLearner, describe
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.optimizer import default_optimizer, trained_by
from fastdist.torch._fit.passes import Recipe
from fastdist.torch._fit.replicas import copy_of, in_eval
from fastdist.torch._fit.state import attributes_of as attributes_of
from fastdist.torch._fit.state import set_attributes as set_attributes
from fastdist.torch._fit.state import weights_of as weights_of
from fastdist.torch._fit.tensors import Feed, move_to_device
from fastdist.torch._fit.tensors import dtype_of as dtype_of
from fastdist.torch._groups import group_of

_PREDICTED_ROWS = 64  # at a time: a few tokens may have large activations


def group_for(comm: Any) -> Group:
    """Under torchrun, start the default process group if the script has not."""
    if isinstance(comm, str) and comm == "auto" and launcher.under_torchrun() and not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return group_of(comm)


@contextlib.contextmanager
def learning(
    call: Call, data: Any, validation: Any, prepare: Callable[[Dataset], Dataset]
) -> Iterator[ModuleLearner]:
    module, group = call.network, call.group
    with failing_together(group, SettingError, TypeError):
        objective = Objective.of(call.loss)
        checks.check_call(call)
    is_given = not isinstance(data, Dataset)
    if is_given:
        data = reading.read(data, validation, objective, group)
    with state.in_training(module):
        with failing_together(group, SettingError, DataError):
            move_to_device(call)
            outputs = trial.first_outputs(module, data)
            if is_given and objective.is_cross_entropy:
                data = reading.with_classes(data, outputs.shape[1:], objective)
        data = prepare(data)
        with failing_together(group, SettingError, DataError):
            check_outputs(outputs, data.targets)
            checks.check_weights(data, objective)
            call = call._replace(optimizer=call.optimizer or default_optimizer(module))
            checks.check_state(call)
            recipe = Recipe(data, objective, call.transform, call.settings.seed, call.reproducible)
            recipe = trial.try_out(module, recipe, trained_by(call.optimizer, module))
        require_agreement(call, data, describe(call))
        with contextlib.closing(ModuleLearner(call, recipe)) as learner:
            yield learner


def structure_of(network: nn.Module) -> dict[str, str]:
    return attributes.structure(dict(network.named_modules()))


def copy_for_model(network: nn.Module, weights: Weights) -> tuple[nn.Module, Weights | None]:
    copied = copy_of(network).cpu()
    if state.is_wholly_in_eval(copied):  # the weights are from when it was in train()
        copied.train()
    state.load_weights(copied, weights)
    return copied, _put_in_eval(copied)


def load_for_model(network: nn.Module, weights: Weights) -> Weights | None:
    own: Any = network.state_dict()
    try:
        saved = state.from_dense(weights, own)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"its sparse tensors are not valid: {error}") from error
    _check_fit(network, own, saved)
    own.clear()
    own.update(weights)  # which now have the layers' versions
    _put_in_train(network)
    state.load_weights(network, own)
    return _put_in_eval(network)


def _check_fit(module: nn.Module, own: Weights, saved: Weights) -> None:
    """torch would load the tensors that fit, and only then complain."""
    buffers = state.persistent_buffers(module)
    for name in {**own, **saved}:
        is_lazy = name in own and nn.parameter.is_lazy(own[name])
        if name in buffers and not is_lazy and (name not in own or own[name].numel() == 0):
            continue  # training fills it
        if name not in own or name not in saved:
            raise ValueError(f"only the {'network' if name in own else 'file'} has {name}.")
        if not is_lazy and own[name].shape != saved[name].shape:
            raise ValueError(
                f"{name} has shape {tuple(saved[name].shape)} there, and {tuple(own[name].shape)} here."
            )


def _put_in_train(module: nn.Module) -> None:
    if not all(state.modes_of(module).values()):
        module.train()


@torch.no_grad()
def _put_in_eval(module: nn.Module) -> Weights | None:
    """Call eval() once, and return the state from before if that has changed it, as by folding a gain."""
    _put_in_train(module)  # a fresh module, which will load that state, has no layer in eval()
    before = copy.deepcopy(weights_of(module))
    module.eval()
    after = weights_of(module)
    is_same = before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in after)
    return None if is_same else before


def inference(network: nn.Module, inputs: Inputs) -> Infer:
    def infer(x: NDArray[Any]) -> NDArray[Any]:
        with in_eval(network):
            return Feed.of(network, inputs).infer(network, x, _PREDICTED_ROWS)

    return infer
