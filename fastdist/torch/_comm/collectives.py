"""Collectives on tensors, under autograd. Their gradients are those of the sum of all the ranks' losses."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdist._comm import Group
from fastdist.torch._comm.effects import keep_in_order
from fastdist.torch._comm.groups import group_named, name_of, sending


def sum_in_place(tensor: Tensor, group: Group, what: str) -> None:
    """Sum a contiguous tensor that has no gradient over the group. Half precision is summed in float32."""
    summed = tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32))
    array = summed.numpy().reshape(-1)
    sending(group, tensor)._reduce(array, array, "sum", what)
    if summed is not tensor:
        tensor.copy_(summed)


def gather_rows(rows: Tensor, group: Group, what: str) -> Tensor:
    """Join the members' rows, which have no gradient, in a new contiguous tensor."""
    # As bytes, since NumPy lacks some of torch's dtypes.
    mine = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
    width = math.prod(rows.shape[1:]) * rows.element_size()
    joined = group._gather(bytes_of(mine).reshape(len(rows), width), what)
    result = mine.new_empty((len(joined), *rows.shape[1:]))
    bytes_of(result)[...] = joined.reshape(-1)
    return result.to(rows.device)


@torch.library.custom_op("fastdist::sum_over_ranks", mutates_args=())
def sum_over_ranks(values: Tensor, comm: str, what: str = "global_mean") -> Tensor:
    """Return the sum of the ranks' values, under autograd. A collective."""
    total = values.detach().clone(memory_format=torch.contiguous_format)
    sum_in_place(total, group_named(comm), what)
    return total


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.comm, ctx.what = inputs


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return sum_over_ranks(gradient, ctx.comm, f"the derivative of {ctx.what}"), None, None


sum_over_ranks.register_fake(lambda values, *_: values.new_empty(values.shape))
sum_over_ranks.register_autograd(_differentiate, setup_context=_save)
keep_in_order(sum_over_ranks)


def all_gather(tensor: Tensor, comm: Any = "auto") -> Tensor:
    """Join the ranks' tensors along axis 0, in rank order. A collective, and so is its backward pass.

    Each rank's rows get the gradients that all the ranks have for them. Averaging the parameters' gradients
    then gives those of one process, whether each rank passes its own examples' losses to `global_mean`, or
    all compute the same loss of the whole.

    Parameters
    ----------
    tensor : torch.Tensor
        The lengths may differ between ranks, and be zero; the other axes and the dtype may not. A scalar
        counts as one row.
    comm
        As for `SyncBatchNorm`.

    Returns
    -------
    torch.Tensor
        The same on every rank. It requires a gradient if any rank's `tensor` does.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> fdt.all_gather(torch.arange(3))
    tensor([0, 1, 2])
    """
    if torch.compiler.is_compiling():  # the result's length is not known until it has run
        return torch.compiler.disable(all_gather)(tensor, comm)  # type: ignore[no-untyped-call]
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor is a {type(tensor).__name__}, but must be a torch.Tensor.")
    if tensor.layout is not torch.strided:
        raise TypeError(f"tensor has layout {tensor.layout}, but must be dense. Pass tensor.to_dense().")
    name = name_of(comm)
    rows = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
    group = group_named(name)
    what = f"all_gather with rows of {rows.dtype} {tuple(rows.shape[1:])}"
    mine = np.array([[len(rows), rows.requires_grad and torch.is_grad_enabled()]], np.int64)
    lengths, wanted = sending(group, rows)._gather(mine, what).T
    if wanted.any() and not rows.requires_grad:
        rows = rows.detach().requires_grad_()  # the others need this rank's gradients for their rows
    start = int(lengths[: group.rank].sum())
    return _AllGather.apply(rows, start, name, what)  # type: ignore[no-untyped-call]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, start: int, comm: str, what: str) -> Tensor:
        ctx.state = slice(start, start + len(rows)), comm, what
        return gather_rows(rows, group_named(comm), what)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own, comm, what = ctx.state
        return sum_over_ranks(gradient, comm, f"backward in {what}")[own], None, None, None


def bytes_of(tensor: Tensor) -> Any:
    """Return a NumPy view of the bytes of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy()
