"""The batch-norm module."""

from typing import Any

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fastdist._arguments import flag, integer, real
from fastdist.torch._functional import Settings, batch_norm
from fastdist.torch._groups import name_of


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
        self._comm = name_of(comm)
        if process_group is not None:
            if self._comm != "auto":
                raise ValueError(f"process_group is given, but so is comm={comm!r}. Pass only one of them.")
            self._comm = name_of(process_group)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise `input`, (batch, channels, ...). The result has its dtype and memory format.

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
        settings = Settings(
            mean,
            variance,
            self.num_batches_tracked,
            self.training or (mean is None and variance is None),
            self.momentum,
            self.eps,
            self._comm if self.training else "alone",
            self._layer,
        )
        return batch_norm(input, self.weight, self.bias, settings)

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of axes from two up will do, which the kernels check. A subclass may be stricter."""
