"""How a batch is cut into grains, and which of them a rank takes.

torch's results for an example change with the size of its batch and with the number of threads. So a batch is
cut by its size alone, and whatever we cannot compute ourselves runs on one grain at a time, on one thread.
"""

import functools
import itertools
from dataclasses import dataclass

from fastdist._comm import tree

_USUAL_GRAINS = 8  # each may cost a call of every operator
_GRAIN_OF_LARGE_BATCH = 32
_MOST_OUTPUT_BYTES = 1 << 26  # a loss holds several copies of a language model's logits


def count_grains(examples: int, output_bytes: int = 0) -> int:
    """Return the number of grains in a batch. None has just one example, unless the batch has.

    Given the size of an example's outputs, it also keeps those of a grain small.
    """
    full_grains = examples // _GRAIN_OF_LARGE_BATCH
    power_of_two = (1 << full_grains.bit_length()) // 2  # the largest that is not above that number
    grains = max(_USUAL_GRAINS, power_of_two)
    while examples * output_bytes > grains * _MOST_OUTPUT_BYTES:
        grains *= 2
    return max(1, min(examples // 2, grains))


def grain_rows(examples: int) -> list[slice]:
    """Return the rows of each grain of a batch."""
    return [grain.rows for grain in share_of(examples, count_grains(examples), 0, 1).split()]


@dataclass(frozen=True)
class Share:
    """Some consecutive grains of a batch: the examples that one call of the module gets.

    A rank with no grain of its own repeats the first, which then `counts` for nothing. So it reaches the same
    collectives as the others, its module keeps the same state, and no batch is ever empty.
    """

    examples: int  # of the whole batch
    batch_grains: int
    grains: range
    counts: bool = True

    @functools.cached_property
    def rows(self) -> slice:
        return slice(self._first_row(self.grains.start), self._first_row(self.grains.stop))

    @functools.cached_property
    def size(self) -> int:
        return self.rows.stop - self.rows.start

    @functools.cached_property
    def edges(self) -> list[int]:
        """The grains' edges, counted from this share's first example."""
        grains = range(self.grains.start, self.grains.stop + 1)
        return [self._first_row(grain) - self.rows.start for grain in grains]

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.edges)]

    @functools.cached_property
    def leaves(self) -> list[int]:
        """The grains' nodes in the tree of sums."""
        return [tree.leaf(grain) for grain in self.grains]

    @functools.cached_property
    def roots(self) -> list[int]:
        """The nodes of the largest subtrees that these grains complete."""
        subtrees = tree.Subtrees(lambda left, right: None)
        for leaf in self.leaves:
            subtrees.add(leaf, None)
        return subtrees.nodes

    def split(self) -> list["Share"]:
        """Return a share for each of the grains."""
        return [_single(self.examples, self.batch_grains, grain, self.counts) for grain in self.grains]

    def _first_row(self, grain: int) -> int:
        return self.examples * grain // self.batch_grains


@functools.lru_cache(maxsize=1024)
def _single(examples: int, batch_grains: int, grain: int, counts: bool) -> Share:
    return Share(examples, batch_grains, range(grain, grain + 1), counts)


@functools.lru_cache(maxsize=1024)
def share_of(examples: int, batch_grains: int, rank: int, ranks: int) -> Share:
    """Return a rank's share of a batch."""
    own = tree.grains_held(batch_grains, rank, ranks)
    return Share(examples, batch_grains, own or range(1), bool(own))
