"""A module's forward and backward passes over a global batch, grain by grain."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdist._comm import Group
from fastdist._data.dataset import Dataset
from fastdist._random import Draws
from fastdist._training.learner import transformed
from fastdist._training.protocols import Transform
from fastdist.torch._collectives import gather_rows
from fastdist.torch._fit import generators
from fastdist.torch._fit.gradients import Gradients
from fastdist.torch._fit.grains import Grains
from fastdist.torch._fit.items import Items
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.replicas import Replicas
from fastdist.torch._fit.tensors import Feed, viewable

INFERENCE = ("inference",)


@dataclass(frozen=True)
class Recipe:
    """What decides the gradients of a batch, beside the module."""

    data: Dataset
    objective: Objective
    transform: Transform | None = None
    seed: int = 0
    reproducible: bool = True
    fuse: bool = True
    draws: bool = False  # whether the module was seen to draw random numbers


class Passes:
    """They run on replicas, and leave the module itself alone."""

    def __init__(self, module: nn.Module, recipe: Recipe, ranks: Group, cores: int = 1) -> None:
        self._module, self._recipe, self._ranks = module, recipe, ranks
        self._feed = Feed.of(module, recipe.data.inputs)
        self.grains = Grains(ranks, reproducible=recipe.reproducible, cores=cores)

    @functools.cached_property
    def replicas(self) -> Replicas:
        return Replicas(self._module, self.grains, fuse=self._recipe.fuse)

    def renew(self) -> None:
        """Let the next pass copy the module again."""
        vars(self).pop("replicas", None)

    def close(self) -> None:
        self.grains.close()

    def differentiate(
        self, batch: NDArray[np.int64], step: int, gradients: Gradients
    ) -> tuple[float, list[Tensor | None]]:
        """Return the global batch's loss, and its gradient for each parameter. A collective."""
        grains, parameters, in_lockstep = self.grains, gradients.parameters, self.replicas.have_norms
        grains.cut(len(batch))
        xs, ys = zip(*(self.load(batch, rows, step) for rows in grains.rows), strict=True)
        y = self._joined([torch.tensor(viewable(np.concatenate(ys)))], "the targets").to(self._feed.device)

        def work() -> tuple[float, list[Tensor | None]]:
            outputs: list[Any] = self.forward(xs)
            loss, upstream, direct = self._loss(
                self._joined(outputs, "the outputs"), y, batch, step, parameters
            )

            @torch.no_grad()
            def backward(index: int) -> Tensor:
                own, outputs[index] = outputs[index], None
                if not own.requires_grad:
                    return gradients.leaf([None] * len(parameters))
                dy = upstream[grains.rows[index]].clone()
                return gradients.leaf(torch.autograd.grad(own, parameters, dy, allow_unused=True))

            sums = gradients.add_up(grains.map(backward, in_lockstep=in_lockstep), grains)
            return loss, list(map(_added, parameters, sums, direct))

        return grains.seeded((self._recipe.seed, "training", step), work)

    @contextlib.contextmanager
    def measured(self, batches: list[NDArray[np.int64]]) -> Iterator[None]:
        """Give the batch norms that are in training the statistics of these batches, for a block."""
        (replica,), data, seen = self.replicas.first(1), self._recipe.data, 0
        with contextlib.ExitStack() as undo:
            for _, buffer in replica.buffers(replica.norms):
                undo.callback(buffer.detach().copy_, buffer.clone())
            for batch in batches if replica.norms else ():
                self.grains.cut(len(batch))
                xs = [data.inputs.batch(data.train.examples, batch[rows]) for rows in self.grains.rows]
                key = self._recipe.seed, "measuring", (seen := seen + len(batch))
                self.grains.seeded(key, functools.partial(self.forward, xs, len(batch) / seen))
                for own, buffer in replica.buffers(replica.norms):
                    if buffer.is_floating_point():
                        buffer.copy_(own)
            yield

    def infer(self, x: NDArray[Any], most_rows: int) -> NDArray[Any]:
        (replica,) = self.replicas.first(1)
        with generators.kept(INFERENCE):
            return self._feed.infer(replica.reset(training=False), x, most_rows)

    def load(self, batch: NDArray[np.int64], rows: slice, step: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return a grain's training examples and their targets."""
        recipe, train = self._recipe, self._recipe.data.train
        if isinstance(items := train.examples.stored, Items):
            keys = ((recipe.seed, "example", step, place) for place in range(rows.start, rows.stop))
            x, y = items.read(map(train.examples.place_of, batch[rows]), keys)
        else:
            x, y = recipe.data.inputs.batch(train.examples, batch[rows]), train.targets[batch[rows]]
        if recipe.transform is not None:
            with generators.kept((recipe.seed, "transform", step, rows.start)):
                x = transformed(recipe.transform, x, Draws(recipe.seed, step, rows.start, len(x)))
        return x, y

    def forward(self, xs: Sequence[NDArray[Any]], momentum: float | None = None) -> list[Tensor]:
        """Return each grain's outputs. With a momentum, only the batch norms train."""
        replicas = self.replicas.first(len(xs))

        def forward(index: int) -> Tensor:
            module = replicas[index].reset(training=momentum is None)
            for norm in replicas[index].norms if momentum else ():
                norm.training, norm.momentum = True, momentum
            with torch.set_grad_enabled(momentum is None):
                return self._feed.call(module, self._feed.tensors(xs[index]))

        return list(self.grains.map(forward, in_lockstep=self.replicas.have_norms))

    def _joined(self, parts: list[Tensor], what: str) -> Tensor:
        """Return the rows of all the ranks' grains."""
        own = torch.cat([part.detach() for part in parts]).contiguous()
        if self._ranks.size == 1:
            return own
        what += f", with rows of {own.dtype} {tuple(own.shape[1:])}"
        return gather_rows(own if self.grains.counts else own[:0], self._ranks, what)

    def _loss(
        self, outputs: Tensor, y: Tensor, batch: NDArray[np.int64], step: int, parameters: list[Tensor]
    ) -> tuple[float, Tensor, Sequence[Tensor | None]]:
        """Return it with its gradients: for the outputs, and for the parameters that it uses directly."""
        recipe, weights = self._recipe, self._recipe.data.train.weights
        with torch.enable_grad(), generators.kept((recipe.seed, "loss", step)):
            loss = recipe.objective(outputs.requires_grad_(), y, None if weights is None else weights[batch])
            upstream, *direct = torch.autograd.grad(loss, [outputs, *parameters], allow_unused=True)
        return loss.item(), upstream, direct


def _added(parameter: Tensor, gradient: Tensor | None, direct: Tensor | None) -> Tensor | None:
    if direct is None:
        return gradient
    return (torch.zeros_like(parameter) if gradient is None else gradient).add_(direct)
