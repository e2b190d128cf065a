"""Putting a model's convolutions and linear layers on our kernels, and back."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from fastdist._util.wording import listed
from fastdist.torch._layers import LOOKUPS, LayerCall, attention_body, autograd
from fastdist.torch._module import make_fx_leaf
from fastdist.torch._state import check_model
from fastdist.torch._tensors import computing_on

_Model = TypeVar("_Model", bound=nn.Module)


def optimize(model: _Model) -> _Model:
    """Run the convolutions and linear layers of `model` on fastdist's CPU kernels, in place.

    Results equal torch's to rounding, and keep their layout. Parameters, hooks, the state dict and
    ``isinstance`` stay as they are, so an existing optimizer keeps working. Whatever the kernels do not
    cover, such as a GPU, autocast or tracing, runs on torch's operators as before. `revert` undoes it.

    Parameters
    ----------
    model : torch.nn.Module
        Its ``Linear``, ``Conv1d``, ``Conv2d``, ``ConvTranspose1d``, ``ConvTranspose2d`` and
        ``MultiheadAttention`` layers are changed. Their subclasses are left alone.

    Returns
    -------
    torch.nn.Module
        `model`.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> model = fdt.optimize(torch.nn.Sequential(torch.nn.Conv2d(32, 64, 3), torch.nn.ReLU()))
    >>> model(torch.ones(8, 32, 20, 20)).shape
    torch.Size([8, 64, 18, 18])
    """
    check_model(model)
    for module in model.modules():
        if type(module) in _OURS_FOR_TORCHS:
            module.__class__ = _OURS_FOR_TORCHS[type(module)]
            make_fx_leaf(module)
    if not any(isinstance(module, LAYERS) for module in model.modules()):
        warnings.warn(
            f"optimize found no layer to speed up in this {type(model).__name__}. It knows torch.nn's "
            f"{', '.join(layer.__name__ for layer in LAYERS)}, but not their subclasses. If the layers are "
            "lazy, run one forward pass first; if they are parametrized, call optimize before that.",
            stacklevel=2,
        )
    return model


def restore_layers(model: nn.Module) -> None:
    """Undo `optimize`, for `revert`."""
    changed = []
    for path, module in model.named_modules():
        if type(module) in LAYERS:
            _restore(module)
        elif isinstance(module, LAYERS):
            changed.append(path or "the model")
    if changed:
        warnings.warn(
            f"Still optimized: {listed(changed, 3)}. Its class has changed since; remove its "
            "parametrization, or whatever else has changed it, and revert again.",
            stacklevel=3,
        )


def _restore(layer: nn.Module) -> nn.Module:
    layer.__class__ = type(layer).__bases__[0]
    vars(layer).pop("__module__", None)
    return layer


def _plain_twin(layer: nn.Module) -> nn.Module:
    """Return torch's layer over the same tensors. `torch.jit.script` compiles it in this one's place."""
    return _restore(copy.copy(layer)) if type(layer) in LAYERS else layer


class _LayerRedirection(TorchFunctionMode):
    """Sends the calls in one of torch's own `forward` methods to our kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LOOKUPS:
            call = LayerCall.find(func, args, kwargs or {}, in_grains=False)
            if call is not None:
                with computing_on(call.x):
                    return call.run()
        if func is nn.functional.multi_head_attention_forward and set(types) <= {torch.Tensor}:
            with self:
                return attention_body(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _may_redirect(layer: nn.Module, args: tuple[Any, ...]) -> bool:
    """Return whether this call of a layer may go to our kernels."""
    if autograd.is_observed() or torch.is_autocast_enabled("cpu"):
        return False
    if args and not (type(args[0]) is torch.Tensor and args[0].is_cpu):
        return False  # the lookups would say so too, but only after the mode's cost
    # Another's mode, such as that of `fit`, must see torch's own functions.
    if not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack()):  # type: ignore[no-untyped-call]
        return False
    return not (isinstance(layer, nn.MultiheadAttention) and _may_be_fused(layer))


def _may_be_fused(attention: nn.MultiheadAttention) -> bool:
    """Return whether torch may run the attention as one operator.

    A mode would prevent that, and so change the layout of the output.
    """
    if attention.training or not attention.batch_first or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (torch.is_grad_enabled() and any(weight.requires_grad for weight in attention.parameters()))


def _redirected(own: Callable[..., Any]) -> Any:
    """Return a `forward` that runs torch's own, with its products on our kernels where they may be."""

    @functools.wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _may_redirect(self, args):
            return own(self, *args, **kwargs)
        with _LayerRedirection():
            return own(self, *args, **kwargs)

    return forward


def _optimized(torchs: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass of the same name, so that a model prints as it did."""
    members = {"forward": _redirected(torchs.forward), "__prepare_scriptable__": _plain_twin}
    return type(torchs.__name__, (torchs,), members)


_OURS_FOR_TORCHS: dict[type, type[nn.Module]] = {
    torchs: _optimized(torchs)
    for torchs in (
        nn.Linear,
        nn.Conv1d,
        nn.Conv2d,
        nn.ConvTranspose1d,
        nn.ConvTranspose2d,
        nn.MultiheadAttention,
    )
}
LAYERS = tuple(_OURS_FOR_TORCHS.values())
