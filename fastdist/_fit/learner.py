"""The training step of an `nn` network, free of files and of the command line."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _core
from fastdist._averages.ema import ExponentialMovingAverage
from fastdist._averages.remeasuring import using_statistics
from fastdist._backend import CPU, Array, Statistics, move
from fastdist._backend.arrays import is_float
from fastdist._checkpoint.tree import is_tensor, to_numpy
from fastdist._comm.sums import Sums
from fastdist._comm.tree import count_grains, grains_of
from fastdist._data.dataset import Dataset, Split
from fastdist._data.examples import Examples
from fastdist._fit import attributes
from fastdist._fit.protocols import Description, FitArguments, Transform
from fastdist._model import scores
from fastdist._model.losses import global_loss, is_cross_entropy, name_of
from fastdist._model.protocols import Weights
from fastdist._ops.average import warmed_up
from fastdist._strategy.presets import MultiWorkerMirroredStrategy
from fastdist._strategy.step import Step
from fastdist._strategy.storage import Storage, storage_of
from fastdist._util import randomness
from fastdist._util.wording import setting
from fastdist.nn import _plan
from fastdist.nn._layer import layers_in, named_variables, variables_of
from fastdist.nn._layers.batch_norm import defers_updates
from fastdist.nn._optimizer import relocate, settings_of, trainers_step

AVERAGE_DECAY = 0.99
# The statistics are measured on at most this many examples, in batches of at least this many values.
_MEASURED_EXAMPLES, _MEASURED_VALUES = 2048, 1 << 17
# The arguments that an optimizer's attributes hold, where dropping the underscore does not give them.
_ARGUMENTS = {"_max_norm": "max_grad_norm"}


class LayerLearner:
    """The `Learner` of an `nn` network, which it starts from rank 0's weights. Creating it is a collective.

    The network and the optimizer are on the device, and work as one with the other ranks', until `close`.
    """

    def __init__(self, call: FitArguments, data: Dataset) -> None:
        network, optimizer, group = call.network, call.optimizer, call.group
        self.network, self.data, self.loss, self.group = network, data, call.loss, group
        self._call = call
        self._batch_size, self._seed = call.settings.batch_size, call.settings.seed
        self._transform = call.transform
        strategy = MultiWorkerMirroredStrategy([call.device], group, reproducible=call.wants_same_bits)
        cluster = strategy._cluster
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

    def describe(self) -> Description:
        return describe(self._call)

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        stored_as = {_argument(name): name for name in vars(self.optimizer)}
        for name, value in settings.items():
            setattr(self.optimizer, stored_as.get(name, name), value)

    def gather_state(self) -> None:
        self._keep_on_first_rank(self._totals())

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._keep_on_first_rank({name: storage.value for name, storage in self._shared_sums().items()})

    def weights(self) -> Weights:
        totals = {name: np.array(move(total, CPU)) for name, total in self._totals().items()}
        return self.network.state_dict() | totals

    def hidden_state(self, given: Mapping[str, Any]) -> Weights:
        return {}  # a layer keeps its state in variables

    def load_weights(self, weights: Weights) -> None:
        self.network.load_state_dict(weights)

    def calling_back(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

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

    def evaluate(self, split: Split, *, keep_outputs: bool = False) -> scores.Evaluation:
        data = self.data
        return scores.evaluate(
            self.infer, data.inputs, data.targets, self.loss, split, self.group, keep_outputs=keep_outputs
        )

    def probe(self) -> NDArray[Any]:
        outputs = self.infer(self.data.inputs.batch(self.data.train.examples, slice(2)))
        return np.array(move(outputs, CPU))

    def is_finite(self) -> bool:
        arrays = [*map(np.asarray, self._averaged), *self.optimizer.state_dict()["slots"].values()]
        return all(np.isfinite(array).all() for array in arrays)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for variable in variables_of(self.network):
            storage = storage_of(variable)
            if not storage.on_read:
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

    def _shared_sums(self) -> dict[str, Storage]:
        """Return the variables of a user's layers whose value is the sum of the ranks' own."""
        storages = {name: storage_of(variable) for name, variable in named_variables(self.network).items()}
        return {name: storage for name, storage in storages.items() if storage.is_sum_of_shares}

    def _totals(self) -> dict[str, Array]:
        return {name: self.group.all_reduce(storage.value) for name, storage in self._shared_sums().items()}

    def _keep_on_first_rank(self, totals: dict[str, Array]) -> None:
        for name, storage in self._shared_sums().items():
            share = 1 if self.group.rank == 0 else 0
            storage.set(totals[name] * share)

    def _parts(self) -> dict[str, Any]:
        return {"model": self.network, "optimizer": self.optimizer, "average": self.average}

    def _training_inputs(self, batch: NDArray[np.int64], own: slice, steps_done: int) -> Array:
        inputs, examples, rows = self.data.inputs, self.data.train.examples, own.stop - own.start
        if self._transform is None:
            return inputs.batch(examples, batch[own])
        # A transform never sees an empty batch: a rank without examples learns the shape from another's.
        x = inputs.batch(examples, batch[own] if rows else batch[:1])
        random = randomness.Draws(self._seed, steps_done, own.start, len(x))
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
        y = train.targets[rows]
        weights = None if train.weights is None else train.weights[rows]
        step = self._begin(True, len(batch))
        plan = _plan.plan_of(self.network)
        step.keys = randomness.keys_for(self._seed, randomness.DROPOUT, steps_done)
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
            own_rows = batch[self._replica.rows_of(len(batch))]
            self.infer(inputs.batch(examples, own_rows), len(batch), measured)
        return measured


def describe(call: FitArguments) -> Description:
    """Describe the call's network, optimizer and loss as they are now."""
    network, optimizer = call.network, call.optimizer
    held, rule = settings_of(optimizer)
    trained = {parameter for parameter in held if not storage_of(parameter).frozen}
    variables = named_variables(network)
    settings = {_argument(name): value for name, value in attributes.plain_attributes(optimizer).items()}
    settings.pop("slot_names", None)
    loss = "softmax_cross_entropy" if is_cross_entropy(call.loss) else name_of(call.loss)
    return Description(
        parameters=sum(math.prod(parameter.shape) for parameter in network.parameters()),
        dtype=_dtype_of(network),
        variables=[(name, v.shape, v.dtype.name, v in trained) for name, v in variables.items()],
        optimizer=rule["optimizer"],
        optimizer_settings=settings | {"number of parameters": len(held)},
        loss=loss or "your own",
    )


def _argument(attribute: str) -> str:
    return _ARGUMENTS.get(attribute, attribute.removeprefix("_"))


def batches_to_measure(examples: Examples, size: int) -> list[NDArray[np.int64]]:
    """Return the batches for batch norm's statistics. Each is mixed, even if the data is sorted."""
    sample = examples.sample(_MEASURED_EXAMPLES)
    count = math.ceil(len(sample) / size)
    return [sample[start::count] for start in range(count)]


def transformed(transform: Transform, x: NDArray[Any], random: randomness.Draws) -> NDArray[Any]:
    result = transform(x, random)
    if is_tensor(result):
        result = to_numpy(result)
    if getattr(result, "shape", ())[:1] != (len(x),):
        found = f"shape {result.shape}" if hasattr(result, "shape") else repr(result)[:50]
        raise ValueError(f"transform returned {found}, but must return an array with x's {len(x)} examples.")
    return result


def _dtype_of(network: Any) -> str:
    """Return the dtype of the network's first floating-point variable."""
    return next((v.dtype.name for v in variables_of(network) if is_float(v.dtype)), "float32")
