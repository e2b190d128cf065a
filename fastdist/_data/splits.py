"""Choosing the examples to hold out. Related rows form a group, which stays on one side of a split."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._core import permutation
from fastdist._data.examples import Examples, numbers_in
from fastdist._data.readers.npy import release_pages

Rows: TypeAlias = NDArray[np.int64]
RowGroups: TypeAlias = NDArray[np.intp]  # a number for each row, which related rows share

_COMBINATIONS_FOR_A_ROW = 100  # with fewer, rows are equal by chance
# A row with more copies than both of these is a usual value, such as all zeros.
_COMMON_SHARE, _COMMON_COUNT = 0.01, 10
_BLOCK_VALUES, _SAMPLED_VALUES = 1 << 18, 1 << 20
_ODD = np.uint64(0x9E3779B97F4A7C15)


def held_out_rows(
    count: int, classes: NDArray[np.int64] | None = None, parts: int = 5, row_groups: RowGroups | None = None
) -> tuple[Rows, Rows]:
    """Return the rows to train on, and about `count // parts` rows to hold out. No seed changes the choice.

    If all of a class is held out, one of its groups goes back to training, unless that leaves nothing held.
    """
    if row_groups is None:
        row_groups = np.arange(count)
    _, first_rows, groups, sizes = np.unique(
        row_groups, return_index=True, return_inverse=True, return_counts=True
    )

    # Each group is drawn where its first row is, so that a few copies leave the other rows' sides unchanged.
    order = permutation(count, 0, 0)
    is_first = np.zeros(count, bool)
    is_first[first_rows] = True
    drawn_groups = groups[order[is_first[order]]]

    # Hold out as many of the drawn groups as come closest to the wanted number of rows.
    wanted_rows = max(1, count // parts)
    misses = np.abs(np.cumsum(sizes[drawn_groups]) - wanted_rows)
    is_held = np.zeros(len(sizes), bool)
    is_held[drawn_groups[: misses.argmin() + 1]] = True

    if classes is not None:
        held_rows = order[is_held[groups[order]]]
        held_classes, first_examples = np.unique(classes[held_rows], return_index=True)
        is_lost = ~np.isin(held_classes, classes[~is_held[groups]])
        returned_groups = np.unique(groups[held_rows[first_examples[is_lost]]])
        if len(returned_groups) < np.count_nonzero(is_held):
            is_held[returned_groups] = False
    return np.flatnonzero(~is_held[groups]), np.flatnonzero(is_held[groups])


def merged_groups(*relations: RowGroups | None) -> RowGroups | None:
    """Merge several groupings, so that rows which any chain of them links are in one group.

    A row with a negative number is in no group of that grouping.
    """
    given = [_numbered(relation) for relation in relations if relation is not None]
    if len(given) < 2:
        return given[0] if given else None
    # Each row takes the least number of any row that it is linked to, until nothing changes.
    row_groups = np.arange(len(given[0]))
    while True:
        before = row_groups.copy()
        for relation in given:
            least = np.full(relation.max() + 1, len(row_groups))
            np.minimum.at(least, relation, row_groups)
            np.minimum.at(row_groups, row_groups.copy(), least[relation])
            row_groups = np.minimum(row_groups, least[relation])
        row_groups = row_groups[row_groups]
        if np.array_equal(row_groups, before):
            return row_groups


def _numbered(codes: RowGroups) -> RowGroups:
    """Give each row that has a negative number a group of its own."""
    return np.where(codes < 0, codes.max() + 1 + np.arange(len(codes)), codes)


def copies_among(digests: NDArray[np.uint64], columns: Iterable[NDArray[Any]]) -> RowGroups | None:
    """Return groups of the rows with equal digests, or None if chance explains all equal rows."""
    ordered = np.sort(digests)
    if (ordered[1:] != ordered[:-1]).all():
        return None
    _, row_groups, counts = np.unique(digests, return_inverse=True, return_counts=True)
    are_copies = (counts > 1) & (counts <= max(_COMMON_COUNT, _COMMON_SHARE * len(digests)))
    if not are_copies.any() or not _allow_many_rows(columns, len(digests)):
        return None
    return _numbered(np.where(are_copies[row_groups], row_groups, -1))


def _allow_many_rows(columns: Iterable[NDArray[Any]], rows: int) -> bool:
    """Return whether the columns' values allow so many combinations that equal rows are no chance."""
    combinations = 1
    for column in columns:
        combinations *= len(np.unique(column))
        if combinations >= _COMBINATIONS_FOR_A_ROW * rows:
            return True
    return False


def digests_of_columns(columns: Iterable[NDArray[Any]], rows: int) -> NDArray[np.uint64]:
    """Return a digest of each row."""
    digests = np.zeros(rows, np.uint64)
    for column in columns:
        values = column + 0.0  # a float64, and no negative zero
        values[np.isnan(values)] = np.nan
        digests ^= values.astype(np.float64, copy=False).view(np.uint64)
        _stir(digests)
    return digests


def copies_of_examples(examples: Examples) -> RowGroups | None:
    """Return groups of the equal examples. Examples that are read on demand are not searched."""
    if not isinstance(examples.stored, np.ndarray):
        return None
    size = math.prod(examples.shape)
    step = max(1, _BLOCK_VALUES // size)
    digests = []
    for start in range(0, len(examples), step):
        digests.append(digests_of_rows(numbers_in(examples.take(slice(start, start + step)))))
        release_pages(examples.stored)

    def columns() -> Iterable[NDArray[Any]]:
        sample = numbers_in(examples.take(slice(max(32, _SAMPLED_VALUES // size))))
        yield from sample.reshape(len(sample), -1).T

    return copies_among(np.concatenate(digests), columns())


def digests_of_rows(array: NDArray[Any]) -> NDArray[np.uint64]:
    """Return a digest of each row's bytes."""
    step = max(1, _BLOCK_VALUES // math.prod(array.shape[1:]))
    digests = [np.empty(0, np.uint64)]
    for start in range(0, len(array), step):
        block = array[start : start + step]
        content = block.reshape(len(block), -1).view(np.uint8)
        words = np.pad(content, [(0, 0), (0, -content.shape[1] % 8)]).view(np.uint64)
        words += np.arange(words.shape[1], dtype=np.uint64) * _ODD
        _stir(words)
        _stir(words)
        digests.append(words.sum(axis=1))
    return np.concatenate(digests)


def _stir(words: NDArray[np.uint64]) -> None:
    """Mix the bits of each word, in place."""
    words ^= words >> np.uint64(32)
    words *= _ODD
    words ^= words >> np.uint64(29)


def copies_note(row_groups: RowGroups | None) -> list[str]:
    """Return the log's line on copies, if there are any."""
    if row_groups is None:
        return []
    count = len(row_groups) - len(np.unique(row_groups))
    return [f"Copies of an earlier example, which stay on its side of every split: {count:,}"]
