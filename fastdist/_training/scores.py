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
from fastdist._data.moments import total
from fastdist._data.targets import Classes, Targets
from fastdist._data.weights import BALANCED
from fastdist._distribute.cluster import entered
from fastdist._ops.partition import rows_of
from fastdist._training.losses import Loss, is_squared_error
from fastdist._wording import listed, setting

Infer = Callable[[NDArray[Any]], Array]

_BATCH_INPUTS, _BATCH_OUTPUTS = 1 << 16, 1 << 22  # in values
_LARGEST_OUTPUT = 1e19  # its square is the most that float32 holds


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    overflowed: NDArray[np.int64]  # these examples count as wrong, and have no part in the loss
    predictions: NDArray[Any]  # the classes' numbers; or rows of outputs, which are empty for a field
    margins: NDArray[np.float64] | None = None  # of two classes: the second's output less the first's


def outputs_of(
    infer: Infer, inputs: Inputs, targets: Targets, examples: Examples, group: Group
) -> Iterator[tuple[slice, Array]]:
    """Run this rank's share of the batches. Their bounds depend on the data alone."""
    size = min(max(_BATCH_INPUTS // math.prod(inputs.shape), 32), 1024, most_rows(targets))
    starts = range(0, len(examples), size)
    for start in starts[rows_of(group.rank, group.size, len(starts))]:
        rows = slice(start, min(start + size, len(examples)))
        with np.errstate(all="ignore"):
            outputs = infer(inputs.batch(examples, rows))
        yield rows, outputs


def most_rows(targets: Targets) -> int:
    """Return how many examples to infer at once, for their outputs to stay small."""
    size = len(targets.labels) if isinstance(targets, Classes) else math.prod(targets.shape)
    return max(1, _BATCH_OUTPUTS // size)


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
    """Score the examples. Their weights, if they have any, count in the loss alone. A collective."""
    squared, is_field = is_squared_error(loss), split.targets.ndim > 2
    # For each example: its loss; whether it overflowed; and what the scores need of its outputs.
    width = 2 if isinstance(targets, Classes) or is_field else math.prod(split.targets.shape[1:])
    tables = [np.empty((0, 2 + width))]
    for rows, outputs in outputs_of(infer, inputs, targets, split.examples, group):
        host, y = move(outputs, CPU), split.targets[rows]
        table = np.zeros((len(y), 2 + width))
        table[:, 1] = bad = overflows(host)
        with np.errstate(all="ignore"):
            if isinstance(targets, Classes):
                table[:, 0], _ = CPU.cross_entropy(host := host.astype(np.float64), y)
                table[:, 2], table[:, 3] = np.where(bad, -1, host.argmax(axis=1)), host[:, 1] - host[:, 0]
            elif squared:
                errors = host.reshape(len(y), -1).astype(np.float64) - y.reshape(len(y), -1)
                table[:, 0] = total((errors * errors).T) / errors.shape[1]
            elif loss is not None and not bad.all():
                backend = backend_for(outputs)
                with entered(None), backend.activate():
                    table[:, 0] = float(loss(backend.put(host[~bad]), backend.put(y[~bad]))[0])
            if squared and is_field:
                table[:, 2] = np.abs(errors).mean(axis=1)
            elif not isinstance(targets, Classes) and not is_field and host[0].size == width:
                table[:, 2:] = host.reshape(len(y), -1)
        tables.append(table)
    table = group.all_gather(np.concatenate(tables))
    good, overflowed = table[:, 1] == 0, np.flatnonzero(table[:, 1])
    weights = good * (1.0 if split.weights is None else split.weights)
    mean = total(np.where(good, table[:, 0], 0) * weights) / total(weights) if weights.any() else math.nan
    scores: dict[str, Any] = {"loss": float(mean)}
    if isinstance(targets, Classes):
        scores["accuracy"] = float(np.mean(table[:, 2] == split.targets))
        margins = table[:, 3] if len(targets.labels) == 2 else None
        return Evaluation(scores, overflowed, table[:, 2].astype(np.int64), margins)
    if squared and good.any() and is_field:
        scores |= _field_errors(table[good, 0].mean(), table[good, 2].mean(), split.targets, good)
    elif squared and good.any():
        truth = split.targets.reshape(len(table), -1)
        scores |= _errors(targets.in_units(table[good, 2:]), targets.in_units(truth[good].astype(np.float64)))
    return Evaluation(scores, overflowed, table[:, : 0 if is_field else None][:, 2:])


def _errors(predictions: NDArray[Any], truth: NDArray[Any]) -> dict[str, Any]:
    """With several targets, the mean errors are over all, and R² is the mean of each one's."""
    squares, sizes = np.square(predictions - truth).mean(axis=0), np.abs(predictions - truth).mean(axis=0)
    explained = _explained(squares, truth.var(axis=0))
    scores = {"rmse": math.sqrt(squares.mean()), "r2": float(explained.mean()), "mae": float(sizes.mean())}
    each = {"rmse_by_target": np.sqrt(squares), "r2_by_target": explained, "mae_by_target": sizes}
    return {**scores, **(each if len(squares) > 1 else {})}


def _field_errors(square: float, size: float, truth: NDArray[Any], good: NDArray[np.bool_]) -> dict[str, Any]:
    """All of a field's values count as one target."""
    rows = (truth[row] for row in np.flatnonzero(good))
    means, variances = np.transpose([(row.mean(dtype=np.float64), row.var(dtype=np.float64)) for row in rows])
    r2 = _explained(square, variances.mean() + means.var())
    return {"rmse": math.sqrt(square), "r2": float(r2), "mae": float(size)}


def _explained(squares: Any, variances: Any) -> NDArray[np.float64]:
    return np.where(variances > 0, 1 - squares / np.where(variances > 0, variances, 1), squares == 0)


def in_full(found: Evaluation, targets: Targets, truth: NDArray[Any]) -> dict[str, Any]:
    """Add the scores that a classifier needs beside its accuracy.

    A class that is never predicted has a precision of 0, and one that never occurs a recall of 0.
    """
    if not isinstance(targets, Classes):
        return found.scores
    predicted = found.predictions
    occurs, chosen, right = (
        np.bincount(numbers, minlength=len(targets.labels))
        for numbers in (truth, predicted[predicted >= 0], truth[truth == predicted])
    )
    scores = found.scores | {
        "baseline_accuracy": float(occurs.max() / len(truth)),
        "never_predicted": targets.labels[(occurs > 0) & (chosen == 0)],
        "precision": right / chosen.clip(1),
        "recall": right / occurs.clip(1),
    }
    if found.margins is not None and occurs.all():
        margins = np.where(predicted < 0, np.where(truth == 1, -np.inf, np.inf), found.margins)
        others = np.sort(margins[truth == 0])
        below = sum(np.searchsorted(others, margins[truth == 1], side).sum() for side in ("left", "right"))
        scores["auc"] = float(below / 2 / occurs[0] / occurs[1])  # a tie counts half
    return scores


def summary(scores: dict[str, Any]) -> str:
    if "accuracy" in scores:
        return f"accuracy {scores['accuracy']:.2%}"
    if "r2" in scores:
        return f"RMSE {scores['rmse']:.4g}, R² {scores['r2']:.4f}"
    return f"loss {scores['loss']:.4f}"


def remarks(scores: dict[str, Any], *, weighted: bool = False) -> list[str]:
    """Return what a reader needs beside the `summary` of the scores `in_full`."""
    forms = {
        "mae": "MAE {:.4g}",
        "auc": "AUC {:.4f}",
        "baseline_accuracy": "always guessing the commonest class gives {:.2%}",
    }
    found = [form.format(scores[name]) for name, form in forms.items() if name in scores]
    if "never_predicted" in scores and (unused := scores["never_predicted"].tolist()):
        fix = f" (try training with {setting('weights', BALANCED)})" * (not weighted)
        found.append(f"never predicted: {listed((repr(label)[:60] for label in unused), 10)}{fix}")
    return found
