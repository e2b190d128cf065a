"""`fastdist info`."""

import json
import os
import socket
from argparse import Namespace
from typing import Any

import numpy as np

import fastdist as fd

# Small and large messages may take different paths.
_CHECKED_LENGTHS = (1, 1 << 19)


def info(options: Namespace) -> None:
    world = fd.world()
    if world.rank == 0:
        fd.show_config(load_mpi=True)
    if world.size > 1:
        _check_ranks(world)


def _check_ranks(world: fd.Communicator) -> None:
    """List the ranks, and raise an error if their versions differ or their sums are wrong."""
    reports = _gather_reports(world)
    if world.rank == 0:
        print()
        for rank, report in enumerate(reports):
            print(f"rank {rank}: {report['where']}")
    versions = {report["version"] for report in reports}
    if len(versions) > 1:
        raise fd.RunError(f"the ranks run fastdist {sorted(versions)}. Install one version on every host.")
    wrong = [rank for rank, report in enumerate(reports) if not report["sums_are_right"]]
    if wrong:
        raise fd.RunError(f"ranks {wrong} received a wrong sum. Check the MPI library and the network.")
    if world.rank == 0:
        print(f"All {world.size} ranks answered, and their sums are right.")


def _gather_reports(world: fd.Communicator) -> list[dict[str, Any]]:
    from importlib.metadata import version  # slow to import

    sums_are_right = [_sum_is_right(world, length) for length in _CHECKED_LENGTHS]
    own = {
        "where": f"{socket.gethostname()}, process {os.getpid()}, threads {fd.get_num_threads()}",
        "version": version("fastdist"),
        "sums_are_right": all(sums_are_right),
    }
    own_line = np.frombuffer(f"{json.dumps(own)}\n".encode(), np.uint8)
    return [json.loads(line) for line in world.all_gather(own_line).tobytes().splitlines()]


def _sum_is_right(world: fd.Communicator, length: int) -> bool:
    pattern = np.arange(1.0, length + 1)
    total = world.all_reduce(pattern * (world.rank + 1))
    return np.array_equal(total, pattern * sum(range(1, world.size + 1)))
