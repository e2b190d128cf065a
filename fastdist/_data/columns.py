"""What each column of a table is, and its encoding, which is learned from the training rows alone."""

import math
import re
import unicodedata
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Survey
from fastdist._data.tables import Cells, Column, Table, as_table

MOST_CATEGORIES = 50_000  # of all columns together: each is an input of the network
_FEW = 12
_NO_NUMBER = ("", "-", ".", "None", "none")
_NUMBER_LIKE = re.compile(r"[^\w\s]{0,2}\s?[-+]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?[^\d]{0,8}")  # "$1,200", "3 kg"
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?([-/.]\d\d?)|\d{4}-\d\d|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d\d?, \d{4})([T ].*)?|\d\d?:\d\d.*"
)
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|uuid|unnamed.*|column0+))$|[a-z]I[dD]$|^$")


@dataclass(frozen=True)
class Feature:
    """Numbers, which are standardised, and become the mean where they are missing; or else categories."""

    name: str
    mean: float = 0.0
    deviation: float = 1.0
    categories: list[str] | None = None  # "" stands for a missing value

    def encode(self, column: Column, table: Table) -> NDArray[np.float64]:
        """A category becomes its number, and one that training never had becomes -1."""
        if self.categories is None:
            return self.standardised(numbers_in(column, table))
        return self.numbered(column.cells())

    def standardised(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            return np.nan_to_num((numbers - self.mean) / self.deviation).clip(-1e30, 1e30)

    def numbered(self, cells: Cells) -> NDArray[np.float64]:
        places = {text: place for place, text in enumerate(self.categories or ())}
        return np.array([places.get(text, -1) for text in cells.texts], np.float64)[cells.codes]


@dataclass(frozen=True)
class TableInputs:
    """The network takes the columns of numbers, and then one input for each category."""

    features: list[Feature]
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(len(feature.categories or [0]) for feature in self.features),)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TableInputs":
        return cls([Feature(**feature) for feature in fields["features"]], fields["dtype"])

    def as_json(self) -> dict[str, Any]:
        return {"kind": "table", "shape": self.shape, **asdict(self)}

    def encode(self, table: Table) -> NDArray[Any]:
        """One value for each row and feature."""
        columns = [table.column(feature.name, "for the model") for feature in self.features]
        matrix = np.empty((table.rows, len(columns)), self.dtype)
        for place, (feature, column) in enumerate(zip(self.features, columns, strict=True)):
            matrix[:, place] = feature.encode(column, table)
        return matrix

    def examples(self, x: Any, name: str) -> Examples:
        with as_table(x, name) as table:
            return Examples.as_given(self.encode(table), table.name)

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

    def doubt(self, examples: Examples, survey: Survey) -> str | None:
        """A warning, if a column seems to be in other units than training's."""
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


def learn_inputs(
    table: Table, columns: list[Column], training: NDArray[np.int64], dtype: str
) -> tuple[TableInputs, NDArray[Any], list[str], list[str]]:
    """The encoding, the encoded rows, lines that say how each column was read, and warnings."""
    read: dict[str, list[str]] = defaultdict(list)
    encoded: list[tuple[Feature, NDArray[Any]]] = []
    doubts: list[str] = []
    for column in columns:
        content = content_of(column, table, doubts, f"Correct it, or pass --ignore {column.name!r}")
        found = content if isinstance(content, str) else _feature_of(column.name, content, training)
        if isinstance(found, str):
            read["Left out"].append(f"{column.name} ({found})")
        elif isinstance(content, Cells):
            encoded.append((found, found.numbered(content).astype(dtype)))
            doubts += lookalikes(column.name, found.categories or [])
            read["Categories"].append(f"{column.name} ({len(found.categories or ()):,})")
        elif isinstance(content, np.ndarray):
            encoded.append((found, found.standardised(content).astype(dtype)))
            missing = np.count_nonzero(np.isnan(content))
            read["Numbers, standardised"].append(column.name + f" ({missing:,} missing)" * bool(missing))
    if not encoded:
        raise DataError(
            f"{table.name} has no column to learn from. Left out: {_listed(read['Left out']) or 'none'}."
        )
    encoded.sort(key=lambda pair: pair[0].categories is not None)
    inputs = TableInputs([feature for feature, _ in encoded], dtype)
    if (total := sum(len(feature.categories or ()) for feature in inputs.features)) > MOST_CATEGORIES:
        largest = max(inputs.features, key=lambda feature: len(feature.categories or ()))
        raise DataError(
            f"{table.name} has {total:,} categories, and the most is {MOST_CATEGORIES:,}. Group the "
            f"rare ones, or pass --ignore {largest.name!r}, which has {len(largest.categories or ()):,}."
        )
    notes = [f"{kind}: {_listed(names)}" for kind, names in sorted(read.items(), reverse=True)]
    return inputs, np.stack([values for _, values in encoded], axis=1), notes, doubts


def content_of(
    column: Column, table: Table, doubts: list[str], fix: str
) -> NDArray[np.float64] | Cells | str:
    """Numbers with NaN for the missing, or text, or why it is neither. Numbers never pass for text unsaid."""
    if (numbers := column.plain_numbers()) is not None:
        return _finite(numbers, column, table)
    cells = column.cells()
    values, wrong = _parsed(cells)
    if not wrong.any():
        return _finite(values[cells.codes], column, table)
    counts = np.bincount(cells.codes, minlength=len(cells.texts)) * (wrong | ~np.isnan(values))

    def share(pattern: re.Pattern[str]) -> tuple[NDArray[np.bool_], float]:
        fits = np.array([bool(pattern.fullmatch(text)) for text in cells.texts]) & (counts > 0)
        return fits, max(
            counts[fits].sum() / counts.sum(), fits.sum() / np.count_nonzero(counts) * (fits.sum() > _FEW)
        )

    if share(_DATE)[1] > 0.5:
        return "dates or times"
    number_like, part = share(_NUMBER_LIKE)
    if part < 0.5:
        return cells
    if np.count_nonzero(wrong & ~number_like) > max(_FEW, len(cells.texts) / 10):
        return "identifiers"
    problem = _problem(column, table, cells, wrong)
    # Such as 2, 3, 4 and "5more"; a slip of the hand is rarer.
    if (
        len(cells.texts) > _FEW
        or counts[wrong].min() < max(3, counts.sum() / 50)
        or re.search(r"\d[.,]\d", " ".join(cells.texts))
    ):
        raise DataError(
            f"{problem}. Write numbers with a decimal point, and without units or separators. {fix}."
        )
    doubts.append(f"{problem}, so its {len(cells.texts)} values are taken as categories.")
    return cells


def lookalikes(name: str, texts: list[str]) -> list[str]:
    """A warning at most. They are not merged, as "a" and "A" may well differ."""
    seen: dict[str, str] = {}
    for text in texts:
        other = seen.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if other != text and len(text) > 1:
            return [f"the column {name!r} has {other!r} and {text!r}. If they are one, spell them alike."]
    return []


def numbers_in(column: Column, table: Table) -> NDArray[np.float64]:
    numbers = column.plain_numbers()
    if numbers is None:
        cells = column.cells()
        values, wrong = _parsed(cells)
        if wrong.any():
            raise DataError(
                f"{_problem(column, table, cells, wrong)}. Write it as a plain number, or leave it empty."
            )
        numbers = values[cells.codes]
    return _finite(numbers, column, table)


def _parsed(cells: Cells) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each distinct text: its number, and whether it is neither one nor missing."""
    values, wrong = np.full(len(cells.texts), np.nan), np.zeros(len(cells.texts), bool)
    for place, text in enumerate(cells.texts):
        try:
            values[place] = math.nan if text in _NO_NUMBER else float(text)
        except ValueError:
            wrong[place] = True
    return values, wrong


def _problem(column: Column, table: Table, cells: Cells, wrong: NDArray[np.bool_]) -> str:
    row = int(wrong[cells.codes].argmax())
    cell = cells.texts[cells.codes[row]][:60]
    return f"the column {column.name!r} of {table.name} holds numbers, but row {row + 1} has {cell!r}"


def _finite(numbers: NDArray[np.float64], column: Column, table: Table) -> NDArray[np.float64]:
    if (rows := np.flatnonzero(np.abs(numbers) > 1e150)).size:  # its square would be infinite
        raise DataError(
            f"the column {column.name!r} of {table.name} has {numbers[rows[0]]} in row {rows[0] + 1}. "
            "Correct it, or leave the cell empty."
        )
    return numbers


def _feature_of(
    name: str, content: NDArray[np.float64] | Cells, training: NDArray[np.int64]
) -> Feature | str:
    """Or why the column is of no use."""
    if isinstance(content, Cells):
        return _categories(name, content, training)
    return _numbers(name, content[training])


def _numbers(name: str, values: NDArray[np.float64]) -> Feature | str:
    values = values[~np.isnan(values)]
    if len(values) == 0 or values.min() == values.max():
        return "one value" if len(values) else "empty"
    if len(values) > _FEW and not np.mod(values, 1).any() and len(np.unique(values)) == len(values):
        # Rows are often sorted by their class, which a row's number would then give away.
        counting = np.ptp(values) < 2 * len(values) and (np.diff(values) > 0).all()
        if counting or _IDENTIFIER.search(name):
            return "identifiers"
    return Feature(name, float(values.mean()), float(values.std()) or 1.0)


def _categories(name: str, cells: Cells, training: NDArray[np.int64]) -> Feature | str:
    counts = np.bincount(cells.codes[training], minlength=len(cells.texts))
    texts = sorted(text for text, count in zip(cells.texts, counts, strict=True) if count)
    present = sum(count for text, count in zip(cells.texts, counts.tolist(), strict=True) if text)
    if len(texts) < 2:
        return "one value"
    words = sum(text.count(" ") + 1 for text in texts) / len(texts)
    if (
        len(texts) > max(_FEW, present / 2)
        or len(texts) == len(training)
        or (words > 10 and len(texts) > 100)
    ):
        return "free text" if words > 3 else "identifiers"
    return Feature(name, categories=texts)


def _listed(names: list[str]) -> str:
    shown = (name if name.isprintable() else repr(name) for name in names[:20])
    return ", ".join(shown) + (f" and {len(names) - 20:,} more" if names[20:] else "")
