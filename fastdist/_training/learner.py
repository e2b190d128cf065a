"""The training step and the evaluation, free of files and of the command line."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist import _random, nn
from fastdist._averages.ema import ExponentialMovingAverage
from fastdist._averages.remeasuring import remeasured
from fastdist._backend import CPU, Array, move
from fastdist._backend.arrays import is_float
from fastdist._comm import Group
from fastdist._data.dataset import Dataset
from fastdist._distribute.presets import MultiWorkerMirroredStrategy
from fastdist._distribute.storage import storage_of
from fastdist._distribute.strategy import cluster_of
from fastdist._ops.average import warmed_up
from fastdist._training import scores
from fastdist._training.losses import Loss, global_loss
from fastdist.nn import _planner
from fastdist.nn._batch_norm import defers_updates
from fastdist.nn._divided import DividedOptimizer, divided
from fastdist.nn._layer import layers_in, named_variables, variables_of
from fastdist.nn._optimizer import Optimizer, following_parameters

Transform: TypeAlias = Callable[[NDArray[Any], _random.Draws], Any]

AVERAGE_DECAY = 0.99
# The statistics are measured on at most this many examples, in batches of at least this many values.
_MEASURED_EXAMPLES, _MEASURED_VALUES = 2048, 1 << 17


class LayerLearner:
    """The `Learner` of an `nn` network, which it starts from rank 0's weights. Creating it is a collective.

    The network and the optimizer are on the device, and work as one with the other ranks', until `close`.
    """

    def __init__(
        self,
        network: nn.Layer,
        optimizer: Optimizer,
        data: Dataset,
        group: Group,
        *,
        batch_size: int,
        device: str = "cpu",
        reproducible: bool = True,
        loss: Loss = nn.softmax_cross_entropy,
        transform: Transform | None = None,
        seed: int = 0,
    ) -> None:
        self.network, self.data, self.loss, self.group = network, data, loss, group
        self._batch_size, self._transform, self._seed = batch_size, transform, seed
        cluster = cluster_of(MultiWorkerMirroredStrategy([device], group, reproducible=reproducible))
        (self._replica,) = cluster.replicas
        with contextlib.ExitStack() as stack:
            for variable in variables_of(network):
                stack.enter_context(storage_of(variable).lent_to(cluster))
            stack.enter_context(following_parameters(optimizer))
            stack.callback(_planner.forget, layers_in(network))
            self.close = stack.pop_all().close
        self.optimizer = divided(optimizer)
        self._layers = layers_in(network)
        self._deferred = any(map(defers_updates, self._layers))
        self._averaged = [v for v in variables_of(network) if is_float(v.dtype) and not storage_of(v).on_read]
        self.average = ExponentialMovingAverage(AVERAGE_DECAY)
        self.average.apply(self._averaged)  # it starts from the first weights
        taken = set(
            self.optimizer.take_over(self.average) if isinstance(self.optimizer, DividedOptimizer) else ()
        )
        self._averaged_whole = [variable for variable in self._averaged if variable not in taken]

    @property
    def learning_rate(self) -> float:
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.optimizer.learning_rate = value

    def state(self) -> dict[str, Any]:
        return {"model": self.network, "optimizer": self.optimizer, "average": self.average}

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float = 1.0) -> float:
        own = self._replica.take_batch(len(batch))
        x, y = self._training_inputs(batch, own, steps_done), self.data.train.targets[batch[own]]
        rate, self.learning_rate = self.learning_rate, self.learning_rate * rate_factor
        try:
            with _random.at_step(self._seed, steps_done):
                loss = self._run(self._learn, x, y, own, steps_done)
        finally:
            self.learning_rate = rate
        self.average.apply(self._averaged_whole, num_updates=steps_done)  # across replicas: it sends nothing
        return float(loss)

    def infer(self, x: NDArray[Any]) -> Array:
        _planner.forget(self._layers)
        return self._run(self.network, self._replica.backend.put(x), False)

    @contextlib.contextmanager
    def measured(self, *, averaged: bool) -> Iterator[None]:
        """For a block, the latest or the averaged weights have statistics to match. A collective."""
        with self.average.swapped() if averaged else contextlib.nullcontext(), remeasured(self._see_sample):
            yield

    def evaluate(self) -> scores.Evaluation:
        """On the whole test set. A collective."""
        data = self.data
        assert data.test is not None
        return scores.evaluate(self.infer, data.inputs, data.targets, self.loss, data.test, self.group)

    def is_sound(self) -> bool:
        """Whether the state is finite, and not so large that the network overflows. A collective."""
        outputs = move(self.infer(self.data.inputs.batch(self.data.train.examples, slice(2))), CPU)
        arrays = [outputs, *map(np.asarray, self._averaged), *self.optimizer.state_dict()["slots"].values()]
        return bool(self.group.all_reduce(np.array([all(np.isfinite(a).all() for a in arrays)]), "min")[0])

    def digest(self) -> str:
        """Of the latest weights and moving statistics, for comparing runs at a glance."""
        digest = hashlib.sha256()
        for variable in variables_of(self.network):
            if not (storage := storage_of(variable)).on_read:
                digest.update(storage.backend.to_host(storage.value).tobytes())
        return digest.hexdigest()[:8]

    def summed_by_rank(self) -> list[str]:
        """The parameters whose `grad` a user's layer has added to by itself."""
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

    def _learn(self, x: Array, y: NDArray[Any], own: slice, steps_done: int) -> Any:
        _planner.forget(self._layers)  # or the last step's activations would lie beside this one's
        outputs = self.network(self._replica.backend.put(x), training=True)
        loss, gradient = global_loss(self.loss, outputs, y, own, self.group)
        _planner.backward([self.network], gradient, input_gradient=False)
        if self._deferred:
            self.network.apply_updates()
        if isinstance(self.optimizer, DividedOptimizer):
            self.optimizer.step(warmed_up(AVERAGE_DECAY, steps_done))
        else:
            self.optimizer.step()
        return loss

    def _see_sample(self) -> None:
        """The same examples in the same batches, whatever the ranks."""
        inputs, examples = self.data.inputs, self.data.train.examples
        sample = examples.sample(_MEASURED_EXAMPLES)
        size = max(self._batch_size, 32, _MEASURED_VALUES // math.prod(inputs.shape))
        count = -(-len(sample) // size)
        for batch in (sample[start::count] for start in range(count)):  # mixed, even if the data is sorted
            self.infer(inputs.batch(examples, batch[self._replica.take_batch(len(batch))]))

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._replica.call(function, args, {})


def transformed(transform: Transform, x: NDArray[Any], random: _random.Draws) -> NDArray[Any]:
    result = transform(x, random)
    if getattr(result, "shape", ())[:1] != (len(x),):
        found = f"shape {result.shape}" if hasattr(result, "shape") else repr(result)[:50]
        raise ValueError(f"transform returned {found}, but must return an array with x's {len(x)} examples.")
    return result
