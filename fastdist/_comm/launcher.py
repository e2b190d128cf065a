"""What can be known about the launcher without MPI."""

import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import sys
from typing import Any

from fastdist._comm import process_tree
from fastdist._comm.errors import naming
from fastdist._util.arguments import choice

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
# Launchers that give a rank its number, but need not say how many there are.
_MPI_MARKS = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE")
# The innermost launcher comes first.
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)
TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TORCHRUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
# A rank's children have the rank's values of these, and the ranks of another launch do not.
_JOB_VARIABLES = ("PMIX_NAMESPACE", "PMI_JOBID", "PALS_APID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")
_LAUNCH_VARIABLES = _SIZE_VARIABLES + _RANK_VARIABLES + _MPI_MARKS + _TORCHRUN_VARIABLES + _JOB_VARIABLES
# The number of ranks on this host, and a rank's place among them.
_HOST_VARIABLES = {
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALNRANKS": "MPI_LOCALRANKID",
}
_RANK_PID = "_FASTDIST_RANK_PID"
_PR_SET_PDEATHSIG = 1
# What Open MPI's --bind-to, --map-by, --cpu-set and --rankfile become, in its versions 4 and 5.
_PLACEMENTS = ("binding_policy", "mapping_policy", "base_cpu_list", "base_cpu_set", "rankfile")
RUN_ALONE = "If this is no MPI job, set FASTDIST_MPI=0, and each process will run alone."


def switch(variable: str) -> bool | None:
    """Return an environment variable of 0 or 1 as a boolean, or None if it is unset."""
    setting = os.environ.get(variable, "").strip()
    return choice(variable, setting, ("0", "1")) == "1" if setting else None


def claim_rank() -> None:
    """Mark this process as the rank, since its children will inherit the launcher's variables too."""
    os.environ[_RANK_PID] = json.dumps({"pid": os.getpid(), **_this_launch()})


def is_child_of_rank() -> bool:
    """Return whether a rank started this process directly, with no new launcher in between."""
    claimed = _claimed_launch()
    if not claimed or claimed.get("pid") == os.getpid():
        return False
    return _this_launch().items() <= claimed.items()


def under_torchrun() -> bool:
    """Return whether torchrun is the innermost launcher.

    Its variables alone do not tell: if one of its workers starts an MPI job, those ranks inherit them.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    claimed = _claimed_launch()
    is_inherited = all(claimed.get(name) == os.environ.get(name) for name in _TORCHRUN_VARIABLES)
    if is_inherited and claimed["pid"] != os.getpid() and not is_child_of_rank():
        return False
    own = {f"{name}={os.environ[name]}".encode() for name in _TORCHRUN_VARIABLES if name in os.environ}
    with contextlib.suppress(OSError):
        # If an MPI launcher above this process has the same variables, torchrun stands above that one.
        return not own <= process_tree.environment(process_tree.mpi_launcher())
    return True


def has_peers() -> bool:
    """Return whether an MPI launcher has started this process as one of several."""
    if is_child_of_rank():
        return False
    setting = switch("FASTDIST_MPI")
    if setting is not None:
        return setting
    if under_torchrun():  # its workers inherit the variables of the launcher that started it
        return False
    # The largest size counts, since a job of several ranks may have been submitted by one that was alone.
    sizes = [int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()]
    if sizes:
        return max(sizes) > 1
    return any(name in os.environ for name in _MPI_MARKS)


def has_torch_peers() -> bool:
    """Return whether torchrun, or a launcher with its variables, started this process as one of several."""
    _, size = _first_of(("WORLD_SIZE",))
    if is_child_of_rank() or switch("FASTDIST_MPI") is not None or size < 2:
        return False
    return under_torchrun() or (not has_peers() and all(name in os.environ for name in TORCH_VARIABLES))


def end_with_torchrun() -> None:
    """Get SIGTERM if torchrun dies, as it does of a signal that it does not know, such as SIGUSR1."""
    if sys.platform == "linux" and under_torchrun() and not is_child_of_rank():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def rank() -> int:
    """Return this process's rank as its launcher gives it, or 0."""
    return _first_of(_RANK_VARIABLES)[1]


def local_rank() -> int | None:
    """Return this rank's place on its host, if its launcher tells."""
    variable, place = _first_of(_LOCAL_RANK_VARIABLES)
    return place if variable else None


def library_name(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def check_library(mpi: Any) -> None:
    """Raise if the launcher belongs to another MPI than the library that mpi4py has loaded.

    Every rank would otherwise believe that it is alone, or MPI would abort as it starts.
    """
    variable, promised = _first_of(_SIZE_VARIABLES)
    if mpi.Is_initialized():
        foreign = mpi.COMM_WORLD.size < promised
        finding = f"sees {mpi.COMM_WORLD.size}"
    else:
        is_open_mpis = variable == "OMPI_COMM_WORLD_SIZE" and promised > 1
        lacks_pmix = mpi.get_vendor()[0] == "MPICH" and "pmix" not in mpi.Get_library_version().lower()
        foreign = lacks_pmix and is_open_mpis
        finding = "cannot talk to it"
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
    """Warn in a Slurm step without PMI, where Open MPI ends the process unless it has Slurm's own PMI-1."""
    has_pmi = "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ
    is_step = _first_of(_SIZE_VARIABLES)[0] == "SLURM_STEP_NUM_TASKS"
    if is_step and not has_pmi and mpi.get_vendor()[0] == "Open MPI":
        logging.getLogger("fastdist").warning(
            "fastdist: warning: Open MPI may fail to start in this step; pass srun --mpi=pmix. %s", RUN_ALONE
        )


def cores_before_binding() -> int:
    """Return the number of cores of Open MPI's launcher if it chose the ranks' binding itself, or else 0."""
    asked = any("_MCA_" in name and name.endswith(_PLACEMENTS) for name in os.environ)
    if "OMPI_COMM_WORLD_SIZE" in os.environ and not asked:
        with contextlib.suppress(OSError):
            launcher = process_tree.mpi_launcher()  # raises outside Linux, which alone has the next call
            return len(os.sched_getaffinity(int(launcher.name)))
    return 0


def ended_neighbours() -> str:
    """Name this host's ranks that are no longer running. Empty if there are none, or it cannot be told."""
    variable, expected = _first_of(tuple(_HOST_VARIABLES))
    try:
        running = process_tree.running_children(process_tree.mpi_launcher())
        if not variable or not running or len(running) >= expected:
            return ""
        settings = {item for process in running for item in process_tree.environment(process)}
    except OSError:
        return ""
    ended = [i for i in range(expected) if f"{_HOST_VARIABLES[variable]}={i}".encode() not in settings]
    if expected == _first_of(_SIZE_VARIABLES)[1]:
        return naming("rank", ended)
    return f"{naming('local rank', ended)} of {socket.gethostname()}"


def _first_of(variables: tuple[str, ...]) -> tuple[str, int]:
    """Return the name and number of the first variable that is set, or ("", 0).

    A variable that was inherited from an earlier launch comes last.
    """
    claimed = _claimed_launch()
    found = [(name, os.environ[name]) for name in variables if os.environ.get(name, "").isdecimal()]
    if claimed.get("pid") != os.getpid():
        found.sort(key=lambda item: claimed.get(item[0]) == item[1])
    if not found:
        return "", 0
    name, text = found[0]
    return name, int(text)


def _this_launch() -> dict[str, str]:
    """Return what tells this process's launch from another."""
    launch = {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ}
    with contextlib.suppress(OSError):
        launch["launcher"] = f"{process_tree.mpi_launcher().name} on {socket.gethostname()}"
    return launch


def _claimed_launch() -> dict[str, Any]:
    """Return the launch of the rank from which this environment comes, with its "pid"."""
    try:
        return dict(json.loads(os.environ.get(_RANK_PID, "{}")))
    except (TypeError, ValueError):
        return {}
