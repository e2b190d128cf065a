"""Columns that give the target away. Such a column may be a true rule, so it gets only a warning."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.base import FEW
from fastdist._util.wording import setting

_SAMPLED = 1000


def leak_warning(name: str, x: NDArray[Any], y: NDArray[Any]) -> list[str]:
    """Return a warning if the column `x` is the target in other words.

    An array of integers holds categories or classes, and an array of floats holds measurements.
    """
    if len(y) < 20 or not any(_gives_away(x, target) for target in y.reshape(len(y), -1).T):
        return []
    return [
        f"the column {name!r} alone gives the target in every training row. If it is the target in other "
        f"words, the scores mean nothing: pass {setting('ignore', [name])}."
    ]


def _gives_away(x: NDArray[Any], y: NDArray[Any]) -> bool:
    if x.dtype.kind == "i":
        categories = int(np.count_nonzero(np.bincount(x)))
        return 5 * categories <= len(x) and _determines(x, y)
    if y.dtype.kind == "i":
        return _has_one_number_for_each_class(x, y)
    return _is_monotonic(x, y)


def _has_one_number_for_each_class(x: NDArray[Any], classes: NDArray[Any]) -> bool:
    # The first rows rule out most columns quickly.
    if len(x) > _SAMPLED and not _determines(classes[:_SAMPLED], np.nan_to_num(x[:_SAMPLED], nan=np.inf)):
        return False
    x = np.nan_to_num(x, nan=np.inf)
    classes_repeat = 2 * classes.max() < len(classes)
    return classes_repeat and _determines(classes, x) and len(np.unique(x)) == len(np.unique(classes))


def _is_monotonic(x: NDArray[Any], y: NDArray[Any]) -> bool:
    """Return whether, in a sample, `y` only rises or only falls as `x` grows."""
    step = len(x) // _SAMPLED + 1
    x, y = x[::step], y[::step]
    present = np.count_nonzero(~np.isnan(x))
    changes = np.diff(y[np.argsort(x)[:present]])  # NaN sorts last
    moves = np.count_nonzero(changes)
    return bool(moves > FEW and moves == max(np.sum(changes > 0), np.sum(changes < 0)))


def _determines(codes: NDArray[np.intp], values: NDArray[Any]) -> bool:
    """Return whether all rows with the same code have the same value."""
    one_each = np.empty(codes.max() + 1, values.dtype)
    one_each[codes] = values
    return bool((one_each[codes] == values).all())
