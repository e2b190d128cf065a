"""`--augment`: transforms for pictures, of shape (examples, height, width, channels)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdist as fd

# A transform is given a batch, and the `random` that `fd.fit` describes.
Transform = Callable[[NDArray[Any], Any], NDArray[Any]]


def flip(x: NDArray[Any], random: Any) -> NDArray[Any]:
    """Mirror half of the pictures from left to right."""
    return np.where(random.integers(2, (1, 1, 1)) == 1, x[:, :, ::-1], x)


def shift(x: NDArray[Any], random: Any) -> NDArray[Any]:
    """Move each picture by up to an eighth of each side, or one pixel. Its edge fills the gap."""

    def places(side: int) -> NDArray[np.int64]:
        reach = max(1, side // 8)
        return (np.arange(side) + random.integers(2 * reach + 1, 1) - reach).clip(0, side - 1)

    count, height, width, channels = x.shape
    rows = np.arange(count)[:, None] * height + places(height)
    pixels = rows[:, :, None] * width + places(width)[:, None]
    return x.reshape(-1, channels).take(pixels, axis=0)


AUGMENTATIONS = {"flip": flip, "shift": shift}


def augmentation(names: Sequence[str], example_shape: tuple[int, ...]) -> Transform | None:
    """Return the transform that applies the named augmentations, in one order however they were given."""
    names = sorted(set(names))
    if not names:
        return None
    if len(example_shape) != 3:
        raise fd.SettingError(
            f"--augment is for pictures, but the examples have the shape {example_shape}. Leave it out or, "
            "for flat images, use --model cnn."
        )

    def transform(x: NDArray[Any], random: Any) -> NDArray[Any]:
        for name in names:
            x = AUGMENTATIONS[name](x, random)
        return x

    return transform
