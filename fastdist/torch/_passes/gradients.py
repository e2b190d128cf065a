"""Adding up tensors' gradients across the ranks, and handing them to the parameters."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdist._comm import Group
from fastdist._comm.sums import Sums
from fastdist._model.errors import SettingError
from fastdist.torch._comm.collectives import sum_in_place
from fastdist.torch._passes.shares import Share, share_of
from fastdist.torch._tensors import widened

Gradients = list[tuple[Tensor, Tensor]]  # tensors, each with its gradient


def seeded(total: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """Return a loss with the gradient from which a backward pass gives that of `factor * total`."""
    return total, torch.full_like(total, factor)


def scale(found: Gradients, factor: float) -> None:
    if factor != 1 and found:
        torch._foreach_mul_([gradient for _, gradient in found], factor)


def take_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the parameters' gradients, and leave them with none."""
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return [None if gradient is None else widened(gradient) for gradient in gradients]


def refuse_sparse(name: str, gradient: Tensor | None) -> None:
    if gradient is not None and gradient.layout is not torch.strided:
        raise SettingError(f"The gradient of {name} is sparse. Create its module with sparse=False.")


def added(left: list[Tensor | None], right: list[Tensor | None]) -> list[Tensor | None]:
    """Return the sums of two lists of gradients, in the memory of the first."""
    pairs = [
        (own, other) for own, other in zip(left, right, strict=True) if own is not None and other is not None
    ]
    if pairs:
        torch._foreach_add_([own for own, _ in pairs], [other for _, other in pairs])
    return [other if own is None else own for own, other in zip(left, right, strict=True)]


def sum_gradients(
    terms: list[tuple[Tensor, list[Tensor | None]]], share: Share, group: Group, *, in_order: bool
) -> list[Tensor]:
    """Return each tensor's gradient, from its sums at the roots of every rank's share. A collective.

    The results lie in memory as their tensors do. Without `in_order`, each share has one root.
    """
    laid_out = [[_laid_out(term if share.counts else None, tensor) for term in own] for tensor, own in terms]
    totals = [own[0] for own in laid_out]
    if group.size == 1 and len(share.roots) == 1:
        return totals
    sums = Sums(group)
    for dtype in dict.fromkeys(total.dtype for total in totals):
        alike = [own for own in laid_out if own[0].dtype is dtype]
        values = sum(own[0].numel() for own in alike)
        what = f"the gradients of {len(alike)} tensors, {values} values of {dtype}"
        if not alike[0][0].is_cpu:
            _sum_on_device([_flat(own[0]) for own in alike], group, what)
            continue
        arrays = [[_flat(term).numpy() for term in own] for own in alike]
        if in_order and not _is_any_order_the_trees(share.batch_grains, group.size):
            sums.add_up(share.roots if share.counts else [], arrays, [own[0] for own in arrays], what)
        else:
            sums.add_up_in_any_order([own[0] for own in arrays], what)
    return totals


@functools.lru_cache(maxsize=256)
def _is_any_order_the_trees(grains: int, ranks: int) -> bool:
    """Return whether just two ranks have a term each, so that any order of summing is the tree's."""
    shares = [share_of(2 * grains, grains, rank, ranks) for rank in range(ranks)]
    return [len(share.roots) for share in shares if share.counts] == [1, 1]


def _sum_on_device(tensors: list[Tensor], group: Group, what: str) -> None:
    joined = torch.cat(tensors)
    sum_in_place(joined, group, what)
    torch._foreach_copy_(tensors, joined.split_with_sizes([len(tensor) for tensor in tensors]))


def _laid_out(gradient: Tensor | None, tensor: Tensor) -> Tensor:
    """Return the gradient with the strides that autograd would give it, which a fused optimizer needs."""
    if gradient is not None and gradient.stride() == tensor.stride() and _is_dense(gradient):
        return gradient.resolve_conj()
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    laid_out = torch.empty_like(tensor, dtype=dtype, requires_grad=False)
    return laid_out.zero_() if gradient is None else laid_out.copy_(gradient)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _flat(dense: Tensor) -> Tensor:
    flat = dense.as_strided((dense.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _hooks_of(parameter: Tensor) -> list[Any]:
    return [hooks for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if hooks]


@contextlib.contextmanager
def hooks_hidden(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Keep the parameters' hooks from running in a block, where only parts of the gradients are known."""
    hidden = [(hooks, hooks.copy()) for parameter in parameters for hooks in _hooks_of(parameter)]
    for hooks, _ in hidden:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in hidden:
            hooks.update(before)


def hand_over(gradients: Gradients) -> Gradients:
    """Give plain parameters their gradients. Return the other tensors with theirs, for autograd to go on."""
    rest = []
    for tensor, gradient in gradients:
        gradient = gradient.to(tensor.dtype)
        if not tensor.is_leaf or _hooks_of(tensor):
            rest.append((tensor, gradient))
        elif tensor.grad is None:
            tensor.grad = gradient
        else:
            tensor.grad += gradient
    return rest
