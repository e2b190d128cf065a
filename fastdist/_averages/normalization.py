"""Batch norm with state: moving statistics, and the one-call form."""

import functools
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from fastdist._averages.remeasuring import measure
from fastdist._backend import CPU, Array, Running, Statistics, backend_for, move
from fastdist._backend.arrays import FLOAT32, as_floats, compute_dtype, copy_of
from fastdist._comm.sums import sums_over
from fastdist._ops.average import move_towards, needs_remainders
from fastdist._ops.batch_norm import batch_norm_forward, normalize
from fastdist._ops.operands import Batch
from fastdist._ops.records import Saved
from fastdist._strategy.cluster import Replica, current
from fastdist._strategy.step import Step, current_step
from fastdist._strategy.storage import Writing, storage_of
from fastdist._strategy.strategy import current_cluster, require_replica
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import flag, integer, real

_NOT_FINITE = "A batch's statistics are not finite; the moving statistics were left unchanged."


def training_replica(call: str, variable: Variable) -> Replica:
    """Return the replica on whose behalf `variable` is being trained."""
    owner = storage_of(variable).cluster
    if current.frame is not None or owner is None:
        storage_of(variable).require_owner(current_cluster())
        return require_replica(call)
    if owner.size > 1:
        raise RuntimeError(
            f"{call} was called outside the replicas of {owner.strategy}. Call it inside strategy.run."
        )
    return owner.replicas[0]


def update_statistics(
    statistics: Statistics,
    mean: Variable,
    variance: Variable,
    decay: float,
    unbiased: bool = False,
    batches: Array = None,
    warns: bool = True,
) -> None:
    """Move the variables towards a batch's statistics, unless it was empty or not finite.

    `batches`, an int64 scalar, goes up by one if they have moved.
    """
    storages = storage_of(mean), storage_of(variance)
    backend = storages[0].backend
    if backend is not CPU or type(statistics.packed) is not np.ndarray:
        statistics = Statistics(move(statistics.packed, backend))
    warning = _NOT_FINITE if warns else ""
    with Writing(storages) as moving:
        if not needs_remainders(decay) or moving[0].dtype != FLOAT32:
            backend.track(statistics, Running(moving[0], moving[1], 1 - decay, unbiased, batches), warning)
            return
        # Only the kernel of the averages keeps remainders. The goals stay as they are for a bad batch.
        goals = [copy_of(array) for array in moving]
        backend.track(statistics, Running(goals[0], goals[1], 1.0, unbiased, batches), warning)
        for array, goal in zip(moving, goals, strict=True):
            move_towards(array, goal, 1 - decay, decay)


def batch_normalize(
    x: Any,
    state: MutableMapping[str, Variable],
    *,
    training: bool,
    epsilon: float = 1e-5,
    convnet: bool = False,
    decay: float = 0.9,
    scale_after_normalization: bool = True,
    seed: int | None = None,
    return_saved: bool = False,
) -> Any:
    """Batch norm in one call, which creates its own variables.

    Parameters
    ----------
    x : array
        (batch, channels), or with `convnet` (batch, height, width, channels).
    state : dict
        The first call fills it with the Variables ``gamma`` (normal, mean 1, deviation 0.02), ``beta`` (0),
        ``moving_mean`` (0) and ``moving_var`` (1).
    training : bool
        Use the batch's moments, over all replicas, and update the moving ones: a collective. Otherwise use
        the moving ones.
    epsilon : float
    convnet : bool
    decay : float
        The weight of the old moving statistics.
    scale_after_normalization : bool
        Whether ``gamma`` is used.
    seed : int, optional
        For ``gamma``.
    return_saved : bool
        Return ``(y, saved)``, for `batch_norm_backward`.

    Examples
    --------
    >>> state = {}
    >>> y = fd.batch_normalize(np.array([[8.0], [12.0]]), state, training=True)
    >>> state["moving_mean"].numpy(), state["moving_var"].numpy()
    (array([1.]), array([1.3]))
    """
    x, training = as_floats("x", x), flag("training", training)
    epsilon, decay = real("epsilon", epsilon), real("decay", decay, 1)
    scaled = flag("scale_after_normalization", scale_after_normalization)
    if x.ndim != (4 if flag("convnet", convnet) else 2):
        raise ValueError(
            f"x has shape {x.shape}, but convnet={convnet}. Pass (batch, channels) with convnet=False, or "
            "(batch, height, width, channels) with convnet=True."
        )
    return_saved = flag("return_saved", return_saved)
    if training:
        require_replica("batch_normalize in training")  # before the state is filled
    if seed is not None:
        seed = integer("seed", seed)
    gamma, beta, mean, variance = _variables_in(state, x, seed)
    x = move(x, backend_for(storage_of(beta).current()))
    scale = gamma if scaled else None
    step = current_step() or Step(training)
    if storage_of(mean).frozen or (not training and step.measured is None):
        y, saved = batch_norm_forward(x, scale, beta, epsilon=epsilon, mean=mean, variance=variance)
    else:
        replica = training_replica("batch_normalize in training", mean)
        batch = Batch(x, -1, None, scale, beta, epsilon)
        sums = sums_over(replica.group, len(x))
        batch = batch.ordered_for(sums)
        y = batch.empty()
        if training:
            found = normalize(batch, y, sums, "batch_norm_forward")
            update = functools.partial(update_statistics, found, mean, variance, decay, warns=step.warns)
            replica.once("batch_normalize", mean, lambda _: update())
        else:
            found = measure(step, batch, y, mean, variance)
        saved = Saved(batch, found, sums)
    return (y, saved) if return_saved else y


def _variables_in(state: Any, x: Array, seed: int | None) -> list[Variable]:
    """Return gamma, beta and the moving mean and variance. An empty `state` is first filled with them."""
    names, channels = ("gamma", "beta", "moving_mean", "moving_var"), x.shape[-1]
    if not isinstance(state, MutableMapping):
        raise TypeError(f"state is a {type(state).__name__}, but must be a dict. Start with an empty one.")
    if not any(name in state for name in names):
        gamma = np.random.default_rng(seed).standard_normal(channels) * 0.02 + 1
        starts = (gamma, np.zeros(channels), np.zeros(channels), np.ones(channels))
        created = {
            name: Variable(start.astype(compute_dtype(x.dtype)), name=name, trainable=name in names[:2])
            for name, start in zip(names, starts, strict=True)
        }
        state.update(created)
    for name in names:
        variable = state.get(name)
        if not isinstance(variable, Variable) or variable.shape != (channels,):
            raise ValueError(
                f"state[{name!r}] is {variable!r}, but x needs a Variable of shape ({channels},). "
                "Give each layer its own dict, empty at first."
            )
    if state["moving_mean"].dtype != state["moving_var"].dtype or state["moving_var"].dtype.char not in "fd":
        raise TypeError("state's moving_mean and moving_var must both be float32, or both float64.")
    return [state[name] for name in names]
