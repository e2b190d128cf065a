"""Losses of the global batch, each with its gradient."""

import math
from typing import Any

import numpy as np

from fastdist import _core
from fastdist._backend import CPU, Array, Backend, backend_for, move
from fastdist._backend.arrays import FLOAT64, as_array, as_floats, c_ordered, compute_dtype
from fastdist._comm import Group
from fastdist._comm.sums import Sums
from fastdist._strategy.step import current_step
from fastdist._strategy.strategy import require_replica
from fastdist._util.arguments import choice
from fastdist.nn._inputs import like, on_this_device

_INT64 = np.dtype(np.int64)
_REDUCTIONS = ("sum", "mean", "sum_over_batch_size", "sum_over_nonzero_weights")


def reduce_losses(
    losses: Any, weights: Any = None, reduction: str = "sum_over_batch_size"
) -> tuple[Any, Array]:
    """Return the weighted loss of all replicas' `losses`, and its gradient for this one's. A collective.

    Parameters
    ----------
    losses : array
    weights : scalar or array, optional
        With as many axes as `losses`, each of the same length or 1.
    reduction : str
        What the weighted sum is divided by, counted over all replicas: nothing (``"sum"``), the sum of the
        weights (``"mean"``), the number of elements (``"sum_over_batch_size"``), or the number of non-zero
        weights (``"sum_over_nonzero_weights"``). Where that is zero, so are the loss and the gradient.

    Examples
    --------
    >>> loss, dlosses = nn.reduce_losses([2.0, 4.0], [1.0, 3.0], "mean")
    >>> float(loss), dlosses
    (3.5, array([0.25, 0.75]))
    """
    losses = on_this_device("losses", losses)
    backend = backend_for(losses)
    with backend.activate(), np.errstate(all="ignore"):
        loss, dlosses = _reduce(backend, losses, weights, reduction)
        return loss, backend.xp.broadcast_to(dlosses, losses.shape).copy()


def _reduce(backend: Backend, losses: Array, weights: Any, reduction: str) -> tuple[Any, Array]:
    """Do `reduce_losses` on an active back end. Without weights, the gradient is one value for all."""
    choice("reduction", reduction, _REDUCTIONS)
    replica, xp = require_replica("A loss"), backend.xp
    w, terms = 1.0, losses
    counted = None  # what the divisor adds up, if that is not one for each loss
    if weights is not None:
        w = _broadcast_weights(move(as_floats("weights", weights), backend), losses)
        terms = xp.where(w == 0, 0, w * losses.astype(FLOAT64))
        if reduction == "mean":
            counted = w
        elif reduction != "sum_over_batch_size":
            counted = w != 0
    add_up = _sums_in_order if replica.cluster.reproducible else _sums
    total, divisor = add_up(terms, counted, replica.group, f"a loss with reduction={reduction!r}")
    if reduction == "sum":
        return total, xp.asarray(w).astype(losses.dtype)
    # Dividing by infinity instead of zero makes the loss and its gradient zero.
    if backend is not CPU:
        divisor = xp.where(divisor == 0, np.inf, divisor)
    elif divisor == 0:
        divisor = np.float64(np.inf)
    return total / divisor, xp.asarray(w / divisor).astype(losses.dtype)


def _sums(terms: Array, counted: Array, group: Group, what: str) -> tuple[Array, Array]:
    """Return the group's sum of the terms, and its sum of `counted`. None counts one for each term."""
    sums = backend_for(terms).xp.empty(2, FLOAT64)
    sums[0] = terms.sum(dtype=FLOAT64)
    sums[1] = terms.size if counted is None else counted.sum()
    if group.size > 1:
        group._reduce(sums, sums, "sum", what)
    return sums[0], sums[1]


def _sums_in_order(terms: Array, counted: Array, group: Group, what: str) -> Array:
    """Do as `_sums` in the batch's order. An example has only two terms, so they are shared as they are."""
    rows = len(terms) if terms.ndim else 1
    width = math.prod(terms.shape[1:])
    pairs = np.empty((terms.size, 2))
    pairs[:, 0] = terms.ravel()
    pairs[:, 1] = 1 if counted is None else counted.ravel()
    by_example = _core.sum_rows(pairs, np.arange(rows + 1) * width)
    step = current_step()
    sums = step.sums if step and step.sums else Sums(group)
    of_all = sums.gather(by_example, what)
    return _core.sum_rows(of_all, np.array([0, len(of_all)]))[0]


def _broadcast_weights(weights: Array, losses: Array) -> Array:
    fits = weights.ndim == losses.ndim and all(
        w in (1, n) for w, n in zip(weights.shape, losses.shape, strict=True)
    )
    if weights.ndim > 0 and not fits:
        raise ValueError(
            f"weights has shape {weights.shape}, but the losses have {losses.shape}. Pass a scalar, or as "
            "many axes, each of the same length or 1; for a weight per row, weights[:, None]."
        )
    return backend_for(losses).xp.broadcast_to(weights.astype(FLOAT64), losses.shape)


def softmax_cross_entropy(
    logits: Any, labels: Any, weights: Any = None, reduction: str = "sum_over_batch_size"
) -> tuple[Any, Array]:
    """Return the cross entropy of the global batch, and its gradient for `logits`. A collective.

    Parameters
    ----------
    logits : array
        The classes are on the last axis.
    labels : integer array
        From 0 to the number of classes less one, shaped as `logits` without its last axis.
    weights, reduction
        As for `reduce_losses`, of the per-example losses.

    Examples
    --------
    >>> loss, dlogits = nn.softmax_cross_entropy([[0.0, 0.0]], [1])
    >>> round(float(loss), 4), dlogits
    (0.6931, array([[ 0.5, -0.5]]))
    """
    logits = on_this_device("logits", logits)
    backend = backend_for(logits)
    labels = move(c_ordered(_checked_labels(labels, logits.shape), _INT64), backend)
    with backend.activate(), np.errstate(all="ignore"):
        rows = c_ordered(logits, compute_dtype(logits.dtype)).reshape(-1, logits.shape[-1])
        losses, gradient = backend.cross_entropy(rows, labels.ravel())
        loss, dlosses = _reduce(backend, losses.reshape(labels.shape), weights, reduction)
        gradient = _chain(dlosses[..., None], gradient.reshape(logits.shape), weights)
        return loss, c_ordered(gradient, logits.dtype)


def _checked_labels(labels: Any, shape: tuple[int, ...]) -> Array:
    labels = as_array("labels", labels)
    if not shape or shape[-1] == 0 or labels.shape != shape[:-1]:
        raise ValueError(
            f"labels has shape {labels.shape}, but logits has {shape}. Pass one class number for each row of "
            "logits; for one-hot labels, labels.argmax(-1)."
        )
    if labels.size == 0:
        return labels
    if labels.dtype.kind not in "iub":
        raise TypeError(f"labels has dtype {labels.dtype}, but must be integers. Pass labels.astype(int).")
    host = backend_for(labels).to_host(labels)
    least, most = np.minimum.reduce(host, None), np.maximum.reduce(host, None)
    if least < 0 or most >= shape[-1]:
        found = least if least < 0 else most
        raise ValueError(
            f"labels holds {found}, but with {shape[-1]} classes must be from 0 to {shape[-1] - 1}."
        )
    return labels


def mean_squared_error(
    predictions: Any, targets: Any, weights: Any = None, reduction: str = "sum_over_batch_size"
) -> tuple[Any, Array]:
    """Return the squared error of the global batch, and its gradient for `predictions`. A collective.

    Parameters
    ----------
    predictions, targets : array
        Of one shape.
    weights, reduction
        As for `reduce_losses`, of the squared error of each element.

    Examples
    --------
    >>> loss, dpredictions = nn.mean_squared_error([1.0, 5.0], [0.0, 2.0])
    >>> float(loss), dpredictions
    (5.0, array([1., 3.]))
    """
    predictions = on_this_device("predictions", predictions)
    wide = c_ordered(predictions, compute_dtype(predictions.dtype))
    targets = like("targets", targets, wide)
    if targets.shape != wide.shape:
        raise ValueError(
            f"targets has shape {targets.shape}, but must have predictions' shape, {wide.shape}."
        )
    backend = backend_for(wide)
    with backend.activate(), np.errstate(all="ignore"):
        error = wide - targets
        loss, dlosses = _reduce(backend, error * error, weights, reduction)
        return loss, c_ordered(_chain(dlosses, 2 * error, weights), predictions.dtype)


def _chain(dlosses: Array, gradient: Array, weights: Any) -> Array:
    """Apply the chain rule. An example of weight zero counts for nothing, even if it holds a NaN."""
    xp = backend_for(gradient).xp
    if weights is None:
        return xp.asarray(dlosses * gradient)
    return xp.where(dlosses == 0, 0, dlosses * gradient)
