"""Several members' rows of several matrices, as one message."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import tree

Buffer: TypeAlias = NDArray[Any]

_LABEL = struct.Struct("=qqq")  # the rank, the matrix and the number of rows


class Piece(NamedTuple):
    """One rank's rows of one matrix, which is given by its number."""

    rank: int
    matrix: int
    rows: Buffer


def of_member(rank: int, matrices: Sequence[Buffer]) -> list[Piece]:
    return [Piece(rank, number, matrix) for number, matrix in enumerate(matrices)]


def encode(pieces: Sequence[Piece]) -> Buffer:
    """Return the pieces as one message. Each is aligned, and stays so if messages are joined end to end."""
    sizes = [_LABEL.size + _padded(piece.rows.nbytes) for piece in pieces]
    message, start = np.zeros(sum(sizes), np.uint8), 0
    for (rank, number, rows), size in zip(pieces, sizes, strict=True):
        _LABEL.pack_into(message.data, start, rank, number, len(rows))
        np.ndarray(rows.shape, rows.dtype, message, start + _LABEL.size)[...] = rows
        start += size
    return message


def decode(message: Buffer, like: Sequence[Buffer]) -> list[Piece]:
    """Return the pieces as views of the message. `like` gives each matrix's dtype and width."""
    pieces, start = [], 0
    while start < len(message):
        rank, number, length = _LABEL.unpack_from(message.data, start)
        shape = (length, like[number].shape[1])
        rows: Buffer = np.ndarray(shape, like[number].dtype, message, start + _LABEL.size)
        pieces.append(Piece(rank, number, rows))
        start += _LABEL.size + _padded(rows.nbytes)
    return pieces


def combined(pieces: Sequence[Piece], tables: Sequence[bool]) -> list[Piece]:
    """Return the pieces, with each of the `tables` reduced to the roots of its largest subtrees."""
    kept = [piece for piece in pieces if not tables[piece.matrix]]
    of_tables = [piece for piece in pieces if tables[piece.matrix]]
    for number, rows in enumerate(_by_matrix(of_tables, len(tables))):
        if rows:
            kept.append(Piece(0, number, tree.roots(np.concatenate(rows))))
    return kept


def joined(pieces: Sequence[Piece], matrices: int) -> list[Buffer]:
    """Return each matrix as a new array, with its rows in rank order."""
    return [np.concatenate(rows) for rows in _by_matrix(pieces, matrices)]


def _by_matrix(pieces: Sequence[Piece], matrices: int) -> list[list[Buffer]]:
    found: list[list[Buffer]] = [[] for _ in range(matrices)]
    for piece in sorted(pieces, key=lambda piece: piece.rank):
        found[piece.matrix].append(piece.rows)
    return found


def _padded(size: int) -> int:
    return (size + 7) // 8 * 8
