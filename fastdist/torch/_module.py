"""The batch-norm module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdist._ops.operands import ACTIVATIONS
from fastdist._util.arguments import choice, flag, integer, real
from fastdist.torch._comm.groups import name_of
from fastdist.torch._operators.functional import BatchNormOptions, batch_norm

_COMPILER_CAN_MARK = torch.__version__ >= "2.13"  # 2.6's cannot, and those between are untried


def can_mark() -> bool:
    """Return whether a tensor can be given an attribute here, which older compilers do not allow."""
    return _COMPILER_CAN_MARK or not torch.compiler.is_dynamo_compiling()


def make_fx_leaf(layer: nn.Module) -> None:
    """Make torch.fx keep the layer as one call, by saying that it comes from torch.nn.

    torch.fx traces through any other module, which fixes its mode.
    """
    vars(layer)["__module__"] = "torch.nn"


# Never nn.SyncBatchNorm, which DistributedDataParallel rejects on a CPU.
class SyncBatchNorm(_BatchNorm):
    """Batch norm over axis 1, whose statistics in training are those of all the ranks' batches as one.

    In training, forward and backward are each a collective. The ranks' batches may differ in size, and may
    be empty. After ``eval()`` nothing is communicated.

    Parameters
    ----------
    num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        As for ``torch.nn.SyncBatchNorm``: `momentum` weighs the new value, None makes the running
        statistics a plain average, and the running variance is unbiased.
    process_group : torch.distributed.ProcessGroup, optional
        torch's name for `comm`.
    comm
        A torch process group or any fastdist `comm`. ``"auto"`` is looked up at each call: torch's default
        group if there is one, and otherwise ``fd.world()``. None is this process alone.
    activation : {None, "relu"}
        Applied last, in the same pass over memory.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> norm = fdt.SyncBatchNorm(1, eps=0.0)
    >>> norm(torch.tensor([[1.0], [3.0]])).tolist()
    [[-1.0], [1.0]]
    >>> norm.running_mean
    tensor([0.2000])
    """

    _layer = "SyncBatchNorm"  # what the ranks must agree that they are in
    _relu = False
    _may_stay_apart = False  # whether `convert` was told to accept a subclass that it cannot synchronize
    _fused = ""  # if `convert` took that ReLU from another place, what that place knows this layer by

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        comm: Any = "auto",
        activation: str | None = None,
    ) -> None:
        super().__init__(
            integer("num_features", num_features),
            real("eps", eps),
            None if momentum is None else real("momentum", momentum, 1),
            flag("affine", affine),
            flag("track_running_stats", track_running_stats),
            device,
            dtype,
        )
        if not flag("bias", bias):
            self.register_parameter("bias", None)
        self._relu = choice("activation", activation, ACTIVATIONS) == "relu"
        make_fx_leaf(self)
        self._comm = name_of(comm)
        if process_group is not None:
            if self._comm != "auto":
                raise ValueError(f"process_group is given, but so is comm={comm!r}. Pass only one of them.")
            self._comm = name_of(process_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        make_fx_leaf(self)

    def extra_repr(self) -> str:
        """torch's description, and the activation.

        Examples
        --------
        >>> import fastdist.torch as fdt
        >>> fdt.SyncBatchNorm(3, activation="relu").extra_repr().split(", ")[-1]
        "activation='relu'"
        """
        description = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{description}, activation='relu'" if self._relu else description

    def forward(self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Compute ``activation(batch_norm(input) + residual)``, with `input`'s dtype and memory format.

        Parameters
        ----------
        input : torch.Tensor
            (batch, channels, ...).
        residual : torch.Tensor, optional
            Shaped as `input`.
        mask : torch.Tensor of bool, optional
            Shaped as `input` without axis 1. False positions count for nothing, whatever they hold, and
            their results and gradients are zero.

        Examples
        --------
        >>> import torch, fastdist.torch as fdt
        >>> fdt.SyncBatchNorm(3)(torch.ones(2, 3, 4, 4)).shape
        torch.Size([2, 3, 4, 4])
        """
        self._check_input_dim(input)
        mean, variance = self.running_mean, self.running_var
        if self.training and not self.track_running_stats:
            mean = variance = None
        options = BatchNormOptions(
            mean,
            variance,
            self.num_batches_tracked,
            self.training or (mean is None and variance is None),
            self.momentum,
            self.eps,
            self._comm if self.training else "alone",
            self._layer,
            self._relu,
            mask,
        )
        return self._marked(batch_norm(input, self.weight, self.bias, residual, options))

    def _marked(self, y: Any) -> Tensor:
        """Tell the `FusedReLU` that follows that its work is done."""
        if self._fused and can_mark():
            y._rectified_by = self._fused
        return y

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any input, since the kernels check that it has two axes or more. A subclass may not."""
