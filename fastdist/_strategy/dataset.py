"""From a rank's batches to its replicas' inputs."""

import collections
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastdist._backend import move
from fastdist._backend.arrays import checksum, refuse_masked
from fastdist._backend.devices import is_gpu_array
from fastdist._comm.claims import BATCH
from fastdist._comm.group import claim
from fastdist._ops.partition import batch_sizes_for_worker
from fastdist._strategy.cluster import Cluster
from fastdist._strategy.values import PerReplica, is_nest, leaves, map_leaves

_BATCHES_BETWEEN_CLAIMS = 32
_END = object()


class Position:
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
    """It can be iterated again if `batches` can."""

    def __init__(self, cluster: Cluster, batches: Iterable[Any], sharded: bool) -> None:
        self._cluster, self._batches, self._sharded = cluster, batches, sharded
        self._spent = False

    @functools.cached_property
    def position(self) -> Position:
        return Position(self)

    def __iter__(self) -> Iterator[PerReplica]:
        batches = self._checked_batches()
        return self._from_own_data(batches) if self._sharded else self._from_global_batches(batches)

    def _checked_batches(self) -> Iterator[Any]:
        is_iterator = isinstance(self._batches, Iterator)
        is_empty = True
        for batch in self._batches:
            is_empty = False
            yield _as_batch(batch)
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
            rows = _rows(batch)
            if comm.size > 1 and (place < 2 or place % _BATCHES_BETWEEN_CLAIMS == 0):
                claim(comm, BATCH, _digest(batch), place)
            yield self._deal(batch, [replica.rows_of(rows) for replica in self._cluster.replicas])

    def _from_own_data(self, batches: Iterator[Any]) -> Iterator[PerReplica]:
        comm, replicas = self._cluster.comm, len(self._cluster.replicas)
        latest, first_round = None, True
        while True:
            batch = next(batches, None)
            lengths = comm._gather(
                np.array([-1 if batch is None else _rows(batch)]), "a sharded dataset's batch"
            )
            if lengths.max() < 0:
                return
            latest = latest if batch is None else batch
            if first_round and lengths.min() < 0:
                # A rank with no data at all has to be told what an empty batch looks like.
                text = json.dumps(_describe(batch)) if comm.rank == lengths.argmax() else ""
                form = comm._gather(np.frombuffer(text.encode(), np.uint8), "a sharded dataset's form")
                latest = _empty_batch(json.loads(form.tobytes())) if batch is None else batch
            first_round = False

            sizes = np.array(
                [batch_sizes_for_worker(max(n, 0), comm.size, replicas, w) for w, n in enumerate(lengths)]
            )
            parts = [slice(*ends) for ends in itertools.pairwise([0, *sizes[comm.rank].cumsum().tolist()])]
            for start in range(0, len(parts), replicas):
                if sizes[:, start : start + replicas].any():
                    yield self._deal(latest, parts[start : start + replicas])

    def _deal(self, batch: Any, parts: list[slice]) -> PerReplica:
        def part(rows: slice, backend: Any) -> Any:
            return map_leaves(lambda arrays: move(arrays[0][rows], backend), [batch])

        return PerReplica(map(part, parts, self._cluster.backends))


def _as_batch(batch: Any) -> Any:
    if type(batch) is tuple and set(map(type, batch)) == {np.ndarray}:
        return batch
    refuse_masked("A batch", batch)
    _refuse_lists_of_examples(batch)
    return map_leaves(lambda items: items[0] if is_gpu_array(items[0]) else np.asarray(items[0]), [batch])


def _refuse_lists_of_examples(batch: Any) -> None:
    """Raise if a list of arrays could be a batch's examples. Taken for its fields, each would be cut up."""
    if isinstance(batch, list) and all(type(item) is np.ndarray for item in batch):
        # Arrays that are unlike each other, as [x, y], can only be fields.
        is_ambiguous = len(batch) > 1 and len({(item.shape[1:], item.dtype) for item in batch}) == 1
    else:
        fields = _fields(tuple(batch) if isinstance(batch, list) else batch)
        lists = [field for field in fields if isinstance(field, list) and is_nest(field)]
        counts = {(len(field),) if isinstance(field, list) else np.shape(field)[:1] for field in fields}
        # With a row of each array for each item of the lists, both readings fit. A single row is never cut.
        cuts = any(np.shape(leaf)[:1] != (1,) for field in lists for leaf in leaves(field))
        is_ambiguous = len(counts) == 1 and bool(lists) and (cuts or counts != {(1,)})
    if is_ambiguous:
        raise ValueError(
            "A batch has a list of arrays, which may be its examples or its fields. Join examples with "
            "np.stack, and put fields in a tuple or a dict."
        )


def _fields(batch: Any) -> list[Any]:
    """Return what is in a batch's tuples and dicts, with each list as one item."""
    if not isinstance(batch, tuple | dict):
        return [batch]
    items = batch.values() if isinstance(batch, dict) else batch
    return [field for item in items for field in _fields(item)]


def _digest(batch: Any) -> list[Any]:
    """Return what stands for a batch's content. Ranks may have filled their dicts in different orders."""
    return sorted((array.shape, 0 if array.dtype.hasobject else checksum(array)) for array in leaves(batch))


def _rows(batch: Any) -> int:
    shapes = [array.shape for array in leaves(batch)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"A batch holds arrays of shapes {shapes}, but must hold arrays with the same number of rows."
        )
    return shapes[0][0]


def _describe(batch: Any) -> list[Any]:
    if isinstance(batch, dict):
        return ["dict", [[key, _describe(item)] for key, item in batch.items()]]
    if hasattr(batch, "_fields"):
        return ["namedtuple", _describe(batch._asdict())]
    if isinstance(batch, tuple | list):
        return ["list" if isinstance(batch, list) else "tuple", [_describe(item) for item in batch]]
    return [batch.dtype.name if batch.dtype.kind == "V" else batch.dtype.str, batch.shape[1:]]


def _empty_batch(form: list[Any]) -> Any:
    kind, content = form
    if kind == "dict":
        return {key: _empty_batch(item) for key, item in content}
    if kind == "namedtuple":
        fields = _empty_batch(content)
        return collections.namedtuple("Batch", fields)(**fields)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_empty_batch, content))
    return np.empty((0, *content), kind)
