"""DistributedDataParallel's gradients, through fastdist's transports."""

from typing import Any

import torch
from torch import Tensor

from fastdist.torch._comm.collectives import sum_in_place
from fastdist.torch._comm.groups import group_of
from fastdist.torch._comm.process_group import HOOK


# DDP accepts only its own annotation for `bucket`, a class that a build without torch.distributed lacks.
def all_reduce_hook(state: Any, bucket) -> torch.futures.Future[Tensor]:  # type: ignore[no-untyped-def]
    """Average a bucket of DistributedDataParallel's gradients, through shared memory on each host.

    Register it with ``ddp.register_comm_hook(None, fdt.all_reduce_hook)``. Half precision is summed in
    float32.

    Parameters
    ----------
    state
        DDP's process group, or any `comm` with the same ranks. None is ``"auto"``, as for torch's own hooks.
    bucket : torch.distributed.GradBucket

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> def distributed(model):
    ...     ddp = torch.nn.parallel.DistributedDataParallel(fdt.convert(model))
    ...     ddp.register_comm_hook(None, fdt.all_reduce_hook)
    ...     return ddp
    """
    group = group_of("auto" if state is None else state, "state")
    gradients = bucket.buffer()
    if gradients.layout is not torch.strided:
        raise TypeError("all_reduce_hook met a sparse gradient. Create its module with sparse=False.")
    what = f"{HOOK} on bucket {bucket.index()}, {gradients.dtype} {tuple(gradients.shape)}"
    future: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=None if gradients.is_cpu else [gradients.device]
    )

    def average() -> None:
        # Scaling first keeps a sum of half-precision values finite.
        sum_in_place(gradients.mul_(1 / group.size), group, what)
        future.set_result(gradients)

    if torch._C._current_autograd_node() is None:
        average()
    else:
        # Not before backward ends: with unused parameters, a bucket may be ready before a batch norm's
        # collective on one rank, and after it on another. DDP queues its own wait after this.
        torch.autograd.Variable._execution_engine.queue_callback(average)
    return future
