"""Sums over the examples of a global batch, built on a group's primitives."""

from collections.abc import Callable

import numpy as np

from fastdist._backend import Array, Statistics, backend_for
from fastdist._comm import tree
from fastdist._comm.group import Group
from fastdist._comm.resolve import ALONE
from fastdist._comm.transport import WHOLE, Buffer, Division


class Sums:
    """One member's way to add up a global batch. Its methods are collectives.

    With `grains`, its part of the batch, every sum follows the tree and has the same bits on any number of
    members. Without, each member sums its own examples as it likes, and is one leaf.
    """

    __slots__ = ("_call", "_transport", "alone", "division", "grains", "group", "sends_in_background")

    def __init__(self, group: Group, grains: tree.Grains | None = None) -> None:
        self.group, self.grains = group, grains
        self.alone = group.size == 1 and grains is None  # a kernel may then do all its passes at once
        self.division: Division = WHOLE
        self.sends_in_background = False
        if group.size > 1:
            self._transport, self._call = group._route("a sum over the global batch")
            self.division = self._transport.division
            self.sends_in_background = self._transport.sends_in_background

    def total(self, table: tree.Table, what: str, statistics: bool = False) -> Buffer:
        """Return the sum of the members' float64 tables, or their merged statistics. It spoils `table`."""
        if self.group.size == 1:
            return tree.total(table, statistics)
        return self._call(self._transport.total, tree.roots(table, statistics), statistics, what)

    def merge(self, own: Statistics, what: str) -> Statistics:
        """Return the statistics of all the members' batches, on the device of this one's."""
        backend, table = backend_for(own.packed), np.empty((1, 1 + own.packed.size))
        table[0, 0], table[0, 1:] = tree.leaf(self.group.rank), backend.to_host(own.packed).ravel()
        return Statistics(backend.put(self.total(table, what, True).reshape(own.packed.shape)))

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

    def shared_zeros(self, size: int, what: str) -> Buffer | None:
        """See `Transport.shared_zeros`."""
        return None if self.group.size == 1 else self._call(self._transport.shared_zeros, size, what)

    def barrier_of_division(self, what: str) -> None:
        self._call(self._transport.barrier_of_division, what)


LOCAL = Sums(ALONE)  # over one member's own examples


def sums_over(group: Group, rows: int) -> Sums:
    """Return the sums for a batch of which this member has so many rows. It may be a collective."""
    return LOCAL if group is ALONE else Sums(group, group._grains(rows))
