"""Turning a model's batch norms into synchronized ones, and back."""

import copy
import re
import warnings
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdist._util.arguments import flag
from fastdist._util.wording import listed
from fastdist.torch._comm.groups import has_several_ranks, name_of, process_group_named
from fastdist.torch._fusion import fuse_relus, restore_relus, trace
from fastdist.torch._module import SyncBatchNorm, make_fx_leaf
from fastdist.torch._optimize import restore_layers
from fastdist.torch._state import check_model
from fastdist.torch._subclasses import (
    ALLOWING,
    BATCH_NORMS,
    NO_CALL,
    TORCH_CLASSES,
    has_own_forward,
    synchronized,
)
from fastdist.torch._subclasses import _blank as _blank  # pickles of format 1 look for it here

_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model, comm: Any = "auto", *, fuse: bool = False, strict: bool | None = None) -> _Model:
    """Make every batch norm in `model` a `SyncBatchNorm`, in place.

    Parameters, buffers, hooks and modes stay as they are, so an existing optimizer keeps working. A layer
    stays an instance of its class, and a subclass keeps its methods, its own ``forward`` too.

    Parameters
    ----------
    model : torch.nn.Module
    comm
        As for `SyncBatchNorm`. With ``"auto"``, a ``torch.nn.SyncBatchNorm`` keeps its process group.
    fuse : bool
        Move a ``torch.nn.ReLU`` into the batch norm before it, if they are neighbours in a ``Sequential``
        or the ReLU is a subclass's own. An ``Identity`` takes its place, and the state dict keeps its keys.
    strict : bool, optional
        Whether a layer that cannot be synchronized, such as a lazy one, is a `ValueError` that changes
        nothing. Otherwise it is left alone with a warning. The default is to be strict on several ranks.

    Returns
    -------
    torch.nn.Module
        `model`; or, if that is itself one of torch's batch norms, a new module over the same tensors.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> model = fdt.convert(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)))
    >>> isinstance(model[1], fdt.SyncBatchNorm)
    True
    """
    check_model(model)
    comm_name = name_of(comm)
    fuse = flag("fuse", fuse)
    strict = None if strict is None else flag("strict", strict)
    if type(model) in TORCH_CLASSES:
        model = copy.copy(model)
    chosen, left_out = _find_batch_norms(model, bool(strict))
    complaints = [f"Not synchronized: {_listing(paths)}. {reason}." for reason, paths in left_out.items()]
    if strict and complaints:
        raise ValueError(
            " ".join(["strict is True, but model has layers that would be left out.", *complaints])
        )
    if strict is None and complaints and has_several_ranks(comm_name):
        raise ValueError(" ".join(["model has layers that would be left out.", *complaints, ALLOWING]))
    if not chosen and not left_out:
        complaints.append(
            f"convert found no batch norm in this {type(model).__name__}, so nothing is synchronized. "
            "It knows the modules that derive from torch.nn's batch norms."
        )
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)

    for path, module in chosen.items():
        _synchronize(module, comm_name)
        module._layer = f"SyncBatchNorm {path!r}" if path else "SyncBatchNorm"
        module._may_stay_apart = strict is False
    if fuse:
        fuse_relus(model)
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert` and `optimize`, in place: for folding into convolutions, quantizing or scripting.

    Each layer gets its class back, and each fused ReLU its place. Tensors, hooks and modes stay. A
    `SyncBatchNorm` with no record of an earlier class, such as one made by hand, stays with a warning.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    torch.nn.Module
        `model`.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> type(fdt.revert(fdt.convert(torch.nn.BatchNorm2d(8))))
    <class 'torch.nn.modules.batchnorm.BatchNorm2d'>
    """
    check_model(model)
    layers = {path: module for path, module in model.named_modules() if isinstance(module, SyncBatchNorm)}
    stand_ins = [module for module in model.modules() if "_fused_relu" in vars(module)]
    fused = [layer for layer in layers.values() if layer._fused]
    if len(stand_ins) < len(fused):
        raise ValueError(
            "model holds a fused batch norm without the place of its ReLU. Pass the whole model that was "
            "converted."
        )
    unknown = [path for path, layer in layers.items() if not _can_restore(layer)]
    if unknown:
        warnings.warn(
            f"Not reverted: {_listing(unknown)}. It was made by hand, or its class has changed since; build "
            "the model with torch's layers, and load this one's state dict into it.",
            stacklevel=2,
        )
    restore_layers(model)
    restore_relus(model)
    for path, layer in layers.items():
        if path not in unknown:
            _restore(layer)
    return model


def _find_batch_norms(model: nn.Module, strict: bool) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return the batch norms that can be synchronized, by path, and the paths of the others, by reason."""
    chosen: dict[str, Any] = {}
    left_out: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        obstacle = _obstacle(module, strict)
        if obstacle:
            left_out.setdefault(f"{type(module).__name__} {obstacle}", []).append(path)
        elif isinstance(module, _BatchNorm):
            chosen[path] = module
    return chosen, left_out


def _synchronize(module: Any, comm: str) -> None:
    """Give a batch norm its synchronized class, and the name of its group."""
    kind: Any = type(module)
    if issubclass(kind, nn.SyncBatchNorm) and module.process_group is not None:
        # By name, since a process group cannot be copied or saved.
        module._own_comm = name_of(module.process_group)
        module.process_group = None
        if comm == "auto":
            comm = module._own_comm
    if not issubclass(kind, SyncBatchNorm):
        module.__class__ = synchronized(kind)
        module._original = kind
        make_fx_leaf(module)
    module._comm = comm


def _can_restore(layer: Any) -> bool:
    """Return whether the layer still has the class that `convert` gave it.

    A parametrization or FSDP, for example, may have changed the class since.
    """
    return hasattr(layer, "_original") and type(layer) in (SyncBatchNorm, synchronized(layer._original))


def _restore(layer: Any) -> None:
    layer.__class__ = layer._original
    if "_own_comm" in vars(layer):
        layer.process_group = process_group_named(layer._own_comm)
    for name in ("_original", "_own_comm", "_comm", "_layer", "_may_stay_apart", "__module__"):
        vars(layer).pop(name, None)


def _listing(paths: list[str]) -> str:
    return listed((path or "the model" for path in paths), 3)


def _obstacle(module: nn.Module, strict: bool) -> str | None:
    """Return why a batch norm cannot be synchronized and what to do about it, or None if it can be."""
    if isinstance(module, SyncBatchNorm):
        return None
    if not isinstance(module, _BatchNorm):
        return _obstacle_of_lookalike(module)
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "is lazy; run one forward pass, then convert"
    if nn.utils.parametrize.is_parametrized(module):
        return "is parametrized; convert first, then register the parametrization"
    if "forward" in vars(module):
        return "has its own forward, set on the instance; convert first, then wrap it"
    # Otherwise the first training step tells. Only `strict` is worth running the user's code ahead of it.
    if strict and has_own_forward(type(module)):
        graph = trace(module, True)
        if graph is not None and not any(node.target in BATCH_NORMS for node in graph.nodes):
            return NO_CALL
    return None


def _obstacle_of_lookalike(module: nn.Module) -> str | None:
    """Return the obstacle of a module that is not one of torch's batch norms, but seems to act as one."""
    if isinstance(module, torch.jit.ScriptModule):
        scripted = "BatchNorm" in getattr(module, "original_name", "")
        return "is TorchScript; convert the model that it was made from" if scripted else None
    if isinstance(module, fx.GraphModule):
        calls = [str(node.target) for node in module.graph.nodes if node.op == "call_function"]
        traced = any("batch_norm" in call and not call.startswith("fastdist") for call in calls)
        return "has batch norms traced into its graph; convert first, then trace" if traced else None
    name = type(module).__name__
    by_name = re.search("Batch(Re)?[Nn]orm", name) and "Frozen" not in name
    if by_name and not any(isinstance(part, _BatchNorm) for part in module.modules()):
        return "does not derive from torch.nn's batch norms; replace it by one of those"
    return None
