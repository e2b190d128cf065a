"""Finding the launch that this process is a rank of."""

import contextlib
import functools
import importlib
import logging
import sys
import threading
from typing import Any

from fastdist._comm import failure, launcher, startup, thread_level
from fastdist._comm.communicator import Communicator, check_not_finalized, is_mpi_communicator
from fastdist._comm.group import Group
from fastdist._util import limits, threads

ALONE = Communicator(None)

_lock, _key_lock = threading.Lock(), threading.Lock()
_world: Communicator | None = None
_torch_world: Any = None  # as of the last call of `world`, in a launch that is not MPI's
_is_torch_launch = False

# From now, not from the first communicator: a program that starts MPI itself may raise in between.
with contextlib.suppress(ValueError):  # world() reports a bad setting
    if launcher.has_peers():
        failure.install_hooks()


def world() -> Communicator:
    """Return the communicator of every rank of the launch.

    Under ``mpirun`` or ``srun`` the first call starts MPI and is a collective. It also divides each host's
    cores among its ranks, for the kernels and for BLAS. Under ``torchrun``, or else in a program that has
    torch's default process group, it is those ranks. Without a launcher, or with ``FASTDIST_MPI=0``, the
    size is 1 and MPI is not loaded.

    Examples
    --------
    >>> fd.world().size
    1
    """
    global _world, _torch_world, _is_torch_launch
    if _world is None:
        with _lock:
            _is_torch_launch = launcher.has_torch_peers()
            _world = _world or _join_launch()
    if _world is not ALONE:
        return _world
    _torch_world = None
    if _is_torch_launch or _has_torch_group():
        # By name, as the adapter is built on this package.
        _torch_world = importlib.import_module("fastdist.torch._comm.groups").launch_group(_is_torch_launch)
    return _torch_world or ALONE


def _has_torch_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > 1 and launcher.switch("FASTDIST_MPI") is not False


def resolve_group(comm: Any) -> Group:
    """Return the group that a `comm=` argument means."""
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
    check_not_finalized()
    with _key_lock:  # two threads must not each make one
        key = _wrapper_key()
    if comm.Get_attr(key) is None:
        comm.Set_attr(key, Communicator(comm))
    return comm.Get_attr(key)


def keep(group: Group) -> None:
    """Make a group outlast the mpi4py communicator behind it, for an object that holds on to the group."""
    if isinstance(group, Communicator):
        group._kept = True


def is_usable(group: Group) -> bool:
    """Return whether a group can start a collective. A communicator cannot after an error, or once closed."""
    return not isinstance(group, Communicator) or group._obstacle is None


def launch_size() -> int:
    """Return the size of `world()` if it has been called, and otherwise 1."""
    return (_torch_world or _world or ALONE).size


def rank_on_host(group: Group) -> int:
    """Return this process's place among its host's ranks: those of the launch if known, else the group's."""
    if isinstance(group, Communicator):
        launch = _world if _world is not None and _world.size > 1 else group
        return launch._connection.rank_on_host if launch.size > 1 else 0
    place = launcher.local_rank()
    return group.rank if place is None else place


def describe() -> dict[str, str]:
    """Return what `show_config` prints about the launch. This neither starts MPI nor communicates."""
    mpi = sys.modules.get("mpi4py.MPI")
    facts = {"MPI": "not started" if mpi is None else launcher.library_name(mpi)}
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        facts["MPI"] += f", thread level {thread_level.provided(mpi)}"
    if _torch_world is not None:
        facts["ranks"] = f"{_torch_world.size}, joined by torch.distributed"
    elif _world is not None:
        facts["ranks"] = str(_world.size)
        facts["transport"] = _world._transport.name if _world.size > 1 else "none needed"
    return facts


@functools.cache
def _wrapper_key() -> int:
    """Return the MPI attribute under which an mpi4py communicator keeps its `Communicator`."""
    return sys.modules["mpi4py.MPI"].Comm.Create_keyval(delete_fn=_on_free)


def _on_free(comm: Any, key: int, wrapper: Communicator) -> None:
    """Close the wrapper of a communicator that is being freed. Both are collectives, so this may wait."""
    if not wrapper._kept:
        wrapper.close()


def _join_launch() -> Communicator:
    mpi = startup.start_mpi() if launcher.has_peers() else sys.modules.get("mpi4py.MPI")
    alone = launcher.is_child_of_rank() or launcher.switch("FASTDIST_MPI") is False
    if mpi is None or not mpi.Is_initialized() or alone:
        communicator = ALONE
    else:
        communicator = Communicator(mpi.COMM_WORLD)
        communicator._is_world = True
    if communicator.size > 1:
        threads.share_host(communicator._connection.cores)
    if communicator.rank == 0 and not alone and not launcher.under_torchrun():
        _point_out_unused_cores(communicator)
    return communicator


def _point_out_unused_cores(launch: Communicator) -> None:
    """Warn if Open MPI's binding leaves cores idle. It binds each of one or two ranks to a single core."""
    cores = launcher.cores_before_binding()
    if not cores or threads.is_chosen():
        return
    used = launch._connection.cores_in_use if launch.size > 1 else len(threads.usable_cores())
    available = min([cores, *limits.cpu_quotas().values()])
    if used + 1 <= available:
        logging.getLogger("fastdist").warning(
            "fastdist: warning: Open MPI has bound this host's ranks to %d of its %d cores. To use them all, "
            "pass --bind-to none to mpirun, or start more ranks.",
            used,
            cores,
        )
