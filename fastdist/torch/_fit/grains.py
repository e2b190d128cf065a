"""A batch's grains as the members of one group, whichever ranks hold them.

torch's results for an example change with the size of its batch and with the number of threads. So a batch is
cut by its size alone, and each grain runs by itself, on one thread. To a batch norm, a grain is a rank.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from fastdist._backend import Array, backend_for
from fastdist._comm import Group, labelled
from fastdist.torch._fit import generators
from fastdist.torch._fit.lockstep import Lockstep
from fastdist.torch._groups import forget

_Result = TypeVar("_Result")

_USUAL_GRAINS = 8  # each costs a call of every operator, and a set of gradients
_GRAIN_OF_LARGE_BATCH = 32


def count_grains(examples: int) -> int:
    """Return the number of grains in a batch. None has just one example, unless the batch has."""
    power_of_two = 1 << (examples // _GRAIN_OF_LARGE_BATCH).bit_length() >> 1
    return max(1, min(examples // 2, max(_USUAL_GRAINS, power_of_two)))


class Grains(Group):
    """Runs this rank's grains, up to `cores` at a time. Unless it is `reproducible`, each rank has one.

    A rank with no grain of its own repeats the first, which then `counts` for nothing. So it reaches the same
    collectives as the others, and the module never sees an empty batch.
    """

    def __init__(self, ranks: Group, *, reproducible: bool, cores: int = 1) -> None:
        self.ranks, self.reproducible, self._cores = ranks, reproducible, cores
        self.rank, self.size, self.own, self.counts = 0, 1, range(1), True
        self.rows: list[slice] = []  # of the batch, for each grain in `own`
        self.drawing: set[int | str] = set()  # the purposes of passes that have drawn random numbers
        self._lockstep = Lockstep()
        self._key: generators.Key = ()
        self._has_drawn = False
        self._states: dict[int, Any] | None = None  # of the generators, for each grain that is waiting

    def cut(self, examples: int) -> None:
        """Take this rank's part of a batch."""
        ranks = self.ranks
        self.size = count_grains(examples) if self.reproducible else min(ranks.size, examples)
        own = range(*(-(-self.size * rank // ranks.size) for rank in (ranks.rank, ranks.rank + 1)))
        self.own, self.counts = own or range(1), bool(own)
        edges = (examples * grain // self.size for grain in range(self.own.start, self.own.stop + 1))
        self.rows = list(itertools.starmap(slice, itertools.pairwise(edges)))

    def seeded(self, key: generators.Key, work: Callable[[], _Result]) -> _Result:
        """Return `work()`, in which each grain has random numbers of its own. A collective.

        The generators are the process's, so grains that draw must run one at a time. Until one does they run
        side by side, and the work in which it first happens is done again.
        """
        self._key, purpose = key, key[1]
        if self.reproducible and purpose not in self.drawing:
            self._states, self._has_drawn = None, False
            with generators.kept(key):
                result = work()
                self._note_draws()
                if not self.ranks.all_reduce(np.array([self._has_drawn]), "max")[0]:
                    return result
            self.drawing.add(purpose)
        self._states = {}
        with generators.kept():
            return work()

    def map(self, job: Callable[[int], _Result], *, in_lockstep: bool) -> Iterator[_Result]:
        """Give `job(index)` for each of this rank's grains. Only `in_lockstep` may the jobs communicate."""

        def in_turn(index: int) -> _Result:
            torch.get_num_threads()  # a new thread takes on torch's setting only when it first asks
            self._take_turn(index)
            result = job(index)
            self._end_turn(index)
            return result

        if self._states is None:  # a checkpoint's backward pass may put the generators back
            self._note_draws()
        count, cores = len(self.own), self._cores if self._states is None else 1
        if count > 1 and (in_lockstep or cores > 1):
            return iter(self._lockstep.run(in_turn, count, cores))
        return map(in_turn, range(count))

    def close(self) -> None:
        self._lockstep.close()
        forget(self)

    def _note_draws(self) -> None:
        self._has_drawn |= generators.have_moved(self._key)

    def _take_turn(self, index: int) -> None:
        if self._states is not None and index in self._states:
            generators.restore(self._states[index])
        elif self._states is not None:
            generators.seed((*self._key, self.own[index]))

    def _end_turn(self, index: int) -> None:
        if self._states is not None:
            self._states[index] = generators.state()

    def _gather(self, array: Array, what: str) -> Array:
        def join(parts: list[Array]) -> Array:
            own = backend_for(array).xp.concatenate(parts)
            return labelled.gather(self.ranks, own if self.counts else own[:0], what)

        if len(self.own) == 1:
            return join([array])
        self._end_turn(index := self._lockstep.place.index)
        joined = self._lockstep.meet(what, array, join)
        self._take_turn(index)
        return joined
