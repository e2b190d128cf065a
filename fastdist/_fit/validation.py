"""Scoring a run's network on its held-out and test examples, and choosing the weights of its model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.dataset import Split
from fastdist._fit import callbacks, stopping
from fastdist._fit.history import Line
from fastdist._fit.protocols import Learner
from fastdist._model import scores
from fastdist._model.protocols import Weights
from fastdist._model.scores import Evaluation
from fastdist._util.wording import warn


class DivergedError(Exception):
    """The network's numbers are no longer finite. The argument is the symptom."""


class Validation:
    """Scores a learner, and keeps its best weights. The methods are collectives.

    `probe` returns the network's outputs for two examples.
    """

    def __init__(
        self,
        learner: Learner,
        metrics: Mapping[str, Callable[[Any, Any], Any]],
        probe: Callable[[], NDArray[Any]],
    ) -> None:
        self._learner, self._data, self._metrics, self._probe = learner, learner.data, metrics, probe
        self.best: Weights | None = None  # the averaged weights with the least held-out loss
        self.averaged: Evaluation | None = None  # the present averaged weights' test scores, if known
        self._warned = False

    def is_sound(self) -> bool:
        """Return whether the state is finite, and not so large that the network overflows."""
        outputs = self._probe()
        largest = outputs.reshape(len(outputs), -1).max(axis=1)  # masked logits may be -inf
        is_sound = bool(np.isfinite(largest).all()) and self._learner.is_finite()
        return bool(self._learner.group.all_reduce(np.array([is_sound]), "min")[0])

    def try_metrics(self) -> None:
        """Compute the user's metrics once, so that a wrong one is found before the first step."""
        if self._metrics and self._data.test is not None:
            self._own_metrics(self._learner.evaluate(self._data.test, keep_outputs=True))

    def measure(self, history: Sequence[Line]) -> tuple[dict[str, float], Line]:
        """Return the built-in scores and the user's own, for the line that will follow the history."""
        held_out, test = self._data.held_out, self._data.test
        found = {}
        if held_out is None and test is None:
            return {}, {}
        with self._learner.measured(averaged=True):
            if held_out is not None:
                found[stopping.HELD_OUT] = self._score(held_out).scores["loss"]
                if stopping.best_line([*history, found]) is found:
                    self.best = self._learner.weights()
            if test is None:
                return found, {}
            self.averaged = self._score(test)
        with self._learner.measured(averaged=False):
            latest = self._score(test, keep_outputs=bool(self._metrics))
        return found | _test_metrics(latest, self.averaged), self._own_metrics(latest)

    def choose(self) -> tuple[Weights, Evaluation | None]:
        """Return the model's weights with their test scores, and leave the latest in the network.

        Both get batch-norm statistics to match.
        """
        learner, test = self._learner, self._data.test
        with learner.measured(averaged=False):
            latest = learner.weights()
        evaluation = None
        if self.best is not None:
            self._load(self.best)
            weights = copy.copy(self.best)
            if test is not None:
                evaluation = self._score(test)
        else:
            with learner.measured(averaged=True):
                weights = learner.weights()
                if test is not None:
                    evaluation = self.averaged or self._score(test)
        self._load(latest)
        return weights, evaluation

    def _load(self, weights: Weights) -> None:
        self._learner.group.barrier()  # ranks may share memory that the others are still reading
        self._learner.load_weights(weights)

    def _own_metrics(self, found: Evaluation) -> Line:
        if not self._metrics:
            return {}
        return callbacks.measure(self._metrics, found.outputs, found.y, self._learner.group)

    def _score(self, split: Split, *, keep_outputs: bool = False) -> Evaluation:
        """Score the network as it is now."""
        found = self._learner.evaluate(split, keep_outputs=keep_outputs)
        overflowed = len(found.overflowed)
        if overflowed == len(split) or (overflowed and not self.is_sound()):
            name = "test" if split is self._data.test else "held-out"
            raise DivergedError(f"the network overflows on the {name} set")
        if overflowed and not self._warned and self._learner.group.rank == 0:
            self._warned = True
            error = scores.overflow_error(split.examples, found.overflowed[0])
            warn(f"{error} It counts as wrong, and has no part in the loss.")
        return found


def _test_metrics(latest: Evaluation, averaged: Evaluation) -> dict[str, float]:
    names = [name for name in ("accuracy", "rmse", "r2") if name in latest.scores]
    is_field = latest.predictions.shape[1:] == (0,)
    metrics = {f"test_{name}": latest.scores[name] for name in ("loss", *names)}
    averaged_names = ["loss", *names] if is_field or not names else names
    return metrics | {f"ema_test_{name}": averaged.scores[name] for name in averaged_names}
