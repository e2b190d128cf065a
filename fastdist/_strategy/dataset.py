"""From a rank's batches to its replicas' inputs."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastdist._backend import move
from fastdist._comm.claims import BATCH
from fastdist._comm.group import claim
from fastdist._ops.partitioning import batch_sizes_for_worker
from fastdist._strategy.batches import as_batch, count_rows, digest_of, empty_batch, form_of
from fastdist._strategy.cluster import Cluster
from fastdist._strategy.values import PerReplica, map_leaves

_BATCHES_BETWEEN_CLAIMS = 32
_END = object()


class BatchCursor:
    """How far `run_steps` has read an iterable, so that a further call goes on from there."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches
        self._rest: Iterator[Any] = iter(())

    def read(self, count: int) -> Iterator[Any]:
        """Yield the next batches. If the last call ended with a pass, this one begins another."""
        for step in range(count):
            batch = next(self._rest, _END)
            if batch is _END and step == 0:
                self._rest = iter(self.batches)
                batch = next(self._rest, _END)
            if batch is _END:
                raise ValueError(f"iterations is {count}, but the iterator ended after {step} steps.")
            yield batch


class DistributedDataset:
    """An iterable of each step's `PerReplica` inputs. It can be iterated again if `batches` can."""

    def __init__(self, cluster: Cluster, batches: Iterable[Any], sharded: bool) -> None:
        self._cluster, self._batches, self._sharded = cluster, batches, sharded
        self._spent = False

    @functools.cached_property
    def cursor(self) -> BatchCursor:
        return BatchCursor(self)

    def __iter__(self) -> Iterator[PerReplica]:
        batches = self._checked_batches()
        return self._from_own_data(batches) if self._sharded else self._from_global_batches(batches)

    def _checked_batches(self) -> Iterator[Any]:
        is_iterator = isinstance(self._batches, Iterator)
        is_empty = True
        for batch in self._batches:
            is_empty = False
            yield as_batch(batch)
        # A rank's own data may be empty from the start.
        if is_iterator and is_empty and (self._spent or not self._sharded):
            raise ValueError(
                f"batches is a {type(self._batches).__name__} that is used up, so this pass would take no "
                "steps. Pass a list, or call distribute_dataset with a new iterator for each epoch."
            )
        self._spent = is_iterator

    def _from_global_batches(self, batches: Iterator[Any]) -> Iterator[PerReplica]:
        comm = self._cluster.comm
        for place, batch in enumerate(batches):
            rows = count_rows(batch)
            if comm.size > 1 and (place < 2 or place % _BATCHES_BETWEEN_CLAIMS == 0):
                claim(comm, BATCH, digest_of(batch), place)
            yield self._deal(batch, [replica.rows_of(rows) for replica in self._cluster.replicas])

    def _from_own_data(self, batches: Iterator[Any]) -> Iterator[PerReplica]:
        """Spread each of our own batches over as many steps as there are ranks, until all have run out."""
        comm, replicas = self._cluster.comm, len(self._cluster.replicas)
        latest = None  # once this rank has run out, its empty batches are cut from this one
        is_first_round = True
        while True:
            batch = next(batches, None)
            own_length = -1 if batch is None else count_rows(batch)
            lengths = comm._gather(np.array([own_length]), "a sharded dataset's batch")
            if lengths.max() < 0:
                return
            if batch is not None:
                latest = batch
            if is_first_round and lengths.min() < 0:
                # A rank with no data at all has to be told what an empty batch looks like.
                form = self._broadcast_form(batch, root=int(lengths.argmax()))
                if batch is None:
                    latest = empty_batch(form)
            is_first_round = False

            # A row for each rank, with the size of each replica's part in each of the steps.
            sizes = np.array(
                [
                    batch_sizes_for_worker(max(length, 0), comm.size, replicas, rank)
                    for rank, length in enumerate(lengths)
                ]
            )
            edges = [0, *sizes[comm.rank].cumsum().tolist()]
            parts = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
            for first in range(0, len(parts), replicas):
                step = slice(first, first + replicas)
                if sizes[:, step].any():
                    yield self._deal(latest, parts[step])

    def _broadcast_form(self, batch: Any, root: int) -> list[Any]:
        """Return the form of the root's batch. A collective."""
        comm = self._cluster.comm
        text = json.dumps(form_of(batch)) if comm.rank == root else ""
        received = comm._gather(np.frombuffer(text.encode(), np.uint8), "a sharded dataset's form")
        return json.loads(received.tobytes())

    def _deal(self, batch: Any, parts: list[slice]) -> PerReplica:
        """Give each local replica its rows of the batch, on its device."""

        def part(rows: slice, backend: Any) -> Any:
            return map_leaves(lambda arrays: move(arrays[0][rows], backend), [batch])

        return PerReplica(map(part, parts, self._cluster.backends))
