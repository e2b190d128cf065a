"""From a number to inputs: standardised, or for rich features also clipped and spread over bins."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fastdist._core import expand_table
from fastdist._data.columns.base import BINNED_NUMBER, BINNED_OR_MISSING, PLAIN_NUMBER, GraphBuilder, Slot
from fastdist._data.moments import (
    distinct_among,
    equal_but_for_rounding,
    mean_and_deviation,
    needs_float64,
    total,
)
from fastdist._util.from_json import require

_LARGEST, _ABSENT = 1e30, 2.0**101  # of the stored numbers, which must all be finite
_MOST_BINS, _MOST_BINS_IN_ALL = 128, 2048  # the first layer's work grows with their number
_ROWS_FOR_A_BIN, _ROWS_WITHOUT_BINS = 40, 600
_SAMPLED = 4096
_NORMAL_SPAN = 2.563  # from the first decile to the last, in standard deviations


def bins_for(rows: int, columns: int) -> int:
    """Return how many bins a column may have. One with few rows would learn their noise."""
    return min(_MOST_BINS, (rows - _ROWS_WITHOUT_BINS) // _ROWS_FOR_A_BIN, _MOST_BINS_IN_ALL // columns)


@dataclass(frozen=True)
class Scale:
    """How one number becomes inputs. docs/checkpoints.md gives the formulas."""

    mean: float = 0.0
    deviation: float = 1.0
    edges: list[float] | None = None  # of the bins, after standardising; None for plain features
    centres: list[float] | None = None  # the means of the clipped number and of each bin
    flags_missing: bool = False

    @classmethod
    def learned(cls, values: NDArray[np.float64], bins: int | None, *, narrow: bool) -> "Scale":
        """Learn from the training rows, of which some may be NaN. `narrow` is as for `stored`."""
        present = values[~np.isnan(values)]
        if bins is None:
            mean, deviation = mean_and_deviation(present)
            return cls(float(mean), float(deviation) or 1.0)
        ordered = np.sort(present) + 0.0  # no negative zero, whose place is not fixed
        median, spread = _median_and_spread(ordered)
        scale = cls(median, spread, edges=[0.0], flags_missing=len(ordered) < len(values))
        edges = np.unique(scale.stored(_edges(ordered, bins), narrow=narrow).astype(np.float32))
        edges = edges[np.append(True, np.diff(edges) > 1e-30)]
        scale = replace(scale, edges=edges.tolist(), centres=[0.0] * len(edges))

        # Each input is centred on its mean over a sample.
        sample = ordered if len(ordered) <= _SAMPLED else _quantiles(ordered, _SAMPLED)
        rule, table = scale.slot()
        starts = np.array([0, table.shape[1]], np.intp)
        cells = scale.stored(sample, narrow=narrow).reshape(-1, 1)
        inputs = expand_table(cells, np.array([rule], np.intp), starts, table)[:, : len(edges)]
        return replace(scale, centres=(total(inputs) / len(inputs)).tolist())

    def stored(self, numbers: NDArray[np.float64], *, narrow: bool) -> NDArray[np.float64]:
        """Return the numbers standardised, with a finite value in place of a missing one.

        `narrow` says that an ONNX graph would get these numbers as float32. They are then rounded alike
        here, because a narrow bin would show the difference.
        """
        with np.errstate(all="ignore"):
            if narrow and self.edges and not needs_float64(self.mean, self.deviation):
                numbers = numbers.astype(np.float32).astype(np.float64)
            values = numbers - self.mean
            values /= self.deviation
        values.clip(-_LARGEST, _LARGEST, out=values)
        values[np.isnan(values)] = _ABSENT if self.edges else 0
        return values

    def slot(self) -> Slot:
        if not self.edges:
            return Slot(PLAIN_NUMBER, np.zeros((3, 1)))
        # The inputs are the clipped number, each bin, and perhaps the flag for a missing number.
        count = len(self.edges)
        bins = np.zeros((3, count + 1 if self.flags_missing else count))
        lower_edges, slopes, centres = bins
        lower_edges[1:count] = self.edges[:-1]
        slopes[1:count] = 1 / np.diff(self.edges)
        centres[:count] = self.centres
        return Slot(BINNED_OR_MISSING if self.flags_missing else BINNED_NUMBER, bins)

    def onnx(self, graph: GraphBuilder, x: str) -> list[str]:
        """Return the inputs that _kernels/core/expand.pxi computes, from a column of float64."""
        absent = graph("IsNaN", graph.cast(x, np.float32))
        wide = graph("Div", graph("Sub", x, np.float64(self.mean)), np.float64(self.deviation))
        wide = graph("Clip", wide, np.float64(-_LARGEST), np.float64(_LARGEST))
        z = graph.cast(wide, np.float32)
        if self.edges:
            lows, slopes, centres = self.slot().bins[:, : len(self.edges)].astype(np.float32)
            square = graph("Add", graph("Div", graph("Mul", wide, wide), np.float64(9)), np.float64(1))
            parts = [graph.cast(graph("Div", wide, graph("Sqrt", square)), np.float32)]
            if len(lows) > 1:
                ramps = graph("Mul", graph("Sub", z, lows[1:]), slopes[1:])
                parts.append(graph("Clip", ramps, np.float32(0), np.float32(1)))
            z = graph("Sub", graph("Concat", *parts, axis=1), centres)
        inputs = [graph("Where", absent, np.float32(0), z)]
        return [*inputs, graph.cast(absent, np.float32)] if self.flags_missing else inputs

    def check(self, name: str) -> None:
        require(self.deviation > 0, f"{name} needs a positive deviation")
        require(self.edges != [], f"{name} has an empty list of edges")
        edges, centres = self.edges or [], self.centres or []
        rising = all(low + 1e-36 < high for low, high in itertools.pairwise(edges))  # a slope is a float32
        require(rising and len(centres) == len(edges), f"{name} needs rising edges, each with a centre")
        bounded = max(map(abs, [*edges, *centres]), default=0) < _ABSENT
        require(bounded and (edges or not self.flags_missing), f"{name} has no usable bins")


def _median_and_spread(ordered: NDArray[np.float64]) -> tuple[float, float]:
    """Return the median of sorted values, and a standard deviation that outliers do not affect."""
    low, median, high = _quantiles(ordered, 10)[[1, 5, 9]]
    if not equal_but_for_rounding(low, high):
        return float(median), float((high - low) / _NORMAL_SPAN)
    # Most rows have one value, so take the usual distance of the others.
    others = ordered[~equal_but_for_rounding(np.minimum(ordered, median), np.maximum(ordered, median))]
    if len(others) == 0:
        return float(median), float(ordered[-1] - ordered[0])
    return float(median), float(_quantiles(np.sort(np.abs(others - median)), 2)[1])


def _edges(ordered: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """Return the bins' edges.

    Quantiles of the rows resolve the common values, and those of the distinct values resolve the rare ones.
    """
    distinct = distinct_among(ordered)
    if len(distinct) <= 2 or bins < 2:
        return distinct[:1]
    edges = distinct
    if len(distinct) > bins + 1:
        of_rows = _quantiles(ordered, bins - bins // 2)
        of_values = _quantiles(distinct, bins // 2)
        edges = np.union1d(of_rows, of_values)
    return edges[np.append(True, ~equal_but_for_rounding(edges[:-1], edges[1:]))]


def _quantiles(ordered: NDArray[np.float64], parts: int) -> NDArray[np.float64]:
    """Return the values that cut sorted ones into so many parts, including the first and the last."""
    return ordered[(np.arange(parts + 1) * (len(ordered) - 1) * 2 + parts) // (2 * parts)]
