"""What a call of the module gave in an examination, and comparing several such runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdist.torch._passes import axes
from fastdist.torch._passes.axes import Axis
from fastdist.torch._passes.probe import is_close, is_same
from fastdist.torch._passes.snapshot import Change
from fastdist.torch._passes.watcher import Observations

_SKETCHED_VALUES = 1 << 14  # of a gradient, that are compared
# Of the largest output. Where a module is seen to combine examples, only rounding is forgiven.
_TOLERANCES = {torch.float64: (1e-5, 1e-11), torch.float32: (1e-3, 2e-5)}
_HALF_TOLERANCES = 0.3, 0.06  # a deep network magnifies these roundings
_GRADIENT_TOLERANCE = 0.1  # a rounding that crosses a ReLU's corner changes a few examples' gradient much


@dataclass
class CallOutcome:
    """One call of the module with its backward pass."""

    examples: int
    seen: Observations
    shapes: list[torch.Size]
    outputs: list[Tensor]  # as `sketch` gives them
    gradients: list[Tensor | None]
    changes: dict[Any, Change]
    generators: tuple[bytes, Any]  # the states in which it left torch's, and those of NumPy and Python
    has_convolved: bool
    is_half: bool


def tolerance_of(run: CallOutcome, tensor: Tensor, strictly: bool) -> float:
    """Return how far, as a part of its largest value, an output may differ from that of another run."""
    if run.is_half or tensor.dtype not in _TOLERANCES:
        usual, strict = _HALF_TOLERANCES
    else:
        usual, strict = _TOLERANCES[tensor.dtype]
    return strict if strictly else usual


def have_same_outputs(first: CallOutcome, second: CallOutcome) -> bool:
    if len(first.outputs) != len(second.outputs):
        return False
    pairs = zip(first.outputs, second.outputs, strict=True)
    return all(is_close(own, other, tolerance_of(first, own, False)) for own, other in pairs)


def matches_parts(
    whole: CallOutcome,
    first: CallOutcome,
    second: CallOutcome,
    output_axes: list[Axis | None] | None,
    *,
    strictly: bool,
) -> bool:
    """Return whether the outputs and the gradients of some examples together are those of two parts."""
    if output_axes is None:
        return False
    for axis, together, *apart in zip(output_axes, whole.outputs, first.outputs, second.outputs, strict=True):
        tolerance = tolerance_of(whole, together, strictly)
        if axis is None:
            agree = all(is_close(together, part, tolerance) for part in apart)
        else:
            agree = _are_its_parts(together, apart, [first.examples, second.examples], axis, tolerance)
        if not agree:
            return False
    has_shared_outputs = None in output_axes  # whose gradients each part has in full
    return has_shared_outputs or gradients_agree(whole, [first, second])


def sketch(tensor: Tensor, examples: int) -> Tensor:
    """Return a copy of an output, with only some of its last axis if that is long, as a vocabulary is."""
    tensor = tensor.detach()
    if tensor.ndim > 1 and tensor.shape[-1] > _SKETCHED_VALUES // 4 and examples < _SKETCHED_VALUES // 16:
        tensor = tensor[..., :: tensor.shape[-1] // 256]
    return tensor.clone(memory_format=torch.contiguous_format)


def sample(values: Tensor) -> Tensor:
    """Return a copy of evenly spaced values of a flat tensor."""
    odd_step = (len(values) // _SKETCHED_VALUES) | 1
    return values[::odd_step].clone()


def direction(output: Tensor) -> Tensor:
    """Return a gradient for an output, in which an example's part depends on that example alone."""
    values = output.detach()
    return values.nan_to_num(0, 0, 0).add_(0.5).sin_()


def _are_its_parts(
    whole: Tensor, parts: list[Tensor], sizes: list[int], axis: Axis, tolerance: float
) -> bool:
    rows = [axes.examples_first(part, axis, size) for part, size in zip(parts, sizes, strict=True)]
    if rows[0].shape[1:] != rows[1].shape[1:]:
        return False
    return is_close(axes.examples_first(whole, axis, sum(sizes)), torch.cat(rows), tolerance)


def gradients_agree(whole: CallOutcome, parts: list[CallOutcome]) -> bool:
    """Return whether a run's gradients are roughly the sums of those of some others."""
    if whole.is_half and not whole.seen.has_backward_code:
        return True  # rounding alone can change a deep network's by half, and the outputs have told enough
    errors, sizes = [], []
    for together, *apart in zip(whole.gradients, *(part.gradients for part in parts), strict=True):
        terms = [term for term in apart if term is not None]
        if together is not None or terms:
            expected = torch.zeros_like(terms[0]) if together is None else together
            errors.append(float((expected - sum(terms)).norm()))
            sizes.append(float(expected.norm()))
    tolerance = _GRADIENT_TOLERANCE * (4 if whole.is_half else 1)
    floor = max(sizes, default=0) / 20  # a gradient that is truly zero is all rounding
    return not any(error > tolerance * (size + floor) for error, size in zip(errors, sizes, strict=True))


def differing_changes(first: dict[Any, Change], second: dict[Any, Change]) -> dict[Any, Change]:
    """Return the changes that two runs did not make alike."""
    return {
        key: change
        for key, change in (second | first).items()
        if key not in first or key not in second or not _are_alike(first[key].value, second[key].value)
    }


def _are_alike(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return is_same(first.detach(), second.detach())
    if isinstance(first, np.ndarray):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_alike(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    is_value = isinstance(first, bool | int | float | complex | str | bytes | np.generic)
    return not is_value or repr(first) == repr(second)
