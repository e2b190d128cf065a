"""What can be known about the launcher without MPI."""

import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from fastdist._comm.errors import naming
from fastdist._util.arguments import choice

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
# Launchers that give a rank its number, but need not say how many there are.
_MPI_MARKS = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE")
# The innermost launcher comes first.
_LOCAL_RANK_VARIABLES = (
    *("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
    *("PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"),
)
TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TORCHRUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
# A rank's children have the rank's values of these, and the ranks of another launch do not.
_LAUNCH_VARIABLES = (
    *(*_SIZE_VARIABLES, *_RANK_VARIABLES, *_MPI_MARKS, *_TORCHRUN_VARIABLES),
    *("PMIX_NAMESPACE", "PMI_JOBID", "PALS_APID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"),
)
# The number of ranks on this host, and a rank's place among them.
_HOST_VARIABLES = {
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALNRANKS": "MPI_LOCALRANKID",
}
_LAUNCHERS = ("hydra_pmi_proxy", "mpirun", "mpiexec", "orte", "prte")
_RANK_PID = "_FASTDIST_RANK_PID"
_PR_SET_PDEATHSIG = 1
# What Open MPI's --bind-to, --map-by, --cpu-set and --rankfile become, in its versions 4 and 5.
_PLACEMENTS = ("binding_policy", "mapping_policy", "base_cpu_list", "base_cpu_set", "rankfile")
RUN_ALONE = "If this is no MPI job, set FASTDIST_MPI=0, and each process will run alone."


def switch(variable: str) -> bool | None:
    """A setting of 0 or 1; None if it is unset."""
    setting = os.environ.get(variable, "").strip()
    return choice(variable, setting, ("0", "1")) == "1" if setting else None


def claim_rank() -> None:
    """A rank's children inherit the launcher's variables, but are no ranks."""
    os.environ[_RANK_PID] = json.dumps({"pid": os.getpid(), **_this_launch()})


def is_child_of_rank() -> bool:
    """Whether a rank started this process itself. A job that it submits has a launcher in between."""
    claimed = _claimed_launch()
    if not claimed or claimed.get("pid") == os.getpid():
        return False
    return _this_launch().items() <= claimed.items()


def under_torchrun() -> bool:
    """Whether torchrun is the innermost launcher. An MPI launcher that its worker starts inherits from it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    claimed = _claimed_launch()
    is_inherited = all(claimed.get(name) == os.environ.get(name) for name in _TORCHRUN_VARIABLES)
    if is_inherited and claimed["pid"] != os.getpid() and not is_child_of_rank():
        return False
    own = {f"{name}={os.environ[name]}".encode() for name in _TORCHRUN_VARIABLES if name in os.environ}
    with contextlib.suppress(OSError):
        return not own <= set((_launcher() / "environ").read_bytes().split(b"\0"))
    return True


def has_peers() -> bool:
    """Whether an MPI launcher has started this process as one of several."""
    if is_child_of_rank():
        return False
    if (setting := switch("FASTDIST_MPI")) is not None:
        return setting
    if under_torchrun():  # its workers inherit the variables of the launcher that started it
        return False
    # Any of them, since a job of several ranks may have been submitted by one that was alone.
    sizes = [int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()]
    return max(sizes) > 1 if sizes else any(name in os.environ for name in _MPI_MARKS)


def has_torch_peers() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, has started this one of several."""
    if is_child_of_rank() or switch("FASTDIST_MPI") is not None or _first_of(("WORLD_SIZE",))[1] < 2:
        return False
    return under_torchrun() or (not has_peers() and all(name in os.environ for name in TORCH_VARIABLES))


def end_with_torchrun() -> None:
    """Get SIGTERM if torchrun dies, as it does of a signal that it does not know, such as SIGUSR1."""
    if sys.platform == "linux" and under_torchrun() and not is_child_of_rank():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def rank() -> int:
    return _first_of(_RANK_VARIABLES)[1]


def local_rank() -> int | None:
    """Return this rank's place on its host, if its launcher tells."""
    variable, place = _first_of(_LOCAL_RANK_VARIABLES)
    return place if variable else None


def library_name(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def check_library(mpi: Any) -> None:
    """With another MPI's launcher, every rank believes that it is alone, or MPI aborts as it starts."""
    variable, promised = _first_of(_SIZE_VARIABLES)
    if mpi.Is_initialized():
        foreign, finding = mpi.COMM_WORLD.size < promised, f"sees {mpi.COMM_WORLD.size}"
    else:
        is_open_mpis = variable == "OMPI_COMM_WORLD_SIZE" and promised > 1
        lacks_pmix = mpi.get_vendor()[0] == "MPICH" and "pmix" not in mpi.Get_library_version().lower()
        foreign, finding = lacks_pmix and is_open_mpis, "cannot talk to it"
    if foreign and has_peers():
        cause = (
            "the launcher belongs to another MPI than the library that mpi4py loaded. Use that library's "
            "mpirun; or, for a cluster's own MPI, run `pip uninstall mpich` or point MPI4PY_LIBMPI at its "
            "libmpi."
        )
        if variable == "SLURM_STEP_NUM_TASKS":
            cause = (
                "this step is no MPI job, or is set up for another MPI. Pass srun --mpi=pmix or --mpi=pmi2, "
                "whichever that library takes."
            )
        raise RuntimeError(
            f"The launcher started {promised} ranks ({variable}={promised}), but {library_name(mpi)} "
            f"{finding}: {cause} {RUN_ALONE}"
        )


def warn_of_a_step_without_pmi(mpi: Any) -> None:
    """Open MPI ends the process as it starts there, unless it was linked with Slurm's own PMI-1."""
    has_pmi = "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ
    is_step = _first_of(_SIZE_VARIABLES)[0] == "SLURM_STEP_NUM_TASKS"
    if is_step and not has_pmi and mpi.get_vendor()[0] == "Open MPI":
        logging.getLogger("fastdist").warning(
            "fastdist: warning: Open MPI may fail to start in this step; pass srun --mpi=pmix. %s", RUN_ALONE
        )


def cores_before_binding() -> int:
    """How many Open MPI's launcher has, if it has bound the ranks unasked. Otherwise 0."""
    asked = any("_MCA_" in name and name.endswith(_PLACEMENTS) for name in os.environ)
    if "OMPI_COMM_WORLD_SIZE" in os.environ and not asked:
        with contextlib.suppress(OSError):
            launcher = _launcher()  # first, as only Linux has it and the next call
            return len(os.sched_getaffinity(int(launcher.name)))
    return 0


def ended_neighbours() -> str:
    """Name this host's ranks that are no longer running. Empty if there are none, or it cannot be told."""
    variable, expected = _first_of(tuple(_HOST_VARIABLES))
    try:
        running = _children_of_launcher()
        if not variable or not running or len(running) >= expected:
            return ""
        settings = {item for process in running for item in (process / "environ").read_bytes().split(b"\0")}
    except OSError:
        return ""
    ended = [i for i in range(expected) if f"{_HOST_VARIABLES[variable]}={i}".encode() not in settings]
    if expected == _first_of(_SIZE_VARIABLES)[1]:
        return naming("rank", ended)
    return f"{naming('local rank', ended)} of {socket.gethostname()}"


def _first_of(variables: tuple[str, ...]) -> tuple[str, int]:
    """Return the first that is set, with its number. One that an earlier launch left comes last."""
    claimed = _claimed_launch()
    found = [(name, os.environ[name]) for name in variables if os.environ.get(name, "").isdecimal()]
    if claimed.get("pid") != os.getpid():
        found.sort(key=lambda item: claimed.get(item[0]) == item[1])
    return (found[0][0], int(found[0][1])) if found else ("", 0)


def _this_launch() -> dict[str, str]:
    """Return what tells this process's launch from another."""
    launch = {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ}
    with contextlib.suppress(OSError):
        launch["launcher"] = f"{_launcher().name} on {socket.gethostname()}"
    return launch


def _claimed_launch() -> dict[str, Any]:
    """Return the launch of the rank from which this environment comes, with its "pid"."""
    try:
        return dict(json.loads(os.environ.get(_RANK_PID, "{}")))
    except (TypeError, ValueError):
        return {}


def _launcher() -> Path:
    """Its folder in Linux's /proc. There may be a wrapper script between it and a rank."""
    ancestor = Path("/proc", str(os.getppid()))
    while not _status(ancestor, "Name").startswith(_LAUNCHERS):
        ancestor = Path("/proc", _status(ancestor, "PPid"))  # process 0 has no folder
    return ancestor


def _children_of_launcher() -> list[Path]:
    pids = [pid for path in _launcher().glob("task/*/children") for pid in path.read_text().split()]
    return [Path("/proc", pid) for pid in pids if not _status(Path("/proc", pid), "State").startswith("Z")]


def _status(process: Path, field: str) -> str:
    text = "\n" + (process / "status").read_text(errors="replace")
    return text.partition(f"\n{field}:")[2].partition("\n")[0].strip()
