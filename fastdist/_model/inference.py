"""Using a trained network on examples in the user's units. A group's ranks share the work."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import nn
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Split
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples
from fastdist._data.targets import Classes
from fastdist._model import scores
from fastdist._model.adapters import model_adapter_of
from fastdist._model.errors import SettingError
from fastdist._model.losses import is_squared_error
from fastdist._model.model_file import Trained
from fastdist._util.wording import warn


def predictions(
    trained: Trained, examples: Examples, group: Group, *, probabilities: bool = False
) -> NDArray[Any]:
    """Return the values, the classes' numbers, or else each class's probability."""
    targets = trained.targets
    if probabilities and not isinstance(targets, Classes):
        raise SettingError("This model predicts values, not classes, so it has no probabilities.")

    def results_of(outputs: NDArray[Any]) -> NDArray[Any]:
        if not isinstance(targets, Classes):
            return outputs
        if not probabilities:
            return outputs.argmax(axis=1)
        weights = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    infer = _inference_with(trained)
    may_be_masked = isinstance(targets, Classes) or not (targets.means or is_squared_error(trained.loss))
    # One example gives the shape, which this rank may have no batch to show.
    with np.errstate(all="ignore"):  # an overflow is reported below
        x = trained.inputs.batch(examples, slice(1))
    if len(x) == 0:
        x = np.zeros((1, *x.shape[1:]), x.dtype)
    parts = [results_of(infer(x))[:0]]
    with failing_together(group, DataError):
        for rows, outputs in scores.outputs_of(infer, trained.inputs, targets, examples, group):
            overflowed = np.flatnonzero(scores.overflows(outputs, masked=may_be_masked))
            if overflowed.size:
                raise scores.overflow_error(examples, rows.start + overflowed[0])
            parts.append(results_of(outputs))
    joined = group.all_gather(np.concatenate(parts))
    return joined if isinstance(targets, Classes) else targets.decode(joined)


def evaluation(trained: Trained, split: Split, group: Group, most_classes: int) -> dict[str, Any]:
    """Return all the scores, with a confusion matrix if there are no more than so many classes."""
    targets = trained.targets
    # A classifier is scored by the plain cross entropy, since its file could not hold another loss.
    loss = nn.softmax_cross_entropy if isinstance(targets, Classes) else trained.loss
    if loss is None:
        raise SettingError(
            "This model was trained with a loss of your own, which its file cannot hold. "
            "Apply that to the result of predict."
        )
    examples = split.examples
    if len(examples) == 0:
        raise DataError(f"{examples.name} has no examples, so there is nothing to score.")
    if trained.trained_on == examples.identity() and group.rank == 0:
        warn(
            f"{examples.name} is the data that the model was trained on, so training rows are among these "
            "and the scores flatter it. The run's log has those of the test examples.",
            stacklevel=3,
        )
    found = model_adapter_of(trained.network).evaluate(
        trained.network, trained.inputs, targets, loss, split, group
    )
    if found.overflowed.size:
        raise scores.overflow_error(examples, found.overflowed[0])
    result = scores.in_full(found, targets)
    if isinstance(targets, Classes) and len(targets.labels) <= most_classes:
        result["confusion_matrix"] = np.zeros((len(targets.labels),) * 2, np.int64)
        np.add.at(result["confusion_matrix"], (split.targets, found.predictions), 1)
    return result


def _inference_with(trained: Trained) -> scores.Infer:
    return model_adapter_of(trained.network).inference(trained.network, trained.inputs)
