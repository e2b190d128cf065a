"""Where a tensor has its examples, and cutting it there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdist.torch._layers.autograd import direct_apply

_ATTRIBUTE = "_fastdist_examples"
_ALIGNMENT = 64  # the last bits of a matrix product depend on its operands' addresses, up to this


class _Tag:
    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a tag means nothing in a copy of its tensor, or in a user's pickle


@dataclass(frozen=True)
class Axis(_Tag):
    """The axis that holds a tensor's examples.

    Others may be folded into it: its index is then (outer, example, inner), in that order.
    """

    index: int
    outer: int = 1
    numbers_them: bool = False  # the values are the examples' own places, as from `arange(len(x))`


@dataclass(frozen=True)
class Lost(_Tag):
    """The tag of a tensor that comes from the examples, but no longer has them apart on an axis."""

    cause: str
    mixes: bool  # True if it was seen to combine examples, and False if it merely could not be followed


FIRST = Axis(0)


def tag_of(tensor: Tensor) -> tuple[object, Axis | Lost] | None:
    """Return the pass that tagged a tensor, and the tag. One that all examples share has none."""
    found = tensor.__dict__.get(_ATTRIBUTE)
    return found if found and found[1] else None


def set_tag(tensor: Tensor, owner: int, tag: Axis | Lost) -> None:
    tensor.__dict__[_ATTRIBUTE] = owner, tag


def clear_tag(tensor: Tensor) -> None:
    tensor.__dict__.pop(_ATTRIBUTE, None)


def reshaped(axis: Axis, old: Sequence[int], new: Sequence[int], examples: int) -> Axis | None:
    """Return the axis after a reshape, or None if that spreads the examples over several."""
    before = math.prod(old[: axis.index]) * axis.outer
    leading = 1
    for index, size in enumerate(new):
        if leading == 0 or before % leading:
            return None
        outer = before // leading
        if outer and size % (outer * examples) == 0:
            return Axis(index, outer, axis.numbers_them and size == examples)
        leading *= size
    return None


def example_shape(tensor: Tensor, axis: Axis, examples: int) -> tuple[float, ...]:
    """Return the shape that a tensor would have for one example."""
    shape: list[float] = list(tensor.shape)
    shape[axis.index] /= examples
    return tuple(shape)


def examples_first(x: Tensor, axis: Axis, examples: int) -> Tensor:
    """Return `x` with a new first axis of the examples. What was folded in with them stays in its place."""
    index = axis.index
    unfolded = torch.unflatten(x, index, (axis.outer, examples, -1))
    return unfolded.movedim(index + 1, 0).flatten(index + 1, index + 2)


def examples_back(rows: Tensor, axis: Axis) -> Tensor:
    """Undo `examples_first`."""
    index = axis.index
    return torch.unflatten(rows, index + 1, (axis.outer, -1)).movedim(0, index + 1).flatten(index, index + 2)


def split(x: Tensor, axis: Axis, sizes: list[int]) -> list[Tensor]:
    """Return parts with so many examples each. How one lies in memory does not depend on the others."""
    examples = sum(sizes)
    if axis.outer > 1:
        rows = examples_first(x, axis, examples).split_with_sizes(sizes)
        return [_standing_alone(examples_back(part, axis).contiguous()) for part in rows]
    inner = x.shape[axis.index] // examples
    parts = x.split_with_sizes([size * inner for size in sizes], axis.index)
    return [_standing_alone(part) for part in parts]


def _standing_alone(part: Tensor) -> Tensor:
    """Return the part in dense and aligned memory, as it would lie if it were a whole tensor."""
    is_dense = part.is_contiguous() or part.is_contiguous(memory_format=torch.channels_last)
    return part.detach() if is_dense and part.data_ptr() % _ALIGNMENT == 0 else part.clone()


def join(parts: Sequence[Tensor], axis: Axis, sizes: list[int]) -> Tensor:
    """Undo `split`, in a new tensor whose axes lie in memory as those of the parts do."""
    if axis.outer > 1:
        rows = [examples_first(part, axis, size) for part, size in zip(parts, sizes, strict=True)]
        return examples_back(torch.cat(rows), axis).clone(memory_format=torch.contiguous_format)
    first, lengths = parts[0], [part.shape[axis.index] for part in parts]
    shape, strides = list(first.shape), first.stride()
    shape[axis.index] = sum(lengths)
    order = sorted(range(first.ndim), key=lambda index: -strides[index])
    whole = torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)
    for place, part in zip(whole.split_with_sizes(lengths, axis.index), parts, strict=True):
        place.copy_(part)
    return whole


class _SplitExamples(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, sizes: list[int]) -> tuple[Tensor, ...]:
        ctx.cut = axis, sizes
        return tuple(split(x, axis, sizes))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C.DisableTorchFunction():
            return join(parts, *ctx.cut), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: Axis, sizes: list[int], *parts: Tensor) -> Tensor:
        ctx.cut = axis, sizes
        ctx.set_materialize_grads(False)
        return join(parts, axis, sizes)

    @staticmethod
    def backward(ctx: Any, whole: Tensor | None) -> tuple[Tensor | None, ...]:
        axis, sizes = ctx.cut
        with torch._C.DisableTorchFunction():
            parts = [None] * len(sizes) if whole is None else split(whole, axis, sizes)
        return None, None, *parts


# As `split` and `join`, under autograd. The gradients' parts also lie as if they were alone.
differentiable_split, differentiable_join = direct_apply(_SplitExamples), direct_apply(_Join)
