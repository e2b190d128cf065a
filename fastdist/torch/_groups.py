"""What `comm=` means here, and names for groups."""

import os
import uuid
import warnings
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fastdist._comm import ALONE, Group, keep, resolve_group, world
from fastdist.torch._join import announce_joins
from fastdist.torch._process_group import TorchGroup

_HAS_PROCESS_GROUPS = dist.is_available()
_UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"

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
    """Unlike a group, its name can be copied, saved with a module, and passed to a compiled operator."""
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


def process_group_named(name: str) -> Any:
    """None, which means the default to torch, unless it names a process group that still exists."""
    group = _named.get(name)
    return group.process_group() if isinstance(group, TorchGroup) else None


def _wrapper(group: Any) -> TorchGroup:
    return _wrappers.get(group) or _wrappers.setdefault(group, TorchGroup(group))


def _default_group() -> Group:
    if _HAS_PROCESS_GROUPS and (default := dist.group.WORLD) is not None:
        return _wrapper(default)
    if _UNDER_TORCHRUN:
        warnings.warn(
            "torchrun started several ranks, but torch has no default process group, so comm='auto' does "
            "not reach the others. Call torch.distributed.init_process_group() first, or pass comm=None.",
            stacklevel=1,
        )
    return world()
