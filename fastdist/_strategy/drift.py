"""Finding out whether the ranks' copies of a variable have drifted apart.

Each rank updates its own copies, from the same gradients. Anything else that writes them is the user's code,
which may have run on one rank only.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fastdist._backend.arrays import checksum
from fastdist._comm import CollectiveError, Group
from fastdist._strategy.cluster import Cluster
from fastdist._strategy.storage import Storage, Writing

STEPS_BETWEEN_COMPARISONS = 100
_COMPARISON = "a comparison of the ranks' variables"


class DriftCheck:
    """Decides at which of an optimizer's steps the ranks compare their variables, and compares them."""

    def __init__(self, cluster: Cluster, parameters: Sequence[Storage]) -> None:
        self._cluster, self._parameters = cluster, parameters
        self._steps = 0
        self._writes = -1  # the cluster's count at the last step
        self._was_written = False

    def vote(self) -> bool:
        """Return whether this rank wants a comparison in this step. Any rank's vote is enough.

        A rank votes for one after a write, and again when that write has had a step to take effect. Writes
        that come in every step, as for clipping, wait for the regular comparison.
        """
        is_written = self._cluster.writes != self._writes
        wanted = is_written != self._was_written or self._steps % STEPS_BETWEEN_COMPARISONS == 0
        self._writes, self._was_written = self._cluster.writes, is_written
        self._steps += 1
        return wanted

    def compare(self) -> None:
        """Raise on every rank if their variables differ. A collective."""
        cluster = self._cluster
        if not cluster.rounds_alike:
            self._follow_first_rank()
            return
        # A parameter may be a copy that the cluster does not know, so parameters go by their own order.
        variables = {-1 - place: storage for place, storage in enumerate(self._parameters)}
        parameters = set(self._parameters)
        for number, storage in cluster.variables.items():
            if storage.cluster is cluster and storage not in parameters:
                variables[number] = storage
        differing = find_differing(cluster.comm, variables, _COMPARISON)
        if differing is not None:
            raise CollectiveError(
                f"The ranks have different values of {differing}, so each would train a model of its own. "
                "Outside strategy.run, every rank must assign the same values, and load the same weights and "
                "optimizer state: pass comm= to load_checkpoint. For a value of each replica's own, create "
                "the variable with synchronization='on_read'."
            )

    def _follow_first_rank(self) -> None:
        """Give every rank the parameters of rank 0, since a CPU and a GPU round an update differently."""
        with Writing(self._parameters) as arrays:
            for storage, array in zip(self._parameters, arrays, strict=True):
                with storage.backend.activate():
                    array[...] = self._cluster.comm._broadcast(array, 0, _COMPARISON)


def find_differing(group: Group, variables: Mapping[int, Storage], what: str) -> str | None:
    """Describe a variable that has one number and different values on two members, if any. A collective."""
    # A variable's number is in the high bits, so it is repeated in the unique keys if its checksums differ.
    own = [(number << 32) | checksum(storage.value) for number, storage in variables.items()]
    keys = np.unique(group._gather(np.array(own, np.int64), what))
    numbers = keys >> 32
    repeated = numbers[1:][numbers[1:] == numbers[:-1]]
    if repeated.size == 0:
        return None
    storage = variables.get(int(repeated[0]))
    if storage is None:
        return "a variable"
    return f"the variable {storage.name!r} of shape {storage.value.shape}"
