"""What each column of a table is taken for. docs/data.md has these rules as a table."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.moments import equal_but_for_rounding, mean_and_deviation
from fastdist._data.reading import Log, Reading
from fastdist._data.tables import dates, mistakes
from fastdist._data.tables.bins import binned, bins_for
from fastdist._data.tables.encoding import Feature, TableInputs
from fastdist._data.tables.mistakes import FEW
from fastdist._data.tables.numbers import Numbers, meaning, read_numbers
from fastdist._data.tables.table import MISSING, Cells, Column, Table, text_of
from fastdist._wording import listed, setting

Encoded: TypeAlias = list[tuple[Feature, NDArray[Any]]]  # each with its value in every row

MOST_CATEGORIES = 50_000  # of all columns together: each is an input of the network
_RARE = 5  # a category with fewer training rows sets no input in the rich encoding
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|uuid|unnamed.*))$|[a-z]I[dD]$")
_PANDAS_INDEX, _UNNAMED_FIRST = re.compile(r"__index_level_\d+__"), re.compile(r"column0+|Unnamed: 0")


class Columns:
    """Reads a table's columns for training, and keeps what the log will say of them."""

    def __init__(self, table: Table, reading: Reading, log: Log) -> None:
        self.table, self.reading, self.log = table, reading, log
        self.named: dict[Column, str] = {}  # the kinds that the user has given
        for kind in ("ignore", "categories", "numbers", "dates"):
            for name in getattr(reading, kind):
                column = table.column(name, f"{'to' if kind == 'ignore' else 'for'} {setting(kind)}")
                if (other := self.named.setdefault(column, kind)) != kind:
                    raise DataError(f"{setting(other)} and {setting(kind)} both name {name!r}. Choose one.")
        self._lists: dict[str, list[str]] = defaultdict(list)
        self._words: set[str] = set()
        self._placeholders: dict[float, list[str]] = defaultdict(list)

    def content(self, column: Column, fix: str) -> NDArray[np.float64] | Cells:
        """Return numbers, with NaN for the missing, or else text. Numbers never pass for text unsaid."""
        if self.named.get(column) == "categories" or column.kind == "boolean":
            return column.cells()
        numbers = read_numbers(self.table, column, self.reading.missing)
        if numbers.cells is None or numbers.strays is None or self.named.get(column) == "numbers":
            return self.checked(numbers, fix)
        cells, counts = numbers.cells, numbers.cells.counts()[numbers.strays]
        present = np.count_nonzero(~np.isnan(numbers.values)) + counts.sum()
        if 2 * counts.sum() > present:
            self.log.warnings += mistakes.units(column.name, cells)
            return cells
        is_usual = len(cells.texts) <= FEW and counts.min() >= max(3, present / 50)  # as in 2, 3, 4, 5more
        if 10 * counts.sum() <= present and len(counts) <= FEW and not is_usual:
            return self.checked(numbers, fix)
        text, problem = numbers.first_stray()
        self.log.warnings.append(
            f"{problem}, so its {len(cells.texts):,} values are taken as text, which may be categories. "
            f"{setting('missing', [text])} would leave the numbers."
        )
        return cells

    def checked(self, numbers: Numbers, fix: str) -> NDArray[np.float64]:
        """Return the values of a column that must hold numbers."""
        if numbers.strays is not None:
            fix = f"Correct it, or pass {setting('missing', [numbers.first_stray()[0]])} or {fix}"
        values, name = numbers.checked(fix), numbers.column.name
        present = values[~np.isnan(values)]
        if numbers.mark == "," and np.mod(present, 1).any():
            self._lists["comma"].append(name)
        if present.size and (placeholder := mistakes.placeholder(present)) is not None:
            self._placeholders[placeholder].append(name)
        return values

    def without_missing(self, cells: Cells, words: tuple[str, ...]) -> Cells:
        """Empty the cells that the user has named as missing or, if none are named, that have these words."""
        absent = {*self.reading.missing, *map(meaning, self.reading.missing)}
        if absent:
            return cells.respelled(lambda text: "" if text in absent or meaning(text) in absent else text)
        self._words |= set(words).intersection(cells.texts) - {""}
        return cells.respelled(lambda text: "" if text in words else text)

    def learn(
        self, columns: list[Column], training: NDArray[np.int64], y: NDArray[Any]
    ) -> tuple[TableInputs, list[NDArray[Any]]]:
        """Return the encoding, and each feature's encoded rows. `y` has the training rows' targets."""
        encoded, bins = [], bins_for(len(training), max(1, len(columns)))
        for column in columns:
            found = self._learn(column, training, y, bins)
            if isinstance(found, str):
                self._lists["left out"].append(f"{column.name} ({found})")
            else:
                encoded += found
        if not encoded:
            raise DataError(f"{self.table.name} has no column to learn from. {'. '.join(self.notes()[:1])}")
        encoded.sort(key=lambda pair: pair[0].categories is not None)
        features = [feature for feature, _ in encoded]
        if (total := sum(map(_count_categories, features))) > MOST_CATEGORIES:
            largest = max(features, key=_count_categories)
            raise DataError(
                f"{self.table.name} has {total:,} categories, and the most is {MOST_CATEGORIES:,}. Group the "
                f"rare ones, or pass {setting('ignore', [largest.name])}, which has "
                f"{_count_categories(largest):,}."
            )
        inputs = TableInputs(features, self.reading.dtype, list(self.reading.missing))
        return inputs, [values for _, values in encoded]

    def notes(self) -> list[str]:
        """Say what was guessed, each with the setting that overrules it."""
        numbers, categories = setting("numbers"), setting("categories")
        titles = {
            "numbers": f"Numbers (or name them in {categories})",
            "categories": f"Categories (or name them in {numbers})",
            "dates": "Dates",
            "left out": f"Left out (unless named in {numbers}, {categories} or {setting('dates')})",
            "comma": f"Decimal commas (or pass {setting('decimal', '.')})",
        }
        lines = [f"{title}: {listed(self._lists[key])}" for key, title in titles.items() if self._lists[key]]
        if self.reading.features == "rich":
            how = setting("features", "plain")
            lines.append(f"Features are rich: clipped and binned numbers, no rare categories (or pass {how})")
        if self._words:
            words = listed(map(repr, sorted(self._words)))
            lines.append(f"Missing among text (or name others in {setting('missing')}): {words}")
        for value, names in list(self._placeholders.items())[:3]:
            how = setting("missing", [f"{value:.0f}"])
            lines.append(
                f"The only negative number is {value:.0f} (if it means none, pass {how}): {listed(names)}"
            )
        return lines

    def _learn(
        self, column: Column, training: NDArray[np.int64], y: NDArray[Any], bins: int
    ) -> Encoded | str:
        """Return the column's features with their encoded rows, or else why it is of no use."""
        name, is_guess = column.name, column not in self.named
        if is_guess and _PANDAS_INDEX.fullmatch(name):
            return "an index"
        if self.named.get(column) == "dates":
            return self._dates(column, training, bins)
        content = self.content(column, f"{setting('categories', [name])} or {setting('ignore', [name])}")
        if not isinstance(content, Cells):
            values = content[training]
            reason = _useless_numbers(name, values[~np.isnan(values)], is_guess)
            missing = np.count_nonzero(np.isnan(content))
            if reason is None:
                self._lists["numbers"].append(name + f" ({missing:,} missing)" * bool(missing))
                self.log.warnings += mistakes.leak(name, values, y)
                return [self._numbers(Feature(name), content, values, bins)]
            if not (reason == "one value" and missing and self.reading.features == "rich"):
                return reason
            # A tick box, which is saved as 1 or as nothing.
            content = Cells(["", text_of(np.nanmin(values))], (~np.isnan(content)).astype(np.intp))
        content = self.without_missing(content, MISSING if self.table.bare_missing else ())
        return self._categories(name, content.respelled(_one_spelling), training, y, is_guess)

    def _numbers(
        self, feature: Feature, content: NDArray[np.float64], training: NDArray[np.float64], bins: int
    ) -> tuple[Feature, NDArray[Any]]:
        if self.reading.features == "rich":
            feature = binned(feature, training, bins)
        else:
            mean, deviation = mean_and_deviation(training[~np.isnan(training)])
            feature = replace(feature, mean=float(mean), deviation=float(deviation) or 1.0)
        return feature, feature.stored(content).astype(self.reading.dtype)

    def _dates(self, column: Column, training: NDArray[np.int64], bins: int) -> Encoded | str:
        cells, subject = column.cells(), f"the column {column.name!r} of {self.table.name}"
        form = dates.format_of(cells, self.reading.missing, subject)
        seconds, encoded = dates.seconds_in(cells, form, self.reading.missing, subject), []
        for part in dates.PARTS:
            values = (content := dates.part_of(seconds, part))[training]
            if not _useless_numbers(column.name, values[~np.isnan(values)], is_guess=False):
                encoded.append(
                    self._numbers(Feature(column.name, part=part, date_format=form), content, values, bins)
                )
        if encoded:
            parts = ", ".join(str(feature.part) for feature, _ in encoded)
            self._lists["dates"].append(f"{column.name} ({parts}{f'; written as {form}' * bool(form)})")
        return encoded or "one value"

    def _categories(
        self, name: str, cells: Cells, training: NDArray[np.int64], y: NDArray[Any], is_guess: bool
    ) -> Encoded | str:
        counts = {text: n for text, n in zip(cells.texts, cells.counts(training).tolist(), strict=True) if n}
        if len(counts) < 2:
            return "empty" if "" in counts else "one value"
        if is_guess and (reason := _useless_text(counts, len(training))):
            return reason
        rare = {text for text, count in counts.items() if count < _RARE}
        # Where most rows have a rare category, the column would say nothing without them.
        are_usual = 2 * sum(counts[text] for text in rare) > len(training)
        if self.reading.features == "plain" or len(counts) <= FEW or are_usual:
            rare = set()
        feature = Feature(name, categories=sorted(counts.keys() - rare), rare=sorted(rare) or None)
        places = {text: place for place, text in enumerate([*(feature.categories or ()), *sorted(rare)])}
        codes = np.array([places.get(text, -1) for text in cells.texts])[cells.codes]
        self._lists["categories"].append(f"{name} ({len(places):,}{f', {len(rare):,} rare' * bool(rare)})")
        self.log.warnings += mistakes.lookalikes(name, sorted(places))
        self.log.warnings += mistakes.leak(name, codes[training], y)
        return [(feature, codes.astype(self.reading.dtype))]


def _count_categories(feature: Feature) -> int:
    return len(feature.categories or ()) + len(feature.rare or ())


def _one_spelling(text: str) -> str:
    return text.lower() if text.lower() in ("true", "false") else text


def _useless_numbers(name: str, values: NDArray[np.float64], is_guess: bool) -> str | None:
    if len(values) == 0:
        return "empty"
    if values.min() == values.max() or (is_guess and equal_but_for_rounding(values.min(), values.max())):
        return "one value"
    if not is_guess or np.mod(values, 1).any():
        return None
    # Rows are often sorted by their class, which a row's number would then give away.
    if _UNNAMED_FIRST.fullmatch(name):
        return "an index"
    if len(values) > FEW and _IDENTIFIER.search(name) and len(np.unique(values)) == len(values):
        return "identifiers"
    is_counting = len(values) > FEW and np.ptp(values) < 2 * len(values) and (np.diff(values) > 0).all()
    return "counts the rows" if is_counting else None


def _useless_text(counts: dict[str, int], rows: int) -> str | None:
    sample = [text for text in list(counts)[:100] if text]
    if 2 * sum(bool(dates.LOOKS_LIKE_ONE.fullmatch(text)) for text in sample) > len(sample):
        return "dates or times"
    if len(counts) > max(FEW, (rows - counts.get("", 0)) / 2) or len(counts) == rows:
        return "free text" if sum(text.count(" ") for text in sample) > 2 * len(sample) else "identifiers"
    return None
