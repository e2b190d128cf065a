"""What a user's subclass of torch's batch norm becomes: itself, with its call of `batch_norm` redirected."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fastdist.torch._comm.groups import has_several_ranks
from fastdist.torch._module import SyncBatchNorm
from fastdist.torch._operators.functional import BatchNormOptions, batch_norm

TORCH_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NO_CALL = "does not call torch.nn.functional.batch_norm on its channels; make it call that or super().forward"
ALLOWING = "To let each rank keep its own statistics there, pass strict=False to convert."

# The parameters of the functions that a subclass may end in.
BATCH_NORMS: dict[Any, tuple[str, ...]] = {
    nn.functional.batch_norm: tuple(inspect.signature(nn.functional.batch_norm).parameters),
    torch.batch_norm: (
        "input",
        "weight",
        "bias",
        "running_mean",
        "running_var",
        "training",
        "momentum",
        "eps",
    ),
}


def has_own_forward(kind: type[nn.Module]) -> bool:
    return kind.forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)


@functools.cache
def synchronized(subclass: Any) -> type[nn.Module]:
    """Return the class that a batch norm of this class gets in `convert`."""
    if subclass is nn.SyncBatchNorm:
        return SyncBatchNorm

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclass,), self.__getstate__()  # type: ignore[no-untyped-call]

    members: dict[str, Any] = {"__reduce_ex__": __reduce_ex__, "_original": subclass}
    if subclass in TORCH_CLASSES:  # code that freezes or initialises batch norms looks for these classes
        return type(f"Sync{subclass.__name__}", (SyncBatchNorm, subclass), members)
    base: type = SyncBatchNorm
    if issubclass(subclass, nn.SyncBatchNorm):  # ours must come before its forward
        base = type("SyncBatchNorm", (SyncBatchNorm, nn.SyncBatchNorm), {})
    if has_own_forward(subclass):
        # super().forward then leads to the same call as a forward that is written out.
        base = type("SyncBatchNorm", (base,), {"forward": _BatchNorm.forward})
        members["forward"] = _redirecting(subclass.forward)
    bases = (base,) if subclass is _BatchNorm else (subclass, base)
    return type(f"Sync{subclass.__name__}", bases, members)


def _blank(subclass: type) -> Any:
    """Return an empty synchronized layer. Pickles name this function, as they cannot import the class."""
    return object.__new__(synchronized(subclass))


def _redirecting(own: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `forward` that runs the subclass's own, with its call of `batch_norm` synchronized."""

    @functools.wraps(own)
    def forward(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if not (self.training or self._relu):
            return own(self, *args, **kwargs)
        redirection = _BatchNormRedirection(self)
        with redirection:
            result = own(self, *args, **kwargs)
        if not redirection.calls:
            complaint = f"Not synchronized: {self._layer}. Its forward {NO_CALL}."
            if self.training and not self._may_stay_apart and has_several_ranks(self._comm):
                raise RuntimeError(f"{complaint} {ALLOWING}")
            warnings.warn(complaint, stacklevel=1)
        return result

    return forward


class _BatchNormRedirection(TorchFunctionMode):
    """Replaces the layer's call of `batch_norm` by ours, during one forward pass of that layer."""

    def __init__(self, layer: SyncBatchNorm) -> None:
        super().__init__()
        self.layer = layer
        self.calls = 0  # that were redirected
        self.counted = False  # whether the layer's own code has just raised num_batches_tracked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm or func is torch.batch_norm:
            # Cut to one length, since torch 2.6's compiler cannot zip others.
            names = BATCH_NORMS[func][: len(args)]
            call = dict(zip(names, args[: len(names)], strict=True), **kwargs)
            if self._is_the_layers(call):
                return self._batch_norm(call)
            if self.layer._relu:
                return func(*args, **kwargs).relu()
        elif func is Tensor.add_ and args[0] is self.layer.num_batches_tracked:
            self.counted = True
        return func(*args, **kwargs)

    def _is_the_layers(self, call: dict[str, Any]) -> bool:
        """Return whether a call of `batch_norm` normalises the layer's own channels.

        The same function also makes instance norms and ghost batches, out of reshaped input.
        """
        channels_match = call["input"].shape[1:2] == (self.layer.num_features,)
        return channels_match and (call["running_mean"] is not None or not self.calls)

    def _batch_norm(self, call: dict[str, Any]) -> Tensor:
        layer = self.layer
        training = call.get("training", False)
        batches = None
        if self.counted and training and call["running_mean"] is not None:
            # We count instead, and leave out a batch that is empty, not finite or recomputed.
            assert layer.num_batches_tracked is not None
            batches = layer.num_batches_tracked.sub_(1)
            self.counted = False
        self.calls += 1
        options = BatchNormOptions(
            call["running_mean"],
            call["running_var"],
            batches,
            training,
            call.get("momentum", 0.1),
            call.get("eps", 1e-5),
            layer._comm if layer.training else "alone",
            layer._layer,
            layer._relu,
        )
        return layer._marked(batch_norm(call["input"], call.get("weight"), call.get("bias"), None, options))
