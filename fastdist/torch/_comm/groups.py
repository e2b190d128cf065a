"""What `comm=` means here, and names for groups."""

import uuid
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdist._backend import CPU, backend_named
from fastdist._comm import ALONE, Group, keep, launch_size, launcher, rank_on_host, resolve_group, world
from fastdist.torch._comm.join import announce_joins
from fastdist.torch._comm.process_group import TorchGroup, group_from_environment

_HAS_PROCESS_GROUPS = dist.is_available()

_wrappers: weakref.WeakKeyDictionary[Any, TorchGroup] = weakref.WeakKeyDictionary()
_named: dict[str, Group] = {"alone": ALONE}

if _HAS_PROCESS_GROUPS:
    announce_joins()


def communicator(group: Any = None) -> Group:
    """Return a torch process group as a `comm` for all of fastdist. This does not communicate.

    Parameters
    ----------
    group : torch.distributed.ProcessGroup, optional
        The default is torch's default group if there is one, and otherwise ``fd.world()``.

    Returns
    -------
    communicator
        With ``rank``, ``size``, ``all_reduce``, ``all_gather``, ``broadcast`` and ``barrier``.

    Examples
    --------
    >>> import fastdist.torch as fdt
    >>> fdt.communicator().size
    1
    """
    return group_of("auto" if group is None else group, "group")


def group_of(comm: Any, argument: str = "comm") -> Group:
    """Return the group that a user's `comm` means. `argument` is its name in an error."""
    if isinstance(comm, str) and comm == "auto":
        return _default_group()
    if _HAS_PROCESS_GROUPS and isinstance(comm, dist.ProcessGroup):
        return _wrapper(comm)
    if _HAS_PROCESS_GROUPS and isinstance(comm, int) and comm == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"{argument} is a process group that this rank is not in. Pass this rank's own.")
    try:
        return resolve_group(comm)
    except TypeError:
        raise TypeError(
            f"{argument} is {comm!r}, but must be 'auto', None, a torch process group, or a fastdist or "
            "mpi4py communicator."
        ) from None


def name_of(comm: Any) -> str:
    """Return a name for the group of `comm`, which `group_named` turns back into it.

    Unlike a group, its name can be copied, saved with a module, and passed to a compiled operator.
    """
    if comm is None:
        return "alone"
    if isinstance(comm, str) and comm == "auto":
        return "auto"
    group = group_of(comm)
    keep(group)
    # A new name is random, so that a model loaded in another job cannot pick up an unrelated group.
    name = next((name for name, known in _named.items() if known is group), None) or uuid.uuid4().hex
    _named[name] = group
    return name


def group_named(name: str) -> Group:
    if name == "auto":
        return _default_group()
    if name not in _named:
        raise RuntimeError(
            "This SyncBatchNorm was saved by another process, with a comm that cannot be saved. "
            "Call fastdist.torch.convert(model, comm) before training it."
        )
    return _named[name]


def forget(group: Group) -> None:
    """Let go of a group that no layer will use again."""
    for name in [name for name, known in _named.items() if known is group]:
        del _named[name]


def sending(group: Group, *tensors: Tensor) -> Group:
    """Return `group`, which from now on sends from these tensors' GPU, if its back end needs one."""
    for tensor in tensors:
        if tensor.is_cuda and isinstance(group, TorchGroup):
            group.gpu = tensor.get_device()
            break
    return group


def choose_gpu(group: Group, device: str) -> int | None:
    """Make the rank's GPU the current one, and that from which `group` sends. Call it before any message.

    Return its number, or None if `device` is the CPU.
    """
    backend = backend_named(device, rank_on_host(group))
    if backend is CPU:
        return None
    index = int(backend.name.removeprefix("gpu:"))
    torch.cuda.set_device(index)
    if isinstance(group, TorchGroup):
        group.gpu = index
    return index


def launch_group(has_environment: bool) -> Group:
    """Return what `fd.world()` is for torch's ranks, which have a default group or its variables."""
    default = dist.group.WORLD
    # NCCL alone would need a GPU to be chosen first.
    if default is not None and (not has_environment or "cpu" in dist.get_backend_config(default)):
        return _wrapper(default)
    return group_from_environment()


def has_several_ranks(name: str) -> bool:
    """Return whether the named group has or will have several ranks, without starting MPI or a message."""
    if name != "auto":
        return name in _named and _named[name].size > 1
    if _HAS_PROCESS_GROUPS and dist.group.WORLD is not None:
        return dist.get_world_size() > 1
    return launcher.has_peers() or launcher.has_torch_peers() or launch_size() > 1


def process_group_named(name: str) -> Any:
    """Return the torch process group of this name if it still exists, or else None: torch's default."""
    group = _named.get(name)
    return group.process_group() if isinstance(group, TorchGroup) else None


def _wrapper(group: Any) -> TorchGroup:
    if group not in _wrappers:
        _wrappers.setdefault(group, TorchGroup(group))
        if launcher.has_torch_peers():
            launcher.claim_rank()
    return _wrappers[group]


def _default_group() -> Group:
    default = dist.group.WORLD if _HAS_PROCESS_GROUPS else None
    return world() if default is None else _wrapper(default)
