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
from fastdist._data.dataset import Dataset, Split
from fastdist._training import scores
from fastdist._training.learner import AVERAGE_DECAY
from fastdist._training.protocols import Call, Description, Weights
from fastdist.torch._ema import ModelEma
from fastdist.torch._fit import generators, hidden_state, passes, state
from fastdist.torch._fit.batches import Loader
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.optimizer import Updater, settings_of, trained_by
from fastdist.torch._fit.scoring import Scorer
from fastdist.torch._fit.tensors import dtype_of
from fastdist.torch._replicas import broadcast_state

_FEWEST_MEASURED = 16  # in a batch


class ModuleLearner:
    """The `Learner` of a module, which it starts from rank 0's weights. Creating it is a collective.

    It has torch's threads until `close`.
    """

    def __init__(self, call: Call, data: Dataset, loader: Loader) -> None:
        module, group = call.network, call.group
        self.data, self.group = data, group
        self.loss = loader.objective.for_scores(data.targets)
        self._call, self._module, self._optimizer, self._loader = call, module, call.optimizer, loader
        self._batch_size = call.settings.batch_size
        self._scorer = Scorer(module, loader, data.targets, self._batch_size)
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            broadcast_state(module, group)
            module.zero_grad()
            self._updater = Updater(module, call.optimizer, call.settings.scheduler)
            self._average = ModelEma(module, AVERAGE_DECAY, warmup=True)
            self._loose = state.LooseTensors(module)
            self.close = stack.pop_all().close

    @property
    def learning_rate(self) -> float | None:
        return self._updater.learning_rate

    def describe(self) -> Description:
        return describe(self._call)

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float) -> float:
        examples = self._loader.training_batch(
            self.data.train, batch, steps_done, passes.grains_of(len(batch))
        )
        loss = passes.differentiate(self._module, examples, self._loader.seed, steps_done)
        with generators.kept((self._loader.seed, "update", steps_done)):
            self._updater.step(rate_factor)
        self._average.update()
        return loss

    @contextlib.contextmanager
    def calling_back(self) -> Iterator[None]:
        modes = state.modes_of(self._module)
        yield
        if state.is_wholly_in_eval(self._module):  # the callback has scored it, and has not called train()
            state.set_modes(modes)

    @contextlib.contextmanager
    def measured(self, *, averaged: bool) -> Iterator[None]:
        with self._average.swapped() if averaged else contextlib.nullcontext():
            yield

    def evaluate(self, split: Split, *, keep_outputs: bool = False) -> scores.Evaluation:
        with passes.scoring(self._module):
            return self._scorer.evaluate(split, self.group, keep_outputs=keep_outputs)

    def probe(self) -> NDArray[Any]:
        with passes.scoring(self._module):
            return self._scorer.first_outputs(self.data.train)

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

    def hidden_state(self, given: Mapping[str, Any]) -> Weights:
        return hidden_state.find(self._module, given, self._loose.state_dict(), self.probe)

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

    def notes(self) -> Iterator[str]:
        if resting := sum(not part.training for part in self._module.modules()):
            count = len(list(self._module.modules()))
            yield f"{resting:,} of the {count:,} modules are in eval() and stay so, unless you call train()"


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
