"""A trained module: its copy for a `Model`, its weights from a file, its predictions and its scores."""

import copy
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from fastdist._comm import Group
from fastdist._data.dataset import Inputs, Split
from fastdist._data.examples import Examples
from fastdist._data.records import TensorInputs
from fastdist._data.targets import Classes, Targets
from fastdist._data.using import encode_given
from fastdist._model.errors import explained
from fastdist._model.losses import Loss
from fastdist._model.protocols import Weights
from fastdist._model.scores import Evaluation, Infer
from fastdist.torch._fit import hidden_state, state
from fastdist.torch._fit.batches import Loader
from fastdist.torch._fit.copies import copy_of
from fastdist.torch._fit.datasets import targets_as_given
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.scoring import Scorer
from fastdist.torch._fit.state import weights_of
from fastdist.torch._fit.tensors import InputFormat
from fastdist.torch._passes.kernels import OnKernels

_PREDICTED_ROWS = 64  # at a time: a few tokens may have large activations


def copy_for_model(network: nn.Module, weights: Weights) -> tuple[nn.Module, Weights | None]:
    """Return a copy on the CPU, in eval() and with these weights, and the result of `_put_in_eval`."""
    weights, hidden = hidden_state.separated(weights)
    copied = copy_of(network).cpu()
    if state.is_wholly_in_eval(copied):  # the weights are from when it was in train()
        copied.train()
    state.load_weights(copied, weights)
    return copied, _put_in_eval(copied, hidden)


def load_for_model(network: nn.Module, weights: Weights) -> Weights | None:
    """Load a model file's weights into the network, put it in eval(), and return what that gives."""
    weights, hidden = hidden_state.separated(weights)
    own: Any = network.state_dict()
    try:
        saved = state.from_dense(weights, own)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"its sparse tensors are not valid: {error}") from error
    _check_fit(network, own, saved)
    hidden_state.check_fit(network, hidden)
    own.clear()
    own.update(weights)  # which now have the layers' versions
    _put_in_train(network)
    state.load_weights(network, own)
    hidden_state.restore(network, hidden)
    return _put_in_eval(network, hidden)


def _check_fit(module: nn.Module, own: Weights, saved: Weights) -> None:
    """Raise unless the saved tensors fit the module. torch would load those that fit before it complained."""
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
def _put_in_eval(module: nn.Module, hidden: Weights) -> Weights | None:
    """Call eval() once. Return what the model's file must hold, unless that is just the state dict.

    eval() may change the weights, as by folding a gain into them, and will do so again when they are loaded.
    """
    _put_in_train(module)  # a fresh module, which will load that state, has no layer in eval()
    before = copy.deepcopy(weights_of(module))
    module.eval()
    after = weights_of(module)
    is_same = before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in after)
    return None if is_same and not hidden else {**before, **hidden}


def inference(network: nn.Module, inputs: Inputs) -> Infer:
    """Return the function that gives the network's main output for an array of examples."""

    def infer(x: NDArray[Any]) -> NDArray[Any]:
        with state.in_eval(network), explained(_cannot_take(inputs)), OnKernels():
            return InputFormat.of(network, inputs).infer(network, x, _PREDICTED_ROWS)

    return infer


def encode_targets(y: Any, examples: Examples, inputs: Inputs, targets: Targets) -> NDArray[Any]:
    if isinstance(inputs, TensorInputs) and not isinstance(targets, Classes):
        return targets_as_given(y, "y", examples)
    return encode_given(y, examples, inputs, targets)


def evaluate(
    network: nn.Module, inputs: Inputs, targets: Targets, loss: Loss, split: Split, group: Group
) -> Evaluation:
    def forward(*args: Any, **kwargs: Any) -> Any:
        with explained(_cannot_take(inputs)), OnKernels():
            return network(*args, **kwargs)

    loader = Loader(inputs, InputFormat.of(network, inputs), Objective.of(loss).on_cpu())
    with state.in_eval(network), explained("The model's loss cannot compare its outputs with y"):
        return Scorer(forward, loader, targets, _PREDICTED_ROWS).evaluate(split, group)


def _cannot_take(inputs: Inputs) -> str:
    if isinstance(inputs, TensorInputs) and inputs.are_records:
        return "The network cannot take x's examples"
    return f"The network cannot take x's examples, which in training had the shape {inputs.shape}"
