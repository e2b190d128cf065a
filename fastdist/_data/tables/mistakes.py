"""Signs that a table is not what its user thinks. Each function returns one warning, or none."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.tables.table import Cells
from fastdist._data.targets import Classes, Targets
from fastdist._wording import setting

FEW = 12  # so many different values are categories, whatever they look like
_WITH_UNIT = re.compile(r"([^\w\s+-]{0,2}) ?[-+]?\d+(?:[.,]\d{3})*(?:[.,]\d+)? ?(\D{0,8})")
_SAMPLED = 1000


def lookalikes(name: str, texts: list[str]) -> list[str]:
    """Warn of texts that differ only in case. They are not merged, as "a" and "A" may well differ."""
    seen: dict[str, str] = {}
    for text in texts:
        other = seen.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if other != text and len(text) > 1:
            return [f"the column {name!r} has {other!r} and {text!r}. If they are one, spell them alike."]
    return []


def units(name: str, cells: Cells) -> list[str]:
    """Warn of many numbers that share a unit, as in $1,200 or 3 kg."""
    texts = cells.texts[:_SAMPLED]
    matches = [match for match in map(_WITH_UNIT.fullmatch, texts) if match]
    for unit, count in Counter(match.groups() for match in matches).most_common(1):
        if count > max(FEW, len(texts) / 2):
            example = next(match[0] for match in matches if match.groups() == unit)
            return [
                f"the column {name!r} has cells such as {example[:60]!r}, which are read as text. If they "
                "are measurements, write them as plain numbers, without a unit."
            ]
    return []


def odd_targets(y: NDArray[Any], targets: Targets, name: str) -> list[str]:
    """Warn of a slip of the hand, or a row of totals. `y` holds the values, or the classes' numbers."""
    if not isinstance(targets, Classes):
        total = len(y) > 10 and (y >= 0).all() and np.allclose(y[-1], y[:-1].sum(axis=0), 1e-3, 0)
        return [f"the last value of {name!r} is the sum of the others. Remove a row of totals."] * bool(total)
    counts = np.bincount(y)
    if counts.min() == 1 and np.median(counts) >= 5:
        label = targets.labels.tolist()[counts.argmin()]
        return [f"the column {name!r} has {label!r} only once. Is that a class?"]
    return lookalikes(name, targets.texts())


def leak(name: str, x: NDArray[Any], y: NDArray[Any]) -> list[str]:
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


def placeholder(values: NDArray[np.float64]) -> float | None:
    """Return a number such as -999 that seems to stand for a missing one, where all others are positive."""
    least = float(values.min())
    if least > -9 or not least.is_integer():
        return None
    count = np.count_nonzero(values == least)
    return least if count >= 3 and count == np.count_nonzero(values < 0) else None
