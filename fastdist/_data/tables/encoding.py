"""From a table's cells to what a network takes. The model keeps this encoding."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.examples import Examples, Survey
from fastdist._data.tables.numbers import meaning, read_numbers
from fastdist._data.tables.table import MISSING, Cells, Table
from fastdist._wording import listed


@dataclass(frozen=True)
class Feature:
    """Numbers, which are standardised, and become the mean where they are missing; or else categories."""

    name: str
    mean: float = 0.0
    deviation: float = 1.0
    categories: list[str] | None = None  # "" stands for a missing value

    def standardised(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            return np.nan_to_num((numbers - self.mean) / self.deviation).clip(-1e30, 1e30)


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
    """The network takes the columns of numbers, and then one input for each category."""

    features: list[Feature]
    dtype: str
    missing: list[str]  # as the user named them

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(len(feature.categories or [0]) for feature in self.features),)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TableInputs":
        return cls([Feature(**feature) for feature in fields["features"]], fields["dtype"], fields["missing"])

    def as_json(self) -> dict[str, Any]:
        return {"kind": "table", "shape": self.shape, **asdict(self)}

    def encode(self, table: Table, warnings: list[str]) -> NDArray[Any]:
        """Return one value for each row and feature. A category is its number, or -1 if it is unseen."""
        columns = [table.column(feature.name, "for the model") for feature in self.features]
        matrix, unseen = np.empty((table.rows, len(columns)), self.dtype), []
        for place in sorted(range(len(columns)), key=lambda place: columns[place].place):
            feature, column = self.features[place], columns[place]
            if feature.categories is None:
                matrix[:, place] = feature.standardised(read_numbers(table, column, self.missing).checked())
                continue
            cells = column.cells()
            places = places_among(feature.categories, cells, self.missing)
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
        values = examples.take(indices)
        sizes = [len(feature.categories) for feature in self.features if feature.categories]
        if not sizes:
            return values
        numbers = len(self.features) - len(sizes)
        batch = np.zeros((len(values), numbers + sum(sizes)), values.dtype)
        batch[:, :numbers] = values[:, :numbers]
        codes = values[:, numbers:].astype(np.intp)
        batch[np.nonzero(codes >= 0)[0], (codes + np.cumsum([numbers, *sizes[:-1]]))[codes >= 0]] = 1
        return batch

    def units_warning(self, examples: Examples, survey: Survey) -> str | None:
        """Return a warning if a column seems to be in other units than training's."""
        if len(examples) == 0:
            return None
        typical = np.median(examples.take(examples.sample(1000)), axis=0)
        for feature, distance in zip(self.features, typical.tolist(), strict=True):
            if feature.categories is None and abs(distance) > 50 / math.sqrt(min(len(examples), 100)):
                value = feature.mean + distance * feature.deviation
                return (
                    f"the column {feature.name!r} of {examples.name} is about {value:g}, but in training it "
                    f"was {feature.mean:g} ± {feature.deviation:g}. Give it in the training data's units."
                )
        return None
