"""Finding the launch that this process is a rank of."""

import functools
import os
import sys
import threading
from typing import Any

from fastdist import _threads
from fastdist._comm.communicator import Communicator, is_mpi_communicator
from fastdist._comm.group import Group

ALONE = Communicator(None)

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# A rank's children inherit the launcher's variables, but are no ranks.
_RANK_PID = "_FASTDIST_RANK_PID"

_lock = threading.Lock()
_world: Communicator | None = None


def world() -> Communicator:
    """Return the communicator of every rank of the launch.

    Under ``mpirun`` or ``srun`` the first call starts MPI and is a collective. It also divides each host's
    cores among its ranks, for the kernels and for BLAS. Without a launcher the size is 1 and MPI is not
    loaded.

    Examples
    --------
    >>> fd.world().size
    1
    """
    global _world
    if _world is None:
        with _lock:
            _world = _world or _join_launch()
    return _world


def resolve_group(comm: Any) -> Group:
    """The group that a `comm=` argument means."""
    if comm is None:
        return ALONE
    if isinstance(comm, Group):
        return comm
    if isinstance(comm, str) and comm == "auto":
        return world()
    if not is_mpi_communicator(comm):
        raise TypeError(
            f"comm is {comm!r}, but must be None, 'auto', a fastdist or mpi4py communicator, "
            "or a replica context."
        )
    if comm.Get_attr(_wrapper_key()) is None:
        comm.Set_attr(_wrapper_key(), Communicator(comm))
    return comm.Get_attr(_wrapper_key())


def rank_on_host(group: Group) -> int:
    if isinstance(group, Communicator):
        launch = _world if _world is not None and _world.size > 1 else group
        return launch._connection.rank_on_host if launch.size > 1 else 0
    return int(os.environ.get("LOCAL_RANK", "0"))


def describe() -> dict[str, str]:
    """Never starts MPI, and never communicates."""
    mpi = sys.modules.get("mpi4py.MPI")
    facts = {"MPI": "not started" if mpi is None else _library(mpi)}
    if _world is not None:
        facts["ranks"] = str(_world.size)
        facts["transport"] = _world._transport.name if _world.size > 1 else "none needed"
    return facts


@functools.cache
def _wrapper_key() -> int:
    return sys.modules["mpi4py.MPI"].Comm.Create_keyval()


def _library(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _join_launch() -> Communicator:
    if os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid()):
        return ALONE
    variable = next((name for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()), None)
    promised = None if variable is None else int(os.environ[variable])
    launched = "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ if promised is None else promised > 1
    if not launched and "mpi4py.MPI" not in sys.modules:
        return ALONE

    mpi = _load_mpi()
    if not mpi.Is_initialized():
        if not launched:
            return ALONE
        mpi.Init_thread()
    if promised is not None and mpi.COMM_WORLD.size < promised:
        raise RuntimeError(
            f"The launcher started {promised} ranks ({variable}={promised}), but {_library(mpi)} sees "
            f"{mpi.COMM_WORLD.size}: the launcher belongs to another MPI than the library that mpi4py loaded. "
            "Use that library's mpirun; or, for a cluster's own MPI, run `pip uninstall mpich` or point "
            "MPI4PY_LIBMPI at its libmpi. With srun, choose its plugin with --mpi=pmix or --mpi=pmi2."
        )
    communicator = Communicator(mpi.COMM_WORLD)
    if communicator.size > 1:
        os.environ[_RANK_PID] = str(os.getpid())
        _threads.share_host(communicator._connection.cores)
    return communicator


def _load_mpi() -> Any:
    # Without this, Open MPI spins for whole time slices when ranks outnumber cores.
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "This process was started by an MPI launcher, but mpi4py cannot load an MPI library. Load your "
            "cluster's MPI module or, on one machine, run `pip install mpich` and use the mpirun that it "
            f"brings. mpi4py said: {error}"
        ) from None
    return MPI
