"""Columns that give the target away. One may be a true rule, so it gets a warning and no question."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.base import FEW
from fastdist._util.wording import setting

_SAMPLED = 1000


def leak_warning(name: str, x: NDArray[Any], y: NDArray[Any]) -> list[str]:
    """Warn of a column that is the target in other words. Integers stand for categories and for classes."""
    if len(y) < 20 or not any(_gives_away(x, target) for target in y.reshape(len(y), -1).T):
        return []
    return [
        f"the column {name!r} alone gives the target in every training row. If it is the target in other "
        f"words, the scores mean nothing: pass {setting('ignore', [name])}."
    ]


def _gives_away(x: NDArray[Any], y: NDArray[Any]) -> bool:
    if x.dtype.kind == "i":
        return bool(5 * np.count_nonzero(np.bincount(x)) <= len(x)) and _determines(x, y)
    if y.dtype.kind == "i":  # one number for each class
        if len(y) > _SAMPLED and not _determines(y[:_SAMPLED], np.nan_to_num(x[:_SAMPLED], nan=np.inf)):
            return False
        x = np.nan_to_num(x, nan=np.inf)
        return 2 * y.max() < len(y) and _determines(y, x) and len(np.unique(x)) == len(np.unique(y))
    step = len(x) // _SAMPLED + 1
    x, y = x[::step], y[::step]
    changes = np.diff(y[np.argsort(x)[: np.count_nonzero(~np.isnan(x))]])
    moves = np.count_nonzero(changes)
    return bool(moves > FEW and moves == max(np.sum(changes > 0), np.sum(changes < 0)))


def _determines(codes: NDArray[np.intp], values: NDArray[Any]) -> bool:
    one_each = np.empty(codes.max() + 1, values.dtype)
    one_each[codes] = values
    return bool((one_each[codes] == values).all())
