"""One update of some parameters, their slots and their moving averages."""

import itertools
import math
from typing import Any

import numpy as np

from fastdist._backend import Array, OptimizerStep, move
from fastdist._backend.arrays import checksum, filled
from fastdist._comm import CollectiveError
from fastdist._comm.sums import Sums
from fastdist._strategy.cluster import Cluster
from fastdist._strategy.drift import DriftCheck
from fastdist._strategy.gradient import clear
from fastdist._strategy.storage import Storage, Writing, storage_of
from fastdist._strategy.variable import Variable

LINE = 16  # values that fill whole cache lines
_SAMPLED_VALUES = 1024  # of gradients that the ranks have summed themselves


class FlatGradients:
    """One replica's gradients of one dtype, side by side, so that they travel with no packing."""

    def __init__(self, parameters: list[Variable], cluster: Cluster, index: int) -> None:
        self.parameters, self.cluster = parameters, cluster
        self.storages = list(map(storage_of, parameters))
        self.gradients = [storage.gradient(index) for storage in self.storages]
        self.starts = [0]
        for parameter in parameters:
            lines = -(-math.prod(parameter.shape) // LINE)
            self.starts.append(self.starts[-1] + lines * LINE)
        # Between ranks, the last value of the message is the vote of a `DriftCheck`.
        self.message = filled(self.gradients[0].backend, 0, (self.starts[-1] + 1,), parameters[0].dtype)
        flat = self.message[:-1]
        self.what = f"optimizer.step of {flat.dtype} {[p.shape for p in parameters]}"
        self.flat, self.views = flat, self.split(flat)
        self.adopt()

    def split(self, flat: Array) -> list[Array]:
        pairs = zip(self.parameters, self.starts, strict=False)
        return [flat[start : start + math.prod(p.shape)].reshape(p.shape) for p, start in pairs]

    def adopt(self) -> None:
        """Move the gradients into this buffer. Another optimizer of the same variables may have them."""
        for gradient, view in zip(self.gradients, self.views, strict=True):
            if gradient.array is not view:
                gradient.move_into(view)

    def moving(self) -> list[bool]:
        """Return which of the parameters a step changes."""
        return [p.trainable and not s.frozen for p, s in zip(self.parameters, self.storages, strict=True)]

    def read(self) -> Array:
        self.adopt()
        for gradient, moves in zip(self.gradients, self.moving(), strict=True):
            if not moves:
                clear([gradient])
            gradient.read()
        return self.flat


class Update:
    """The parameters of one dtype, with their slots and averages, and this rank's part in updating them.

    Undivided, the part is all of them. After `divide`, each of a host's ranks updates its rows alone, and
    copies the other rows of the weights from the others. The bits are the same.
    """

    def __init__(self, parameters: list[Variable], slots: list[list[Array]], cluster: Cluster) -> None:
        self.buffers = [FlatGradients(parameters, cluster, replica.index) for replica in cluster.replicas]
        self._cluster, self._first, self._slots = cluster, self.buffers[0], slots
        self._writing = Writing(self._first.storages)
        self._drift = DriftCheck(cluster, self._first.storages)
        self._sums: Sums | None = None  # if it is divided
        self._parts = [slice(None)] * len(parameters)
        self._averages: list[Storage] = []
        self._others: list[tuple[Array, Array]] = []  # averages of what is no parameter, with their values
        self.own: list[list[Any]] | None = None  # its parts of all the arrays; None once any is replaced

    def follow(self, averages: dict[Variable, Storage]) -> None:
        """Take the averages of this dtype out of the dict, and from now on move them in `apply`."""
        self._averages, self.own = [averages.pop(parameter) for parameter in self._first.parameters], None
        for variable in [variable for variable in averages if variable.dtype == self._first.flat.dtype]:
            self._others.append((averages.pop(variable).originals()[0], storage_of(variable).value))

    def divide(self, sums: Sums) -> None:
        """Share the work among a host's ranks, if they can share memory. A collective, after `follow`.

        The slots and the averages then lie in that memory, so that reading them needs no communication. A
        forked child would share them too, which is why only `fit` divides an update.
        """
        first, rows = self._first, 2 + len(self._slots[0])
        if (memory := sums.shared_zeros(rows * first.flat.nbytes, first.what)) is None:
            return
        self._sums, self._parts = sums, [sums.division.part_of(p.shape) for p in first.parameters]
        weights, averages, *self._shared_slots = map(
            first.split, memory.view(first.flat.dtype).reshape(rows, -1)
        )
        self._sent, self._fetched = self._cut(weights), []
        for storage, shared, average, new, part in zip(
            first.storages, weights, self._averages, averages, self._parts, strict=True
        ):
            new.reshape(-1)[part] = average.value.reshape(-1)[part]
            average.place(new, average.cluster)
            for rest in (slice(part.start), slice(part.stop, None)):
                self._fetched.append((storage.originals()[0].reshape(-1)[rest], shared.reshape(-1)[rest]))
        sums.barrier_of_division(first.what)

    def sum_gradients(self, settings: str) -> Array:
        """Add up the replicas' gradients, and return them flat. A collective.

        The ranks must agree on `settings`, which describes the optimizer, and on their variables.
        """
        first, cluster = self._first, self._cluster
        what = settings + first.what
        if self._sums is not None:
            return self._complete_divided_sums(what)
        flats = [buffer.read() for buffer in self.buffers]
        if cluster.comm.size == 1:
            return move(cluster.combine(flats, "sum", what, in_place=True), cluster.home)
        if self._drift.vote():
            self._set_vote(1)
        cluster.combine([buffer.message for buffer in self.buffers], "sum", what, in_place=True)
        if first.message[-1]:
            self._set_vote(0)
            self._drift.compare()
        return move(first.flat, cluster.home)

    def summed_gradients(self, settings: str | None) -> Array:
        """Return the flat gradients, which are sums already. With `settings`, a collective that checks so."""
        flat, cluster = self._first.read(), self._cluster
        if settings is not None and cluster.comm.size > 1:
            sample = flat[:: flat.size // _SAMPLED_VALUES | 1]
            own = [self._drift.vote(), checksum(sample) if cluster.rounds_alike else 0]
            votes, checksums = cluster.comm._gather(np.array([own]), settings + self._first.what).T
            if len(set(checksums.tolist())) > 1:
                raise CollectiveError(
                    "The ranks gave apply_gradients different gradients, but across replicas it takes them "
                    "as already summed. Call it inside strategy.run, or sum them first with strategy.reduce."
                )
            if votes.any():
                self._drift.compare()
        return move(flat, cluster.home)

    def _set_vote(self, vote: int) -> None:
        with self._first.gradients[0].backend.activate():
            self._first.message[-1] = vote

    def _complete_divided_sums(self, what: str) -> Array:
        """A reproducible sum is complete, unless some rank has a plain share, as `grad +=` leaves it."""
        first, comm = self._first, self._cluster.comm
        first.adopt()
        moving = first.moving()
        is_plain = [g.divided is None and moves for g, moves in zip(first.gradients, moving, strict=True)]
        votes = np.array([*is_plain, self._drift.vote()], "f")
        comm._reduce(votes, votes, "sum", what)
        *is_plain_anywhere, should_compare = votes.tolist()
        if should_compare:
            self._drift.compare()
        plain = list(itertools.compress(first.gradients, is_plain_anywhere))
        if len(plain) == sum(moving):
            flat = first.read()
            comm._reduce(flat, flat, "sum", what)
        elif plain:
            shares = [gradient.read() for gradient in plain]
            comm.all_reduce(shares, out=shares)
        return first.flat

    def apply(self, rule: OptimizerStep, total: Array) -> None:
        """Take the step with the result of `sum_gradients`, and clear the gradients."""
        first = self._first
        arrays, others = self.own or self._take_parts(), self._others
        if total is not first.flat:
            arrays = [arrays[0], first.split(total), *arrays[2:]]
        if not all(moving := first.moving()):
            frozen = [(a, w) for a, w, moves in zip(arrays[3], arrays[0], moving, strict=False) if not moves]
            arrays, others = [[*itertools.compress(each, moving)] for each in arrays], frozen + others
        weights, gradients, slots, averages = arrays
        targets, values = zip(*others, strict=True) if others else ((), ())
        with self._writing:
            self._cluster.home.optimize(rule, weights, gradients, slots, [*averages, *targets], values)
            if self._sums is not None and self._sums.division.members > 1:
                for shared, own in zip(self._sent, (self.own or arrays)[0], strict=True):
                    shared[...] = own
                self._sums.barrier_of_division(first.what)
                for own, shared in self._fetched:
                    own[...] = shared
        for buffer in self.buffers:
            clear(buffer.gradients)

    def _take_parts(self) -> list[list[Any]]:
        """Set and return `own`: the weights, the gradients, the slots and the averages."""
        for number, slots in enumerate(self._slots) if self._sums else ():
            private, slots[:] = [*slots], [kind[number] for kind in self._shared_slots]
            for old, new in zip(private, slots, strict=True):
                new.reshape(-1)[self._parts[number]] = old.reshape(-1)[self._parts[number]]
        weights, averages = (
            [s.originals()[0] for s in each] for each in (self._first.storages, self._averages)
        )
        parts = [
            [slot.reshape(-1)[part] for slot in own]
            for own, part in zip(self._slots, self._parts, strict=True)
        ]
        self.own = [self._cut(weights), self._cut(self._first.views), parts, self._cut(averages)]
        return self.own

    def _cut(self, arrays: list[Array]) -> list[Array]:
        return [array.reshape(-1)[part] for array, part in zip(arrays, self._parts, strict=False)]
