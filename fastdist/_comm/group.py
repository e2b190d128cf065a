"""The collectives that users call, written once over four primitives. A group must supply `_gather`."""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fastdist._backend import Array, Shape, backend_for
from fastdist._backend.arrays import (
    as_array,
    beside,
    c_ordered,
    check_out,
    compute_dtype,
    is_float,
    overlap,
    overwrite,
    same_elements,
)
from fastdist._comm import tree
from fastdist._comm.transports.base import Buffer, Shard, Transport
from fastdist._core import can_sum_into
from fastdist._util.arguments import choice, integer

OPERATIONS = ("sum", "mean", "min", "max")
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


@functools.lru_cache(maxsize=4096)
def label(operation: str, shape: Shape, dtype: np.dtype[Any]) -> str:
    """Return the description of a collective on which its members must agree."""
    return f"{operation} of {dtype} {shape}"


class Group(abc.ABC):
    """Members that call the same collectives in the same order, and all receive the same bits.

    The primitives take C-ordered arrays, and `what`: a description on which the members must agree.
    """

    rank: int
    size: int

    @abc.abstractmethod
    def _gather(self, array: Array, what: str) -> Array:
        """Return a new array with the members' rows in rank order."""

    def _reduce(self, source: Array, target: Array, op: str, what: str) -> None:
        """Write the sum, min or max of the members' `source` into `target`.

        The two arrays are flat and not of half precision, and may be the same array.
        """
        rows = self._gather(source[None], what)
        getattr(rows, op)(axis=0, out=target)

    def _broadcast(self, array: Array, root: int, what: str) -> Array:
        """Return a new copy of the root's array."""
        return self._gather(array[None], what)[root, ...]

    def _barrier(self, what: str) -> None:
        self._gather(np.empty((0, 0)), what)

    def _route(self, what: str) -> "Route":
        """Return the transport beneath the primitives, and what guards each call to it."""
        return OverPrimitives(self), operator.call

    def _grains(self, rows: int) -> tree.Grains | None:
        """Return this member's part of the batch, if sums over it are reproducible. A collective if so."""
        return None

    def _claim(self, topic: int, content: object, place: int) -> None:  # noqa: B027
        """Do as `Claims.add`, if the group has headers that can carry claims."""

    def all_reduce(self, array: Any, op: str = "sum", out: Any = None) -> Any:
        """Combine the members' arrays element by element. A collective.

        Parameters
        ----------
        array : array, or list of arrays
            The same shape and dtype on every member, in any memory order. The arrays of a list travel in
            one message for each dtype. Half precision is reduced in float32.
        op : {"sum", "mean", "min", "max"}
        out : array, or list of arrays, optional
            Receives the result. It may be `array` itself.

        Returns
        -------
        array, or list of arrays
            With the dtype of the input.

        Examples
        --------
        >>> fd.world().all_reduce(np.array([1.0, 2.0]), "mean")
        array([1., 2.])
        """
        if can_sum_into(array, out) and type(op) is str and op == "sum":  # the usual call, in half the time
            source, target = array, out
            if array.ndim != 1:
                source, target = array.ravel(), out.ravel()
            self._reduce(source, target, op, reduction_label(op, array.shape, array.dtype))
            return out
        if isinstance(array, (list, tuple)):
            return self._reduce_list(array, op, out)
        array = as_array("array", array)
        what = reduction_label(choice("op", op, OPERATIONS), array.shape, array.dtype)
        if out is not None:
            check_out("out", out, array.shape, array.dtype, backend_for(array))
        return self._reduce_array(array, op, out, what)

    def all_gather(self, array: Any) -> Array:
        """Join the members' arrays along axis 0, in rank order. A collective.

        Parameters
        ----------
        array : array
            The lengths may differ between members; the other axes and the dtype may not. A scalar counts
            as one row.

        Examples
        --------
        >>> fd.world().all_gather(np.arange(3))
        array([0, 1, 2])
        """
        array = c_ordered(as_array("array", array))
        rows = array.reshape(1) if array.ndim == 0 else array
        return self._gather(rows, label("all_gather with rows", rows.shape[1:], rows.dtype))

    def broadcast(self, array: Any, root: int = 0) -> Array:
        """Return a copy of the root's array. A collective.

        Parameters
        ----------
        array : array
            The same shape and dtype on every member. Only the root's values matter.
        root : int

        Examples
        --------
        >>> fd.world().broadcast(np.array([7, 8]))
        array([7, 8])
        """
        array = c_ordered(as_array("array", array))
        root = integer("root", root, 0, self.size - 1)
        return self._broadcast(array, root, label(f"broadcast(root={root})", array.shape, array.dtype))

    def barrier(self) -> None:
        """Wait until every member has called it. A collective.

        Examples
        --------
        >>> fd.world().barrier()
        """
        self._barrier("barrier")

    def _reduce_array(self, array: Array, op: str, out: Array, what: str) -> Array:
        backend = backend_for(array)
        source = c_ordered(array, compute_dtype(array.dtype))
        if source is not array:  # a copy, which may be overwritten
            target = source
        elif out is array or (out is not None and _can_receive(out, array)):
            target = out
        else:
            target = backend.empty(source.shape, source.dtype)
        self._reduce(source.ravel(), target.ravel(), "sum" if op == "mean" else op, what)
        if op == "mean":
            with backend.activate():
                target /= self.size
        if out is None:
            return c_ordered(target, array.dtype)
        if target is not out:
            overwrite(out, target)
        return out

    def _reduce_list(self, items: Any, op: str, out: Any) -> list[Array]:
        choice("op", op, OPERATIONS)
        arrays = [as_array(f"array[{i}]", item) for i, item in enumerate(items)]
        if out is not None and not (isinstance(out, list | tuple) and len(out) == len(arrays)):
            raise ValueError(f"array is a list of {len(arrays)} arrays, so out must be one too.")
        backend = backend_for(arrays[0] if arrays else None)
        for i, array in enumerate(arrays):
            reduction_label(op, array.shape, array.dtype)  # raises for a dtype that cannot hold the result
            arrays[i] = beside(backend, f"array[{i}]", items[i], array, "array[0]")
            if out is not None:
                check_out(f"out[{i}]", out[i], array.shape, array.dtype, backend)
        forms = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
        what = f"all_reduce({op}) of [{forms}]"
        if not arrays:
            self._barrier(what)

        results: list[Array] = [None] * len(arrays)
        with backend.activate():
            for dtype in dict.fromkeys(array.dtype for array in arrays):
                places = [i for i, array in enumerate(arrays) if array.dtype == dtype]
                flat = backend.xp.concatenate([arrays[i].ravel() for i in places])
                self._reduce_array(flat, op, flat, what)
                start = 0
                for i in places:
                    stop = start + arrays[i].size
                    results[i] = flat[start:stop].reshape(arrays[i].shape)
                    start = stop
            if out is None:
                return results
            for target, result in zip(out, results, strict=True):
                target[...] = result
        return list(out)


class OverPrimitives(Transport):
    """The transport of a group that has nothing but its primitives."""

    def __init__(self, group: Group) -> None:
        self._group, self.rank, self.size = group, group.rank, group.size
        self.shard = Shard(group.rank, group.size)

    def barrier(self, what: str) -> None:
        self._group._barrier(what)

    def gather(self, rows: Buffer, what: str) -> Buffer:
        return self._group._gather(rows, what)


# A transport, and the function through which each of its collectives must be called.
Route: TypeAlias = tuple[Transport, Callable[..., Any]]


def claim(group: Group, topic: int, content: object, place: int = 0) -> None:
    """Have the members' next collective check that they claim the same. This does not communicate."""
    if group.size > 1:
        group._claim(topic, content, place)


@functools.lru_cache(maxsize=4096)
def reduction_label(op: str, shape: Shape, dtype: np.dtype[Any]) -> str:
    """Return the `label` of an all-reduce, or raise if the dtype cannot hold its result."""
    kinds = {"sum": "iuc", "mean": "c"}.get(op, "iub")
    if not is_float(dtype) and (dtype.kind not in kinds or dtype.itemsize > 16):
        raise TypeError(f"array has dtype {dtype}, which cannot hold a {op!r}. Convert it to float64 first.")
    return label(f"all_reduce({op})", shape, dtype)


def _can_receive(out: Array, source: Array) -> bool:
    """Return whether a reduction of `source` can be written straight into `out`."""
    usable = out.flags.c_contiguous and as_array("out", out) is out
    return usable and (not overlap(out, source) or same_elements(out, source))
