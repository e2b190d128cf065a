"""Columns of categories."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.base import (
    CATEGORY,
    FEW,
    Candidate,
    ColumnEncoding,
    DataShift,
    GraphBuilder,
    LeftOut,
    Slot,
)
from fastdist._data.columns.notation import meaning
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.readers.table import MISSING, Cells, Column
from fastdist._util.from_json import require
from fastdist._util.wording import setting

_RARE = 5  # with fewer training rows, a category sets no input among rich features
_ENOUGH_ROWS = 20  # to tell that a later table is unlike training's
_BOOLEANS = {"true": ("1",), "false": ("0",)}


@dataclass(frozen=True)
class CategoryEncoding(ColumnEncoding):
    """A column with one input for each category. The texts of rare categories are not stored."""

    KIND = "category"
    categories: list[str]  # "" stands for a missing value
    rare_share: float = 0.0  # of the training rows, whose category sets no input
    ignores_case: bool = False
    spellings: list[str] | None = None  # other spellings of the categories that training had

    @classmethod
    def recognise(cls, candidate: Candidate) -> tuple[Self, Cells]:
        cells, missing = candidate.all_cells(), candidate.parser.missing
        words = MISSING if candidate.parser.table.separator and not missing else ()
        title = f"Missing among text (or name others in {setting('missing')})"
        candidate.guesses += [(title, repr(word)) for word in words if word and word in cells.texts]
        cells = without_missing(cells, missing or words)
        cells = cells.respelled(lambda text: text.lower() if text.lower() in _BOOLEANS else text)
        merged = in_one_case(cells, candidate)
        ignores_case = len(set(map(folded, merged.texts))) == len(merged.texts)
        spellings = sorted(set(cells.texts) - set(merged.texts)) or None
        return cls(candidate.column.name, [], 0.0, ignores_case, spellings), merged

    def learned(self, content: Cells, training: NDArray[np.int64], bins: int | None) -> Self:
        pairs = zip(content.texts, content.counts(training).tolist(), strict=True)
        counts = {text: count for text, count in pairs if count}
        if len(counts) < 2:
            raise LeftOut("empty" if "" in counts else "one value")
        least = _fewest_rows_for_a_category(len(counts), len(training))
        rare_rows = sum(count for count in counts.values() if count < least)
        # Where most rows have a rare category, the column would say nothing without them.
        if bins is None or 2 * rare_rows > len(training):
            least, rare_rows = 1, 0
        categories = sorted(text for text, count in counts.items() if count >= least)
        kept = set(map(folded, categories))
        spellings = [text for text in self.spellings or () if folded(text) in kept] or None
        return replace(self, categories=categories, rare_share=rare_rows / len(training), spellings=spellings)

    def read(self, parser: NumberParser, column: Column) -> Cells:
        return column.cells()

    def stored(self, content: Cells, missing: tuple[str, ...]) -> list[NDArray[Any]]:
        """Return each row's category, or -1 for one that sets no input."""
        return [places_among(self.categories, content.texts, missing, self.ignores_case)[content.codes]]

    def slots(self) -> list[Slot]:
        return [Slot(CATEGORY, np.zeros((3, len(self.categories))))]

    def onnx(self, graph: GraphBuilder, missing: tuple[str, ...]) -> list[str]:
        """Add the nodes for the column. A graph cannot fold letter case, so it lists the usual spellings."""
        texts = [*self.categories, *(self.spellings or ()), *MISSING, *missing]
        for text in self.categories:
            texts += [text.lower(), text.upper(), text.title(), text.capitalize(), f"{text}."]
            texts += _BOOLEANS.get(text, ())
        texts = list(dict.fromkeys(texts))
        places = places_among(self.categories, texts, missing, self.ignores_case).tolist()
        table = {text: place for text, place in zip(texts, places, strict=True) if place >= 0}
        numbers = graph(
            "LabelEncoder",
            graph.trimmed(graph.column(self.name, object, "strings")),
            domain="ai.onnx.ml",
            keys_strings=list(table),
            values_int64s=list(table.values()),
            default_int64=-1,
        )
        return [graph.cast(graph("Equal", numbers, np.arange(len(self.categories))), np.float32)]

    def check(self, name: str) -> None:
        require(self.categories, f"{name} has an empty list of categories")

    def summary(self, content: Cells) -> tuple[str, str]:
        others = len(content.texts) - len(self.categories)
        rare = f", and {others:,} rare" if self.rare_share else ""
        title = f"Categories (or name them in {setting('numbers')})"
        return title, f"{self.name} ({len(self.categories):,}{rare})"

    def shift(self, content: Cells, missing: tuple[str, ...]) -> DataShift | None:
        counts = content.counts()
        is_unknown = places_among(self.categories, content.texts, missing, self.ignores_case) < 0
        unknown_counts = np.where(is_unknown, counts, 0)
        rows, unknown_rows = counts.sum(), unknown_counts.sum()
        if unknown_rows == 0:
            return None
        # Training's rare categories are unknown too, and may explain these rows.
        if unknown_rows <= 3 * self.rare_share * rows and unknown_rows < rows:
            return None
        if self.rare_share and rows < _ENOUGH_ROWS:
            return None
        example = content.texts[unknown_counts.argmax()][:60]
        return DataShift(
            f"has categories that training never had in {100 * unknown_rows / rows:.3g}% of the rows, "
            f"such as {example!r}, which count for nothing. If it had them, spell them as it did",
            grave=bool(unknown_rows == rows and rows >= _ENOUGH_ROWS and example),
        )


def _fewest_rows_for_a_category(categories: int, training_rows: int) -> int:
    """Return how many training rows a category needs in order not to be rare."""
    if categories > FEW:
        return _RARE
    return 2 if training_rows >= 50 else 1


def folded(text: str) -> str:
    """Return the text without its letter case and its final point."""
    return unicodedata.normalize("NFKC", text.removesuffix(".") or text).casefold()


def without_missing(cells: Cells, words: Collection[str]) -> Cells:
    """Empty the cells that have one of these words, or another spelling of such a number."""
    absent = {*words, *map(meaning, words)}
    has_numbers = any(isinstance(key, float) for key in absent)

    def emptied(text: str) -> str:
        is_missing = text in absent or (has_numbers and meaning(text) in absent)
        return "" if is_missing else text

    return cells.respelled(emptied)


def in_one_case(cells: Cells, candidate: Candidate) -> Cells:
    """Give texts that differ only in letter case or a final point their commonest spelling.

    A column keeps them apart if the user has named it, or if they are all as short as `Aa` and `AA`.
    """
    usual: dict[str, str] = {}
    commonest_first = sorted(zip((-cells.counts()).tolist(), cells.texts, strict=True))
    for _, text in commonest_first:
        usual.setdefault(folded(text), text)
    if len(usual) == len(cells.texts) or candidate.named == "categories":
        return cells
    others = [text for text in cells.texts if usual[folded(text)] != text]
    words = [text for text in others if len(text) > 2 or folded(text) in ("no", "ok")]
    if not words:
        return cells
    example = f"{words[0][:60]!r} is {usual[folded(words[0])][:60]!r}"
    title = f"Letter case and a final point do not count (unless named in {setting('categories')})"
    candidate.guesses.append((title, f"{candidate.column.name} ({example})"))
    return cells.respelled(lambda text: usual[folded(text)])


def places_among(
    known: Sequence[str], texts: list[str], missing: Collection[str], ignores_case: bool
) -> NDArray[np.intp]:
    """Return each text's place among the known ones, or -1.

    A text that is not known as it is written may be a word for the missing one, or another spelling.
    """

    def key_of(text: str) -> str | float:
        key = meaning(text)
        return folded(key) if ignores_case and isinstance(key, str) else key

    places = {text: place for place, text in enumerate(known)}
    unknown = [text for text in texts if text not in places]
    if unknown:
        keys: dict[str | float, int] = {}
        for place, key in enumerate(map(key_of, known)):
            keys[key] = -1 if key in keys else place  # a key that two texts share matches neither
        absent = {*MISSING, *missing, *map(meaning, missing)}
        for text in unknown:
            is_absent = text in absent or meaning(text) in absent
            places[text] = keys.get("" if is_absent else key_of(text), -1)
    return np.array([places[text] for text in texts], np.intp)
