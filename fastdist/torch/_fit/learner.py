"""The training step of a PyTorch module."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdist._checkpoint.tree import to_numpy
from fastdist._comm import Group
from fastdist._threads import get_num_threads
from fastdist._training.learner import AVERAGE_DECAY, batches_to_measure
from fastdist._training.settings import Settings
from fastdist._wording import counted, setting
from fastdist.torch._ema import ModelEma
from fastdist.torch._fit import generators
from fastdist.torch._fit.gradients import Gradients
from fastdist.torch._fit.grains import count_grains
from fastdist.torch._fit.optimizer import Controls, trained_by
from fastdist.torch._fit.passes import Passes, Recipe
from fastdist.torch._replicas import broadcast_state

_FEWEST_MEASURED = 16  # in a batch


class ModuleLearner:
    """The `Learner` of a module, which it starts from rank 0's weights. Creating it is a collective.

    It has torch's threads until `close`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        recipe: Recipe,
        group: Group,
        settings: Settings,
    ) -> None:
        self.data, self.group = recipe.data, group
        self.loss = recipe.objective.for_scores(recipe.data.targets)
        self._module, self._optimizer, self._recipe = module, optimizer, recipe
        self._batch_size, self._has_on_epoch = settings.batch_size, settings.on_epoch is not None
        self._cores = min(torch.get_num_threads(), get_num_threads())
        self._gradients: Gradients | None = None
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1 if recipe.reproducible else self._cores)
            broadcast_state(module, group)
            module.zero_grad()
            self._controls = Controls(module, optimizer)
            self._average = ModelEma(module, AVERAGE_DECAY, warmup=True)
            self._passes = stack.enter_context(contextlib.closing(Passes(module, recipe, group, self._cores)))
            self.close = stack.pop_all().close

    @property
    def learning_rate(self) -> float:
        return self._controls.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._optimizer.param_groups[0]["lr"] = value

    def state(self) -> dict[str, Any]:
        return {"model": self._module, "optimizer": self._controls, "average": self._average}

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float) -> float:
        starts_epoch = steps_done % -(-len(self.data.train) // self._batch_size) == 0
        if self._gradients is None or (starts_epoch and self._has_on_epoch):  # which may change the module
            self._passes.renew()
            self._gradients = Gradients(trained_by(self._optimizer, self._module))
        loss, found = self._passes.differentiate(batch, steps_done, self._gradients)
        self._passes.replicas.keep_buffers(self.group)
        with generators.kept((self._recipe.seed, "update", steps_done)):
            self._controls.step(self._gradients.parameters, found, rate_factor)
        self._average.update()
        return loss

    def infer(self, x: NDArray[Any]) -> NDArray[Any]:
        return self._passes.infer(x, self._batch_size)

    @contextlib.contextmanager
    def measured(self, *, averaged: bool) -> Iterator[None]:
        batches = batches_to_measure(self.data.train.examples, max(self._batch_size, _FEWEST_MEASURED))
        with (
            self._average.swapped() if averaged else contextlib.nullcontext(),
            self._passes.measured(batches),
        ):
            yield

    def is_sound(self) -> bool:
        outputs = self.infer(self.data.inputs.batch(self.data.train.examples, slice(2)))
        slots = (slot for own in self._optimizer.state.values() for slot in own.values())
        tensors = [*self._module.parameters(), *(slot for slot in slots if isinstance(slot, Tensor))]
        is_finite = np.isfinite(outputs).all() and all(tensor.isfinite().all() for tensor in tensors)
        return bool(self.group.all_reduce(np.array([is_finite]), "min")[0])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self._module.state_dict().values():
            digest.update(to_numpy(tensor).tobytes())
        return digest.hexdigest()[:8]

    def notes(self) -> Iterator[str]:
        if resting := sum(not part.training for part in self._module.modules()):
            count = len(list(self._module.modules()))
            yield f"{resting:,} of the {count:,} modules are in eval() and stay so, unless you call train()"
        if not self._recipe.reproducible:
            return
        grains, flag = (
            count_grains(min(self._batch_size, len(self.data.train))),
            setting("reproducible", False),
        )
        yield f"With the same bits, a batch keeps up to {counted(grains, 'rank')} busy ({flag} has no limit)"
        if self._recipe.draws and self._cores > 1 and grains > self.group.size:
            yield f"The network draws random numbers, so a rank uses one core. Start more, or pass {flag}"
