"""The batch-norm layer."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from fastdist._averages.normalization import training_replica, update_statistics
from fastdist._averages.remeasuring import measure
from fastdist._backend import CPU, Array, Destinations, Statistics, backend_for, move
from fastdist._backend.arrays import as_array, as_floats, c_ordered, overwrite
from fastdist._comm.sums import LOCAL, Sums
from fastdist._ops.batch_norm import global_backward, normalize
from fastdist._ops.operands import ACTIVATIONS, Batch
from fastdist._ops.statistics import accumulate, global_statistics, without_bias
from fastdist._strategy.cluster import created_once, once_per_rank
from fastdist._strategy.step import Step, current_step
from fastdist._strategy.storage import storage_of
from fastdist._strategy.strategy import current_cluster
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import choice, flag, fraction, integer, real, settable
from fastdist.nn._inputs import layer_dtype
from fastdist.nn._layer import DEFAULT_MODE, Layer, step_for
from fastdist.nn._layers.renorm import check_clipping, renorm_corrections
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward

_FORWARD = "BatchNorm forward"
_OTHER_NAMES = {"momentum": "decay, the weight of the old statistics", "eps": "epsilon"}


_Corrections: TypeAlias = tuple[Array, Array] | None  # renorm's r and d

# What a forward pass saves for backward: its inputs, the statistics, how they were summed, and r and d.
SavedPass: TypeAlias = tuple[Batch, Statistics, Sums, _Corrections]


class BatchNorm(BuiltIn):
    """Batch norm over the batches of all replicas, with moving statistics for inference.

    In training, forward and backward are collectives. An empty or non-finite batch leaves the moving
    statistics as they were; a non-finite one warns.

    A call may pass ``mask=``, shaped as `x` without its channel axis. False positions count for nothing, and
    get ``y = 0`` and ``dx = 0``.

    Parameters
    ----------
    channels, channel_axis : int
    decay : float
        The weight of the old ``moving_mean`` and ``moving_variance``.
    epsilon : float
    scale, center : bool
        Whether there is a ``gamma``, and a ``beta``.
    activation : {None, "relu"}
    synchronized : bool
        If False, each replica is normalised by its own moments. The moving statistics still get one update,
        from the count-weighted means of the replicas' means and variances.
    unbiased_variance : bool
        Give the moving variance the factor n / (n - 1), as PyTorch does.
    defer_updates : bool
        Pool the moments of every call, as those of one large batch, until `apply_updates`.
    renorm : bool
        Batch renormalisation.
    renorm_decay : float
        The decay of the mean and deviation that renorm corrects towards.
    renorm_clipping : dict, optional
        Any of the bounds ``rmin``, ``rmax`` and ``dmax``.
    dtype : {"float32", "float64"}
        Of the variables. The output has the input's dtype.

    Examples
    --------
    >>> layer = nn.BatchNorm(1, epsilon=0, dtype="float64")
    >>> layer([[8.0], [12.0]]).ravel(), layer.moving_mean.numpy()
    (array([-1.,  1.]), array([1.]))
    """

    _parameters = ("gamma", "beta")
    _needs_a_batch = True

    decay = settable("decay", fraction, "The weight of the old moving statistics.")
    renorm_decay = settable("renorm_decay", fraction, "The decay of renorm's mean and deviation.")
    epsilon = settable("epsilon", real, "What is added to the variance.")

    def __init__(
        self,
        channels: int,
        *,
        channel_axis: int = -1,
        decay: float = 0.9,
        epsilon: float = 1e-5,
        scale: bool = True,
        center: bool = True,
        activation: str | None = None,
        synchronized: bool = True,
        unbiased_variance: bool = False,
        defer_updates: bool = False,
        renorm: bool = False,
        renorm_decay: float = 0.99,
        renorm_clipping: Mapping[str, float] | None = None,
        dtype: Any = "float32",
    ) -> None:
        channels, dtype = integer("channels", channels, 1), layer_dtype(dtype)
        scale, center = flag("scale", scale), flag("center", center)
        self._axis = integer("channel_axis", channel_axis, None)
        self._decay, self._epsilon = real("decay", decay, 1), real("epsilon", epsilon)
        self._activation = choice("activation", activation, ACTIVATIONS)
        self._synchronized = flag("synchronized", synchronized)
        self._unbiased = flag("unbiased_variance", unbiased_variance)
        self._deferred, self._renorm = flag("defer_updates", defer_updates), flag("renorm", renorm)
        self._renorm_decay = real("renorm_decay", renorm_decay, 1)
        self._bounds = check_clipping(renorm_clipping)
        if renorm_clipping and not renorm:
            raise ValueError(
                f"renorm_clipping is {renorm_clipping!r}, but has no effect without renorm=True."
            )

        def filled(name: str, value: float, trainable: bool = False) -> Variable:
            return Variable(np.full(channels, value, dtype), name=name, trainable=trainable)

        self.gamma = filled("gamma", 1, True) if scale else None
        self.beta = filled("beta", 0, True) if center else None
        self.moving_mean, self.moving_variance = filled("moving_mean", 0), filled("moving_variance", 1)
        if renorm:
            self.moving_stddev = filled("moving_stddev", 1)
            self.renorm_mean, self.renorm_stddev = filled("renorm_mean", 0), filled("renorm_stddev", 1)
        # For each local replica, the statistics that wait for apply_updates.
        self._pending: list[Array] = created_once(
            "a BatchNorm", lambda: [None] * len(current_cluster().replicas)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OTHER_NAMES and type(self) is BatchNorm:
            raise AttributeError(f"A BatchNorm's {name} cannot be set. Set its {_OTHER_NAMES[name]}.")
        super().__setattr__(name, value)

    def __call__(self, x: Any, training: bool = DEFAULT_MODE, *, mask: Any = None) -> Array:
        return self._call(x, training) if mask is None else self._call(x, training, mask=mask)

    def forward(self, x: Any, training: bool, mask: Any = None) -> Array:
        """Compute the output. Call the layer itself rather than this."""
        return self._run_forward(x, step_for(x, training), mask)

    def _arguments(self) -> dict[str, Any]:
        bounds = zip(("rmin", "rmax", "dmax"), self._bounds, strict=True)
        return {
            "channels": self.moving_mean.shape[0],
            "channel_axis": self._axis,
            "decay": self._decay,
            "epsilon": self._epsilon,
            "scale": self.gamma is not None,
            "center": self.beta is not None,
            "activation": self._activation,
            "synchronized": self._synchronized,
            "unbiased_variance": self._unbiased,
            "defer_updates": self._deferred,
            "renorm": self._renorm,
            "renorm_decay": self._renorm_decay,
            "renorm_clipping": {key: bound for key, bound in bounds if self._renorm and bound < np.inf},
            "dtype": self.moving_mean.dtype.name,
        }

    def _run_forward(self, x: Any, step: Step, mask: Any = None) -> Array:
        return self._run_on(self._batch_of(x, step, mask), step)

    def _run_on(self, batch: Batch, step: Step) -> Array:
        y, saved = self._normalize(batch, step)
        self._save(step, saved)
        return y

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        step, saved = self._recall(backward)
        return self._differentiate(step, saved, dy, need_dx, owns_dy)

    def _batch_of(self, x: Any, step: Step, mask: Any = None) -> Batch:
        """Check the inputs, and return them with this layer's parameters, on the layer's device."""
        mean = storage_of(self.moving_mean).current()
        if type(x) is not np.ndarray or type(mean) is not np.ndarray:
            x = move(as_floats("x", x), backend_for(mean))
        if not x.flags.c_contiguous and step.replica and step.replica.cluster.reproducible:
            x = c_ordered(as_floats("x", x))  # so that each grain is one block of memory
        mask = None if mask is None else move(as_array("mask", mask), backend_for(mean))
        gamma = None if self.gamma is None else storage_of(self.gamma).current()
        beta = None if self.beta is None else storage_of(self.beta).current()
        batch = Batch(x, self._axis, mask, gamma, beta, self._epsilon, self._activation)
        if mean.shape != batch.operands.extents[1:2]:
            batch.per_channel("moving_mean", mean)  # raises
        return batch

    def _normalize(self, batch: Batch, step: Step) -> tuple[Array, SavedPass]:
        """Return the output in the step's mode, and what backward needs."""
        y = batch.empty(step.empty)
        if step.training and self.trainable:
            return y, self._train(batch, y, step)
        mean, variance = self.moving_mean, self.moving_variance
        if self.trainable and step.measured is not None:
            statistics = measure(step, batch, y, mean, variance, self._unbiased)
        else:
            statistics = normalize(batch, y, LOCAL, _FORWARD, (mean, variance))
        return y, (batch, statistics, LOCAL, None)

    def _differentiate(
        self,
        step: Step,
        saved: SavedPass,
        dy: Any,
        need_dx: bool,
        owns_dy: bool,
        dresidual: Array = None,
    ) -> Array:
        """Add to the parameters' gradients, write `dresidual` unless it is None, and return dx if needed."""
        batch, statistics, sums, corrections = saved
        if type(dy) is not np.ndarray or batch.backend is not CPU:
            dy = move(as_floats("dy", dy), batch.backend)
        if dy.dtype != batch.operands.x.dtype and batch.would_flush(dy):
            return self._differentiate_in_float32(step, saved, dy, need_dx, dresidual)
        dy = batch.like_x("dy", dy)
        if statistics.given and self._learns():  # forward summed nothing, but the parameters' gradients do
            sums = step.sums or step.find_sums(len(dy))
            if sums.grains is None:
                sums = LOCAL
        dx = None
        if need_dx:
            dx = dy if owns_dy else batch.empty(step.empty)

        if sums.grains is None and corrections is None:  # the kernel can deliver the gradients itself
            global_backward(batch, statistics, dy, dx, dresidual, sums, self._destinations(step))
            return dx
        gradients = global_backward(batch, statistics, dy, dx, dresidual, sums)
        if corrections is not None:
            r, d = corrections
            dgamma, dbeta = gradients
            gradients = dgamma * r + dbeta * d, dbeta
        self._add_gradients(step, sums, gradients)
        return dx

    def _differentiate_in_float32(
        self, step: Step, saved: SavedPass, dy: Array, need_dx: bool, dresidual: Array
    ) -> Array:
        """Do `_differentiate` for a float16 batch, without rounding `dy` to float16."""
        batch, statistics, sums, corrections = saved
        wide = batch.widened()
        wide_dresidual = None if dresidual is None else wide.empty()
        wide_saved = wide, statistics, sums, corrections
        dx = self._differentiate(step, wide_saved, dy, need_dx, False, wide_dresidual)
        if dresidual is not None:
            overwrite(dresidual, batch.narrowed(wide_dresidual))
        return None if dx is None else batch.narrowed(dx)

    def _destinations(self, step: Step) -> Destinations:
        """Return where the kernel is to put dgamma and dbeta. A missing or frozen parameter has None."""
        found = []
        for parameter in (self.gamma, self.beta):
            learns = parameter is not None and not storage_of(parameter).frozen
            found.append(storage_of(parameter).gradient(step.index).destination() if learns else None)
        return found[0], found[1]

    def _add_gradients(self, step: Step, sums: Sums, gradients: Array) -> None:
        """Add dgamma and dbeta: this replica's shares or, from a reproducible sum, everyone's totals."""
        for parameter, values in zip((self.gamma, self.beta), gradients, strict=True):
            if parameter is not None and not storage_of(parameter).frozen:
                gradient = storage_of(parameter).gradient(step.index)
                if sums.grains is None:
                    gradient.add(values)
                else:
                    gradient.add_part(sums.shard, values[sums.shard.part_of(values.shape)])

    def apply_updates(self) -> None:
        """Apply the deferred update of the moving statistics, inside or across replicas. A collective."""
        storage_of(self.moving_mean).replica()  # raises under another strategy
        if self._deferred:
            step = current_step()
            warns = step is None or step.warns
            once_per_rank("apply_updates", self.moving_mean, lambda: self._apply_pending(warns))

    def _train(self, batch: Batch, y: Array, step: Step) -> SavedPass:
        """Measure and track the global batch's statistics, and write `y` unless it is None."""
        replica = step.replica or training_replica("BatchNorm in training", self.moving_mean)
        sums = (step.sums or step.find_sums(batch.layout.shape[0])) if self._synchronized else LOCAL
        corrections = None
        if self._renorm:
            statistics = global_statistics(batch, sums, _FORWARD)
            corrections = self._renormalize(batch, y, statistics)
        else:
            statistics = normalize(batch, y, sums, _FORWARD)

        if self._deferred:
            pending = self._pending[replica.index]
            earlier = None if pending is None else Statistics(pending)
            self._pending[replica.index] = accumulate(earlier, statistics).packed
        else:
            update = functools.partial(self._update, warns=step.warns)
            replica.once("BatchNorm's update", self.moving_mean, update, statistics)
        return batch, statistics, sums, corrections

    def _renormalize(self, batch: Batch, y: Array, statistics: Statistics) -> _Corrections:
        """Fold renorm's r and d into the batch's gamma and beta, write `y`, and return r and d."""
        mean = storage_of(self.renorm_mean).current()
        deviation = storage_of(self.renorm_stddev).current()
        r, d = renorm_corrections(statistics, mean, deviation, self._epsilon, self._bounds)
        operands = batch.operands
        gamma = 1 if operands.gamma is None else operands.gamma
        beta = 0 if operands.beta is None else operands.beta
        operands.gamma = gamma * r
        operands.beta = gamma * d + beta
        batch.backend.forward(operands, statistics, y)
        return r, d

    def _apply_pending(self, warns: bool) -> None:
        nothing = np.zeros((3, *self.moving_mean.shape))
        parts = [Statistics(nothing if part is None else part) for part in self._pending]
        self._pending[:] = [None] * len(parts)
        self._update(parts, warns)

    def _update(self, parts: list[Statistics], warns: bool) -> None:
        """Move the moving statistics by the local replicas' `parts`, all the same if synchronized."""
        cluster = storage_of(self.moving_mean).cluster
        assert cluster is not None
        statistics, unbiased = parts[0], self._unbiased
        if not self._synchronized and cluster.size > 1:
            what = f"BatchNorm's update of {self.moving_mean.shape[0]} channels"
            rows = [(without_bias(part) if unbiased else part).packed[None] for part in parts]
            joined = cluster.join(rows, what)
            statistics = backend_for(joined).merge(joined, between=False)
            unbiased = False  # each part has been corrected by its own count
        if self._renorm:
            self._update_renorm(without_bias(statistics) if unbiased else statistics, warns)
        else:
            update_statistics(
                statistics, self.moving_mean, self.moving_variance, self._decay, unbiased, None, warns
            )

    def _update_renorm(self, statistics: Statistics, warns: bool) -> None:
        """Move renorm's statistics, which hold deviations in place of variances. No GPU is waited for."""
        home = storage_of(self.moving_mean).backend
        xp = home.xp
        with home.activate():
            batch = Statistics(move(statistics.packed, home).copy())
            batch.variance[...] = xp.sqrt(batch.variance + self._epsilon)
            moved = xp.zeros((), np.int64)  # becomes 1 unless the batch is empty or not finite
            update_statistics(batch, self.moving_mean, self.moving_stddev, self._decay, False, moved, warns)
            batch.counts[...] *= moved  # so that a refused batch counts as empty, and warns only once
            update_statistics(batch, self.renorm_mean, self.renorm_stddev, self._renorm_decay)
            deviation, variance = storage_of(self.moving_stddev), storage_of(self.moving_variance)
            squared = xp.maximum(xp.square(deviation.value) - self._epsilon, 0)
            variance.set(xp.where(moved, squared, variance.value))


def is_unsynchronized(layer: Layer) -> bool:
    return isinstance(layer, BatchNorm) and not layer._synchronized


def defers_updates(layer: Layer) -> bool:
    return isinstance(layer, BatchNorm) and layer._deferred
