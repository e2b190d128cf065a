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
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Dataset, Split
from fastdist._data.errors import DataError
from fastdist._fit.learner import AVERAGE_DECAY, batches_to_measure
from fastdist._fit.protocols import Description, FitArguments
from fastdist._model import scores
from fastdist._model.errors import SettingError
from fastdist._model.protocols import Weights
from fastdist.torch._comm.replicas import broadcast_state, broadcast_tensor
from fastdist.torch._ema import ModelEma
from fastdist.torch._fit import checks, hidden_state, state
from fastdist.torch._fit.batches import LoadedBatch, Loader
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.optimizer import ScheduledOptimizer, parameters_of, settings_of, trained_by
from fastdist.torch._fit.scoring import Scorer
from fastdist.torch._fit.tensors import dtype_of
from fastdist.torch._passes import generators
from fastdist.torch._passes.runner import EXAMINED, ModuleRunner
from fastdist.torch._passes.shares import grain_rows

_FEWEST_MEASURED = 16  # in a batch


class ModuleLearner:
    """The `Learner` of a module. Creating it copies rank 0's weights and checks the module: a collective."""

    def __init__(self, call: FitArguments, data: Dataset, loader: Loader, runner: ModuleRunner) -> None:
        module, group = call.network, call.group
        self.data = data
        self.group = group
        self.loss = loader.objective.for_scores(data.targets)
        self._call = call
        self._module = module
        self._optimizer = call.optimizer
        self._loader = loader
        self._runner = runner
        self._batch_size = min(call.settings.batch_size, len(data.train))

        # Before the check, whose findings must be the same on every rank.
        broadcast_state(module, group)
        for parameter in checks.extra_parameters(call):
            broadcast_tensor(
                parameter, group, f"a parameter of the loss, {parameter.dtype} {parameter.shape}"
            )
        with failing_together(group, SettingError, DataError):
            runner.check(
                self._first_examples(EXAMINED),
                lambda: self._first_examples(self._batch_size),
                self._trained(),
            )
            checks.check_extra_parameters(call, runner.plan.reached)
        self._scheduled = ScheduledOptimizer(module, call.optimizer, call.settings.scheduler)
        self._average = ModelEma(module, AVERAGE_DECAY, warmup=True)
        self._loose = state.LooseTensors(module, runner.plan.leftovers)

    @property
    def learning_rate(self) -> float | None:
        return self._scheduled.learning_rate

    def describe(self) -> Description:
        return describe(self._call)

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float) -> float:
        examples = self._loader.training_batch(self.data.train, batch, steps_done, grain_rows(len(batch)))
        loss = self._runner.differentiate(examples, steps_done, self._trained())
        with generators.kept((self._loader.seed, "update", steps_done)):
            self._scheduled.step(rate_factor)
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
        def batches() -> Iterator[LoadedBatch]:
            train = self.data.train
            batch_size = max(self._call.settings.batch_size, _FEWEST_MEASURED)
            for indices in batches_to_measure(train.examples, batch_size):
                yield self._loader.batch(train, indices)

        with (
            self._average.swapped() if averaged else contextlib.nullcontext(),
            self._runner.measured(batches),
        ):
            yield

    def evaluate(self, split: Split, *, keep_outputs: bool = False) -> scores.Evaluation:
        with self._scoring() as scorer:
            return scorer.evaluate(split, self.group, keep_outputs=keep_outputs)

    def probe(self) -> NDArray[Any]:
        with self._scoring() as scorer:
            return scorer.first_outputs(self.data.train)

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
        self._scheduled.set_rates(settings)  # the other settings are in the optimizer's own state

    def gather_state(self) -> None:
        """Do nothing, since every rank has all of a module's state."""

    def state_dict(self) -> dict[str, Any]:
        average = self._average.state_dict()
        return {
            "model": state.weights_of(self._module),
            "tensors": self._loose.state_dict(),
            "average": average | {"averages": state.as_dense(average["averages"])},
            "plan": self._runner.plan.state_dict(),
            **self._scheduled.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.load_weights(saved["model"])
        self._loose.load_state_dict(saved["tensors"])
        averages = state.from_dense(saved["average"]["averages"], self._module.state_dict())
        self._average.load_state_dict(saved["average"] | {"averages": averages})
        self._scheduled.load_state_dict(saved)
        self._runner.resume(saved["plan"])

    def notes(self) -> Iterator[str]:
        layers = list(self._module.modules())
        resting = [layer for layer in layers if not layer.training]
        if resting:
            share = f"{len(resting):,} of the {len(layers):,} modules"
            yield f"{share} are in eval() and stay so, unless you call train()"
        yield from self._runner.notes(self._batch_size)

    def _trained(self) -> list[Tensor]:
        return parameters_of(self._optimizer)

    def _first_examples(self, count: int) -> LoadedBatch:
        """Return a training batch of examples from all over the data, which may be sorted."""
        examples = len(self.data.train)
        stride = max(1, examples // count)
        indices = (np.arange(count) * stride) % examples
        return self._loader.training_batch(self.data.train, indices, 0, grain_rows(count))

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[Scorer]:
        with self._runner.evaluating() as forward:
            yield Scorer(forward, self._loader, self.data.targets, self._call.settings.batch_size)


def describe(call: FitArguments) -> Description:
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
