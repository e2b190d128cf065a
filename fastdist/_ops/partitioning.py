"""Dividing a global batch among the members of a group."""

import numpy as np
from numpy.typing import NDArray

from fastdist import _core
from fastdist._comm import tree
from fastdist._util.arguments import integer

_MAX_REPLICAS = 2**31 - 1


def batch_sizes_for_worker(
    global_batch_size: int, num_workers: int, num_replicas_per_worker: int, worker_index: int
) -> NDArray[np.int64]:
    """Cut one worker's batch of the global size into pieces for its replicas, over `num_workers` steps.

    The sizes differ by at most one. Each worker starts at another place in the list, so that every step
    also adds up to `global_batch_size` over the workers. As in TensorFlow, a `worker_index` past the last
    worker gets the list of worker 0.

    Returns
    -------
    int64 array
        ``num_workers * num_replicas_per_worker`` sizes.

    Examples
    --------
    >>> fd.batch_sizes_for_worker(7, 2, 2, 0), fd.batch_sizes_for_worker(7, 2, 2, 1)
    (array([2, 2, 2, 1]), array([2, 1, 2, 2]))
    """
    examples = integer("global_batch_size", global_batch_size)
    workers = integer("num_workers", num_workers, 1, _MAX_REPLICAS)
    replicas = integer("num_replicas_per_worker", num_replicas_per_worker, 1, _MAX_REPLICAS // workers)
    index = integer("worker_index", worker_index)
    return _core.batch_sizes(examples, workers * replicas, index * replicas if index < workers else 0)


def rows_of(member: int, members: int, rows: int, whole_grains: bool = False) -> slice:
    """Return one member's part of a batch."""
    if whole_grains:
        return tree.grains_of(rows, member, members).rows
    sizes = _core.batch_sizes(rows, members, 0)
    start = int(sizes[:member].sum())
    return slice(start, start + int(sizes[member]))
