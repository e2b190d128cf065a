"""The one order of every sum over the examples of a global batch.

The batch is cut into grains by its size alone, and a member holds whole grains. A sum is a fixed binary tree
over the grains: each member adds up the subtrees that it holds, and shares their roots.

Nodes are numbered from left to right, so that grain g is 2g + 1 and a parent lies midway between its
children. A table has a row for each of some nodes: the node's number, and then its values.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastdist import _core
from fastdist._backend.layers.schedule import Leaves, join_siblings

Table = NDArray[Any]
_Term = TypeVar("_Term")
roots, total = _core.roots, _core.total

_STRAY = 0  # the number of a term that belongs to no grain
_USUAL_GRAINS = 32
_GRAIN_OF_LARGE_BATCH = 64  # a small one costs more to add to the tree than to compute


def leaf(grain: int) -> int:
    return 2 * grain + 1


def parent(node: int) -> int:
    span = node & -node  # the number of grains under the node
    is_right_child = node & (2 * span)
    return node - span if is_right_child else node + span


def count_grains(examples: int) -> int:
    """Return the number of grains in a batch, which is the most members that it can keep busy."""
    large_grains = examples // _GRAIN_OF_LARGE_BATCH
    power_of_two = (1 << large_grains.bit_length()) >> 1  # the largest up to large_grains, or 0
    return min(examples, max(_USUAL_GRAINS, power_of_two))


def grains_held(count: int, member: int, members: int) -> range:
    """Return the grains that a member holds, of a batch with `count` grains."""
    first = (count * member + members - 1) // members  # rounded up
    stop = (count * (member + 1) + members - 1) // members
    return range(first, stop)


class Grains:
    """One member's part of a global batch, which has `count` grains or else the usual number."""

    def __init__(self, examples: int, member: int, members: int, count: int | None = None) -> None:
        count = count_grains(examples) if count is None else count
        held = grains_held(count, member, members)
        edges = [examples * grain // max(count, 1) for grain in range(held.start, held.stop + 1)]
        self.examples, self.rows = examples, slice(edges[0], edges[-1])
        self._edges = np.array(edges, np.intp) - edges[0]
        self._nodes = np.array([leaf(grain) for grain in held], float)
        self._length = edges[-1] - edges[0]

    def cut(self, rows: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return the grains' nodes, and their edges in an array of `rows` rows.

        The array may have several rows for each example, as long as every example has the same number.
        """
        if rows == self._length:
            return self._nodes, self._edges
        if self._length == 0:
            return np.array([_STRAY], float), np.array([0, rows], np.intp)
        return self._nodes, self._edges * rows // self._length

    def leaves(self, rows: int) -> Leaves:
        """Return `cut` as the layers' kernels take it."""
        nodes, edges = self.cut(rows)
        return Leaves(tuple(map(int, nodes.tolist())), tuple(edges.tolist()))


grains_of = functools.lru_cache(maxsize=256)(Grains)


class Subtrees(Generic[_Term]):
    """The sums of consecutive nodes, for terms too large to keep. Siblings are added as they meet."""

    def __init__(self, add: Callable[[_Term, _Term], _Term]) -> None:
        self._add = add
        self.nodes: list[int] = []
        self.sums: list[_Term] = []

    def add(self, node: int, term: _Term) -> None:
        known = zip(self.nodes, self.sums, strict=True)
        joined = join_siblings([*known, (node, term)], self._add)
        self.nodes = [root for root, _ in joined]
        self.sums = [root_sum for _, root_sum in joined]


def total_of_part(table: Table, part: slice) -> NDArray[Any]:
    """Return the sum of some of a table's values, so that members can each add up their own part."""
    nodes, values = table[:, :1], table[:, 1:]
    return total(np.concatenate([nodes, values[:, part]], axis=1))
