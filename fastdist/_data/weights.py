"""The weights of the training examples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.examples import host_array
from fastdist._data.moments import total
from fastdist._data.targets import Classes, Targets
from fastdist._util.wording import setting

BALANCED = "balanced"


def balanced(targets: Targets, y: NDArray[Any]) -> NDArray[np.float64]:
    """Return weights that give every class the same sum."""
    if not isinstance(targets, Classes):
        raise DataError(
            f"{setting('weights', BALANCED)} is for classes, but the targets are values. Leave it out."
        )
    return normalised(1 / np.bincount(y)[y], "weights")


def given(weights: Any, count: int) -> NDArray[np.float64]:
    """Check and normalise the weights that were given to `fit`."""
    if isinstance(weights, str):
        raise DataError(f"weights is {weights!r}, but must be {BALANCED!r}, or a number for each example.")
    array = host_array(weights, "weights")
    if array.shape != (count,) or array.dtype.kind not in "biuf":
        raise DataError(
            f"weights is {array.dtype} of shape {array.shape}, but must be a number for each of the "
            f"{count:,} examples."
        )
    return normalised(array.astype(np.float64), "weights")


def normalised(
    weights: NDArray[np.float64], name: str, rows: NDArray[np.int64] | None = None
) -> NDArray[np.float64]:
    """Check the weights, and scale them to a mean of 1 so that their unit is no learning rate.

    `rows` are the weights' places in a table, for a message.
    """
    bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if bad.size:
        where = f"for example {bad[0]}" if rows is None else f"in row {rows[bad[0]] + 1}"
        raise DataError(
            f"{name} has {weights[bad[0]]} {where}, but every weight must be finite and at least 0."
        )
    if not weights.any():
        raise DataError(
            f"{name} is 0 for every training example, so nothing can be learned. Give some a weight."
        )
    weights = weights / weights.max()
    return weights / (total(weights) / len(weights))
