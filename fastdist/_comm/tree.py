"""The one order of every sum over the examples of a global batch.

The batch is cut into grains by its size alone, and a member holds whole grains. A sum is a fixed binary tree
over the grains: each member adds up the subtrees that it holds, and shares their roots.

Nodes are numbered from left to right, so that grain g is 2g + 1 and a parent lies midway between its
children. A table has a row for each of some nodes: the node's number, and then its values.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _core

Table = NDArray[Any]
roots, total = _core.roots, _core.total

_STRAY = 0  # the number of a term that belongs to no grain
_USUAL_GRAINS = 32
_GRAIN_OF_LARGE_BATCH = 64  # a small one costs more to add to the tree than to compute


def leaf(grain: int) -> int:
    return 2 * grain + 1


def count_grains(examples: int) -> int:
    """Return the number of grains in a batch, which is the most members that it can keep busy."""
    power_of_two = 1 << (examples // _GRAIN_OF_LARGE_BATCH).bit_length() >> 1
    return min(examples, max(_USUAL_GRAINS, power_of_two))


class Grains:
    """One member's part of a global batch."""

    def __init__(self, examples: int, member: int, members: int) -> None:
        count = count_grains(examples)
        first, stop = (-(-count * m // members) for m in (member, member + 1))
        edges = [examples * grain // max(count, 1) for grain in range(first, stop + 1)]
        self.examples, self.rows = examples, slice(edges[0], edges[-1])
        self._edges = np.array(edges, np.intp) - edges[0]
        self._nodes = np.array([leaf(grain) for grain in range(first, stop)], float)
        self._length = edges[-1] - edges[0]

    def cut(self, rows: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return the grains' nodes, and their edges in an array that has as many rows for each example."""
        if rows == self._length:
            return self._nodes, self._edges
        if self._length == 0:
            return np.array([_STRAY], float), np.array([0, rows], np.intp)
        return self._nodes, self._edges * rows // self._length


grains_of = functools.lru_cache(maxsize=256)(Grains)


def roots_of_large(
    nodes: NDArray[np.float64], make_leaf: Callable[[int], NDArray[Any]], size: int, dtype: np.dtype[Any]
) -> Table:
    """Do as `roots` for leaves that are too large to keep: each, of `size` values, is made when needed."""
    held: list[tuple[int, NDArray[Any]]] = []
    for row, node in enumerate(map(int, nodes)):
        values = make_leaf(row)
        while held and (parent := _core.parent_of(held[-1][0], node)):
            node, left = parent, held.pop()[1]
            with np.errstate(all="ignore"):
                values = np.add(left, values, out=left)
        held.append((node, values))
    table = np.empty((len(held), 1 + size), dtype)
    for line, (node, values) in zip(table, held, strict=True):
        line[0], line[1:] = node, values.reshape(-1)
    return table
