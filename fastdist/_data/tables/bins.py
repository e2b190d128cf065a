"""The rich encoding of a column of numbers: its robust scale and its bins."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastdist._data.moments import equal_but_for_rounding, total
from fastdist._data.tables.encoding import Feature, TableInputs

_MOST_BINS, _MOST_BINS_IN_ALL = 128, 2048  # the first layer's work grows with their number
_ROWS_FOR_A_BIN, _ROWS_WITHOUT_BINS = 40, 600
_SAMPLED = 4096
_NORMAL_SPAN = 2.563  # from the first decile to the last, in standard deviations


def bins_for(rows: int, columns: int) -> int:
    """Return how many a column may have. A bin with few rows would learn their noise."""
    return min(_MOST_BINS, (rows - _ROWS_WITHOUT_BINS) // _ROWS_FOR_A_BIN, _MOST_BINS_IN_ALL // columns)


def binned(feature: Feature, values: NDArray[np.float64], bins: int) -> Feature:
    """Learn from the training rows' values, of which some may be NaN."""
    ordered = np.sort(values[~np.isnan(values)]) + 0.0  # no negative zero, whose place is not fixed
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    low, median, high = _quantiles(ordered, 10)[[1, 5, 9]]
    scale = (high - low) / _NORMAL_SPAN
    if equal_but_for_rounding(low, high):  # mostly one value: take the usual distance of the others
        others = ordered[~equal_but_for_rounding(np.minimum(ordered, median), np.maximum(ordered, median))]
        scale = (
            _quantiles(np.sort(np.abs(others - median)), 2)[1] if len(others) else distinct[-1] - distinct[0]
        )
    feature = replace(
        feature,
        edges=[0.0],
        mean=float(median),
        deviation=float(scale),
        flags_missing=len(ordered) < len(values),
    )

    # The rows' quantiles resolve the common values, and those of the distinct values the rare ones.
    edges = distinct[:1]
    if len(distinct) > 2 and bins >= 2:
        edges = np.unique([*_quantiles(ordered, bins - bins // 2), *_quantiles(distinct, bins // 2)])
        edges = distinct if len(distinct) <= bins + 1 else edges
        edges = edges[np.append(True, ~equal_but_for_rounding(edges[:-1], edges[1:]))]
    edges = np.unique(feature.stored(edges).astype(np.float32))
    edges = edges[np.append(True, np.diff(edges) > 1e-30)]
    feature = replace(feature, edges=edges.tolist(), centres=[0.0] * len(edges))

    sample = feature.stored(ordered if len(ordered) <= _SAMPLED else _quantiles(ordered, _SAMPLED))
    inputs = TableInputs([feature], "float64", []).expand(sample[:, None])[:, : len(edges)]
    return replace(feature, centres=(total(inputs) / len(inputs)).tolist())


def _quantiles(ordered: NDArray[np.float64], parts: int) -> NDArray[np.float64]:
    """Return the values that cut these into so many parts, with the first and the last."""
    return ordered[(np.arange(parts + 1) * (len(ordered) - 1) * 2 + parts) // (2 * parts)]
