"""Which convolutions take Winograd's F(2×2, 3×3), and its transform of the weights."""

import numpy as np

from fastdist._backend.protocol import Window

_HALF = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
TO_POINTS = np.kron(_HALF, _HALF)  # from a kernel's 9 weights to its 16 points
_MOST_CHANNEL_PAIRS = 256 * 256  # beyond that, the transformed weights leave the cache


def applies(window: Window, inputs: int, outputs: int) -> bool:
    """By the layer and the size of one image, never by the batch, whose split must not change a bit."""
    shaped = window.size == (3, 3) and window.stride == (1, 1) and min(window.output) >= 4
    return shaped and inputs % 16 == outputs % 16 == 0 and inputs * outputs <= _MOST_CHANNEL_PAIRS
