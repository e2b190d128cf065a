"""What `fit` finds out about a module by running a few examples, before it changes or writes anything."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdist._comm import ALONE
from fastdist._data.dataset import Dataset
from fastdist._data.errors import DataError
from fastdist._training.errors import SettingError
from fastdist.torch._fit import generators
from fastdist.torch._fit.gradients import Gradients
from fastdist.torch._fit.passes import INFERENCE, Passes, Recipe
from fastdist.torch._fit.replicas import Replica, in_eval, in_graph
from fastdist.torch._fit.tensors import Feed, viewable

_EXAMPLES = 4  # two grains


def first_outputs(module: nn.Module, data: Dataset) -> NDArray[Any]:
    """Run the module itself on two examples, which also gives its lazy layers their shapes."""
    x = data.inputs.batch(data.train.examples, np.array([1, 0]))
    with _explained(f"The network cannot take the examples, of {x.dtype} {x.shape}"), generators.kept():
        return _infer(module, data, x)


def try_out(module: nn.Module, recipe: Recipe, parameters: dict[str, Tensor]) -> Recipe:
    """Take a step but for its update, and return the recipe, which fuses only if that changes nothing."""
    versions = {name: parameter._version for name, parameter in module.named_parameters()}
    x = recipe.data.inputs.batch(recipe.data.train.examples, np.arange(2))
    batch, inferred, trained = np.arange(_EXAMPLES) % len(recipe.data.train), {}, {}
    for fuse in (True, False):  # code that reads a batch norm's output would see a fused ReLU
        with contextlib.closing(Passes(module, replace(recipe, fuse=fuse), ALONE)) as passes:
            with _explained("The network cannot be copied, as it must be for each part of a batch"):
                inferred[fuse] = passes.infer(x, len(x))
            passes.grains.cut(len(batch))
            with _explained("The network cannot take a training batch"):
                xs, ys = zip(*(passes.load(batch, rows, 0) for rows in passes.grains.rows), strict=True)
                trained[fuse] = torch.cat(
                    passes.grains.seeded((0, "trial"), partial(passes.forward, xs))
                ).detach()
            if not fuse:
                _try_loss(recipe, trained[fuse], np.concatenate(ys), *passes.replicas.first(1))
                with _explained("The network cannot be differentiated"):
                    _, gradients = passes.differentiate(batch, 0, Gradients(parameters))
    with generators.kept(INFERENCE):
        expected = _infer(module, recipe.data, x)
    # In half precision, our batch norm and torch's round differently.
    if np.abs(inferred[False] - expected).max() > np.abs(expected).max() / 20:
        raise SettingError(
            "A copy of the network gives other outputs than the network, and fit trains copies. A hook or a "
            "lambda probably refers to the original: make it a method of a module."
        )
    if all(gradient is None for gradient in gradients):
        raise SettingError(
            "The loss depends on none of the parameters that are to be trained. Look for a detach()."
        )
    if changed := [name for name, p in module.named_parameters() if p._version != versions[name]]:
        raise SettingError(
            f"The network's forward changes its parameter {changed[0]}, as Embedding's max_norm does, so the "
            "ranks' weights would part. Do that in a hook of the optimizer's step."
        )
    fuse = np.array_equal(inferred[True], inferred[False]) and torch.equal(trained[True], trained[False])
    return replace(recipe, fuse=fuse, draws=bool(passes.grains.drawing))


@contextlib.contextmanager
def _explained(context: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except (SettingError, DataError, MemoryError):
        raise
    except Exception as error:
        raise SettingError(f"{context}: {type(error).__name__}: {error}{fix}") from error


def _infer(module: nn.Module, data: Dataset, x: NDArray[Any]) -> NDArray[Any]:
    buffers = {name: b.clone() for name, b in module.named_buffers() if not nn.parameter.is_lazy(b)}
    with in_eval(module):
        outputs = Feed.of(module, data.inputs).infer(module, x, len(x))
    for name, buffer in module.named_buffers():
        buffer.data = buffer.data.copy_(buffers[name]) if name in buffers else buffer.data
    return outputs


def _try_loss(recipe: Recipe, outputs: Tensor, y: NDArray[Any], replica: Replica) -> None:
    """A loss that read what forward leaves on the module would get no grain's. So that is hidden here."""
    left = [
        (original, name)
        for own, original in replica.pairs
        for name, value in vars(own).items()
        if name != "_buffers" and next(in_graph(value), None) is not None
    ]
    shapes = f"outputs of shape {tuple(outputs.shape)} with y of {y.dtype} {y.shape}"
    fix = ". It cannot read what forward keeps on the network: return that with the outputs." * bool(left)
    with (
        contextlib.ExitStack() as undo,
        _explained(f"loss cannot compare {shapes}", fix),
        torch.enable_grad(),
    ):
        for original, name in left:
            if name in vars(original):
                undo.callback(vars(original).__setitem__, name, vars(original).pop(name))
        loss = recipe.objective(outputs.requires_grad_(), torch.tensor(viewable(y), device=outputs.device))
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise SettingError(
            f"loss returns {found}, but for a PyTorch module must return one number, as a tensor that has "
            "a gradient for the outputs, as torch.nn.CrossEntropyLoss() does."
        )
