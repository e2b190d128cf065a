"""Per-channel moments, of one batch or of a group's."""

from dataclasses import dataclass
from typing import Any

from fastdist._backend import Array, Statistics, backend_for
from fastdist._comm import resolve_group
from fastdist._comm.group import label
from fastdist._comm.sums import Sums, sums_over
from fastdist._ops.operands import Batch


@dataclass(frozen=True, slots=True, eq=False)
class Moments:
    """The result of `moments`."""

    mean: Array
    variance: Array
    count: int


def accumulate(earlier: Statistics | None, later: Statistics) -> Statistics:
    """Return the statistics of two batches as one."""
    if earlier is None:
        return later
    backend = backend_for(later.packed)
    return backend.merge(backend.xp.stack([earlier.packed, later.packed]), between=True)


def without_bias(statistics: Statistics) -> Statistics:
    """Return a copy whose variance has the factor n / (n - 1)."""
    backend = backend_for(statistics.packed)
    with backend.activate():
        corrected = Statistics(statistics.packed.copy())
        corrected.variance[...] *= statistics.counts / backend.xp.maximum(statistics.counts - 1, 1)
    return corrected


def global_statistics(batch: Batch, sums: Sums, what: str) -> Statistics:
    """Return the statistics of all the members' batches as one, the same bits on every member."""
    operands = batch.operands
    what = label(what, operands.extents[1:2], operands.x.dtype)
    if sums.grains is None:
        own = batch.backend.forward(operands, None, None)
        return own if sums.alone else sums.merge(own, what)
    nodes, edges = sums.grains.cut(operands.extents[0])
    table = batch.backend.sum_by_grain(operands, edges)
    table[:, 0] = nodes
    merged = sums.total(table, what, statistics=True)
    return Statistics(merged.reshape(3, operands.extents[1]).copy())


def moments(x: Any, *, channel_axis: int = -1, mask: Any = None, comm: Any = None) -> Moments:
    """Compute the mean and the biased variance of each channel.

    Parameters
    ----------
    x : array
        Two or more axes.
    channel_axis : int
    mask : bool array, optional
        Shaped as `x` without its channel axis. False positions count for nothing.
    comm : optional
        A group, which makes this a collective over all its members' values, however they are split.

    Returns
    -------
    record
        ``mean`` and ``variance`` (float64), and ``count``, the number of values in each channel. With no
        values they are all zero.

    Examples
    --------
    >>> m = fd.moments(np.array([[1.0], [3.0], [5.0], [7.0]]))
    >>> m.mean, m.variance, m.count
    (array([4.]), array([5.]), 4)
    """
    batch = Batch(x, channel_axis, mask)
    sums = sums_over(resolve_group(comm), batch.layout.shape[0])
    statistics = global_statistics(batch.ordered_for(sums), sums, "moments")
    return Moments(statistics.mean, statistics.variance, statistics.count())
