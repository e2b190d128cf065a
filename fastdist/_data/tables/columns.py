"""What each column of a table is taken for. docs/data.md has these rules as a table."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.moments import equal_but_for_rounding, mean_and_deviation
from fastdist._data.reading import Log, Reading
from fastdist._data.tables import mistakes
from fastdist._data.tables.encoding import Feature, TableInputs
from fastdist._data.tables.mistakes import FEW
from fastdist._data.tables.numbers import Numbers, meaning, read_numbers
from fastdist._data.tables.table import MISSING, Cells, Column, Table
from fastdist._wording import listed, setting

MOST_CATEGORIES = 50_000  # of all columns together: each is an input of the network
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?([-/.]\d\d?)|\d{4}-\d\d|\d{8}(?=T\d)|\d\d?[-/.]\d\d?[-/.]\d{2,4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([T ].*)?|\d\d?:\d\d.*"
)
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|uuid|unnamed.*))$|[a-z]I[dD]$")
_PANDAS_INDEX, _UNNAMED_FIRST = re.compile(r"__index_level_\d+__"), re.compile(r"column0+|Unnamed: 0")


class Columns:
    """Reads a table's columns for training, and keeps what the log will say of them."""

    def __init__(self, table: Table, reading: Reading, log: Log) -> None:
        self.table, self.reading, self.log = table, reading, log
        self.named: dict[Column, str] = {}  # the kinds that the user has given
        for kind in ("ignore", "categories", "numbers"):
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
        encoded = []
        for column in columns:
            found = self._learn(column, training, y)
            if isinstance(found, str):
                self._lists["left out"].append(f"{column.name} ({found})")
            else:
                encoded.append(found)
        if not encoded:
            raise DataError(f"{self.table.name} has no column to learn from. {'. '.join(self.notes())}")
        encoded.sort(key=lambda pair: pair[0].categories is not None)
        features = [feature for feature, _ in encoded]
        if (total := sum(len(feature.categories or ()) for feature in features)) > MOST_CATEGORIES:
            largest = max(features, key=lambda feature: len(feature.categories or ()))
            raise DataError(
                f"{self.table.name} has {total:,} categories, and the most is {MOST_CATEGORIES:,}. Group the "
                f"rare ones, or pass {setting('ignore', [largest.name])}, which has "
                f"{len(largest.categories or ()):,}."
            )
        inputs = TableInputs(features, self.reading.dtype, list(self.reading.missing))
        return inputs, [values for _, values in encoded]

    def notes(self) -> list[str]:
        """Say what was guessed, each with the setting that overrules it."""
        numbers, categories = setting("numbers"), setting("categories")
        titles = {
            "numbers": f"Numbers (or name them in {categories})",
            "categories": f"Categories (or name them in {numbers})",
            "left out": f"Left out (unless named in {numbers} or {categories})",
            "comma": f"Decimal commas (or pass {setting('decimal', '.')})",
        }
        lines = [f"{title}: {listed(self._lists[key])}" for key, title in titles.items() if self._lists[key]]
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
        self, column: Column, training: NDArray[np.int64], y: NDArray[Any]
    ) -> tuple[Feature, NDArray[Any]] | str:
        """Return the column's feature with its encoded rows, or else why it is of no use."""
        name, is_guess = column.name, column not in self.named
        if is_guess and _PANDAS_INDEX.fullmatch(name):
            return "an index"
        content = self.content(column, f"{setting('categories', [name])} or {setting('ignore', [name])}")
        if isinstance(content, Cells):
            content = self.without_missing(content, MISSING if self.table.bare_missing else ())
            return self._categories(name, content.respelled(_one_spelling), training, y, is_guess)
        values = content[training]
        present = values[~np.isnan(values)]
        if reason := _useless_numbers(name, present, is_guess):
            return reason
        mean, deviation = mean_and_deviation(present)
        feature = Feature(name, float(mean), float(deviation) or 1.0)
        missing = np.count_nonzero(np.isnan(content))
        self._lists["numbers"].append(name + f" ({missing:,} missing)" * bool(missing))
        self.log.warnings += mistakes.leak(name, values, y)
        return feature, feature.standardised(content).astype(self.reading.dtype)

    def _categories(
        self, name: str, cells: Cells, training: NDArray[np.int64], y: NDArray[Any], is_guess: bool
    ) -> tuple[Feature, NDArray[Any]] | str:
        counts = {text: n for text, n in zip(cells.texts, cells.counts(training).tolist(), strict=True) if n}
        if len(counts) < 2:
            return "empty" if "" in counts else "one value"
        if is_guess and (reason := _useless_text(counts, len(training))):
            return reason
        places = {text: place for place, text in enumerate(sorted(counts))}
        codes = np.array([places.get(text, -1) for text in cells.texts])[cells.codes]
        self._lists["categories"].append(f"{name} ({len(places):,})")
        self.log.warnings += mistakes.lookalikes(name, list(places)) + mistakes.leak(name, codes[training], y)
        return Feature(name, categories=list(places)), codes.astype(self.reading.dtype)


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
    if 2 * sum(bool(_DATE.fullmatch(text)) for text in sample) > len(sample):
        return "dates or times"
    if len(counts) > max(FEW, (rows - counts.get("", 0)) / 2) or len(counts) == rows:
        return "free text" if sum(text.count(" ") for text in sample) > 2 * len(sample) else "identifiers"
    return None
