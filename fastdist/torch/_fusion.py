"""Moving a ReLU into the batch norm before it, where that cannot change the result."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdist.torch._module import SyncBatchNorm, can_mark, make_fx_leaf
from fastdist.torch._subclasses import BATCH_NORMS, has_own_forward

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_Place = tuple[nn.Module, str]  # a parent, and its name for a child


class FusedReLU(nn.Identity):
    """Keeps a fused ReLU's place, so that no index or key moves.

    It rectifies only what the fused batch norm has not, as when another module has replaced that.
    """

    def __init__(self, relu: nn.Module, norm: str) -> None:
        super().__init__()
        vars(self)["_fused_relu"] = relu  # not as a child, which others might find
        self._norm = norm  # the mark that the batch norm leaves on its output
        self._idle = False  # whether the latest input had that mark
        make_fx_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        idle = can_mark() and getattr(input, "_rectified_by", None) == self._norm
        if not torch.compiler.is_compiling():
            # Inside backward a checkpoint must repeat the last pass, perhaps from a copy that has no mark.
            if torch._C._current_graph_task_id() == -1:
                vars(self)["_idle"] = idle
            else:
                idle = self._idle
        return input if idle else input.relu()


def fuse_relus(model: nn.Module) -> None:
    """Move each ReLU that can be fused into its batch norm, and leave a `FusedReLU` in its place."""
    uses = collections.Counter(child for module in model.modules() for child in module._modules.values())
    pairs: list[tuple[Any, _Place]] = []
    for module in model.modules():
        if _runs_as(module, nn.Sequential):
            pairs += _neighbours(module, uses)
        elif isinstance(module, SyncBatchNorm):
            name = _own_relu(module)
            if name:
                pairs.append((module, (module, name)))
    for layer, (parent, name) in pairs:
        if not layer._relu:
            layer._relu = True
            layer._fused = layer._layer
            parent._modules[name] = FusedReLU(getattr(parent, name), layer._fused).train(parent.training)


def restore_relus(model: nn.Module) -> None:
    """Undo `fuse_relus`."""
    for module in list(model.modules()):
        if vars(module).pop("_fused", False):
            del module._relu
        for name, child in module._modules.items():
            if child is not None and "_fused_relu" in vars(child):
                module._modules[name] = vars(child)["_fused_relu"].train(child.training)


def _is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Return whether the module runs the `forward` of `kind`, and has no hooks."""
    return _runs_as(module, kind) and not any(getattr(module, hooks) for hooks in _HOOKS)


def _runs_as(module: Any, kind: type[nn.Module]) -> bool:
    """Return whether the module runs the `forward` of `kind`."""
    return isinstance(module, kind) and type(module).forward is kind.forward and "forward" not in vars(module)


def _neighbours(sequence: nn.Module, uses: dict[Any, int]) -> Iterator[tuple[Any, _Place]]:
    """Yield each batch norm that a ReLU follows in the sequence, with that ReLU's place.

    `uses` counts the places at which each module is registered.
    """
    steps = [item for item in sequence._modules.items() if not _is_plain(item[1], nn.Identity)]
    for (_, before), (name, after) in itertools.pairwise(steps):
        last: Any = before
        while _is_plain(last, nn.Sequential) and len(last) and uses[last] == 1:
            last = last[-1]
        if _is_plain(last, SyncBatchNorm) and uses[last] == 1 and _is_plain(after, nn.ReLU):
            yield last, (sequence, name)


def _own_relu(layer: SyncBatchNorm) -> str | None:
    """Return the name of the child ReLU that alone gets a subclass's normalised values, in both modes."""
    if not (has_own_forward(type(layer)) and hasattr(type(layer), "_original")):
        return None
    if sum(isinstance(part, _BatchNorm) for part in layer.modules()) > 1:
        return None  # a child's call of batch_norm could be taken for the layer's
    in_training = _relu_in(trace(layer, True), layer)
    in_eval = _relu_in(trace(layer, False), layer)
    return in_training if in_training == in_eval else None


def _relu_in(graph: fx.Graph | None, layer: nn.Module) -> str | None:
    """Return the name of the child ReLU that alone gets the result of the graph's only batch norm."""
    nodes = [] if graph is None else list(graph.nodes)
    norms = [node for node in nodes if node.target in BATCH_NORMS]
    node = norms[0] if len(norms) == 1 else None
    while node is not None and len(node.users) == 1:
        (node,) = node.users
        child = layer._modules.get(node.target) if node.op == "call_module" else None
        if child is None:
            break
        if _is_plain(child, nn.ReLU):
            calls = [other.target for other in nodes if other.op == "call_module"]
            return node.target if calls.count(node.target) == 1 else None
        if not _is_plain(child, nn.Identity):
            break
    return None


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def trace(layer: nn.Module, training: bool) -> fx.Graph | None:
    """Return the graph of a subclass's own `forward`, or None if what it does depends on the input."""
    try:
        twin = copy.deepcopy(layer).train(training)  # its forward may change it
        original = getattr(type(layer), "_original", type(layer))
        twin.__class__ = type("Traced", (original,), {"_check_input_dim": lambda *_: None})
        return _Tracer().trace(twin)
    except Exception:  # a user's code, run on proxies
        return None
