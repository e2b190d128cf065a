"""Deciding what the columns of the training table are, and learning their encodings."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns import identifiers
from fastdist._data.columns.base import Candidate, ColumnEncoding, Content, LeftOut
from fastdist._data.columns.categories import CategoryEncoding
from fastdist._data.columns.encoding import KINDS
from fastdist._data.columns.leaks import leak_warning
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.columns.scale import bins_for
from fastdist._data.errors import DataError
from fastdist._data.readers.table import Cells, Column
from fastdist._data.reading import ReadingLog, ReadOptions
from fastdist._util.wording import listed, setting

MOST_CATEGORIES = 50_000  # of all columns together: each is an input of the network


class ColumnLearner:
    """Recognises each column on all rows, and then learns its encoding on the training rows."""

    def __init__(self, parser: NumberParser, reading: ReadOptions, log: ReadingLog) -> None:
        self._parser, self._reading, self._log = parser, reading, log
        self._name = parser.table.name
        self.named: dict[Column, str] = {}  # each column that the user has named, and the option that did
        for option in ("ignore", "categories", "numbers", "dates"):
            for name in getattr(reading, option):
                purpose = f"{'to' if option == 'ignore' else 'for'} {setting(option)}"
                other = self.named.setdefault(parser.table.column(name, purpose), option)
                if other != option:
                    raise DataError(f"{setting(other)} and {setting(option)} both name {name!r}. Choose one.")
        self.recognised: list[tuple[ColumnEncoding, Content]] = []
        self.keys: dict[str, NDArray[np.intp]] = {}
        self._summaries: dict[str, list[str]] = defaultdict(list)
        self._left_out: list[str] = []
        self._guesses: list[tuple[str, str]] = []

    def candidate(self, column: Column) -> Candidate:
        return Candidate(column, self._parser, self._reading, self.named.get(column), self._guesses)

    def recognise(self, column: Column, classes: NDArray[np.int64] | None) -> None:
        """Add the column to `recognised` or to `keys`, or leave it out. `classes` are those of the rows."""
        candidate = self.candidate(column)
        try:
            if not candidate.named:
                identifiers.refuse_by_name(candidate)
            encoding, content = _first_kind_that_accepts(candidate)
            if not candidate.named:
                identifiers.refuse_by_content(candidate, content, classes)
            self.recognised.append((encoding, content))
        except LeftOut as why:
            self._left_out.append(f"{column.name} ({why})")
            if isinstance(why, identifiers.KeyColumn):
                self.keys[column.name] = why.codes

    def learn(
        self, training: NDArray[np.int64], y: NDArray[Any]
    ) -> tuple[list[ColumnEncoding], list[NDArray[Any]]]:
        """Return the encodings, and their stored values in every row. `y` has the training rows' targets."""
        bins = None
        if self._reading.features == "rich":
            bins = bins_for(len(training), max(1, len(self.recognised) + len(self._left_out)))
        # The categories come last. Taking each column from the list frees its content.
        pending = sorted(self.recognised, key=lambda pair: isinstance(pair[0], CategoryEncoding))[::-1]
        self.recognised = []
        encodings, stored = [], []
        while pending:
            encoding, content = pending.pop()
            try:
                encoding = encoding.learned(content, training, bins)
            except LeftOut as why:
                self._left_out.append(f"{encoding.name} ({why})")
                continue
            title, item = encoding.summary(content)
            self._summaries[title].append(item)
            values = content.codes if isinstance(content, Cells) else content
            self._log.warnings += leak_warning(encoding.name, values[training], y)
            encodings.append(encoding)
            stored += [v.astype(self._reading.dtype) for v in encoding.stored(content, self._parser.missing)]
        self._require_inputs(encodings)
        return encodings, stored

    def _require_inputs(self, encodings: list[ColumnEncoding]) -> None:
        if not encodings:
            raise DataError(f"{self._name} has no column to learn from. {'. '.join(self.notes()[:1])}")
        counts = {e.name: len(e.categories) for e in encodings if isinstance(e, CategoryEncoding)}
        if sum(counts.values()) > MOST_CATEGORIES:
            largest = max(counts, key=counts.__getitem__)
            raise DataError(
                f"{self._name} has {sum(counts.values()):,} categories, and the most is {MOST_CATEGORIES:,}. "
                f"Group the rare ones, or pass {setting('ignore', [largest])}, which has {counts[largest]:,}."
            )

    def notes(self) -> list[str]:
        """Return the log's lines on what was guessed, each with the setting that overrules it."""
        lists = dict(self._summaries)
        if self._left_out:
            options = f"{setting('numbers')}, {setting('categories')} or {setting('dates')}"
            lists[f"Left out (unless named in {options})"] = self._left_out
        for title, item in dict.fromkeys(self._guesses):
            lists.setdefault(title, []).append(item)
        lines = [f"{title}: {listed(items)}" for title, items in lists.items()]
        if self._reading.features == "rich":
            how = setting("features", "plain")
            lines.append(f"Features are rich: clipped and binned numbers, no rare categories (or pass {how})")
        return lines


def _first_kind_that_accepts(candidate: Candidate) -> tuple[ColumnEncoding, Content]:
    for kind in KINDS:
        recognised = kind.recognise(candidate)
        if recognised is not None:
            return recognised
    raise AssertionError("the last kind accepts every column")
