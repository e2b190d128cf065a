"""What every kind of column has."""

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._data.columns.parsing import NumberParser
from fastdist._data.readers.table import Cells, Column
from fastdist._data.reading import ReadOptions

Content: TypeAlias = Any  # a column's numbers, with NaN for the missing ones, or its Cells

FEW = 12  # up to so many distinct values are categories, whatever they look like
PLAIN_NUMBER, CATEGORY, BINNED_NUMBER, BINNED_OR_MISSING = range(4)  # as in _kernels/core/expand.pxi


class LeftOut(Exception):
    """Raised for a column that gives the network no input. The message says why."""


class Slot(NamedTuple):
    """How one stored value of a row becomes inputs of the network."""

    rule: int
    bins: NDArray[np.float64]  # each input's lower edge, slope and mean


@dataclass
class Candidate:
    """A column of the training table, which each kind of column in turn may accept or decline."""

    column: Column
    parser: NumberParser
    reading: ReadOptions
    named: str | None  # the option that names it: "numbers", "categories" or "dates"
    guesses: list[tuple[str, str]] = field(default_factory=list)  # a title of the log, and an item under it
    cells: Cells | None = None  # cached, once a kind of column has read them

    def all_cells(self) -> Cells:
        if self.cells is None:
            self.cells = self.column.cells()
        return self.cells


class GraphBuilder(Protocol):
    """An ONNX graph that is being built. Values are known by their names."""

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, whose inputs are values or constants."""

    def cast(self, value: str, dtype: Any) -> str: ...

    def trimmed(self, strings: str) -> str:
        """Return a column of strings without the spaces around each."""

    def column(self, name: str, dtype: Any, remark: str | None = None) -> str:
        """Declare the input for a table's column, and return it as a matrix of one column."""


@dataclass(frozen=True)
class ColumnEncoding(abc.ABC):
    """How one column becomes inputs. Its fields are its stored form."""

    KIND: ClassVar[str]
    name: str

    @classmethod
    @abc.abstractmethod
    def recognise(cls, candidate: Candidate) -> tuple[Self, Content] | None:
        """Return an encoding that has yet to learn, and the column's content; or None, to decline it."""

    @abc.abstractmethod
    def learned(self, content: Content, training: NDArray[np.int64], bins: int | None) -> Self:
        """Learn from the training rows, or raise LeftOut. `bins` is None for plain features."""

    @abc.abstractmethod
    def read(self, parser: NumberParser, column: Column) -> Content:
        """Read the column of a later table, as training read its own."""

    @abc.abstractmethod
    def stored(self, content: Content, missing: tuple[str, ...]) -> list[NDArray[Any]]:
        """Return every row's value for each of the slots."""

    @abc.abstractmethod
    def slots(self) -> list[Slot]:
        """Return how each of the column's stored values is expanded into inputs."""

    @abc.abstractmethod
    def onnx(self, graph: GraphBuilder, missing: tuple[str, ...]) -> list[str]:
        """Add the nodes that compute the column's inputs, and return those."""

    @abc.abstractmethod
    def check(self, name: str) -> None:
        """Raise a ValueError unless the stored fields fit together."""

    @abc.abstractmethod
    def summary(self, content: Content) -> tuple[str, str]:
        """Return the title under which the log lists the column, and its item."""

    def shift(self, content: Content, missing: tuple[str, ...]) -> "DataShift | None":
        """Return how a later table's column differs from training's, or None if it does not."""
        return None


class DataShift(NamedTuple):
    """A difference from the training data. One that is `grave` makes the predictions worthless."""

    description: str
    grave: bool
