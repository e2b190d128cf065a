"""Batch norm, forward and backward, alone or synchronized over a group."""

import dataclasses
from typing import Any

import numpy as np

from fastdist._backend import (
    NOWHERE,
    Array,
    Backend,
    Destination,
    Destinations,
    Operands,
    Statistics,
    backend_for,
)
from fastdist._backend.arrays import as_array, compute_dtype
from fastdist._comm import ALONE, Group, resolve_group
from fastdist._comm.group import label
from fastdist._comm.sums import LOCAL, Sums, sums_over
from fastdist._ops.operands import Batch
from fastdist._ops.records import Gradients, Saved
from fastdist._ops.statistics import global_statistics
from fastdist._util.arguments import flag

_BACKWARD = "batch_norm_backward"


def batch_norm_forward(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
    activation: str | None = None,
    residual: Any = None,
    mask: Any = None,
    mean: Any = None,
    variance: Any = None,
    comm: Any = None,
    out: Array = None,
) -> tuple[Array, Saved]:
    """Compute ``activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta + residual)`` for training.

    Parameters
    ----------
    x : array
        Two or more axes, in any memory order.
    gamma, beta : array, optional
        One value per channel. The defaults are 1 and 0.
    channel_axis : int
    epsilon : float
    activation : {None, "relu"}
    residual : array, optional
        Shaped as `x`.
    mask : bool array, optional
        Shaped as `x` without its channel axis. False positions count for nothing, whatever they hold, and
        get ``y = 0`` and ``dx = 0``.
    mean, variance : array, optional
        Statistics to use instead of the batch's. Nothing is then communicated.
    comm : optional
        A group, whose members' batches count as one. Forward and backward each make one collective.
    out : array, optional
        Receives `y`. It must not overlap an input.

    Returns
    -------
    y : array
        With `x`'s dtype, shape and memory order.
    saved : record
        For `batch_norm_backward`; it has ``mean``, ``variance`` and ``count``. It refers to the inputs,
        which must not change before backward.

    Examples
    --------
    >>> y, saved = fd.batch_norm_forward(np.array([[1.0], [3.0]]), [2.0], [10.0], epsilon=0)
    >>> y.ravel(), saved.mean
    (array([ 8., 12.]), array([2.]))
    """
    batch = Batch(x, channel_axis, mask, gamma, beta, epsilon, activation, residual)
    given = None if mean is None and variance is None else (mean, variance)
    group = ALONE if comm is None else resolve_group(comm)
    sums = LOCAL if given or group is ALONE else sums_over(group, batch.layout.shape[0])
    if sums.grains is not None:
        batch = batch.ordered_for(sums)
    y = batch.empty() if out is None else batch.target(out, {"x": x, "residual": residual}, {})
    statistics = normalize(batch, y, sums, "batch_norm_forward", given)
    if out is not None:
        y = batch.deliver(y, out)
    return y, Saved(batch, statistics, sums)


def normalize(
    batch: Batch, y: Array, sums: Sums, what: str, given: tuple[Any, Any] | None = None
) -> Statistics:
    """Write `y` by the `given` mean and variance, or else by the statistics of the global batch."""
    if given is not None:
        return batch.backend.inference(batch.operands, *batch.given_statistics(*given), y)
    # Alone, the kernel measures them on its way, while x is in the cache.
    statistics = None if sums.alone else global_statistics(batch, sums, what)
    return batch.backend.forward(batch.operands, statistics, y)


def batch_norm_backward(dy: Any, saved: Saved, *, out: Array = None) -> Gradients:
    """Compute the gradients of ``sum(y * dy)``. A collective if forward was one.

    Parameters
    ----------
    dy : array
        Shaped as `y`.
    saved : record
        From `batch_norm_forward`.
    out : array, optional
        Receives ``dx``. It may be `dy`.

    Returns
    -------
    record
        ``dx``, ``dgamma``, ``dbeta``; ``dresidual`` if there was a residual; ``dmean`` and ``dvariance`` if
        the statistics were given. The others are None, but ``dgamma`` is zeros without a `gamma`. In a
        group, ``dx`` is exact for the sum of all members' losses, and ``dgamma`` and ``dbeta`` are this
        member's share: sum them over the members like any parameter's gradient.

    Examples
    --------
    >>> y, saved = fd.batch_norm_forward(np.array([[1.0], [3.0]]), [2.0], [10.0], epsilon=0)
    >>> g = fd.batch_norm_backward(np.array([[1.0], [4.0]]), saved)
    >>> g.dgamma, g.dbeta
    (array([3.]), array([5.]))
    """
    if not isinstance(saved, Saved):
        raise TypeError(f"saved is a {type(saved).__name__}, but must be batch_norm_forward's second result.")
    batch, statistics, sums = saved._batch, saved._statistics, saved._sums
    backend, operands = batch.backend, batch.operands
    if operands.x.itemsize == 2 and batch.would_flush(as_array("dy", dy)):
        return _backward_in_float32(dy, saved, out)
    upstream = batch.like_x("dy", dy)
    if out is None:
        dx = batch.empty()
    else:
        dx = batch.target(out, {"x": operands.x, "residual": operands.residual}, {"dy": dy})
    dresidual = None if operands.residual is None else batch.empty()
    shape, dtype = operands.extents[1:2], compute_dtype(dx.dtype)
    dgamma, dbeta = backend.empty(shape, dtype), backend.empty(shape, dtype)
    gamma_destination = None if operands.gamma is None else Destination(dgamma)
    destinations = gamma_destination, Destination(dbeta)

    share = global_backward(batch, statistics, upstream, dx, dresidual, sums, destinations)

    if sums.grains is not None and sums.group.rank > 0:
        dgamma[...] = dbeta[...] = 0  # the first member's share is the whole, since adding zeros is exact
    dmean = dvariance = None
    if operands.gamma is None or statistics.given:
        with backend.activate():
            if operands.gamma is None:
                dgamma.fill(0)
            if statistics.given:
                dmean, dvariance = _gradients_of_statistics(saved, share).astype(dtype)
    if out is not None:
        dx = batch.deliver(dx, out)
    return Gradients(dx, dgamma, dbeta, dresidual, dmean, dvariance)


def _backward_in_float32(dy: Any, saved: Saved, out: Array) -> Gradients:
    """Do `batch_norm_backward` for a float16 batch, without rounding `dy` to that."""
    batch = saved._batch
    if out is not None:
        batch.target(out, {"x": batch.operands.x, "residual": batch.operands.residual}, {})
    wide = batch_norm_backward(dy, Saved(batch.widened(), saved._statistics, saved._sums))
    dx = batch.narrowed(wide.dx)
    dresidual = None if wide.dresidual is None else batch.narrowed(wide.dresidual)
    return dataclasses.replace(wide, dx=dx if out is None else batch.deliver(dx, out), dresidual=dresidual)


def global_backward(
    batch: Batch,
    statistics: Statistics,
    dy: Array,
    dx: Array,
    dresidual: Array,
    sums: Sums,
    destinations: Destinations = NOWHERE,
) -> Array:
    """Write `dx` and `dresidual` for the sum of all members' losses, unless they are None.

    Return this member's share of dgamma and dbeta, as `measure_sums` does.
    """
    backend, operands = batch.backend, batch.operands
    if sums.grains is None and (sums.alone or dx is None):
        return backend.backward(operands, statistics, dy, None, dx, dresidual, destinations)
    share, total = measure_sums(backend, operands, statistics, dy, sums, destinations)
    if dx is not None:
        backend.backward(operands, statistics, dy, total, dx, dresidual)
    return share


def measure_sums(
    backend: Backend,
    operands: Operands,
    statistics: Statistics,
    dy: Array,
    sums: Sums,
    destinations: Destinations,
) -> tuple[Array, Array]:
    """Return this member's share of backward's sums, which the `destinations` get too, and their total.

    A reproducible sum has no shares, so every member then gets the total as both.
    """
    if sums.grains is None:
        share = backend.backward(operands, statistics, dy, None, None, None, destinations)
        return share, global_sums(share, compute_dtype(dy.dtype), sums.group, _BACKWARD)
    nodes, edges = sums.grains.cut(operands.extents[0])
    table = backend.sum_by_grain(operands, edges, statistics, dy)
    table[:, 0] = nodes
    total = sums.total(table, label(_BACKWARD, operands.extents[1:2], compute_dtype(dy.dtype)))
    total = total.reshape(2, operands.extents[1])
    for destination, gradient in zip(destinations, total, strict=True):
        if destination is not None:
            destination.take(gradient)
    return total, total


def global_sums(share: Array, dtype: np.dtype[Any], group: Group, what: str) -> Array:
    """Return the sum of the members' shares of backward's sums. `dtype` is that of their batches."""
    total = backend_for(share).empty(share.shape, share.dtype)
    group._reduce(share.ravel(), total.ravel(), "sum", label(what, share.shape[1:], dtype))
    return total


def _gradients_of_statistics(saved: Saved, sums: Array) -> Array:
    """Return the gradients of a given mean and variance, from backward's sums."""
    xp, operands = saved._batch.backend.xp, saved._batch.operands
    padded = saved._statistics.variance + operands.epsilon
    with np.errstate(all="ignore"):
        inverse = xp.where(padded == 0, 0, 1 / xp.sqrt(padded))
        scale = inverse if operands.gamma is None else inverse * operands.gamma.astype(sums.dtype)
        return xp.stack([-scale * sums[1], -0.5 * scale * inverse * sums[0]])


def batch_norm_inference(
    x: Any,
    mean: Any,
    variance: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
    activation: str | None = None,
    residual: Any = None,
    out: Array = None,
) -> Array:
    """Normalise by given statistics, keeping nothing for a backward pass.

    The parameters are those of `batch_norm_forward`, but `out` may be `x` or `residual`.

    Examples
    --------
    >>> fd.batch_norm_inference(np.array([[1.0], [5.0]]), [3.0], [4.0], epsilon=0).ravel()
    array([-1.,  1.])
    """
    batch = Batch(x, channel_axis, None, gamma, beta, epsilon, activation, residual)
    y = batch.empty() if out is None else batch.target(out, {}, {"x": x, "residual": residual})
    normalize(batch, y, LOCAL, "", (mean, variance))
    return y if out is None else batch.deliver(y, out)


def batch_norm_with_global_normalization(
    x: Any, mean: Any, variance: Any, beta: Any, gamma: Any, epsilon: float, scale_after_normalization: bool
) -> Array:
    """Normalise channels-last `x` by given statistics, with the arguments of TensorFlow's function.

    `beta` comes before `gamma`, which is used only with `scale_after_normalization`. For the gradients,
    call `batch_norm_forward` with ``mean=`` and ``variance=``.

    Examples
    --------
    >>> fd.batch_norm_with_global_normalization([[5.0]], [3.0], [4.0], [10.0], [7.0], 0.0, False)
    array([[11.]])
    """
    scaled = flag("scale_after_normalization", scale_after_normalization)
    return batch_norm_inference(x, mean, variance, gamma if scaled else None, beta, epsilon=epsilon)
