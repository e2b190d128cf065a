"""Statistics of the training data. They reach the weights, so their sums have one order on every machine."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._util.from_json import require


def total(values: NDArray[Any]) -> Any:
    """Add the rows one after another. NumPy's `sum` promises no order."""
    return np.cumsum(values, axis=0, dtype=np.float64)[-1].copy()


def mean_and_deviation(values: NDArray[np.float64]) -> tuple[Any, Any]:
    """Return those of each column."""
    mean = values[0] + total(values - values[0]) / len(values)
    return mean, np.sqrt(total(np.square(values - mean)) / len(values))


def equal_but_for_rounding(low: Any, high: Any) -> Any:
    """Whether two numbers differ only in the last bits of a float64, or by a little, in those of a float32.

    Whole numbers, such as the seconds of one minute since 1970, are closer than float32 can tell.
    """
    size = np.maximum(np.abs(low), np.abs(high))
    return high - low <= np.maximum(size * 2.0**-50, np.minimum(size * 2.0**-22, 1e-3))


def needs_float64(offset: Any, scale: Any) -> bool:
    """Whether float32 would blur values about `offset` by a thousandth of their `scale`, or overflow."""
    scale = np.asarray(scale)
    return not ((np.abs(offset) * 2.0**-23 <= scale / 1000) & (scale > 1e-34) & (scale < 1e34)).all()


def require_moments(
    means: list[float] | None, deviations: list[float] | None, shape: tuple[int, ...], name: str
) -> None:
    """Check stored ones: both are absent, or there is one of each for every value of that shape."""
    if (means, deviations) != (None, None):
        fits = len(means or ()) == len(deviations or ()) == math.prod(shape) and min(deviations or [0]) > 0
        require(fits, f"{name} needs a mean and a positive deviation for each of its values")
