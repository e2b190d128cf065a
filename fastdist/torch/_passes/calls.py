"""One call of a torch function on tagged arguments, and whether it may run on several grains at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdist.torch._passes.arguments import outline_of, with_leaves
from fastdist.torch._passes.axes import FIRST, Axis, Lost, example_shape
from fastdist.torch._passes.functions import Traits
from fastdist.torch._passes.probe import Count, Rule

_VECTOR_VALUES = 128  # torch's widest loops take at most this many at a time
_REPEATING_VIEWS = ("expand", "expand_as", "broadcast_to", "broadcast_tensors")
_PLAIN_VALUES = int, bool, str, type(None), type(...)
_TORCHS_VALUES = torch.dtype, torch.device, torch.memory_format, torch.layout


@dataclass(slots=True)
class FunctionCall:
    """A call of a torch function, with the values in its arguments as a flat list of `leaves`.

    Each leaf has a tag: an `Axis`, a `Lost`, a `Count` or None.
    """

    function: Any
    traits: Traits
    args: Any
    kwargs: dict[str, Any]
    leaves: list[Any]
    tags: list[Any]

    def run(self, leaves: list[Any] | None = None) -> Any:
        """Call the function, with other leaves if they are given."""
        args, kwargs = with_leaves((self.args, self.kwargs), iter(self.leaves if leaves is None else leaves))
        return self.function(*args, **kwargs)

    def lost(self) -> Lost | None:
        """Return the gravest of the arguments' tags that are `Lost`."""
        return max(
            (tag for tag in self.tags if isinstance(tag, Lost)), key=lambda tag: tag.mixes, default=None
        )

    def signature(self, examples: int) -> Any:
        """Return all that the function's rule may depend on."""
        kinds = tuple(_kind_of(leaf, tag, examples) for leaf, tag in zip(self.leaves, self.tags, strict=True))
        return self.function, outline_of((self.args, self.kwargs)), kinds

    def has_ragged_results(self) -> bool:
        """Return whether the sizes of the results depend on the examples' values."""
        if self.traits.name == "getitem":
            return any(tag and leaf.dtype is torch.bool for leaf, tag in self._tensors()[1:])
        return self.traits.is_ragged or (self.traits.name == "where" and len(self.leaves) == 1)

    def has_examples_of_floats(self) -> bool:
        return any(tag and (leaf.is_floating_point() or leaf.is_complex()) for leaf, tag in self._tensors())

    def pointwise_axis(self, examples: int) -> Axis | None:
        """Return the result's axis, for a function of one value at a time that surely needs no splitting."""
        first, axis = self.leaves[0], self.tags[0]
        if not (self.traits.is_pointwise and isinstance(axis, Axis)) or axis.numbers_them:
            return None
        if "alpha" in self.kwargs or first.is_complex() or self.has_ragged_results():
            return None
        for leaf, tag in self._tensors()[1:]:
            is_constant = (
                tag is None and leaf.numel() == 1 and leaf.ndim <= first.ndim and not leaf.requires_grad
            )
            if not (is_constant or (tag == axis and leaf.shape == first.shape)):
                return None
        if self.traits.is_exact:
            return axis
        # No example's values may fall in the last few of a loop, which torch computes another way.
        is_dense = first.is_contiguous() or first.is_contiguous(memory_format=torch.channels_last)
        fills_vectors = first.numel() % (examples * _VECTOR_VALUES) == 0
        return axis if axis == FIRST and is_dense and fills_vectors else None

    def can_run_whole(self, rule: Rule) -> bool:
        """Return whether the function gives each example the same bits in any batch, in both directions."""
        traits, tensors = self.traits, self._tensors()
        trained = [(leaf, tag) for leaf, tag in tensors if leaf.requires_grad and torch.is_grad_enabled()]
        if rule.draws or traits.is_custom or any(tag is None for _, tag in trained):
            return False
        if rule.is_view:  # the gradient of one that repeats values is a sum
            return not trained or traits.name not in _REPEATING_VIEWS
        if traits.name in ("zeros", "ones", "empty", "full") or traits.template_place == 0:
            return True
        if not traits.is_exact or "alpha" in self.kwargs or any(leaf.is_complex() for leaf, _ in tensors):
            return False
        if traits.is_pointwise and trained:
            shape = torch.broadcast_shapes(*(leaf.shape for leaf, _ in tensors))  # type: ignore[no-untyped-call]
            return all(leaf.shape == shape for leaf, _ in trained)
        return True

    def _tensors(self) -> list[tuple[Tensor, Any]]:
        return [
            (leaf, tag) for leaf, tag in zip(self.leaves, self.tags, strict=True) if isinstance(leaf, Tensor)
        ]


def _kind_of(leaf: Any, tag: Axis | Count | None, examples: int) -> Any:
    if isinstance(tag, Count):
        return tag
    if isinstance(leaf, Tensor):
        shape = leaf.is_nested or (leaf.shape if tag is None else example_shape(leaf, tag, examples))
        return shape, leaf.dtype, tag
    if isinstance(leaf, (*_PLAIN_VALUES, *_TORCHS_VALUES)):
        return leaf
    return (float, leaf == 0) if isinstance(leaf, float) else type(leaf)
