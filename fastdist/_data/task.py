"""Deciding whether targets are classes or measurements, when the user has not named the task."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.moments import distinct_among
from fastdist._data.targets import Classes
from fastdist._util.wording import setting

FEW_NUMBERS = 20  # up to so many distinct whole numbers are classes
_MOST_CODES = 100  # in a table, more whole numbers with gaps are measurements
_SAMPLED_VALUES = 1 << 20


def are_measurements(y: NDArray[Any], name: str) -> bool:
    """Return whether an array's targets are values, and not labels. Ask if they may be either."""
    if y.dtype.kind not in "iuf" or y.ndim not in (1, 2) or y.size == 0:
        return False
    sample = y[:: max(1, y.size // _SAMPLED_VALUES)]
    is_one_each = y.size == max(y.shape)
    has_fractions = y.dtype.kind == "f" and (np.floor(sample) < sample).any()
    if has_fractions:
        if not is_one_each and _are_soft_labels(sample):
            return False
        return len(np.unique(sample)) > min(FEW_NUMBERS, len(y) / 2)
    if not is_one_each:
        return len(np.unique(sample)) > FEW_NUMBERS  # one-hot rows have only two
    distinct = distinct_among(np.sort(y, axis=None))
    return bool(np.isfinite(distinct).all()) and not whole_numbers_are_classes(distinct, y.size, name)


def _are_soft_labels(rows: NDArray[Any]) -> bool:
    """Return whether each row holds probabilities that add up to 1."""
    with np.errstate(all="ignore"):
        return bool((rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, rtol=0, atol=1e-2))


def whole_numbers_are_classes(
    distinct: NDArray[Any], examples: int, name: str, in_table: bool = False
) -> bool:
    """Return whether targets with these sorted `distinct` values are classes. Ask if that is unclear."""
    if len(distinct) <= FEW_NUMBERS:
        return True
    low, high = int(distinct[0]), int(distinct[-1])
    count_without_gaps = low in (0, 1) and high - low + 1 == len(distinct)
    if count_without_gaps and not in_table:
        return True
    seldom_repeat = examples < 10 * len(distinct)
    too_many_for_codes = in_table and not count_without_gaps and len(distinct) > _MOST_CODES
    if seldom_repeat or too_many_for_codes:
        return False
    raise DataError(
        f"{name} has {len(distinct):,} whole numbers from {low} to {high}. Pass "
        f"{setting('task', 'classification')} if they are codes for classes, or "
        f"{setting('task', 'regression')} if they are measurements."
    )


def require_repeats(classes: Classes, examples: int, name: str) -> None:
    """Ask about labels of which none occurs twice."""
    if len(classes.labels) == examples > 4:
        are_numbers = classes.labels.dtype.kind in "iuf"
        other = (
            f"{setting('task', 'regression')} if they are measurements" if are_numbers else "another target"
        )
        raise DataError(
            f"the labels of {name} are all different, like identifiers, so none can be learned. Pass "
            f"{other}, or {setting('task', 'classification')} to train all the same."
        )
