"""The trainer's `Framework` for PyTorch's modules."""

import atexit
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn

from fastdist._checkpoint.tree import to_tensor
from fastdist._comm import Group, launcher
from fastdist._data.dataset import Inputs
from fastdist._training.scores import Infer
from fastdist.torch._fit.export import onnx_model as onnx_model
from fastdist.torch._fit.replicas import copy_of, in_eval
from fastdist.torch._fit.setup import ModuleSetup
from fastdist.torch._fit.tensors import Feed
from fastdist.torch._fit.tensors import dtype_of as dtype_of
from fastdist.torch._groups import group_of

_OPTIMIZERS = {name.lower(): getattr(torch.optim, name) for name in ("Adam", "AdamW", "Adagrad", "SGD")}
_PREDICTED_ROWS = 64  # at a time: a few tokens may have large activations

setup = ModuleSetup


def group_for(comm: Any) -> Group:
    """Under torchrun, start the default process group if the script has not."""
    if isinstance(comm, str) and comm == "auto" and launcher.under_torchrun() and not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return group_of(comm)


def optimizer_named(name: str, network: nn.Module, learning_rate: float, **options: float) -> Any:
    return _OPTIMIZERS[name](network.parameters(), learning_rate, fused=name != "adagrad", **options)


def copy_for_model(network: nn.Module) -> nn.Module:
    return copy_of(network).cpu().eval()


def load_weights(network: nn.Module, weights: dict[str, NDArray[Any]]) -> None:
    own: Any = network.state_dict()
    for name in {**own, **weights}:  # torch would load those that fit, and only then complain
        if name not in own or name not in weights:
            raise ValueError(f"only the {'network' if name in own else 'file'} has {name}.")
        if not nn.parameter.is_lazy(own[name]) and own[name].shape != weights[name].shape:
            raise ValueError(
                f"{name} has shape {weights[name].shape} there, and {tuple(own[name].shape)} here."
            )
    own.update({name: to_tensor(array) for name, array in weights.items()})  # with the layers' versions
    network.load_state_dict(own)
    network.eval()


def inference(network: nn.Module, inputs: Inputs) -> Infer:
    def infer(x: NDArray[Any]) -> NDArray[Any]:
        with in_eval(network):
            return Feed.of(network, inputs).infer(network, x, _PREDICTED_ROWS)

    return infer
