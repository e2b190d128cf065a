"""Keeping the ranks' copies of a model equal, in place of DistributedDataParallel."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdist._comm import CollectiveError, Group
from fastdist.torch._comm.collectives import bytes_of, gather_rows, sum_in_place
from fastdist.torch._comm.groups import group_of, sending
from fastdist.torch._state import tensors_of

# The ranks compare a sample of their weights after each of the first steps, and then now and then.
_FIRST_CALLS = 4
_CALLS_BETWEEN_COMPARISONS = 32
_SAMPLED_VALUES = 16  # of each parameter
_calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def broadcast_state(model: nn.Module, comm: Any = "auto") -> None:
    """Copy rank 0's parameters and buffers to every rank, in place. A collective.

    If the ranks' models differ in a name, shape or dtype, all raise `CollectiveError` and nothing changes.

    Parameters
    ----------
    model : torch.nn.Module
    comm
        As for `SyncBatchNorm`.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> fdt.broadcast_state(torch.nn.Linear(2, 2))
    """
    tensors = tensors_of(model)
    group = sending(group_of(comm), *tensors.values())
    if group.size == 1:
        return
    for name, tensor in tensors.items():
        group._barrier(f"broadcast_state of {_describe(name, tensor)}")
    group._barrier("broadcast_state, with no more tensors")
    for name, tensor in tensors.items():
        broadcast_tensor(tensor, group, f"broadcast_state of {name}")


@torch.no_grad()
def broadcast_tensor(tensor: Tensor, group: Group, what: str) -> None:
    """Overwrite the tensor with rank 0's. A collective."""
    if group.size > 1 and tensor.layout is not torch.strided:
        _broadcast_sparse(tensor, group, what)
    elif group.size > 1 and tensor.numel() > 0:
        # As bytes, since NumPy lacks some of torch's dtypes.
        mine = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        data = bytes_of(mine)
        data[...] = group._broadcast(data, 0, what)
        tensor.copy_(mine)


def _broadcast_sparse(tensor: Tensor, group: Group, what: str) -> None:
    """Overwrite a sparse tensor with rank 0's.

    Rank 0 may have another number of entries, so they travel in a gather to which the other ranks add none.
    """
    entries = tensor.cpu().to_sparse_coo().coalesce()  # type: ignore[no-untyped-call]
    sent = slice(None if group.rank == 0 else 0)
    indices = gather_rows(entries.indices().T[sent].contiguous(), group, what)
    values = gather_rows(entries.values()[sent], group, what)
    first = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False).coalesce()
    if tensor.layout is not torch.sparse_coo:
        is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocks = tensor.values().shape[1:3] if is_blocked else None
        first = first.to_sparse(layout=tensor.layout, blocksize=blocks)
        tensor.resize_as_sparse_(first.to(tensor.device))  # or their numbers of entries must be equal
    tensor.copy_(first)


def average_gradients(model: nn.Module, comm: Any = "auto") -> None:
    """Replace each parameter's gradient by its mean over the ranks. A collective.

    A rank that did not use a parameter counts as zero. A parameter that no rank used keeps ``grad=None``,
    as it would in one process. Half precision is summed in float32. If the ranks' weights have parted, it
    raises `CollectiveError` within 32 calls.

    Parameters
    ----------
    model : torch.nn.Module
    comm
        As for `SyncBatchNorm`.

    Examples
    --------
    >>> import torch, fastdist.torch as fdt
    >>> model = torch.nn.Linear(1, 1)
    >>> fdt.global_mean(model(torch.tensor([[1.0], [3.0]]))).backward()
    >>> fdt.average_gradients(model)
    >>> model.weight.grad
    tensor([[2.]])
    """
    by_dtype: dict[torch.dtype, dict[str, Tensor]] = {}
    for name, tensor in tensors_of(model).items():
        if not tensor.requires_grad or not isinstance(tensor, nn.Parameter):
            continue
        if tensor.grad is not None and tensor.grad.layout is not torch.strided:
            raise TypeError(f"The gradient of {name} is sparse. Create its module with sparse=False.")
        by_dtype.setdefault(torch.promote_types(tensor.dtype, torch.float32), {})[name] = tensor
    group = group_of(comm)
    if group.size == 1:
        return
    calls = _calls.get(model, 0)
    _calls[model] = calls + 1
    should_compare = calls > 0 and (calls < _FIRST_CALLS or calls % _CALLS_BETWEEN_COMPARISONS == 0)
    with torch.no_grad():
        for dtype, parameters in by_dtype.items():
            if _average(parameters, dtype, group, should_compare):
                _compare(parameters, group)


def _compare(parameters: dict[str, Tensor], group: Group) -> None:
    """Raise on all ranks if their weights differ by more than torch's rounding on unlike CPUs could cause."""
    own = np.zeros((1, len(parameters), _SAMPLED_VALUES))
    for row, parameter in zip(own[0], parameters.values(), strict=True):
        flat = parameter.reshape(-1).real
        odd_step = (len(flat) // _SAMPLED_VALUES) | 1
        sample = flat[::odd_step][:_SAMPLED_VALUES]
        row[: len(sample)] = sample.tolist()
    samples = group._gather(np.nan_to_num(own, posinf=0, neginf=0), "a comparison of the weights")
    gaps = np.ptp(samples, axis=0).max(axis=1)
    sizes = np.abs(samples).max(axis=(0, 2))
    for (name, parameter), gap, size in zip(parameters.items(), gaps, sizes, strict=True):
        if gap > size * max(1e-3, 8 * torch.finfo(parameter.dtype).eps):
            raise CollectiveError(
                f"The ranks have different values of {name}, so each would train a model of its own. Call "
                "broadcast_state first, load the same weights on every rank, and give all the same optimizer "
                "and learning rate."
            )


def _average(parameters: dict[str, Tensor], dtype: torch.dtype, group: Group, vote: bool) -> bool:
    """Average the gradients in one message, and return whether any rank voted to compare the weights.

    The message holds the gradients end to end, then whether this rank has each of them, and then its vote.
    """
    sizes = [parameter.numel() for parameter in parameters.values()]
    message = torch.empty(sum(sizes) + len(sizes) + 1, dtype=dtype, device="cpu")
    parts = message[: sum(sizes)].split_with_sizes(sizes)
    flags = message[sum(sizes) :]
    has_gradient = [parameter.grad is not None for parameter in parameters.values()]
    flags.copy_(torch.tensor([*has_gradient, vote], device="cpu"))
    for parameter, part in zip(parameters.values(), parts, strict=True):
        if parameter.grad is None:
            part.zero_()
        else:
            part.view(parameter.shape).copy_(parameter.grad)

    listing = "\n".join(_describe(name, parameter) for name, parameter in parameters.items())
    digest = hashlib.sha256(listing.encode()).hexdigest()[:12]
    what = f"average_gradients of {len(sizes)} parameters, {sum(sizes)} values, names and shapes {digest}"
    sum_in_place(message, sending(group, *parameters.values()), what)
    message /= group.size

    summed_flags = flags.tolist()
    for parameter, part, is_used in zip(parameters.values(), parts, summed_flags[:-1], strict=True):
        if is_used:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(part.view(parameter.shape))
    return bool(summed_flags[-1])


def _describe(name: str, tensor: Tensor) -> str:
    return f"{name}, {tensor.dtype} {tuple(tensor.shape)}"
