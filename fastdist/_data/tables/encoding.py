"""From a table's cells to what a network takes. The model keeps this encoding."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._core import expand_table
from fastdist._data.examples import Examples, Survey
from fastdist._data.moments import needs_float64
from fastdist._data.tables import dates
from fastdist._data.tables.numbers import meaning, read_numbers
from fastdist._data.tables.table import MISSING, Cells, Column, Table
from fastdist._from_json import require, typed
from fastdist._wording import listed

LARGEST, _ABSENT = 1e30, 2.0**101  # of the stored numbers, which must all be finite
_PLAIN_NUMBER, _CATEGORY, _BINNED_NUMBER, _BINNED_OR_MISSING = range(4)  # as in _kernels/core/expand.pxi


@dataclass(frozen=True)
class Feature:
    """A column of numbers or of categories, or a part of a date. docs/checkpoints.md gives its inputs."""

    name: str
    mean: float = 0.0
    deviation: float = 1.0
    categories: list[str] | None = None  # "" stands for a missing value
    rare: list[str] | None = None  # further categories, which set no input
    edges: list[float] | None = None  # of the bins, after standardising; None in the plain encoding
    centres: list[float] | None = None  # the means of the clipped number and of each bin
    flags_missing: bool = False
    part: str | None = None  # one of dates.PARTS
    date_format: str | None = None

    @property
    def width(self) -> int:
        return len(self.categories or self.edges or [0]) + bool(self.flags_missing)

    @property
    def kind(self) -> int:
        if self.categories:
            return _CATEGORY
        return (_BINNED_OR_MISSING if self.flags_missing else _BINNED_NUMBER) if self.edges else _PLAIN_NUMBER

    def check(self, name: str) -> None:
        require(self.deviation > 0, f"{name} needs a positive deviation")
        require([] not in (self.categories, self.edges), f"{name} has an empty list of categories or edges")
        require(not self.categories or not (self.edges or self.part), f"{name} is of categories and numbers")
        edges = self.edges or []
        rising = all(low + 1e-36 < high for low, high in itertools.pairwise(edges))  # a slope is a float32
        require(
            rising and len(self.centres or ()) == len(edges), f"{name} needs rising edges, each with a centre"
        )
        bounded = max(map(abs, [*edges, *(self.centres or ())]), default=0) < _ABSENT
        require(bounded and (edges or not self.flags_missing), f"{name} has no usable bins")
        known = self.part in (None, *dates.PARTS) and self.date_format in (None, *dates.FORMATS)
        require(known, f"{name} has an unknown part or format of a date")

    def stored(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        """Standardise numbers, of which NaN is missing."""
        with np.errstate(all="ignore"):
            if self.edges and not self.part and not needs_float64(self.mean, self.deviation):
                # As an ONNX graph gets them: within a narrow bin, the rounding would show.
                numbers = numbers.astype(np.float32).astype(np.float64)
            values = ((numbers - self.mean) / self.deviation).clip(-LARGEST, LARGEST)
        values[np.isnan(values)] = _ABSENT if self.edges else 0
        return values

    def bins(self) -> NDArray[np.float64]:
        """Return each input's lower edge, slope and mean. Only a bin has all three."""
        found = np.zeros((3, self.width))
        if self.edges:
            found[:2, 1 : len(self.edges)] = self.edges[:-1], 1 / np.diff(self.edges)
            found[2, : len(self.edges)] = self.centres
        return found


def places_among(known: Sequence[str], cells: Cells, missing: Collection[str]) -> NDArray[np.intp]:
    """Return each text's place among the known ones, or -1.

    A text that is not known as it is written may be a word for the missing one, or another spelling.
    """
    places = {text: place for place, text in enumerate(known)}
    if unknown := [text for text in cells.texts if text not in places]:
        meanings: dict[str | float, int] = {}
        for place, key in enumerate(map(meaning, known)):
            meanings[key] = -1 if key in meanings else place
        absent = {*MISSING, *map(meaning, missing), *missing}
        for text, key in zip(unknown, map(meaning, unknown), strict=True):
            places[text] = meanings.get("" if text in absent or key in absent else key, -1)
    return np.array([places[text] for text in cells.texts], np.intp)


@dataclass(frozen=True)
class TableInputs:
    """The data has one value for each row and feature. Only a batch is expanded to the network's inputs."""

    features: list[Feature]
    dtype: str
    missing: list[str]  # as the user named them

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return (sum(feature.width for feature in self.features),)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TableInputs":
        """Raise a ValueError unless the fields fit together."""
        self: TableInputs = typed(cls, fields, "inputs")
        require(self.features, "inputs has no features")
        require(self.dtype in ("float32", "float64"), "inputs.dtype is neither float32 nor float64")
        for place, feature in enumerate(self.features):
            feature.check(f"inputs.features[{place}]")
        return self

    def as_json(self) -> dict[str, Any]:
        features = [{k: v for k, v in vars(f).items() if v is not None} for f in self.features]
        return {
            "kind": "table",
            "shape": self.shape,
            "features": features,
            "dtype": self.dtype,
            "missing": self.missing,
        }

    def encode(self, table: Table, warnings: list[str]) -> NDArray[Any]:
        """Return one value for each row and feature. A category is its number, or -1 if it is unseen."""
        columns = [table.column(feature.name, "for the model") for feature in self.features]
        matrix, unseen = np.empty((table.rows, len(columns)), self.dtype), []

        @functools.lru_cache(1)  # a date's parts follow each other
        def seconds(column: Column, form: str | None) -> NDArray[np.float64]:
            return dates.seconds_in(
                column.cells(), form, self.missing, f"the column {column.name!r} of {table.name}"
            )

        for place in sorted(range(len(columns)), key=lambda place: columns[place].place):
            feature, column = self.features[place], columns[place]
            if feature.part:
                matrix[:, place] = feature.stored(
                    dates.part_of(seconds(column, feature.date_format), feature.part)
                )
                continue
            if feature.categories is None:
                matrix[:, place] = feature.stored(read_numbers(table, column, self.missing).checked())
                continue
            cells = column.cells()
            places = places_among(feature.categories + (feature.rare or []), cells, self.missing)
            matrix[:, place] = places[cells.codes]
            if (counts := cells.counts() * (places < 0)).any():
                share, example = counts.sum() / table.rows, cells.texts[counts.argmax()][:60]
                unseen.append(
                    (-share, f"{feature.name!r} in {100 * share:.3g}% of the rows, such as {example!r}")
                )
        if unseen:
            warnings.append(
                f"{table.name} has categories that training never had, which count for nothing: "
                f"{listed((text for _, text in sorted(unseen)), 5)}. If it had them, spell them as it did."
            )
        return matrix

    def batch(self, examples: Examples, indices: NDArray[np.int64] | slice) -> NDArray[Any]:
        return self.expand(examples.take(indices))

    def expand(self, cells: NDArray[Any]) -> NDArray[Any]:
        """Turn rows of stored values into the network's inputs."""
        assert cells.shape[1:] == (len(self.features),)
        return expand_table(np.ascontiguousarray(cells, self._layout[2].dtype), *self._layout)

    @functools.cached_property
    def _layout(self) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[Any]]:
        kinds = [feature.kind for feature in self.features]
        starts = np.cumsum([0, *(feature.width for feature in self.features)], dtype=np.intp)
        bins = np.concatenate([feature.bins() for feature in self.features], axis=1)
        dtype = np.float32 if self.dtype == "float32" else np.float64
        return np.array(kinds, np.intp), starts, np.ascontiguousarray(bins, dtype)

    def units_warning(self, examples: Examples, survey: Survey) -> str | None:
        """Return a warning if a column seems to be in other units than training's."""
        if len(examples) == 0:
            return None
        sample = examples.take(examples.sample(1000))
        typical = np.median(np.where(sample == _ABSENT, 0, sample), axis=0)
        for feature, distance in zip(self.features, typical.tolist(), strict=True):
            # The sample's median comes closer to training's median than to its mean.
            bound = 50 / math.sqrt(min(len(examples), 250 if feature.edges else 100))
            if feature.categories is None and not feature.part and abs(distance) > bound:
                value = feature.mean + distance * feature.deviation
                return (
                    f"the column {feature.name!r} of {examples.name} is about {value:g}, but in training it "
                    f"was {feature.mean:g} ± {feature.deviation:g}. Give it in the training data's units."
                )
        return None
