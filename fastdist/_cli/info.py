"""`fastdist info`."""

import os
import socket
from argparse import Namespace

import numpy as np

from fastdist._comm import Group, startup
from fastdist._comm.agreement import gather_json
from fastdist._config import facts_of_config, print_facts
from fastdist._model.errors import RunError
from fastdist._util.threads import get_num_threads

# Small and large messages may take different paths.
_CHECKED_LENGTHS = (1, 1 << 19)


def info(options: Namespace, group: Group) -> None:
    if group.rank == 0:
        facts = facts_of_config()
        if facts["MPI"] == "not started":
            facts["MPI"] = f"not started; a job would load {startup.library_for_jobs()}"
        print_facts(facts)
    if group.size > 1:
        _check_ranks(group)


def _check_ranks(group: Group) -> None:
    from importlib.metadata import version  # slow to import

    sums_are_right = []
    for length in _CHECKED_LENGTHS:
        pattern = np.arange(1.0, length + 1)
        total = group.all_reduce(pattern * (group.rank + 1))
        sums_are_right.append(np.array_equal(total, pattern * (group.size * (group.size + 1) // 2)))
    own = {
        "where": f"{socket.gethostname()}, process {os.getpid()}, threads {get_num_threads()}",
        "version": version("fastdist"),
        "right": all(sums_are_right),
    }
    ranks = gather_json(group, own)
    if group.rank == 0:
        print("", *(f"rank {rank}: {report['where']}" for rank, report in enumerate(ranks)), sep="\n")
    if len(versions := {report["version"] for report in ranks}) > 1:
        raise RunError(f"the ranks run fastdist {sorted(versions)}. Install one version on every host.")
    if wrong := [rank for rank, report in enumerate(ranks) if not report["right"]]:
        raise RunError(f"ranks {wrong} received a wrong sum. Check the MPI library and the network.")
    if group.rank == 0:
        print(f"All {group.size} ranks answered, and their sums are right.")
