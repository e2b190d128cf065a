"""From a table's cells to what a network takes. The model keeps this encoding."""

import functools
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._core import expand_table
from fastdist._data.columns.base import ColumnEncoding, Content, DataShift, GraphBuilder
from fastdist._data.columns.categories import CategoryEncoding
from fastdist._data.columns.dates import DateEncoding
from fastdist._data.columns.notation import Notation
from fastdist._data.columns.numbers import NumberEncoding
from fastdist._data.columns.parsing import NumberParser
from fastdist._data.examples import Examples
from fastdist._util.from_json import require, typed

# A column gets the first of these kinds that accepts it. The last accepts every column.
KINDS: tuple[type[ColumnEncoding], ...] = (DateEncoding, NumberEncoding, CategoryEncoding)
_COPIED_ROWS = 1024  # that stay in the cache while their columns are laid side by side


@dataclass(frozen=True)
class TableInputs:
    """The encodings of a table's columns.

    The data holds one value for each row and slot. Only a batch is expanded to the network's inputs.
    """

    columns: list[ColumnEncoding]
    dtype: str
    missing: tuple[str, ...]  # as the user named them
    target_notations: list[Notation]  # of the target's columns, if they hold numbers

    @property
    def shape(self) -> tuple[int, ...]:
        _, _, bins = self._layout
        return (bins.shape[1],)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TableInputs":
        """Raise a ValueError unless the fields fit together."""
        columns = []
        for place, column in enumerate(typed(list[dict], fields.get("columns"), "inputs.columns")):  # type: ignore[type-arg]
            name = f"inputs.columns[{place}]"
            kinds = [kind for kind in KINDS if column.get("kind") == kind.KIND]
            require(kinds, f"{name} is of no known kind")
            columns.append(typed(kinds[0], column, name))
            columns[-1].check(name)
        require(columns, "inputs has no columns")
        require(len({column.name for column in columns}) == len(columns), "inputs has a column twice")
        require(fields.get("dtype") in ("float32", "float64"), "inputs.dtype is neither float32 nor float64")
        missing = typed(tuple[str, ...], fields.get("missing"), "inputs.missing")
        notations = typed(list[Notation], fields.get("target_notations"), "inputs.target_notations")
        for notation in notations:
            notation.check("inputs.target_notations")
        return cls(columns, fields["dtype"], missing, notations)

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": "table",
            "shape": self.shape,
            "columns": [{"kind": column.KIND, **asdict(column)} for column in self.columns],
            "dtype": self.dtype,
            "missing": list(self.missing),
            "target_notations": [asdict(notation) for notation in self.target_notations],
        }

    def encode(self, parser: NumberParser) -> tuple[NDArray[Any], list[DataShift]]:
        """Return a later table's stored values, and the ways in which it is unlike training's."""
        columns = [parser.table.column(encoding.name, "for the model") for encoding in self.columns]
        stored, shifts = [], []
        for encoding, column in zip(self.columns, columns, strict=True):
            content = encoding.read(parser, column)
            stored += self.stored(encoding, content)
            shift = encoding.shift(content, self.missing)
            if shift:
                shifts.append(DataShift(f"{parser.table.subject(column)} {shift.description}", shift.grave))
        return side_by_side(stored), shifts

    def stored(self, encoding: ColumnEncoding, content: Content) -> list[NDArray[Any]]:
        return [values.astype(self.dtype) for values in encoding.stored(content, self.missing)]

    def batch(self, examples: Examples, indices: NDArray[np.int64] | slice) -> NDArray[Any]:
        cells = examples.take(indices)
        rules, starts, bins = self._layout
        assert cells.shape[1:] == rules.shape
        return expand_table(np.ascontiguousarray(cells, bins.dtype), rules, starts, bins)

    def onnx(self, graph: GraphBuilder) -> str:
        """Add an input for each column, and return what the network takes."""
        inputs = []
        for column in self.columns:
            inputs += column.onnx(graph, self.missing)
        return graph("Concat", *inputs, axis=1)

    @functools.cached_property
    def _layout(self) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[Any]]:
        """Each slot's rule, the place of each slot's first input, and the bins of all inputs."""
        slots = [slot for column in self.columns for slot in column.slots()]
        widths = [slot.bins.shape[1] for slot in slots]
        starts = np.cumsum([0, *widths], dtype=np.intp)
        bins = np.concatenate([slot.bins for slot in slots], axis=1).astype(self.dtype, order="C")
        return np.array([slot.rule for slot in slots], np.intp), starts, bins


def side_by_side(columns: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Return a matrix of the columns."""
    columns = list(columns)
    matrix = np.empty((len(columns[0]), len(columns)), columns[0].dtype)
    for start in range(0, len(matrix), _COPIED_ROWS):
        rows = slice(start, start + _COPIED_ROWS)
        matrix[rows] = np.array([column[rows] for column in columns]).T
    return matrix
