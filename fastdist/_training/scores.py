"""Running a network over many examples, and scoring it. Ranks share the work and get the same numbers."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._backend import CPU, Array, backend_for, move
from fastdist._comm import Group
from fastdist._data.dataset import Inputs, Split
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples
from fastdist._data.targets import Classes, Targets
from fastdist._distribute.cluster import entered
from fastdist._ops.partition import rows_of
from fastdist._training.losses import Loss, is_squared_error

Infer = Callable[[NDArray[Any]], Array]

_BATCH_VALUES = 1 << 16
_LARGEST_OUTPUT = 1e19  # its square is the most that float32 holds


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    overflowed: NDArray[np.int64]  # these examples count as wrong, and have no part in the loss


def outputs_of(
    infer: Infer, inputs: Inputs, examples: Examples, group: Group
) -> Iterator[tuple[slice, Array]]:
    """This rank's run of the batches. Their bounds depend on the data alone."""
    size = min(max(_BATCH_VALUES // math.prod(inputs.shape), 32), 1024)
    starts = range(0, len(examples), size)
    for start in starts[rows_of(group.rank, group.size, len(starts))]:
        rows = slice(start, min(start + size, len(examples)))
        with np.errstate(all="ignore"):
            outputs = infer(inputs.batch(examples, rows))
        yield rows, outputs


def overflows(outputs: NDArray[Any]) -> NDArray[np.bool_]:
    return ~(np.abs(outputs, dtype=np.float64) < _LARGEST_OUTPUT).all(axis=tuple(range(1, outputs.ndim)))


def overflow_error(examples: Examples, row: int) -> DataError:
    return DataError(
        f"example {examples.place_of(row)} of {examples.name} overflows the model. Check its values, and "
        "that it is in the units of the training data."
    )


def evaluate(
    infer: Infer, inputs: Inputs, targets: Targets, loss: Loss | None, split: Split, group: Group
) -> Evaluation:
    """A collective."""
    measures_errors = is_squared_error(loss) and split.targets.ndim <= 2
    width = 1 if isinstance(targets, Classes) else math.prod(split.targets.shape[1:]) * measures_errors
    tables = [
        np.empty((0, 2 + width))
    ]  # for each example: its loss, whether it overflowed, and its prediction
    for rows, outputs in outputs_of(infer, inputs, split.examples, group):
        host, y = move(outputs, CPU), split.targets[rows]
        table = np.zeros((len(y), 2 + width))
        table[:, 1] = bad = overflows(host)
        if isinstance(targets, Classes):
            table[:, 0], _ = CPU.cross_entropy(host.astype(np.float64), y)
            table[:, 2] = np.where(bad, -1, host.argmax(axis=1))
        elif loss is not None and not bad.all():
            backend = backend_for(outputs)
            with entered(None), backend.activate(), np.errstate(all="ignore"):
                table[:, 0] = float(loss(backend.put(host[~bad]), backend.put(y[~bad]))[0])
            table[:, 2:] = host.reshape(len(y), -1)[:, :width]
        tables.append(table)
    table = group.all_gather(np.concatenate(tables))
    good = table[:, 1] == 0
    scores: dict[str, Any] = {"loss": float(table[good, 0].mean()) if good.any() else math.nan}
    if isinstance(targets, Classes):
        scores["accuracy"] = float(np.mean(table[:, 2] == split.targets))
        scores["predicted"] = table[:, 2].astype(np.int64)
    elif measures_errors and good.any():
        truth = split.targets.reshape(len(table), -1)
        scores |= _errors(targets.in_units(table[good, 2:]), targets.in_units(truth[good].astype(np.float64)))
    return Evaluation(scores, np.flatnonzero(~good))


def _errors(predictions: NDArray[Any], truth: NDArray[Any]) -> dict[str, Any]:
    """With several targets, the mean squared error is over all, and R² is the mean of each one's."""
    squares, variances = np.square(predictions - truth).mean(axis=0), truth.var(axis=0)
    explained = np.where(variances > 0, 1 - squares / np.where(variances > 0, variances, 1), squares == 0)
    scores: dict[str, Any] = {"rmse": math.sqrt(squares.mean()), "r2": float(explained.mean())}
    return scores | (
        {"rmse_by_target": np.sqrt(squares), "r2_by_target": explained} if len(squares) > 1 else {}
    )


def by_class(truth: NDArray[np.int64], predicted: NDArray[np.int64], classes: int) -> dict[str, Any]:
    """A class that is never predicted has a precision of 0, and one that never occurs a recall of 0."""
    confusion = np.zeros((classes, classes), np.int64)
    np.add.at(confusion, (truth, predicted), 1)
    right = confusion.diagonal()
    precision, recall = (
        right / np.bincount(numbers, minlength=classes).clip(1) for numbers in (predicted, truth)
    )
    return {"precision": precision, "recall": recall, "confusion_matrix": confusion}


def summary(scores: dict[str, Any]) -> str:
    if "accuracy" in scores:
        return f"accuracy {scores['accuracy']:.2%}"
    return (
        f"RMSE {scores['rmse']:.4g}, R² {scores['r2']:.4f}"
        if "r2" in scores
        else f"loss {scores['loss']:.4f}"
    )
