"""What the layers that slide a window share."""

from collections.abc import Sequence
from typing import Any

from fastdist._backend import Array, Shape
from fastdist._util.arguments import integer


def pair(name: str, value: Any) -> tuple[int, int]:
    """Check a size that is given as (height, width), or as one integer for both."""
    first, second = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    return integer(name, first, 1, 2**31), integer(name, second, 1, 2**31)


def as_images(array: Array) -> Array:
    """Return images as they are, and signals as images of one row."""
    return array if len(array.shape) == 4 else array[:, None]


def require_channels_last(shape: Shape, least: Sequence[int], channels: int | None = None) -> None:
    """Raise unless `shape` is that of channels-last images or signals with sides of at least `least`."""
    fits = len(shape) == len(least) + 2 and all(n >= m for n, m in zip(shape[1:], least, strict=False))
    if not fits or channels not in (None, shape[-1]):
        kind, axes = ("Images", "height, width") if len(least) == 2 else ("Signals", "length")
        smallest = f"{least[0]}×{least[1]}" if len(least) == 2 else f"{least[0]} long"
        raise ValueError(
            f"x has shape {shape}, but must be (batch, {axes}, {channels or 'channels'}), at least "
            f"{smallest}. {kind} are channels-last."
        )
