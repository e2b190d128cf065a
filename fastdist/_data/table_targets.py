"""The targets in a table's columns: labels as they were written, or values."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.base import Candidate
from fastdist._data.columns.categories import in_one_case, places_among, without_missing
from fastdist._data.columns.notation import NO_NUMBER, Notation, is_number, meaning
from fastdist._data.columns.numbers import numbers_in, placeholder_in
from fastdist._data.columns.parsing import NumberParser, Numbers
from fastdist._data.errors import DataError
from fastdist._data.readers.table import MISSING, Cells, Column
from fastdist._data.targets import Classes, Targets
from fastdist._data.task import FEW_NUMBERS, whole_numbers_are_classes
from fastdist._util.wording import counted, setting

_LONGEST_LABEL = 1000
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,]0*)?")


class TargetCells(NamedTuple):
    """What the target's columns hold."""

    y: NDArray[Any]  # each row's label, or its values
    known: NDArray[np.bool_]  # whether the row has them
    are_labels: bool
    notations: list[Notation]


def read_targets(candidates: list[Candidate]) -> TargetCells:
    """Read the target's columns as labels or as values. Raise a DataError if they may be either."""
    task = candidates[0].reading.task
    if len(candidates) > 1 and task == "classification":
        raise DataError(
            f"{setting('target')} names {len(candidates)} columns, but classification has one. Name one."
        )
    if len(candidates) > 1 or task == "regression":
        return _values([(candidate, _required_numbers(candidate)) for candidate in candidates])
    (candidate,) = candidates
    if task == "classification" or candidate.named == "categories":
        numbers = candidate.parser.numbers(candidate.column)
        is_text = numbers.strays().any() or _has_none(candidate) or task is None
        return _text_labels(candidate) if is_text else _number_labels(candidate, numbers)
    found = numbers_in(candidate, setting("task", "classification"))
    if found is None:
        _refuse_word_among_numbers(candidate)
        return _text_labels(candidate)
    _refuse_placeholder(candidate, found)
    if _are_measurements(candidate, found):
        return _values([(candidate, found)])
    if _has_none(candidate):
        _refuse_word_among_numbers(candidate)
    return _number_labels(candidate, found)


def _required_numbers(candidate: Candidate) -> Numbers:
    """Read a target's column as numbers, as if the user had named it in `numbers`."""
    named, candidate.named = candidate.named, "numbers"
    numbers = numbers_in(candidate, setting("task", "classification"))
    candidate.named = named
    assert numbers is not None
    _refuse_placeholder(candidate, numbers)
    return numbers


def _values(found: list[tuple[Candidate, Numbers]]) -> TargetCells:
    y, known = _stacked([numbers.values for _, numbers in found])
    return TargetCells(y, known, False, [numbers.notation for _, numbers in found])


def _stacked(columns: list[NDArray[np.float64]]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the targets' values side by side, and whether each row has all of them."""
    values = np.stack(columns, axis=1)
    known = np.isfinite(values.sum(axis=1))
    if len(columns) == 1:
        return columns[0], known
    return values, known


def _are_whole(values: NDArray[np.float64]) -> bool:
    return bool((values == np.floor(values)).all() and np.abs(values).max(initial=0) <= 2**53)


def _are_measurements(candidate: Candidate, numbers: Numbers) -> bool:
    """Return whether a target's numbers are values to regress on, and not labels."""
    values = numbers.values[np.isfinite(numbers.values)]
    distinct = np.unique(values)
    # A file with types stores a few codes, such as the versions 4.1 and 4.10, as text.
    is_stored_as_text = candidate.column.kind == "text" and not candidate.parser.table.separator
    if numbers.notation.unit:
        return True
    if is_stored_as_text and candidate.named != "numbers" and len(distinct) <= FEW_NUMBERS:
        return False
    if not _are_whole(distinct):
        return True
    return not whole_numbers_are_classes(distinct, len(values), numbers.subject, in_table=True)


def _has_none(candidate: Candidate) -> bool:
    """Return whether the column has the word "None", which may be a missing number or a class."""
    words = {"None", "none"}.difference(candidate.parser.missing)
    return candidate.column.kind == "text" and not words.isdisjoint(candidate.all_cells().texts)


def _refuse_placeholder(candidate: Candidate, numbers: Numbers) -> None:
    """Ask about a target such as -999, which may stand for a missing one."""
    placeholder = None if candidate.named == "numbers" else placeholder_in(numbers.values)
    if placeholder is not None:
        rows = np.flatnonzero(numbers.values == placeholder)
        text = f"{placeholder:.0f}"
        raise DataError(
            f"{numbers.subject} has {text} in {counted(len(rows), 'row')}, such as row {rows[0] + 1}, apart "
            f"from its other values. Pass {setting('missing', [text])} if that stands for no value, or "
            f"{setting('numbers', [candidate.column.name])} if it is one."
        )


def _refuse_word_among_numbers(candidate: Candidate) -> None:
    """Ask about labels such as `None`, `1` and `2`, or `0`, `1` and `tbc`."""
    cells = without_missing(candidate.all_cells(), (*MISSING, *candidate.parser.missing))
    words = np.array([bool(text) and not any(map(str.isdigit, text)) for text in cells.texts], bool)
    has_few_words = 0 < np.count_nonzero(words) <= 2
    if has_few_words and sum(map(is_number, cells.texts)) >= 2:
        row, text = cells.first(words)
        raise DataError(
            f"{candidate.parser.table.subject(candidate.column)} holds numbers, but row {row} has {text!r}. "
            f"Pass {setting('missing', [text])} if that stands for no value, or "
            f"{setting('task', 'classification')} if it is a class."
        )


def _number_labels(candidate: Candidate, numbers: Numbers) -> TargetCells:
    """Read labels that are numbers. Plain ones become numbers, and those such as `01` stay as written."""
    values, known = numbers.values, np.isfinite(numbers.values)
    is_whole = _are_whole(values[known])
    labels: NDArray[Any] = np.where(known, values, 0).astype(np.int64) if is_whole else values
    if candidate.column.kind != "number":
        cells = candidate.all_cells()
        written = [cells.texts[code] for code in np.unique(cells.codes[known])]
        in_text_file = candidate.parser.table.separator is not None
        if in_text_file and all(repr(meaning(text)) == text for text in written):
            labels = values
        elif not (in_text_file and is_whole and all(map(_WHOLE.fullmatch, written))):
            labels = cells.by_row()
    return TargetCells(labels, known, True, [numbers.notation])


def _text_labels(candidate: Candidate) -> TargetCells:
    """Read labels that are text. Ask about a word such as NA, which may be a class or a missing label."""
    table, column, missing = candidate.parser.table, candidate.column, candidate.parser.missing
    cells = without_missing(candidate.all_cells(), missing)
    longest = max(map(len, cells.texts), default=0)
    if longest > _LONGEST_LABEL:
        raise DataError(
            f"the column {column.name!r} has a text of {longest:,} characters, and the most for a label is "
            f"{_LONGEST_LABEL:,}. Check {setting('target')}."
        )
    words = np.array([text in MISSING[1:] for text in cells.texts], bool)
    if table.separator and not missing and words.any():
        row, _ = cells.first(words)
        found = [text for text in cells.texts if text in MISSING[1:]]
        rows = counted(int(cells.counts()[words].sum()), "row")
        raise DataError(
            f"{table.subject(column)} has {found[0]!r} in {rows}, such as row {row}. Pass "
            f"{setting('missing', found)} if that stands for no label, or {setting('missing', [''])} if it "
            "is a class."
        )
    labels: NDArray[Any] = in_one_case(cells, candidate).by_row()
    known = labels != ""
    if column.kind == "boolean":
        labels = np.isin(labels, ["True", "true"])
    return TargetCells(labels, known, True, [])


def target_names(targets: Targets) -> list[str]:
    return [targets.name] if isinstance(targets, Classes) else targets.names


def encode_targets(
    parser: NumberParser, targets: Targets, notations: list[Notation]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return a later table's rows that have a target, and their targets as the model's loss takes them."""
    table, names = parser.table, target_names(targets)
    columns = [table.column(name, "with the targets") for name in names]
    if len(notations) != len(names):
        notations = [Notation()] * len(names)
    if isinstance(targets, Classes):
        y = class_numbers(parser, columns[0], targets, notations[0])
        known = y >= 0
    else:
        pairs = zip(columns, notations, strict=True)
        values, known = _stacked([parser.numbers(column, notation).checked() for column, notation in pairs])
        y = targets.standardised(values)
    if not known.any():
        raise DataError(f"{table.name} has no row with a target in {names[0]!r}.")
    return np.flatnonzero(known), y[known]


def class_numbers(
    parser: NumberParser, column: Column, classes: Classes, notation: Notation
) -> NDArray[np.int64]:
    """Return each row's class, or -1 where it has no label."""
    cells = column.cells()
    missing = parser.missing
    labels = classes.texts()
    if classes.labels.dtype.kind in "if" and column.kind == "text":
        numbers = parser.numbers(column, notation)
        if not numbers.strays().any():
            cells = Cells.of(numbers.checked().tolist())
    if all(map(is_number, labels)):
        missing = (*missing, *NO_NUMBER)
    # Place 0 stands for a missing label.
    places = places_among(["", *labels], cells.texts, missing, ignores_case=True)
    if (places < 0).any():
        row, _ = cells.first(places < 0)
        where = f"row {row} of {parser.table.subject(column)}"
        raise classes.unknown_label(where, cells.texts[cells.codes[row - 1]])
    return (places - 1)[cells.codes]
