"""The mode that sends a module's layers to our kernels, wherever its code calls torch's functions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastdist._comm.sums import LOCAL
from fastdist.torch._layers import LayerCall, attention_body
from fastdist.torch._operators import formulas
from fastdist.torch._operators.functional import batch_norm
from fastdist.torch._passes.batch_norm import Normalization, NormCall
from fastdist.torch._passes.embedding import find_embedding
from fastdist.torch._passes.functions import Traits, traits_of


class OnKernels(TorchFunctionMode):
    """Runs a module's convolutions, linear layers and batch norms on our kernels.

    With `channels_last`, convolutions leave their pictures in that layout, which must not change the module's
    result.
    """

    def __init__(self, *, channels_last: bool = False, in_grains: bool = False) -> None:
        super().__init__()
        self.channels_last, self.in_grains = channels_last, in_grains
        self.has_convolved = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = traits_of(func)
        if traits.is_metadata:
            return func(*args, **kwargs) if kwargs else func(*args)
        return self.dispatch(func, traits, args, kwargs or {})

    def dispatch(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return a function's result, from `batch_norm`, `layer` or `other`, which subclasses override."""
        if traits.layer == "batch norm":
            return self._dispatch_batch_norm(function, traits, args, kwargs)
        if traits.layer == "convolution" and self.in_grains and _is_quicker_in_float32(args):
            return self._in_float32(function, args, kwargs)
        if traits.layer is not None and not torch._C._are_functorch_transforms_active():
            if traits.layer == "embedding":
                call = find_embedding(*args, **kwargs)
            else:
                call = LayerCall.find(function, args, kwargs, in_grains=self.in_grains)
            self.has_convolved |= traits.layer == "convolution"
            y = None if call is None else self.layer(call, traits)
            if y is not None:
                return y
            if traits.layer == "convolution" and self.channels_last and args and args[0].ndim == 4:
                with self:  # torch's operator is quicker that way too, as under autocast
                    args = args[0].contiguous(memory_format=torch.channels_last), *args[1:]
        elif function is functional.multi_head_attention_forward:
            with self:
                return attention_body(*args, **kwargs)
        return self.other(function, traits, args, kwargs)

    def layer(self, call: LayerCall, traits: Traits) -> Tensor | None:
        """Return the outputs, or None if torch's function should run after all."""
        if traits.layer == "embedding":  # torch's own is as quick on one grain
            return None
        return call.run(channels_last=self.channels_last)

    def batch_norm(self, call: NormCall) -> Tensor | None:
        """Return the outputs, or None if torch's function should run after all."""
        return Normalization(call, LOCAL).outputs()

    def other(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of a function that has no kernel."""
        return self.run_by_torch(function, traits, args, kwargs)

    def run_by_torch(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (traits.reshapes and self.channels_last and self.has_convolved):
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except RuntimeError:  # it may be a view of what would have been contiguous under torch
            return function(args[0].contiguous(), *args[1:], **kwargs)

    def _in_float32(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Run a convolution without autocast, and round its outputs to the dtype that autocast gives."""
        dtype = torch.get_autocast_dtype("cpu")
        with torch.autocast("cpu", enabled=False), self:
            return function(args[0].float(), *args[1:], **kwargs).to(dtype)

    def _dispatch_batch_norm(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        call = NormCall.of(function, args, kwargs)
        y = None if call is None else self.batch_norm(call)
        if y is None:
            return self.other(function, traits, args, kwargs)
        if function is not batch_norm:
            return y
        residual, options = args[3:]
        with self:
            return formulas.finish(y, residual, options.relu, options.mask if residual is not None else None)


def _is_quicker_in_float32(args: Any) -> bool:
    """Return whether autocast is on for a convolution whose window covers several pixels.

    On a grain of a few examples, torch's bfloat16 operator is slower for those than our float32 kernels.
    """
    if len(args) < 2 or not torch.is_autocast_enabled("cpu"):
        return False
    x, *parameters = (arg for arg in args[:3] if isinstance(arg, Tensor))
    are_float32 = all(parameter.dtype is torch.float32 for parameter in parameters)
    return x.is_cpu and x.is_floating_point() and are_float32 and args[1].shape[2:].numel() > 1
