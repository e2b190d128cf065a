"""Finding out what a function does with a batch, by running it on a few examples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdist.torch._passes import generators
from fastdist.torch._passes.arguments import leaves_of
from fastdist.torch._passes.axes import Axis, examples_back, examples_first

# The examples of three small batches. The second differs from the first in one, and the third lacks that one.
_FIRST, _CHANGED, _SHORTER = [0, 1, 2], [3, 1, 2], [1, 2]


@dataclass(frozen=True)
class Count:
    """The tag of a whole number that is `factor` times the number of examples."""

    factor: int


@dataclass(frozen=True)
class Rule:
    """What a function does with arguments of some shapes."""

    axes: tuple[Axis | None, ...] = ()  # of each leaf of its result; None for what is no tensor
    written: tuple[int, ...] = ()  # the places of the arguments' leaves that it changes
    draws: bool = False
    is_view: bool = False
    follows: bool = True  # False if its results do not have the examples apart
    mixes: bool = False


_UNKNOWN = Rule(follows=False)
_MIXING = Rule(follows=False, mixes=True)


@dataclass
class _ProbeResult:
    arguments: list[Any]
    results: list[Any]
    written: tuple[int, ...]
    draws: bool


def probe(
    call: Callable[[list[Any]], Any], leaves: list[Any], tags: list[Axis | Count | None], examples: int
) -> Rule:
    """Return the rule of `call(leaves)`, which takes so many examples. It changes nothing."""
    with torch.no_grad(), generators.torch_kept():
        # Real values may all be zero, which hides mixing. Made-up ones may be outside the function's domain.
        for made_up in True, False:
            generators.seed_torch(0)
            stock = [_stock(leaf, tag, examples, made_up) for leaf, tag in zip(leaves, tags, strict=True)]
            try:
                first, changed, shorter = (
                    _run(call, stock, tags, rows) for rows in (_FIRST, _CHANGED, _SHORTER)
                )
            except Exception:  # the real call will raise it, if it is not of our making
                continue
            return _rule_of(first, changed, shorter, tags)
    return _UNKNOWN


def _stock(leaf: Any, tag: Axis | Count | None, examples: int, made_up: bool) -> Any:
    """Return four examples of a tensor that has any, on a new first axis."""
    if not isinstance(tag, Axis):
        return leaf
    rows = examples_first(leaf, tag, examples)[[place % examples for place in range(4)]]
    if made_up and rows.is_floating_point():
        return torch.where(rows.isfinite(), torch.empty_like(rows).uniform_(0.1, 0.9), rows)
    return rows


def _run(
    call: Callable[[list[Any]], Any], stock: list[Any], tags: list[Axis | Count | None], chosen: list[int]
) -> _ProbeResult:
    """Call the function on the `chosen` examples, and note what it writes and whether it draws."""
    made: dict[int, Any] = {}
    for place, (leaf, tag) in enumerate(zip(stock, tags, strict=True)):
        if isinstance(tag, Count):
            made[place] = tag.factor * len(chosen)
        elif tag is not None:
            rows = leaf[chosen]
            if tag.numbers_them:
                rows.movedim(0, -1).copy_(torch.arange(len(chosen)))
            made[place] = examples_back(rows, tag).contiguous()
        else:
            made[place] = leaf.clone() if isinstance(leaf, Tensor) else leaf
    arguments = list(made.values())
    versions = [leaf._version if isinstance(leaf, Tensor) else 0 for leaf in arguments]

    generators.seed_torch(1)
    state = generators.torch_fingerprint()
    results = leaves_of(call(arguments))
    written = [
        place
        for place, leaf in enumerate(arguments)
        if isinstance(leaf, Tensor)
        and (leaf._version != versions[place] or (tags[place] is None and not is_same(leaf, stock[place])))
    ]
    return _ProbeResult(arguments, results, tuple(written), state != generators.torch_fingerprint())


def _rule_of(
    first: _ProbeResult, changed: _ProbeResult, shorter: _ProbeResult, tags: list[Axis | Count | None]
) -> Rule:
    """Return the rule that the results for `_FIRST`, `_CHANGED` and `_SHORTER` show."""
    if any(tags[place] is None for place in first.written):
        return _MIXING  # it folds the examples into a tensor that they share
    is_view = _is_view(first)
    if len(first.results) != len(shorter.results):
        return _UNKNOWN
    outers = [tag.outer for tag in tags if isinstance(tag, Axis)]

    axes: list[Axis | None] = []
    for results in zip(first.results, changed.results, shorter.results, strict=True):
        if not isinstance(results[0], Tensor):
            axes.append(None)
            continue
        if results[0].layout is not torch.strided or results[0].is_nested or results[0].is_quantized:
            return _UNKNOWN
        axis = _axis_of(results, outers, first.draws)
        if axis is None:
            return _UNKNOWN if is_view else _MIXING  # a loop over the examples takes views
        axes.append(axis)
    for place in first.written:
        results = first.arguments[place], changed.arguments[place], shorter.arguments[place]
        tag = tags[place]
        if not (isinstance(tag, Axis) and _holds_examples(results, tag, first.draws)):
            return _MIXING
    return Rule(tuple(axes), first.written, first.draws, is_view)


def _is_view(run: _ProbeResult) -> bool:
    def memory(leaves: list[Any]) -> set[int]:
        dense = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout is torch.strided]
        return {leaf.untyped_storage().data_ptr() for leaf in dense}

    results = memory(run.results)
    return bool(results) and not run.written and results <= memory(run.arguments)


def _axis_of(results: tuple[Tensor, ...], outers: list[int], draws: bool) -> Axis | None:
    """Return the axis on which one result of the three runs has its examples, or None if there is none."""
    first, changed, shorter = results
    if first.shape != changed.shape or first.ndim != shorter.ndim:
        return None
    differing = [index for index in range(first.ndim) if first.shape[index] != shorter.shape[index]]
    if len(differing) != 1:
        return None
    (index,) = differing
    each = first.shape[index] - shorter.shape[index]
    if first.shape[index] != each * len(_FIRST):
        return None
    # Where the values allow several foldings, an argument's is the likeliest.
    for outer in dict.fromkeys([*outers, *range(1, each + 1)]):
        if each % outer == 0 and _holds_examples(results, Axis(index, outer), draws):
            return Axis(index, outer)
    return None


def _holds_examples(results: tuple[Tensor, ...], axis: Axis, draws: bool) -> bool:
    """Return whether the two examples that all the runs have get the same results in each."""
    if results[0].numel() == 0:
        return True
    first, changed = (examples_first(result, axis, len(_FIRST))[1:] for result in results[:2])
    shorter = examples_first(results[2], axis, len(_SHORTER))
    return is_close(first, changed) and (draws or is_close(first, shorter))


def is_same(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors hold the same values, where a NaN is the same as another."""
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout is not torch.strided:
        return is_same(first.to_sparse().coalesce().values(), second.to_sparse().coalesce().values())
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def is_close(first: Tensor, second: Tensor, tolerance: float = 1e-3) -> bool:
    """Return whether two tensors differ by at most `tolerance` of their largest finite value."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not (first.is_floating_point() or first.is_complex()) or first.numel() == 0:
        return is_same(first, second)
    tolerance = max(tolerance, 8 * torch.finfo(first.dtype).eps)
    largest = float(first.abs().nan_to_num(0, 0).max())
    return torch.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True)
