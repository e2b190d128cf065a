"""The arithmetic of ModelEma, in torch's own operations, which serve every device and kind of tensor."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_ORDINARY = (Tensor, nn.Parameter)


def move_towards(average: Tensor, remainder: Tensor | None, value: Tensor, rate: float) -> None:
    """Add `(value - average) * rate` to the average. `remainder` carries rounding errors to the next step."""
    if remainder is None:
        average.lerp_(value, rate)
        return
    scratch = value - average
    remainder.lerp_(scratch, rate)  # the whole step
    scratch.copy_(average)
    average.add_(remainder)
    remainder.add_(scratch.sub_(average))


def are_alike(average: Tensor, value: Tensor) -> bool:
    """Return whether both are ordinary tensors of one dtype and device, which `move_all` takes."""
    are_ordinary = type(average) is Tensor and type(value) in _ORDINARY and value.layout is torch.strided
    return are_ordinary and average.dtype is value.dtype and average.device == value.device


def move_all(pairs: list[tuple[Tensor, Tensor]], rate: float) -> None:
    """Move each average towards its value. A GPU takes many pairs in one launch."""
    for averages, values in _by_kind(pairs):
        torch._foreach_lerp_(averages, values, rate)


def copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Give each average its value."""
    alike = []
    for average, value in pairs:
        if are_alike(average, value):
            alike.append((average, value))
        else:
            average.copy_(value)
    for averages, values in _by_kind(alike):
        torch._foreach_copy_(averages, values)


def _by_kind(pairs: list[tuple[Tensor, Tensor]]) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Return the averages and the values as two lists for each dtype and device."""
    groups: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], list[Tensor]]] = {}
    for average, value in pairs:
        averages, values = groups.setdefault((average.dtype, average.device), ([], []))
        averages.append(average)
        values.append(value)
    return groups.values()


def move_with_infinities(average: Tensor, remainder: Tensor | None, value: Tensor, rate: float) -> None:
    """Do as `move_towards`, more slowly, for a tensor such as a mask that may hold infinities.

    The difference of two infinities would be NaN.
    """
    weighted = torch.add(average * (1 - rate), value, alpha=rate)
    move_towards(average, remainder, value, rate)
    finite = average.isfinite()
    average.copy_(average.where(finite, weighted))
    if remainder is not None:
        remainder.copy_(remainder.where(finite, 0))


def has_infinity(tensor: Tensor) -> bool:
    """Return whether the tensor holds an infinity.

    Of a sharded tensor, only this rank's part counts, since asking about the whole would communicate.
    """
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return not local.is_meta and bool(local.isinf().any())
