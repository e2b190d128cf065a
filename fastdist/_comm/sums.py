"""Sums over the examples of a global batch, built on a group's primitives."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from fastdist._backend import Array, Statistics, backend_for
from fastdist._comm import tree
from fastdist._comm.group import Group
from fastdist._comm.resolve import ALONE
from fastdist._comm.transports.base import WHOLE, Buffer, Shard

_BUCKET_VALUES = 1 << 18
_Bucket: TypeAlias = list[tuple[int, slice]]  # each item is an array's number and a slice of that array


class Sums:
    """Adds up values over a global batch, for one member of a group. Its methods are collectives.

    `grains` is this member's part of the batch. With it, every sum follows the tree and has the same bits on
    any number of members. Without it, each member sums its own examples in any order, and counts as one leaf.
    """

    __slots__ = ("_call", "_transport", "alone", "grains", "group", "sends_in_background", "shard")

    def __init__(self, group: Group, grains: tree.Grains | None = None) -> None:
        self.group, self.grains = group, grains
        self.alone = group.size == 1 and grains is None  # a kernel may then do all its passes at once
        self.shard: Shard = WHOLE
        self.sends_in_background = False
        if group.size > 1:
            self._transport, self._call = group._route("a sum over the global batch")
            self.shard = self._transport.shard
            self.sends_in_background = self._transport.sends_in_background

    def total(self, table: tree.Table, what: str, statistics: bool = False) -> Buffer:
        """Return the sum of the members' float64 tables, or their merged statistics, overwriting `table`."""
        if self.group.size == 1:
            return tree.total(table, statistics)
        return self._call(self._transport.total, tree.roots(table, statistics), statistics, what)

    def merge(self, own: Statistics, what: str) -> Statistics:
        """Return the statistics of all the members' batches, on the device of this one's."""
        backend = backend_for(own.packed)
        table = np.empty((1, 1 + own.packed.size))
        table[0, 0] = tree.leaf(self.group.rank)
        table[0, 1:] = backend.to_host(own.packed).ravel()
        merged = self.total(table, what, statistics=True)
        return Statistics(backend.put(merged.reshape(own.packed.shape)))

    def gather(self, rows: Buffer, what: str) -> Buffer:
        """Return all the members' rows of a NumPy matrix, for a sum that has few terms."""
        return rows if self.group.size == 1 else self._call(self._transport.gather, rows, what)

    def gather_each(self, matrices: list[Array], tables: list[bool], what: str) -> list[Buffer]:
        """See `Transport.gather_each`."""
        if self.group.size == 1:
            return matrices
        return self._call(self._transport.gather_each, matrices, tables, what)

    def start_gather_each(
        self, matrices: list[Array], tables: list[bool], what: str
    ) -> Callable[[], list[Buffer]]:
        """See `Transport.start_gather_each`."""
        arrive = self._call(self._transport.start_gather_each, matrices, tables, what)
        return lambda: self._call(arrive, what)

    def add_up(self, nodes: list[int], terms: list[list[Buffer]], totals: list[Buffer], what: str) -> None:
        """Write the sums of large flat arrays of one dtype, in the tree's order.

        `terms` has, for each of the `totals`, an array for each of this member's `nodes`. The first may be
        the total itself. Each member adds up its own shard, and gets the rest from the others.
        """
        for bucket in _buckets(totals):
            width = sum(values.stop - values.start for _, values in bucket)
            table = np.empty((len(nodes), 1 + width), totals[0].dtype)
            table[:, 0] = nodes
            for place, row in enumerate(table):
                np.concatenate([terms[number][place][values] for number, values in bucket], out=row[1:])
            (joined,) = self.gather_each([table], [True], what)
            total = tree.total_of_part(joined, self.shard.part_of((width,)))
            if self.shard.members > 1:
                own = total if self.shard.counts else total[:0]
                total = self.gather(own[:, None], what).ravel()
            _scatter(total, bucket, totals)

    def add_up_in_any_order(self, arrays: list[Buffer], what: str) -> None:
        """Replace flat arrays of one dtype by their sums over the members."""
        if self.group.size == 1:
            return
        for bucket in _buckets(arrays):
            pieces = [arrays[number][values] for number, values in bucket]
            joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            self._call(self._transport.reduce, joined, joined, "sum", what)
            if len(pieces) > 1:
                _scatter(joined, bucket, arrays)

    def shared_zeros(self, size: int, what: str) -> Buffer | None:
        """See `Transport.shared_zeros`."""
        return None if self.group.size == 1 else self._call(self._transport.shared_zeros, size, what)

    def barrier_of_shards(self, what: str) -> None:
        """Wait for the members that have the other shards."""
        self._call(self._transport.barrier_of_shards, what)


def _buckets(arrays: list[Buffer]) -> Iterator[_Bucket]:
    """Cut large arrays and gather small ones, so that a bucket is worth a message and fits the cache."""
    small: _Bucket = []
    filled = 0
    for number, array in enumerate(arrays):
        if array.size >= _BUCKET_VALUES // 8:
            for start in range(0, array.size, _BUCKET_VALUES):
                yield [(number, slice(start, min(start + _BUCKET_VALUES, array.size)))]
            continue
        small.append((number, slice(0, array.size)))
        filled += array.size
        if filled >= _BUCKET_VALUES:
            yield small
            small, filled = [], 0
    if filled:
        yield small


def _scatter(joined: Buffer, bucket: _Bucket, arrays: list[Buffer]) -> None:
    """Copy a bucket's joined values back to their places in the arrays."""
    start = 0
    for number, values in bucket:
        stop = start + values.stop - values.start
        arrays[number][values] = joined[start:stop]
        start = stop


LOCAL = Sums(ALONE)  # over one member's own examples


def sums_over(group: Group, rows: int) -> Sums:
    """Return the sums for a batch of which this member has so many rows. It may be a collective."""
    return LOCAL if group is ALONE else Sums(group, group._grains(rows))
