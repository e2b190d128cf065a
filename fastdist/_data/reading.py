"""What the user has said about reading the data, and what reading it has to tell the user."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fastdist._arguments import choice, flag, integer
from fastdist._data.errors import DataError
from fastdist._wording import setting

_LISTS = ("target", "ignore", "categories", "numbers", "dates", "missing")
_FOR_TABLES = (*_LISTS, "encoding", "header", "decimal")


@dataclass
class Reading:
    """The arguments of `load_data`. Creating it checks them."""

    target: Sequence[str] = ()
    test: Any = None
    ignore: Sequence[str] = ()
    categories: Sequence[str] = ()
    numbers: Sequence[str] = ()
    dates: Sequence[str] = ()
    missing: Sequence[str] = ()
    weights: str | None = None
    features: str = "rich"
    task: str | None = None
    encoding: str = "utf-8"
    header: bool = True
    decimal: str | None = None
    image_size: int | None = None
    dtype: str = "float32"
    as_is: bool = False  # for a trained model: accept examples that are unlike training's
    # To resume a run of an earlier release: see _migrations.
    former_rules: bool = False
    recorded: dict[str, Any] | None = None  # the encoding in its checkpoint

    def __post_init__(self) -> None:
        for name in _LISTS:
            setattr(self, name, _texts(name, getattr(self, name)))
        choice("task", self.task, (None, "classification", "regression"))
        choice("features", self.features, ("rich", "plain"))
        if not isinstance(self.weights, str | None):
            raise TypeError("weights must be a column's name or 'balanced'. Give an array of them to fd.fit.")
        choice("decimal", self.decimal, (None, ".", ","))
        if isinstance(self.dtype, np.dtype | type):
            self.dtype = np.dtype(self.dtype).name
        choice("dtype", self.dtype, ("float32", "float64"))
        self.header = flag("header", self.header)
        if self.image_size is not None:
            self.image_size = integer("image_size", self.image_size, 1)
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError, ValueError):
            raise DataError(
                f"{setting('encoding', self.encoding)} is no encoding of text. Name one such as cp1252, "
                "latin-1 or utf-16."
            ) from None

    def require_no_table_flags(self, name: str) -> None:
        for each in fields(self):
            if each.name in _FOR_TABLES and (value := getattr(self, each.name)) != each.default:
                given = setting(each.name, False if value is False else None)
                raise DataError(f"{given} is for a table, which {name} is not. Leave it out.")


def _texts(name: str, value: Any) -> tuple[str, ...]:
    """One name stands for a list of one, and a number for its text."""
    alone = isinstance(value, str | int | float)
    items = () if value is None else [value] if alone else value
    if not hasattr(items, "__iter__") or np.ndim(items := list(items)) != 1:
        raise TypeError(f"{name} is {value!r}, but must be a text or a list of them.")
    if len(items) > len(set(items)) and name == "target":
        raise DataError(f"{setting(name)} names a column twice, or holds values. Name each column once.")
    return tuple(map(str, items))


@dataclass
class Log:
    """Lines that say how the data was read, and warnings of what may be a mistake."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def name_of(source: Any, argument: str) -> str:
    """Return what messages call a source: its path, or else the argument that holds it."""
    return os.fsdecode(source) if is_path(source) else argument
