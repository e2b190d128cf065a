"""The training step of a PyTorch module."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdist._checkpoint.tree import to_numpy
from fastdist._data.dataset import Split
from fastdist._threads import get_num_threads
from fastdist._training import scores
from fastdist._training.learner import AVERAGE_DECAY, batches_to_measure
from fastdist._training.protocols import Call, Description, Weights
from fastdist._wording import counted, setting
from fastdist.torch._ema import ModelEma
from fastdist.torch._fit import generators, state
from fastdist.torch._fit.gradients import Gradients
from fastdist.torch._fit.grains import count_grains
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.optimizer import Updater, settings_of, trained_by
from fastdist.torch._fit.passes import Passes, Recipe
from fastdist.torch._fit.tensors import dtype_of
from fastdist.torch._replicas import broadcast_state

_FEWEST_MEASURED = 16  # in a batch


class ModuleLearner:
    """The `Learner` of a module, which it starts from rank 0's weights. Creating it is a collective.

    It has torch's threads until `close`.
    """

    def __init__(self, call: Call, recipe: Recipe) -> None:
        module, group = call.network, call.group
        self.data, self.group = recipe.data, group
        self.loss = recipe.objective.for_scores(recipe.data.targets)
        self._call, self._module, self._optimizer, self._recipe = call, module, call.optimizer, recipe
        self._batch_size = call.settings.batch_size
        self._cores = min(torch.get_num_threads(), get_num_threads())
        self._gradients: Gradients | None = None
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1 if recipe.reproducible else self._cores)
            broadcast_state(module, group)
            module.zero_grad()
            self._updater = Updater(module, call.optimizer, call.settings.scheduler)
            self._average = ModelEma(module, AVERAGE_DECAY, warmup=True)
            self._loose = state.LooseTensors(module)
            self._passes = stack.enter_context(contextlib.closing(Passes(module, recipe, group, self._cores)))
            self.close = stack.pop_all().close

    @property
    def learning_rate(self) -> float | None:
        return self._updater.learning_rate

    def describe(self) -> Description:
        return describe(self._call)

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float) -> float:
        if self._gradients is None:
            self._gradients = Gradients(trained_by(self._optimizer, self._module))
        loss, found = self._passes.differentiate(batch, steps_done, self._gradients)
        self._passes.replicas.keep_buffers(self.group)
        for parameter, gradient in zip(self._gradients.parameters, found, strict=True):
            parameter.grad = gradient
        with generators.kept((self._recipe.seed, "update", steps_done)):
            self._updater.step(rate_factor)
        self._average.update()
        return loss

    @contextlib.contextmanager
    def calling_back(self) -> Iterator[None]:
        modes = state.modes_of(self._module)
        yield
        if state.is_wholly_in_eval(self._module):  # the callback has scored it, and has not called train()
            state.set_modes(modes)
        self._note_changes()

    @contextlib.contextmanager
    def measured(self, *, averaged: bool) -> Iterator[None]:
        batches = batches_to_measure(self.data.train.examples, max(self._batch_size, _FEWEST_MEASURED))
        with (
            self._average.swapped() if averaged else contextlib.nullcontext(),
            self._passes.measured(batches),
        ):
            yield

    def evaluate(self, split: Split, *, keep_outputs: bool = False) -> scores.Evaluation:
        data = self.data
        found = scores.evaluate(
            self._infer, data.inputs, data.targets, self.loss, split, self.group, keep_outputs=keep_outputs
        )
        if keep_outputs:
            return found._replace(outputs=torch.tensor(found.outputs), y=torch.tensor(found.y))
        return found

    def probe(self) -> NDArray[Any]:
        return self._infer(self.data.inputs.batch(self.data.train.examples, slice(2)))

    def is_finite(self) -> bool:
        slots = (slot for own in self._optimizer.state.values() for slot in own.values())
        tensors = [*self._module.parameters(), *(slot for slot in slots if isinstance(slot, Tensor))]
        return all(tensor.isfinite().all() for tensor in tensors)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in state.weights_of(self._module).values():
            digest.update(to_numpy(tensor).tobytes())
        return digest.hexdigest()[:8]

    def weights(self) -> Weights:
        return copy.deepcopy(state.weights_of(self._module))

    def load_weights(self, weights: Weights) -> None:
        state.load_weights(self._module, weights)

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        self._updater.set_rates(settings)  # the other settings are in the optimizer's own state

    def state_dict(self) -> dict[str, Any]:
        average = self._average.state_dict()
        return {
            "model": state.weights_of(self._module),
            "tensors": self._loose.state_dict(),
            "average": average | {"averages": state.as_dense(average["averages"])},
            **self._updater.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.load_weights(saved["model"])
        self._loose.load_state_dict(saved["tensors"])
        averages = state.from_dense(saved["average"]["averages"], self._module.state_dict())
        self._average.load_state_dict(saved["average"] | {"averages": averages})
        self._updater.load_state_dict(saved)
        self._note_changes()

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

    def _infer(self, x: NDArray[Any]) -> NDArray[Any]:
        return self._passes.infer(x, self._batch_size)

    def _note_changes(self) -> None:
        """Have the next pass look at the module again."""
        self._passes.renew()
        self._gradients = None


def describe(call: Call) -> Description:
    """Describe the call's module, optimizer and loss as they are now."""
    module = call.network
    trained = trained_by(call.optimizer, module)
    variables = [
        (
            name,
            tensor.shape,
            tensor.dtype,
            tensor.layout is torch.strided and tensor.stride(),
            name in trained,
        )
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]
    ]
    return Description(
        sum(parameter.numel() for parameter in module.parameters()),
        dtype_of(module),
        variables,
        f"torch's {type(call.optimizer).__name__}",
        settings_of(call.optimizer, call.settings.scheduler),
        Objective.of(call.loss).name,
    )
