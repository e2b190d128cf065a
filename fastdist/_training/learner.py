"""The training step and the evaluation, free of files and of the command line."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import nn
from fastdist._averages.ema import ExponentialMovingAverage
from fastdist._backend import CPU, move
from fastdist._comm import Group
from fastdist._data.dataset import Dataset
from fastdist._data.examples import Examples, Scaling
from fastdist._distribute.strategy import Strategy
from fastdist._ops.partition import rows_of
from fastdist._training.models import build_model
from fastdist.nn import _planner
from fastdist.nn._divided import divided
from fastdist.nn._layer import layers_in

OPTIMIZERS = {"adam": nn.Adam, "adamw": nn.AdamW, "adagrad": nn.Adagrad, "sgd": nn.SGD}
LEARNING_RATE = 1e-3
AVERAGE_DECAY = 0.99
_INFERENCE_BATCH = 64


class Learner:
    """A model with its optimizer and its moving average, on one replica per rank."""

    def __init__(
        self,
        strategy: Strategy,
        data: Dataset,
        *,
        model: str = "mlp",
        optimizer: str = "adam",
        learning_rate: float = LEARNING_RATE,
        dtype: str = "float32",
        seed: int = 0,
    ) -> None:
        self.strategy, self.data, self.dtype = strategy, data, dtype
        with strategy.scope():
            self.model = build_model(model, data.example_shape, len(data.classes), dtype=dtype, seed=seed)
            self.optimizer = divided(OPTIMIZERS[optimizer](self.model.parameters(), learning_rate))
            self.average = ExponentialMovingAverage(AVERAGE_DECAY)
        self._variables, self._layers = self.model.variables(), layers_in(self.model)
        self.average.apply(self._variables)  # it starts from the first weights

    def step(self, indices: NDArray[np.int64], steps_done: int) -> float:
        """Learn from one global batch, of which `indices` is this rank's part; give the batch's mean loss."""
        train = self.data.train
        batch = train.examples.batch(indices, self.data.scaling, self.dtype), train.targets[indices]
        (loss,) = self.strategy.local_results(self.strategy.run(self._replica_step, batch))
        self.average.apply(self._variables, num_updates=steps_done)  # across replicas this sends nothing
        return float(loss)

    def _replica_step(self, x: NDArray[Any], targets: NDArray[np.int64]) -> Any:
        _planner.forget(self._layers)  # or the last step's activations would lie beside this one's
        loss, dlogits = nn.softmax_cross_entropy(self.model(x, training=True), targets)
        self.model.backward(dlogits, input_gradient=False)
        self.optimizer.step()
        return loss

    def evaluate(self, group: Group) -> tuple[float, float]:
        """The mean loss and the accuracy on the whole test set. A collective."""
        test, totals = self.data.test, np.zeros(2)
        for rows, logits in logits_of(self._infer, test.examples, self.data.scaling, self.dtype, group):
            targets = test.targets[rows]
            loss, _ = nn.softmax_cross_entropy(logits, targets, reduction="sum")
            totals += np.array([loss, np.count_nonzero(logits.argmax(axis=1) == targets)])
        mean_loss, accuracy = group.all_reduce(totals) / len(test)
        return float(mean_loss), float(accuracy)

    def _infer(self, x: NDArray[Any]) -> Any:
        (logits,) = self.strategy.local_results(self.strategy.run(self.model, (x,), {"training": False}))
        return move(logits, CPU)

    def is_sound(self, group: Group) -> bool:
        """Whether the state is finite, and not so large that the model overflows. A collective."""
        logits = self._infer(self.data.train.examples.batch(slice(2), self.data.scaling, self.dtype))
        arrays = [logits, *map(np.asarray, self._variables), *self.optimizer.state_dict()["slots"].values()]
        return bool(group.all_reduce(np.array([all(np.isfinite(a).all() for a in arrays)]), "min")[0])


def logits_of(
    infer: Callable[[NDArray[Any]], Any], examples: Examples, scaling: Scaling, dtype: str, group: Group
) -> Iterator[tuple[slice, NDArray[Any]]]:
    """This rank's run of the examples, a batch at a time, with their logits."""
    own = rows_of(group.rank, group.size, len(examples))
    for start in range(own.start, own.stop, _INFERENCE_BATCH):
        rows = slice(start, min(start + _INFERENCE_BATCH, own.stop))
        yield rows, infer(examples.batch(rows, scaling, dtype))
