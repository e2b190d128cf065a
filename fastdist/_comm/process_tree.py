"""The MPI launcher above this process, and its other children, as Linux's /proc shows them.

A process is given by its folder in /proc. Every function raises OSError where /proc cannot tell.
"""

import os
from pathlib import Path

_MPI_LAUNCHERS = ("hydra_pmi_proxy", "mpirun", "mpiexec", "orte", "prte")


def mpi_launcher() -> Path:
    """Return the nearest ancestor that is an MPI launcher. A wrapper script may stand in between."""
    ancestor = Path("/proc", str(os.getppid()))
    while not _status(ancestor, "Name").startswith(_MPI_LAUNCHERS):
        ancestor = Path("/proc", _status(ancestor, "PPid"))  # process 0 has no folder, which ends the search
    return ancestor


def running_children(process: Path) -> list[Path]:
    """Return a process's children, without the zombies."""
    pids = [pid for path in process.glob("task/*/children") for pid in path.read_text().split()]
    children = [Path("/proc", pid) for pid in pids]
    return [child for child in children if not _status(child, "State").startswith("Z")]


def environment(process: Path) -> set[bytes]:
    """Return the NAME=value entries with which a process was started."""
    return set((process / "environ").read_bytes().split(b"\0"))


def _status(process: Path, field: str) -> str:
    for line in (process / "status").read_text(errors="replace").split("\n"):
        name, _, value = line.partition(":")
        if name == field:
            return value.strip()
    return ""
