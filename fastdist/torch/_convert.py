"""Turning a model's batch norms into synchronized ones."""

import copy
import functools
import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdist.torch._groups import name_of
from fastdist.torch._module import SyncBatchNorm
from fastdist.torch._state import check_model

_Model = TypeVar("_Model", bound=nn.Module)
_TORCH_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def convert(model: _Model, comm: Any = "auto") -> _Model:
    """Make every batch norm in `model` a `SyncBatchNorm`, in place.

    Parameters, buffers, hooks and modes stay as they are, so an existing optimizer keeps working. A module
    whose behaviour might change, such as a subclass with its own ``forward``, is left alone with a warning.

    Parameters
    ----------
    model : torch.nn.Module
    comm
        As for `SyncBatchNorm`. With ``"auto"``, a ``torch.nn.SyncBatchNorm`` keeps its process group.

    Returns
    -------
    torch.nn.Module
        `model`; or, if that is itself one of torch's batch norms, a new module over the same tensors.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> model = fdt.convert(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)))
    >>> type(model[1])
    <class 'fastdist.torch.SyncBatchNorm'>
    """
    check_model(model)
    name = name_of(comm)
    if type(model) in _TORCH_CLASSES:
        model = copy.copy(model)
    left: dict[str, list[str]] = {}
    chosen: list[tuple[str, Any]] = []
    for path, module in model.named_modules():
        if obstacle := _obstacle(module):
            left.setdefault(f"{type(module).__name__} {obstacle}", []).append(path or "the model")
        elif isinstance(module, _BatchNorm):
            chosen.append((path, module))
    for reason, paths in left.items():
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        warnings.warn(f"Not synchronized: {', '.join(paths[:3])}{more}. {reason}.", stacklevel=2)

    for path, module in chosen:
        own_group = vars(module).pop("process_group", None) if type(module) is nn.SyncBatchNorm else None
        if not isinstance(module, SyncBatchNorm):
            module.__class__ = _synchronized(module.__class__)
        module._comm = name_of(own_group) if own_group is not None and name == "auto" else name
        module._layer = f"SyncBatchNorm {path!r}" if path else "SyncBatchNorm"
    return model


def _obstacle(module: nn.Module) -> str | None:
    """Why this batch norm has to stay as it is, and what to do about it."""
    if isinstance(module, torch.jit.ScriptModule):
        scripted = "BatchNorm" in getattr(module, "original_name", "")
        return "is TorchScript; convert the model that it was made from" if scripted else None
    if not isinstance(module, _BatchNorm) or isinstance(module, SyncBatchNorm):
        return None
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "is lazy; run one forward pass, then convert"
    if nn.utils.parametrize.is_parametrized(module):
        return "is parametrized; convert first, then register the parametrization"
    plain = type(module).forward is _BatchNorm.forward or type(module) is nn.SyncBatchNorm
    if not plain or "forward" in vars(module):
        return "has its own forward; derive it from fastdist.torch.SyncBatchNorm and call super().forward"
    return None


@functools.cache
def _synchronized(subclass: type) -> type:
    """What a class becomes. A user's subclass keeps its methods, and gets our forward in place of torch's."""
    if subclass in _TORCH_CLASSES:
        return SyncBatchNorm

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclass,), self.__getstate__()  # type: ignore[no-untyped-call]

    bases = (SyncBatchNorm,) if subclass is _BatchNorm else (subclass, SyncBatchNorm)
    return type(f"Sync{subclass.__name__}", bases, {"__reduce_ex__": __reduce_ex__})


def _blank(subclass: type) -> Any:
    """Saved models refer to this function by name, as the class itself cannot be imported."""
    return object.__new__(_synchronized(subclass))
