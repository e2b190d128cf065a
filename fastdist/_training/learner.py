"""The training step of an `nn` network, free of files and of the command line."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _core, _random
from fastdist._averages.ema import ExponentialMovingAverage
from fastdist._averages.remeasuring import using_statistics
from fastdist._backend import CPU, Array, Statistics, move
from fastdist._backend.arrays import is_float
from fastdist._comm.sums import Sums
from fastdist._comm.tree import count_grains, grains_of
from fastdist._data.dataset import Dataset
from fastdist._data.examples import Examples
from fastdist._distribute.presets import MultiWorkerMirroredStrategy
from fastdist._distribute.step import Step
from fastdist._distribute.storage import storage_of
from fastdist._distribute.strategy import cluster_of
from fastdist._ops.average import warmed_up
from fastdist._training import scores
from fastdist._training.losses import global_loss
from fastdist._training.protocols import Call, Transform
from fastdist._wording import setting
from fastdist.nn import _plan
from fastdist.nn._batch_norm import defers_updates
from fastdist.nn._layer import layers_in, named_variables, variables_of
from fastdist.nn._optimizer import relocate, trainers_step

AVERAGE_DECAY = 0.99
# The statistics are measured on at most this many examples, in batches of at least this many values.
_MEASURED_EXAMPLES, _MEASURED_VALUES = 2048, 1 << 17


class LayerLearner:
    """The `Learner` of an `nn` network, which it starts from rank 0's weights. Creating it is a collective.

    The network and the optimizer are on the device, and work as one with the other ranks', until `close`.
    """

    def __init__(self, call: Call, data: Dataset) -> None:
        network, optimizer, group = call.network, call.optimizer, call.group
        self.network, self.data, self.loss, self.group = network, data, call.loss, group
        self._batch_size, self._transform, self._seed = (
            call.settings.batch_size,
            call.transform,
            call.settings.seed,
        )
        cluster = cluster_of(
            MultiWorkerMirroredStrategy([call.device], group, reproducible=call.reproducible)
        )
        (self._replica,) = cluster.replicas
        self.optimizer, self._layers = optimizer, layers_in(network)
        self._deferred = any(map(defers_updates, self._layers))
        self._pool = _core.Buffers() if self._replica.backend is CPU else None
        self._averaged = [v for v in variables_of(network) if is_float(v.dtype) and not storage_of(v).on_read]
        self.average = ExponentialMovingAverage(AVERAGE_DECAY)
        with contextlib.ExitStack() as stack:
            stack.callback(relocate, optimizer)
            stack.callback(_plan.forget, self._layers)
            for variable in variables_of(network):
                stack.enter_context(storage_of(variable).moved_to(cluster))
            relocate(optimizer)
            self.average.apply(self._averaged)  # it starts from the first weights
            averages = {variable: storage_of(self.average.average(variable)) for variable in self._averaged}
            self._update = trainers_step(optimizer, averages, Sums(group))
            self._left_to_average = list(averages)
            self.close = stack.pop_all().close

    @property
    def learning_rate(self) -> float:
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.optimizer.learning_rate = value

    def state(self) -> dict[str, Any]:
        return {"model": self.network, "optimizer": self.optimizer, "average": self.average}

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float = 1.0) -> float:
        own = self._replica.rows_of(len(batch))
        x = self._training_inputs(batch, own, steps_done)
        loss = self._replica.call(self._learn, (x, batch, own, steps_done, rate_factor), {})
        if self._left_to_average:  # across replicas, so it sends nothing
            self.average.apply(self._left_to_average, num_updates=steps_done)
        return float(loss)

    def infer(self, x: NDArray[Any], examples: int | None = None, measured: Any = None) -> Array:
        """Return the outputs for `x`. To fill `measured`, give the size of the global batch that it is of."""

        def forward() -> Array:
            step = self._begin(False, examples)
            step.measured = measured
            return _plan.run_forward(_plan.plan_of(self.network), self._replica.backend.put(x), step)

        return self._replica.call(forward, (), {})

    @contextlib.contextmanager
    def measured(self, *, averaged: bool) -> Iterator[None]:
        with (
            self.average.swapped() if averaged else contextlib.nullcontext(),
            using_statistics(self._measure()),
        ):
            yield

    def is_sound(self) -> bool:
        outputs = move(self.infer(self.data.inputs.batch(self.data.train.examples, slice(2))), CPU)
        arrays = [outputs, *map(np.asarray, self._averaged), *self.optimizer.state_dict()["slots"].values()]
        return bool(self.group.all_reduce(np.array([all(np.isfinite(a).all() for a in arrays)]), "min")[0])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for variable in variables_of(self.network):
            if not (storage := storage_of(variable)).on_read:
                digest.update(storage.backend.to_host(storage.value).tobytes())
        return digest.hexdigest()[:8]

    def notes(self) -> Iterator[str]:
        busy = count_grains(self._batch_size)
        if self._replica.cluster.reproducible and busy < min(self._batch_size, self.group.size):
            yield (
                f"Only {busy} ranks have work, so that any number gives the same bits. Use fewer ranks with "
                f"more threads, or {setting('reproducible', False)}."
            )

    def summed_by_rank(self) -> list[str]:
        """Return the parameters whose `grad` a user's layer has added to by itself."""
        variables = named_variables(self.network).items()
        return [name for name, v in variables if v in self._averaged and storage_of(v).gradient().exposed]

    def _training_inputs(self, batch: NDArray[np.int64], own: slice, steps_done: int) -> Array:
        inputs, examples, rows = self.data.inputs, self.data.train.examples, own.stop - own.start
        if self._transform is None:
            return inputs.batch(examples, batch[own])
        # A transform never sees an empty batch: a rank without examples learns the shape from another's.
        x = inputs.batch(examples, batch[own] if rows else batch[:1])
        random = _random.Draws(self._seed, steps_done, own.start, len(x))
        return transformed(self._transform, x, random)[:rows]

    def _begin(self, training: bool, examples: int | None) -> Step:
        _plan.forget(self._layers)  # or the last step's activations would lie beside this one's
        replica, step = self._replica, Step(training)
        step.buffers, step.warns = self._pool, False  # the run itself reports a loss that is not finite
        if examples is not None:
            grains = grains_of(examples, replica.rank, replica.size) if replica.cluster.reproducible else None
            step.sums = Sums(replica.group, grains)
        return step

    def _learn(
        self, x: Array, batch: NDArray[np.int64], own: slice, steps_done: int, rate_factor: float
    ) -> Any:
        train, rows = self.data.train, batch[own]
        y, weights = train.targets[rows], None if train.weights is None else train.weights[rows]
        step, plan = self._begin(True, len(batch)), _plan.plan_of(self.network)
        step.keys = _random.keys_for(self._seed, _random.DROPOUT, steps_done)
        with step:
            outputs = _plan.run_forward(plan, self._replica.backend.put(x), step)
            loss, gradient = global_loss(self.loss, outputs, y, weights, own, self.group)
            _plan.differentiate(plan, gradient, False, last_use=True)
            if self._deferred:
                self.network.apply_updates()
        self._update(rate_factor, 1 - warmed_up(AVERAGE_DECAY, steps_done))
        return loss

    def _measure(self) -> dict[Any, Statistics]:
        """Return batch norm's statistics over the same examples in the same batches, whatever the ranks."""
        inputs, examples = self.data.inputs, self.data.train.examples
        fitting = min(_MEASURED_VALUES // math.prod(inputs.shape), scores.most_rows(self.data.targets))
        measured = dict[Any, Statistics]()
        for batch in batches_to_measure(examples, max(self._batch_size, 32, fitting)):
            self.infer(inputs.batch(examples, batch[self._replica.rows_of(len(batch))]), len(batch), measured)
        return measured


def batches_to_measure(examples: Examples, size: int) -> list[NDArray[np.int64]]:
    """Return the batches for batch norm's statistics. Each is mixed, even if the data is sorted."""
    sample = examples.sample(_MEASURED_EXAMPLES)
    count = -(-len(sample) // size)
    return [sample[start::count] for start in range(count)]


def transformed(transform: Transform, x: NDArray[Any], random: _random.Draws) -> NDArray[Any]:
    result = transform(x, random)
    if getattr(result, "shape", ())[:1] != (len(x),):
        found = f"shape {result.shape}" if hasattr(result, "shape") else repr(result)[:50]
        raise ValueError(f"transform returned {found}, but must return an array with x's {len(x)} examples.")
    return result
