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
from fastdist._model.losses import Loss, is_cross_entropy, is_squared_error
from fastdist._ops.partitioning import rows_of
from fastdist._strategy.cluster import entered
from fastdist._util.wording import listed, setting

Infer = Callable[[NDArray[Any]], Array]

_BATCH_INPUTS, _BATCH_OUTPUTS = 1 << 16, 1 << 22  # in values
_LARGEST_OUTPUT = 1e19  # its square is the most that float32 holds


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    overflowed: NDArray[np.int64]  # these examples count as wrong, and have no part in the loss
    predictions: NDArray[Any]  # the classes' numbers; or rows of outputs, which are empty for a field
    margins: NDArray[np.float64] | None = None  # of two classes: the second's output less the first's
    labels: NDArray[np.int64] | None = None  # the true classes' numbers, negative where one does not count
    outputs: Any = None  # of all the examples, with their y, if they were asked for
    y: Any = None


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


def overflows(outputs: NDArray[Any], *, masked: bool) -> NDArray[np.bool_]:
    """Return which examples overflow. Outputs that may be `masked`, such as logits, may have some -inf."""
    axes = tuple(range(1, outputs.ndim))
    sizes = np.abs(outputs.max(axis=axes), dtype=np.float64)
    if not masked:
        sizes = np.maximum(sizes, np.abs(outputs.min(axis=axes), dtype=np.float64))
    return ~(sizes < _LARGEST_OUTPUT)


def overflow_error(examples: Examples, row: int) -> DataError:
    return DataError(
        f"example {examples.place_of(row)} of {examples.name} overflows the model. Check its values, and "
        "that it is in the units of the training data."
    )


def evaluate(
    infer: Infer,
    inputs: Inputs,
    targets: Targets,
    loss: Loss | None,
    split: Split,
    group: Group,
    *,
    keep_outputs: bool = False,
) -> Evaluation:
    """Score a network of arrays. The examples' weights, if any, count in the loss alone. A collective."""
    squared = is_squared_error(loss)
    is_built_in = squared or (loss is not None and isinstance(targets, Classes) and is_cross_entropy(loss))
    kept = []
    sheet = ScoreSheet(targets, squared=squared)
    for rows, outputs in outputs_of(infer, inputs, targets, split.examples, group):
        host, y = move(outputs, CPU), split.targets[rows]
        good = ~sheet.overflows(host)
        own_loss = None
        if loss is not None and not is_built_in and good.any():
            backend = backend_for(outputs)
            with entered(None), backend.activate(), np.errstate(all="ignore"):
                mean = float(loss(backend.put(host[good]), backend.put(y[good]))[0])
            own_loss = mean * good.sum(), good.sum()
        sheet.add(host, y, good, None if split.weights is None else split.weights[rows], own_loss)
        if keep_outputs:
            kept.append(host.copy())
    found = sheet.evaluation(group)
    if not keep_outputs:
        return found
    with np.errstate(all="ignore"):  # a rank without a batch needs the outputs' shape too
        kept = kept or [move(infer(inputs.batch(split.examples, slice(1))), CPU)[:0]]
    outputs, y = group.all_gather(np.concatenate(kept)), split.targets.copy()
    if not isinstance(targets, Classes):
        outputs, y = targets.decode(outputs), targets.decode(y)
    return found._replace(outputs=outputs, y=y)


class ScoreSheet:
    """Keeps a few numbers for each example that this rank scores, so that no batch's outputs need stay."""

    def __init__(self, targets: Targets, *, squared: bool) -> None:
        self._targets, self._squared = targets, squared
        # Whole rows of outputs are kept for errors by target, and for a table's test rows.
        self._width = 0
        if not isinstance(targets, Classes) and len(targets.shape) < 2 and (squared or targets.means):
            self._width = math.prod(targets.shape)
        names = ["loss", "count", "overflowed"]
        if isinstance(targets, Classes):
            names += ["label", "prediction", "margin"]
        elif squared:
            names += ["size", "square", "error", "mean", "variance"]
        rows = [(name, float, (self._width,)) for name in ("outputs", "truth")]
        self._dtype = np.dtype([(name, float) for name in names] + rows)
        self._tables = [np.empty(0, self._dtype)]

    def overflows(self, outputs: NDArray[Any]) -> NDArray[np.bool_]:
        return overflows(outputs, masked=not self._squared and not self._width)

    def add(
        self,
        outputs: NDArray[Any],
        y: Any,
        good: NDArray[np.bool_],
        weights: NDArray[np.float64] | None,
        own_loss: tuple[float, float] | None,
    ) -> None:
        """Enter a batch, of which the `good` examples did not overflow. A negative label does not count.

        `own_loss` is the sum of those examples' losses, and what it is to be divided by. Without it, the
        loss is the plain cross entropy or squared error.
        """
        table = np.zeros(len(good), self._dtype)
        table["overflowed"] = ~good
        with np.errstate(all="ignore"):
            if isinstance(self._targets, Classes):
                self._enter_classes(table, outputs.astype(np.float64), y, good)
            elif self._squared:
                self._enter_errors(table, outputs.reshape(len(good), -1), y.reshape(len(good), -1))
            if self._width and outputs[0].size == self._width:
                table["outputs"] = outputs.reshape(len(good), -1)
            counts = table["count"] * good * (1.0 if weights is None else weights)
            table["loss"], table["count"] = np.where(counts > 0, table["loss"] * counts, 0), counts
        if own_loss is not None:
            table["loss"], table["count"] = 0, 0
            table["loss"][0], table["count"][0] = own_loss
        self._tables.append(table)

    def evaluation(self, group: Group) -> Evaluation:
        """Score all the ranks' examples. A collective."""
        own = np.concatenate(self._tables)
        columns = own.view(float).reshape(len(own), self._dtype.itemsize // 8)
        table = group.all_gather(columns).view(self._dtype)[:, 0]
        good, overflowed = table["overflowed"] == 0, np.flatnonzero(table["overflowed"])
        count = total(table["count"].copy())
        scores: dict[str, Any] = {"loss": float(total(table["loss"].copy()) / count) if count else math.nan}
        targets = self._targets
        if isinstance(targets, Classes):
            labels, predictions = table["label"].astype(np.int64), table["prediction"].astype(np.int64)
            counted = labels >= 0
            scores["accuracy"] = float((predictions == labels)[counted].sum() / max(1, counted.sum()))
            margins = table["margin"] if len(targets.labels) == 2 else None
            return Evaluation(scores, overflowed, predictions, margins, labels)
        has_rows = self._width and (not self._squared or (table["size"] == self._width).all())
        if self._squared and good.any() and has_rows:
            scores |= _errors(
                targets.in_units(table["outputs"][good]), targets.in_units(table["truth"][good])
            )
        elif self._squared and good.any():
            scores |= _field_errors(table[good])
        return Evaluation(scores, overflowed, table["outputs"][:, : self._width if has_rows else 0])

    def _enter_classes(self, table: Any, logits: NDArray[Any], y: Any, good: NDArray[np.bool_]) -> None:
        table["loss"], _ = CPU.cross_entropy(logits, y.clip(0))
        table["count"], table["label"] = y >= 0, y
        table["prediction"] = np.where(good, logits.argmax(axis=1), -1)
        table["margin"] = logits[:, 1] - logits[:, 0]

    def _enter_errors(self, table: Any, outputs: NDArray[Any], y: NDArray[Any]) -> None:
        assert not isinstance(self._targets, Classes)
        errors, size = outputs.astype(np.float64) - y, y.shape[1]
        table["loss"] = table["square"] = total((errors * errors).T) / size
        table["size"], table["count"] = size, size / math.prod(self._targets.shape)
        table["error"] = np.abs(errors).mean(axis=1)
        table["mean"], table["variance"] = y.mean(axis=1, dtype=float), y.var(axis=1, dtype=float)
        if size == self._width:
            table["truth"] = y


def _errors(predictions: NDArray[Any], truth: NDArray[Any]) -> dict[str, Any]:
    """Return the RMSE, the MAE and R². With several targets, R² is the mean of each one's."""
    squares, sizes = np.square(predictions - truth).mean(axis=0), np.abs(predictions - truth).mean(axis=0)
    explained = _r2(squares, truth.var(axis=0))
    scores = {"rmse": math.sqrt(squares.mean()), "r2": float(explained.mean()), "mae": float(sizes.mean())}
    if len(squares) > 1:
        return scores | {
            "rmse_by_target": np.sqrt(squares),
            "r2_by_target": explained,
            "mae_by_target": sizes,
        }
    return scores


def _field_errors(table: NDArray[Any]) -> dict[str, Any]:
    """Return the same scores for outputs of several axes, all of whose values count as one target."""
    square, error, mean, variance = (
        np.average(table[name], weights=table["size"]) for name in ("square", "error", "mean", "variance")
    )
    variance += np.average(np.square(table["mean"] - mean), weights=table["size"])
    return {"rmse": math.sqrt(square), "r2": float(_r2(square, variance)), "mae": float(error)}


def _r2(squares: Any, variances: Any) -> NDArray[np.float64]:
    """Return R². That of a constant target is 1 if it is predicted exactly, and otherwise 0."""
    varies = variances > 0
    divisors = np.where(varies, variances, 1)
    return np.where(varies, 1 - squares / divisors, squares == 0)


def in_full(found: Evaluation, targets: Targets) -> dict[str, Any]:
    """Add the scores that a classifier needs beside its accuracy.

    A class that is never predicted has a precision of 0, and one that never occurs a recall of 0.
    """
    if not isinstance(targets, Classes) or found.labels is None:
        return found.scores
    counted = found.labels >= 0
    truth, predicted = found.labels[counted], found.predictions[counted]
    classes = len(targets.labels)
    occurs = np.bincount(truth, minlength=classes)
    chosen = np.bincount(predicted[predicted >= 0], minlength=classes)
    right = np.bincount(truth[truth == predicted], minlength=classes)
    scores = found.scores | {
        "baseline_accuracy": float(occurs.max() / len(truth)),
        "never_predicted": targets.labels[(occurs > 0) & (chosen == 0)],
        "precision": right / chosen.clip(1),
        "recall": right / occurs.clip(1),
    }
    if found.margins is not None and occurs.all():
        worst_margins = np.where(truth == 1, -np.inf, np.inf)  # for the examples that overflowed
        margins = np.where(predicted < 0, worst_margins, found.margins[counted])
        scores["auc"] = _area_under_roc(margins[truth == 1], margins[truth == 0])
    return scores


def _area_under_roc(positives: NDArray[np.float64], negatives: NDArray[np.float64]) -> float:
    """Return the share of pairs in which the positive example has the larger margin. A tie counts half."""
    negatives = np.sort(negatives)
    below = np.searchsorted(negatives, positives, "left").sum()
    below_or_tied = np.searchsorted(negatives, positives, "right").sum()
    return float((below + below_or_tied) / 2 / len(negatives) / len(positives))


def summary(scores: dict[str, Any]) -> str:
    """Return the main score as text."""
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
    unused = scores["never_predicted"].tolist() if "never_predicted" in scores else []
    if unused:
        fix = "" if weighted else f" (try training with {setting('weights', BALANCED)})"
        found.append(f"never predicted: {listed((repr(label)[:60] for label in unused), 10)}{fix}")
    return found
