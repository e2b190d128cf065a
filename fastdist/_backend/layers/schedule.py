"""The steps by which a kernel sums a weight's gradient over grains, in the order of _comm/tree.py.

A step multiplies some rows of one grain, adds earlier results to the product, and leaves the sum in a slot.
A chunk is a few steps whose rows are packed together. There are three kinds of slot, numbered in this order:

- passing: its sum is used within the chunk, so it needs room for one tile only;
- waiting: a later chunk uses it, so it needs room for a block of the gradient;
- a root, which is a result.

The first two have a slot for each level of the stack of unfinished subtrees.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastdist._core import parent_of

Sum: TypeAlias = tuple[int, NDArray[Any]]  # a node of the tree, and its values
_Term = TypeVar("_Term")


class Leaves(NamedTuple):
    """Consecutive grains: their nodes, and their edges."""

    nodes: tuple[int, ...]
    edges: tuple[int, ...]

    @classmethod
    def evenly(cls, rows: int, grains: int) -> "Leaves":
        """Return all the grains of a tree, which share so many rows."""
        edges = tuple(rows * grain // grains for grain in range(grains + 1))
        return cls(tuple(range(1, 2 * grains, 2)), edges)

    def scaled(self, factor: int) -> "Leaves":
        return Leaves(self.nodes, tuple(edge * factor for edge in self.edges))


@dataclass(frozen=True)
class Schedule:
    steps: NDArray[np.intp]  # each a `Step` of _kernels/layers/schedule.pxi
    sections: NDArray[np.intp]  # edges among the steps. Threads may take the sections at once
    levels: int
    chunk: int  # the most rows in one
    nodes: tuple[int, ...]  # of the roots


@dataclass
class _ScheduledProduct:
    start: int
    stop: int
    node: int
    level: int
    addends: list["_ScheduledProduct"]
    chunk: int = 0
    slot: int = -1


@functools.lru_cache(maxsize=1024)
def schedule_for(leaves: Leaves, rows_of_picture: int, chunk: int, sections: int) -> Schedule:
    """Return the steps that sum a gradient over these grains, in `sections` that threads can take.

    Only a grain's own length and `chunk` decide how it is cut, so its sum does not depend on the others.
    """
    leaves = leaves.scaled(rows_of_picture)
    cuts = [len(leaves.nodes) * section // sections for section in range(sections + 1)]
    parts = [_list_steps(leaves, range(start, stop), chunk) for start, stop in itertools.pairwise(cuts)]
    edges = [0, *itertools.accumulate(map(len, parts))]
    for first, part in zip(edges, parts, strict=False):
        _mark_chunks(part, first, chunk)
    steps = [step for part in parts for step in part]
    levels = 1 + max(step.level for step in steps)
    for step in steps:
        for addend in step.addends:
            addend.slot = addend.level if addend.chunk == step.chunk else levels + addend.level
    roots = [step for step in steps if step.slot < 0]
    for index, root in enumerate(roots):
        root.slot = 2 * levels + index

    table = np.zeros((len(steps), 5 + levels), np.intp)
    for row, step in zip(table, steps, strict=True):
        addends = [addend.slot for addend in step.addends]
        row[: 5 + len(addends)] = step.start, step.stop, step.chunk, step.slot, len(addends), *addends
    return Schedule(table, np.array(edges, np.intp), levels, chunk, tuple(root.node for root in roots))


def join_siblings(
    sums: Iterable[tuple[int, _Term]], add: Callable[[_Term, _Term], _Term] | None = None
) -> list[tuple[int, _Term]]:
    """Add neighbouring subtrees for as long as they are siblings, and return the roots that remain.

    `add` returns the sum of two terms. Without it the terms are arrays, and the left one takes the sum.
    """
    roots: list[tuple[int, Any]] = []
    for node, term in sums:
        while roots and parent_of(roots[-1][0], node):
            left_node, left = roots.pop()
            node = parent_of(left_node, node)
            if add is None:
                with np.errstate(all="ignore"):
                    left += term
                term = left
            else:
                term = add(left, term)
        roots.append((node, term))
    return roots


def _list_steps(leaves: Leaves, grains: range, chunk: int) -> list[_ScheduledProduct]:
    steps: list[_ScheduledProduct] = []
    subtrees: list[_ScheduledProduct] = []
    for grain in grains:
        start, length = leaves.edges[grain], leaves.edges[grain + 1] - leaves.edges[grain]
        pieces = max(1, -(-length // chunk))
        for piece in range(pieces):
            first_row = start + length * piece // pieces
            end_row = start + length * (piece + 1) // pieces
            addends = [steps[-1]] if piece else []  # a piece adds the grain's sum so far
            steps.append(_ScheduledProduct(first_row, end_row, leaves.nodes[grain], len(subtrees), addends))
        last = steps[-1]
        while subtrees and parent_of(subtrees[-1].node, last.node):
            left = subtrees.pop()
            last.node, last.level = parent_of(left.node, last.node), left.level
            last.addends.append(left)
        subtrees.append(last)
    return steps


def _mark_chunks(steps: list[_ScheduledProduct], first: int, chunk: int) -> None:
    """Give each step the number of the one that follows its chunk. `first` is the first step's number."""
    start = 0
    while start < len(steps):
        stop = start + 1
        while stop < len(steps) and steps[stop].stop - steps[start].start <= chunk:
            stop += 1
        for step in steps[start:stop]:
            step.chunk = first + stop
        start = stop
