"""Columns of numbers."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.base import FEW, Candidate, ColumnEncoding, DataShift, GraphBuilder, LeftOut, Slot
from fastdist._data.columns.notation import Notation, numbers_among, unit_key
from fastdist._data.columns.parsing import SECONDS, NumberParser, Numbers
from fastdist._data.columns.scale import Scale
from fastdist._data.errors import DataError
from fastdist._data.moments import equal_but_for_rounding, needs_float64
from fastdist._data.readers.table import Cells, Column, text_of
from fastdist._util.wording import setting

_MOST_UNITS = 8  # with more, the words after the numbers are names
_NAME = re.compile("[A-Z]([a-z]{2,})?")  # as in the seat 12A, or the address 12 Main
_SAMPLED = 1000


@dataclass(frozen=True)
class NumberEncoding(ColumnEncoding):
    """A column of numbers, with its scale and the way in which training's table wrote it."""

    KIND = "number"
    scale: Scale
    notation: Notation
    span: list[float] | None = None  # the least and the largest training value

    @classmethod
    def recognise(cls, candidate: Candidate) -> tuple[Self, NDArray[np.float64]] | None:
        name = candidate.column.name
        numbers = numbers_in(candidate, setting("categories", [name]), setting("ignore", [name]))
        if numbers is None:
            return None
        values = numbers.values
        low, high = extremes(values)
        if math.isnan(low):
            raise LeftOut("empty")
        if low == high or (not candidate.named and equal_but_for_rounding(low, high)):
            is_ticked = ~np.isnan(values)
            if is_ticked.all() or candidate.reading.features == "plain":
                raise LeftOut("one value")
            candidate.cells = Cells(["", text_of(low)], is_ticked.astype(np.intp))  # a tick box
            return None
        if low <= -9 and low == placeholder_in(values):
            how = setting("missing", [f"{low:.0f}"])
            candidate.guesses.append((f"{low:.0f} is taken as a number (if it means none, pass {how})", name))
        return cls(name, Scale(), numbers.notation), values

    def learned(self, content: NDArray[np.float64], training: NDArray[np.int64], bins: int | None) -> Self:
        values = content[training]
        low, high = extremes(values)
        if not low < high:
            raise LeftOut("one value")
        return replace(self, scale=Scale.learned(values, bins, narrow=True), span=[low + 0.0, high + 0.0])

    def read(self, parser: NumberParser, column: Column) -> NDArray[np.float64]:
        return parser.numbers(column, self.notation).checked()

    def stored(self, content: NDArray[np.float64], missing: tuple[str, ...]) -> list[NDArray[Any]]:
        return [self.scale.stored(content, narrow=True)]

    def slots(self) -> list[Slot]:
        return [self.scale.slot()]

    def onnx(self, graph: GraphBuilder, missing: tuple[str, ...]) -> list[str]:
        is_wide = needs_float64(self.scale.mean, self.scale.deviation)
        dtype = np.float64 if is_wide else np.float32
        remark = None
        if is_wide:
            remark = "float64"
        elif self.notation.unit:
            remark = "units"
        x = graph.column(self.name, dtype, remark)
        for number in numbers_among(missing):
            x = graph("Where", graph("Equal", x, dtype(number)), dtype(np.nan), x)
        return self.scale.onnx(graph, graph.cast(x, np.float64))

    def check(self, name: str) -> None:
        self.scale.check(name)
        self.notation.check(name)
        if self.span is not None and len(self.span) != 2:
            raise ValueError(f"{name} has a span that is no pair")

    def summary(self, content: NDArray[np.float64]) -> tuple[str, str]:
        missing = np.count_nonzero(np.isnan(content))
        remarks = []
        if self.notation.unit:
            remarks.append(f"in {self.notation.unit}")
        if missing:
            remarks.append(f"{missing:,} missing")
        title = f"Numbers (or name them in {setting('categories')})"
        return title, f"{self.name} ({', '.join(remarks)})" if remarks else self.name

    def shift(self, content: NDArray[np.float64], missing: tuple[str, ...]) -> DataShift | None:
        sample = content[:: len(content) // _SAMPLED + 1]
        sample = sample[~np.isnan(sample)]
        if len(sample) == 0:
            return None
        median = float(np.median(sample))
        mean, deviation = self.scale.mean, self.scale.deviation
        # Rich features store training's median as their `mean`, which a sample's median comes closer to.
        trusted_rows = min(len(sample), 250 if self.scale.edges else 100)
        if abs(median - mean) <= deviation * 50 / math.sqrt(trusted_rows):
            return None
        # A trend may lead beyond training's values, but not by a factor of five.
        low, high = self.span or (-math.inf, math.inf)
        is_rescaled = abs(median) > 5 * max(-low, high) or 0 < 5 * median < low
        return DataShift(
            f"is about {median:g}, but in training it was {mean:g} ± {deviation:g}. Give it in the training "
            "data's units",
            grave=is_rescaled and len(sample) >= 20,
        )


def extremes(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the least and the largest value, which are NaN if all are missing."""
    return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))


def numbers_in(candidate: Candidate, *fixes: str) -> Numbers | None:
    """Return the column's numbers, or None if it is text. If it may be either, ask, naming the `fixes`."""
    column, is_named = candidate.column, candidate.named == "numbers"
    if candidate.named == "categories" or (column.kind == "boolean" and not is_named):
        return None
    numbers = candidate.parser.numbers(column, Notation(unit=SECONDS if column.tick else ""))
    candidate.cells = numbers.cells
    if numbers.cells is not None and numbers.strays().any():
        numbers = _with_its_unit(numbers, column.name, is_named, fixes)
        if not is_named and _is_text(numbers):
            return None
    numbers.checked(*fixes)
    if numbers.notation.decimal == "," and (np.floor(numbers.values) < numbers.values).any():
        candidate.guesses.append((f"Decimal commas (or pass {setting('decimal', '.')})", column.name))
    return numbers


def _with_its_unit(numbers: Numbers, name: str, is_named: bool, fixes: tuple[str, ...]) -> Numbers:
    """Return the numbers with their unit, if they are measurements such as `12.5 kg` and not `4G`."""
    cells, units = numbers.cells, numbers.units
    assert cells is not None and units is not None
    has_unit = units.astype(bool)
    counts = cells.counts()
    kinds = Counter(unit_key(unit) for unit in units[has_unit])
    values = numbers.values[~np.isnan(numbers.values)]
    has_fractions = bool((values != np.floor(values)).any())
    has_many = len(np.unique(values)) > FEW
    are_measured = len(kinds) <= _MOST_UNITS and 10 * counts[has_unit].sum() > len(values)
    if len(kinds) > 1:
        are_names = all(map(_NAME.fullmatch, set(units[has_unit]))) and not has_fractions
        are_measured = are_measured and has_many and not are_names
    if not kinds or not (is_named or (are_measured and (has_many or has_fractions))):
        return numbers

    usual = kinds.most_common(1)[0][0]
    numbers = numbers.in_unit(next(unit for unit in units[has_unit] if unit_key(unit) == usual))
    if not is_named and _is_text(replace(numbers, units=np.where(has_unit, "", units))):
        return numbers.in_unit("")
    strays = numbers.strays()
    _, example = cells.first(has_unit & ~strays)
    has_other_unit = has_unit & strays
    if has_other_unit.any():
        row, text = cells.first(has_other_unit)
        raise DataError(
            f"{numbers.subject} mixes units: it has {example!r}, but row {row} has {text!r}. Write them in "
            f"one unit, or pass {' or '.join(fixes)}."
        )
    is_non_zero = cells.counts(np.flatnonzero(np.abs(numbers.values) > 0)) > 0  # zero needs no unit
    bare = (units == "") & is_non_zero
    if bare.any() and not is_named:
        row, text = cells.first(bare)
        raise DataError(
            f"{numbers.subject} has {example!r}, but row {row} has {text!r}, without a unit. Pass "
            f"{setting('numbers', [name])} if all are in {numbers.notation.unit!r}, or else "
            f"{' or '.join(fixes)}."
        )
    return numbers


def _is_text(numbers: Numbers) -> bool:
    """Return whether the words among the numbers are the column's own values, and not slips."""
    assert numbers.cells is not None
    strays = numbers.strays()
    if not strays.any():
        return False
    counts_with_a_value = numbers.cells.counts(np.flatnonzero(~np.isnan(numbers.values)))
    number_counts = counts_with_a_value[~strays]
    word_counts = numbers.cells.counts()[strays]
    distinct_numbers, distinct_words = np.count_nonzero(number_counts), len(word_counts)
    filled_rows = number_counts.sum() + word_counts.sum()

    if distinct_numbers > FEW and distinct_words <= FEW and 3 * distinct_words <= distinct_numbers:
        return False  # a few words among many numbers
    are_all_frequent = word_counts.min() >= max(3, filled_rows / 50)
    if distinct_numbers + distinct_words <= FEW and are_all_frequent:
        return True  # as in 2, 3, 4, 5more
    return bool(10 * word_counts.sum() > filled_rows)


def placeholder_in(values: NDArray[np.float64]) -> float | None:
    """Return a number such as -999 that seems to stand for a missing one."""
    for extreme in extremes(values):
        if not extreme.is_integer() or abs(extreme) < 9:
            continue
        is_extreme = values == extreme
        others = np.where(is_extreme, np.nan, values)
        low, high = extremes(others)
        is_nines = abs(extreme) >= 99 and set(f"{abs(extreme):.0f}") == {"9"}
        has_values_between = ((low < others) & (others < high)).any()  # unlike -10, 0 and 10
        is_repeated = extreme < 0 and np.count_nonzero(is_extreme) >= 3 and has_values_between
        gap = max(low - extreme, extreme - high)
        is_far = high > low and gap > high - low
        is_the_only_negative = extreme < 0 <= low
        if (is_nines or is_repeated) and (is_far or is_the_only_negative):
            return extreme
    return None
