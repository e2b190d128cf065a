"""One update of some parameters, their slots and their moving averages."""

import itertools
import math
from typing import NamedTuple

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
        self.flat = self.message[:-1]
        self.views = self.split(self.flat)
        self.what = f"optimizer.step of {self.flat.dtype} {[p.shape for p in parameters]}"
        self.adopt()

    def split(self, flat: Array) -> list[Array]:
        """Return a view of a flat array for each parameter, in that parameter's shape."""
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
        """Return the flat gradients, in which those of frozen parameters are zero."""
        self.adopt()
        for gradient, moves in zip(self.gradients, self.moving(), strict=True):
            if not moves:
                clear([gradient])
            gradient.read()
        return self.flat


class _UpdatedArrays(NamedTuple):
    """A rank's part of the arrays of an update. Each list has an item for each parameter."""

    weights: list[Array]
    gradients: list[Array]
    slots: list[list[Array]]
    averages: list[Array]  # empty unless the update moves averages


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
        self._sums: Sums | None = None  # set once the update is divided
        self._parts = [slice(None)] * len(parameters)
        self._averages: list[Storage] = []
        # Variables that are no parameters, such as moving statistics, have averages too.
        self._other_averages: list[Array] = []
        self._other_values: list[Array] = []
        self._own: _UpdatedArrays | None = None  # made at the first step after any array was replaced

    def forget_arrays(self) -> None:
        """Make the next step look up its arrays again. Call it after replacing a slot."""
        self._own = None

    def follow(self, averages: dict[Variable, Storage]) -> None:
        """Take the averages of this dtype out of the dict, and from now on move them in `apply`."""
        self._averages = [averages.pop(parameter) for parameter in self._first.parameters]
        for variable in list(averages):
            if variable.dtype == self._first.flat.dtype:
                self._other_averages.append(averages.pop(variable).originals()[0])
                self._other_values.append(storage_of(variable).value)
        self.forget_arrays()

    def divide(self, sums: Sums) -> None:
        """Share the work among a host's ranks, if they can share memory. A collective, after `follow`.

        The slots and the averages then lie in that memory, so that reading them needs no communication. A
        forked child would share them too, which is why only `fit` divides an update.
        """
        first = self._first
        rows = 2 + len(self._slots[0])  # the weights, the averages, and each kind of slot
        memory = sums.shared_zeros(rows * first.flat.nbytes, first.what)
        if memory is None:
            return
        self._sums = sums
        self._parts = [sums.shard.part_of(parameter.shape) for parameter in first.parameters]
        table = memory.view(first.flat.dtype).reshape(rows, -1)
        weights, averages = first.split(table[0]), first.split(table[1])
        self._shared_slots = [first.split(row) for row in table[2:]]
        self._sent = self._cut(weights)  # where this rank puts its rows of the new weights
        self._fetched = []  # the other ranks' rows: this rank's copy of them, and the shared ones
        for storage, shared, average, new, part in zip(
            first.storages, weights, self._averages, averages, self._parts, strict=True
        ):
            new.reshape(-1)[part] = average.value.reshape(-1)[part]
            average.place(new, average.cluster)
            for rest in (slice(part.start), slice(part.stop, None)):
                self._fetched.append((storage.originals()[0].reshape(-1)[rest], shared.reshape(-1)[rest]))
        sums.barrier_of_shards(first.what)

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
        """Return the flat gradients, which the caller has summed already.

        With `settings`, this is a collective, which checks that all the ranks have the same gradients.
        """
        flat, cluster = self._first.read(), self._cluster
        if settings is not None and cluster.comm.size > 1:
            stride = (flat.size // _SAMPLED_VALUES) | 1  # odd, so that it does not follow a layer's rows
            own = [self._drift.vote(), checksum(flat[::stride]) if cluster.rounds_alike else 0]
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
        """Sum the gradients that backward has not summed, and return the flat ones. A collective.

        Backward completes a reproducible sum. A plain share, such as `grad +=` leaves, is summed here.
        """
        first, comm = self._first, self._cluster.comm
        first.adopt()
        moving = first.moving()
        is_plain = [g.divided is None and moves for g, moves in zip(first.gradients, moving, strict=True)]
        votes = np.array([*is_plain, self._drift.vote()], "f")
        comm._reduce(votes, votes, "sum", what)
        counts = votes.tolist()
        is_plain_anywhere, should_compare = counts[:-1], counts[-1]
        if should_compare:
            self._drift.compare()
        plain = list(itertools.compress(first.gradients, is_plain_anywhere))
        if len(plain) == sum(moving):  # then the flat buffer travels as it is
            flat = first.read()
            comm._reduce(flat, flat, "sum", what)
        elif plain:
            shares = [gradient.read() for gradient in plain]
            comm.all_reduce(shares, out=shares)
        return first.flat

    def apply(self, rule: OptimizerStep, total: Array) -> None:
        """Take the step with the result of `sum_gradients`, and clear the gradients."""
        first = self._first
        own = self._own or self._take_parts()
        weights, gradients, slots, averages = own
        other_averages, other_values = self._other_averages, self._other_values
        if total is not first.flat:
            gradients = first.split(total)
        moving = first.moving()
        if not all(moving):
            # A frozen parameter takes no step, but its average still moves towards it.
            frozen = [not moves for moves in moving]
            if averages:
                other_averages = [*itertools.compress(averages, frozen), *other_averages]
                other_values = [*itertools.compress(weights, frozen), *other_values]
            weights = list(itertools.compress(weights, moving))
            gradients = list(itertools.compress(gradients, moving))
            slots = list(itertools.compress(slots, moving))
            averages = list(itertools.compress(averages, moving))
        with self._writing:
            self._cluster.home.optimize(
                rule, weights, gradients, slots, averages + other_averages, other_values
            )
            if self._sums is not None and self._sums.shard.members > 1:
                for shared, private in zip(self._sent, own.weights, strict=True):
                    shared[...] = private
                self._sums.barrier_of_shards(first.what)
                for private, shared in self._fetched:
                    private[...] = shared
        for buffer in self.buffers:
            clear(buffer.gradients)

    def _take_parts(self) -> _UpdatedArrays:
        """Find this rank's part of every array, and keep the result for the following steps."""
        if self._sums is not None:
            self._move_slots_to_shared_memory()
        weights = [storage.originals()[0] for storage in self._first.storages]
        averages = [storage.originals()[0] for storage in self._averages]
        slots = [
            [slot.reshape(-1)[part] for slot in of_parameter]
            for of_parameter, part in zip(self._slots, self._parts, strict=True)
        ]
        gradients = self._first.views
        self._own = _UpdatedArrays(self._cut(weights), self._cut(gradients), slots, self._cut(averages))
        return self._own

    def _move_slots_to_shared_memory(self) -> None:
        """Replace the slots by the shared ones, to which each rank copies its own part."""
        for number, (slots, part) in enumerate(zip(self._slots, self._parts, strict=True)):
            shared_slots = [kind[number] for kind in self._shared_slots]
            for private, shared in zip(slots, shared_slots, strict=True):
                shared.reshape(-1)[part] = private.reshape(-1)[part]
            slots[:] = shared_slots

    def _cut(self, arrays: list[Array]) -> list[Array]:
        """Return this rank's part of each parameter's array, flat."""
        return [array.reshape(-1)[part] for array, part in zip(arrays, self._parts, strict=False)]
