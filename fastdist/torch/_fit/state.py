"""A module's state as our files hold it: its tensors, its modes and its plain attributes."""

import contextlib
import copy
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdist._checkpoint.tree import to_numpy, to_tensor
from fastdist._fit import attributes
from fastdist._fit.attributes import joined
from fastdist._model.protocols import Weights

_INDICES, _VALUES, _SIZE = ":indices", ":values", ":size"  # the endings of a sparse tensor's parts


def as_dense(tensors: Mapping[str, Tensor]) -> Weights:
    """Return the tensors with each sparse one as three dense parts. A state dict keeps its versions."""
    dense: Any = copy.copy(tensors)
    for name, tensor in tensors.items():
        if tensor.layout is not torch.strided:
            entries = dense.pop(name).to_sparse_coo().coalesce()
            dense[name + _INDICES], dense[name + _VALUES] = entries.indices(), entries.values()
            dense[name + _SIZE] = torch.tensor(entries.shape)
    return dense


def from_dense(weights: Weights, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo `as_dense`, also for arrays. A sparse tensor gets the layout of its namesake in `like`."""
    tensors: Any = copy.copy(weights)
    tensors.update({name: as_tensor(value) for name, value in weights.items()})
    for name in [key.removesuffix(_INDICES) for key in weights if key.endswith(_INDICES)]:
        indices, values, size = (tensors.pop(name + ending) for ending in (_INDICES, _VALUES, _SIZE))
        entries = torch.sparse_coo_tensor(indices, values, size.tolist(), check_invariants=True).coalesce()
        layout = like[name].layout if name in like else torch.sparse_coo
        tensors[name] = entries.to_dense() if layout is torch.strided else entries.to_sparse(layout=layout)
    return tensors


def as_tensor(value: Any) -> Any:
    """Return an array as a tensor, and anything else as it is.

    A checkpoint that was read before torch was imported has arrays for its tensors.
    """
    return to_tensor(value) if isinstance(value, np.ndarray) else value


def weights_of(module: nn.Module) -> Weights:
    return as_dense(module.state_dict())


def load_weights(module: nn.Module, weights: Weights) -> None:
    """Load a state of this module, whose buffers may have been filled, emptied or resized since."""
    tensors = from_dense(weights, module.state_dict())
    for name, (layer, key) in persistent_buffers(module).items():
        own, saved = layer._buffers[key], tensors.get(name)
        if saved is None:
            layer._buffers[key] = None
        elif own is not None and nn.parameter.is_lazy(own):
            continue
        elif own is None or own.layout is not torch.strided or own.shape != saved.shape:
            device = _device_of(module) if own is None else own.device
            layer._buffers[key] = saved.to(device, copy=True)
    module.load_state_dict(tensors)


def persistent_buffers(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Return each persistent buffer's layer and key, by its name in the state dict, even if it is None."""
    return {
        joined(path, key): (layer, key)
        for path, layer in module.named_modules(remove_duplicate=False)
        for key in layer._buffers
        if key not in layer._non_persistent_buffers_set
    }


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


def modes_of(module: nn.Module) -> dict[nn.Module, bool]:
    return {layer: layer.training for layer in module.modules()}


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Give each layer its mode, through `train`, in which it may do more. Outer layers must come first."""
    for layer, mode in modes.items():
        if layer.training != mode:
            layer.train(mode)
            layer.training = mode


def is_wholly_in_eval(module: nn.Module) -> bool:
    return not any(layer.training for layer in module.modules())


@contextlib.contextmanager
def in_training(module: nn.Module) -> Iterator[None]:
    """Put a module that is wholly in eval(), as a pretrained one often is, in train() for a block."""
    was_resting = is_wholly_in_eval(module)
    try:
        if was_resting:
            module.train()
        yield
    finally:
        if was_resting:
            with torch.no_grad():
                module.eval()


@contextlib.contextmanager
def in_eval(module: nn.Module) -> Iterator[None]:
    """Take the layers out of training for a block."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Return the layers' plain attributes and the parameters' `requires_grad`, by their paths."""
    found = {
        joined(path, name): value
        for path, layer in module.named_modules()
        for name, value in attributes.plain_attributes(layer).items()
    }
    return found | {f"{name}.requires_grad": p.requires_grad for name, p in module.named_parameters()}


def set_attributes(module: nn.Module, wanted: Mapping[str, Any]) -> None:
    """Set attributes that are named as `attributes_of` names them."""
    owners: dict[str, Any] = dict(module.named_modules()) | dict(module.named_parameters())
    for key, value in wanted.items():
        path, _, name = key.rpartition(".")
        if name == "training":
            set_modes({owners[path]: value})
        elif name == "requires_grad" and isinstance(owners[path], Tensor):
            owners[path].requires_grad_(value)
        else:
            vars(owners[path])[name] = value


class LooseTensors:
    """The tensors that a module holds outside its state dict. A checkpoint keeps those that have changed."""

    def __init__(self, module: nn.Module, leftovers: Collection[str]) -> None:
        """Note the tensors' present values.

        The `leftovers` are left out. They hold something of a rank's latest examples, which no later call
        reads.
        """
        self._module, self._leftovers = module, leftovers
        self._first = {name: _checksum(tensor) for name, tensor in self._tensors().items()}

    def state_dict(self) -> Weights:
        tensors = self._tensors().items()
        return as_dense({name: t for name, t in tensors if _checksum(t) != self._first.get(name)})

    def load_state_dict(self, state: Weights) -> None:
        own = self._tensors()
        for name, saved in from_dense(state, own).items():
            path, _, key = name.rpartition(".")
            device = own[name].device if name in own else _device_of(self._module)
            setattr(self._module.get_submodule(path), key, saved.to(device, copy=True))
            self._first.pop(name, None)

    def _tensors(self) -> dict[str, Tensor]:
        found = {}
        for path, layer in self._module.named_modules():
            held = vars(layer) | {key: layer._buffers.get(key) for key in layer._non_persistent_buffers_set}
            for key, value in held.items():
                if type(value) is Tensor and not value.requires_grad and not value.is_quantized:
                    found[joined(path, key)] = value
        return {name: found[name] for name in sorted(found) if name not in self._leftovers}


def _checksum(tensor: Tensor) -> tuple[Any, ...]:
    parts = as_dense({"": tensor}).values()
    return tensor.shape, *(zlib.crc32(to_numpy(part).tobytes()) for part in parts)
