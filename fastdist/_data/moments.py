"""Statistics of the training data. They reach the weights, so their sums have one order on every machine."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._util.from_json import require


def total(values: NDArray[Any]) -> Any:
    """Add the rows one after another. NumPy's `sum` promises no order."""
    return np.cumsum(values, axis=0, dtype=np.float64)[-1].copy()


def distinct_among(ordered: NDArray[Any]) -> NDArray[Any]:
    """Return the distinct values of a sorted vector, without sorting it again as `np.unique` would."""
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def mean_and_deviation(values: NDArray[np.float64]) -> tuple[Any, Any]:
    """Return the mean and the standard deviation of each column."""
    mean = values[0] + total(values - values[0]) / len(values)
    return mean, np.sqrt(total(np.square(values - mean)) / len(values))


def equal_but_for_rounding(low: Any, high: Any) -> Any:
    """Return whether two numbers differ only by rounding.

    They do if they differ in the last bits of a float64, or by at most 0.001 in the last bits of a float32.
    That limit keeps apart large whole numbers, such as the seconds of one minute since 1970.
    """
    size = np.maximum(np.abs(low), np.abs(high))
    return high - low <= np.maximum(size * 2.0**-50, np.minimum(size * 2.0**-22, 1e-3))


def needs_float64(offset: Any, scale: Any) -> bool:
    """Return whether float32 would overflow, or blur values near `offset` by a thousandth of `scale`."""
    scale = np.asarray(scale)
    is_resolved = np.abs(offset) * 2.0**-23 <= scale / 1000
    is_in_range = (scale > 1e-34) & (scale < 1e34)
    return not (is_resolved & is_in_range).all()


def require_moments(
    means: list[float] | None, deviations: list[float] | None, shape: tuple[int, ...], name: str
) -> None:
    """Check stored means and deviations: both are absent, or every value of `shape` has one of each."""
    if (means, deviations) != (None, None):
        fits = len(means or ()) == len(deviations or ()) == math.prod(shape) and min(deviations or [0]) > 0
        require(fits, f"{name} needs a mean and a positive deviation for each of its values")
