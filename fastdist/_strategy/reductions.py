"""Combining the replicas' results, from across them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastdist._backend import Array, backend_for
from fastdist._backend.arrays import FLOAT64, as_array, as_floats, c_ordered, compute_dtype, is_float
from fastdist._comm.group import label, reduction_label
from fastdist._strategy.cluster import Cluster
from fastdist._util.arguments import integer


def reduce_values(
    cluster: Cluster, op: str, values: Sequence[Any], axis: int | None, what: str = ""
) -> Array:
    """Reduce one value from every replica, given the local ones, as `strategy.reduce` does. A collective."""
    convert = as_floats if op == "mean" else as_array
    arrays = [convert("result", value) for value in values]
    if op == "sum" and arrays[0].dtype == bool:
        arrays = [c_ordered(array, np.dtype(np.int64)) for array in arrays]
    dtype, count = arrays[0].dtype, cluster.size
    if axis is not None:
        axis = integer("axis", axis, None)
        if not all(-array.ndim <= axis < array.ndim for array in arrays):
            raise ValueError(
                f"axis is {axis}, but the replicas' results have shapes {[array.shape for array in arrays]}. "
                "To combine them element by element, leave axis out."
            )
        rows = [np.array([array.shape[axis]]) for array in arrays]
        count = int(cluster.combine(rows, "sum", "strategy.reduce of rows")[0])
        if count == 0 and op != "sum":
            raise ValueError(f"No replica has any rows on axis {axis}, so they have no {op}.")
        arrays = [_reduce_rows(array, op, axis) for array in arrays]
        if not is_float(dtype):
            dtype = arrays[0].dtype  # NumPy sums small integers in a wider dtype

    _require_alike(arrays, 0)
    shape = arrays[0].shape
    flat = [c_ordered(array, compute_dtype(array.dtype)).ravel() for array in arrays]
    what = what or reduction_label(op, shape, dtype)
    if op == "sum" and dtype.kind in "iu" and cluster.size > 1:
        total = cluster.sum_integers(flat, what)
    else:
        total = cluster.combine(flat, "sum" if op == "mean" else op, what)
    with backend_for(total).activate():
        if op == "mean":
            total = total / count
        if op == "mean" and axis is None and cluster.reproducible:
            least = cluster.combine(flat, "min", what)
            most = cluster.combine(flat, "max", what)
            total = exact_mean(total, least, most)
        return c_ordered(total, dtype).reshape(shape)[()]


def exact_mean(mean: Array, least: Array, most: Array) -> Array:
    """Return the mean, or the value itself where the replicas agree: (x + x + x) / 3 need not be x."""
    return np.where(least == most, least, mean)


def gather_values(cluster: Cluster, values: Sequence[Any]) -> Array:
    """Join the rows of every replica, given the local ones. A collective."""
    arrays = [c_ordered(as_array("result", value)) for value in values]
    arrays = [array.reshape(1) if array.ndim == 0 else array for array in arrays]
    _require_alike(arrays, 1)
    return cluster.join(arrays, label("strategy.gather with rows", arrays[0].shape[1:], arrays[0].dtype))


def _reduce_rows(array: Array, op: str, axis: int) -> Array:
    """Reduce one replica's array along an axis. For a mean, return the sum."""
    backend = backend_for(array)
    with backend.activate():
        if op in ("sum", "mean"):
            return backend.xp.asarray(array.sum(axis, dtype=FLOAT64 if is_float(array.dtype) else None))
        if array.shape[axis] > 0:
            return backend.xp.asarray(getattr(array, op)(axis))
        # A replica without rows offers what every other value beats.
        lowest, highest = _limits_of(array.dtype)
        shape = tuple(np.delete(array.shape, axis))
        return backend.xp.full(shape, highest if op == "min" else lowest, array.dtype)


def _limits_of(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind == "b":
        return False, True
    if is_float(dtype):
        return -np.inf, np.inf
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _require_alike(arrays: list[Array], first_axis: int) -> None:
    if len({(array.shape[first_axis:], array.dtype) for array in arrays}) > 1:
        found = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
        raise ValueError(
            f"The replicas' results do not match: {found}. Only their numbers of rows may differ, and only "
            "for strategy.gather and strategy.reduce with axis=0."
        )
