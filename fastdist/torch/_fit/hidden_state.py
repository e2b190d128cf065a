"""What training has left on a module outside its state dict, where its predictions depend on that.

A temperature that `forward` anneals is an example. A model file holds such values beside the weights, so that
a fresh module predicts as the trained one does.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdist._fit import attributes
from fastdist._model.protocols import Weights
from fastdist.torch._fit import state

_NUMBER, _TENSOR = ":number", ":tensor"  # the endings of their names among the weights


def find(
    module: nn.Module, given: Mapping[str, Any], tensors: Weights, probe: Callable[[], NDArray[Any]]
) -> Weights:
    """Return the changed tensors and numbers on which the result of `probe` depends.

    `tensors` are those that have changed, and `given` has the attributes from before training. A value that
    `probe` does not read was only left there by a call. It may hold a rank's own examples, and is no part of
    a model.
    """
    changed = attributes.changes(given, state.attributes_of(module))
    values: dict[str, Any] = {
        path: value
        for path, value in changed.items()
        if isinstance(value, int | float) and path.rpartition(".")[2] not in ("training", "requires_grad")
    }
    others = {path: given.get(path) for path in values}
    for path, tensor in state.from_dense(tensors, {}).items():
        if tensor.layout is torch.strided:
            values[path] = tensor
            others[path] = torch.zeros_like(tensor) if tensor.any() else torch.ones_like(tensor)
    if not values:
        return {}
    expected = probe()

    def matter(paths: list[str]) -> bool:
        """Return whether the probe's result changes when these values are replaced by others."""
        try:
            _set(module, {path: others[path] for path in paths})
            return not np.array_equal(probe(), expected, equal_nan=True)
        except Exception:  # the module cannot do without them
            return True
        finally:
            _set(module, {path: values[path] for path in paths})

    if not matter(list(values)):
        return {}
    found = {}
    for path, value in values.items():
        if matter([path]):
            is_tensor = isinstance(value, Tensor)
            name = path + (_TENSOR if is_tensor else _NUMBER)
            found[name] = value.detach().clone() if is_tensor else torch.from_numpy(np.array(value))
    return found


def separated(weights: Weights) -> tuple[Weights, Weights]:
    """Return a state dict's entries, and those that `find` has added."""
    own = copy.copy(weights)
    return own, {name: own.pop(name) for name in weights if name.endswith((_NUMBER, _TENSOR))}


def check_fit(module: nn.Module, hidden: Weights) -> None:
    """Raise a ValueError unless each value would replace only a number, a tensor, None or nothing."""
    layers = dict(module.named_modules())
    for name, value in hidden.items():
        path, _, key = name.rpartition(":")[0].rpartition(".")
        own = getattr(layers.get(path), key, None)
        is_value = attributes.is_plain(own) or type(own) is Tensor
        if path not in layers or not is_value or (name.endswith(_NUMBER) and value.shape != ()):
            raise ValueError(f"only the file has {name}.")


def restore(module: nn.Module, hidden: Weights) -> None:
    """Give the module the values that `find` has returned."""
    values = {
        name.rpartition(":")[0]: value.item() if name.endswith(_NUMBER) else state.as_tensor(value).clone()
        for name, value in hidden.items()
    }
    _set(module, values)


def _set(module: nn.Module, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        setattr(module.get_submodule(path), key, value)
