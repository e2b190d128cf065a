"""What the user has said about reading the data, and what reading it has to tell the user."""

import datetime
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fastdist._data.errors import DataError
from fastdist._util.arguments import choice, flag, integer
from fastdist._util.wording import setting

SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
QUOTINGS = ("double", "backslash", "single", "none")
_LISTS = ("target", "ignore", "categories", "numbers", "dates", "date_format", "missing")
_FOR_FILES = ("encoding", "header", "separator", "quoting", "decimal", "sheet")
_FOR_TABLES = (*_LISTS, *_FOR_FILES, "groups", "first_year", "totals")


@dataclass
class ReadOptions:
    """The options of `load_data`, which are checked as the object is created."""

    target: Sequence[str] = ()
    test: Any = None
    ignore: Sequence[str] = ()
    categories: Sequence[str] = ()
    numbers: Sequence[str] = ()
    dates: Sequence[str] = ()
    date_format: Sequence[str] = ()
    first_year: int | None = None
    missing: Sequence[str] = ()
    groups: str | None = None
    weights: str | None = None
    features: str = "rich"
    task: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    separator: str | None = None
    quoting: str | None = None
    decimal: str | None = None
    totals: bool | None = None
    sheet: str | None = None
    image_size: int | None = None
    dtype: str = "float32"
    as_shown: bool = True  # otherwise a sheet's errors are empty, and so are merged cells but for the first
    as_is: bool = False  # for a trained model: accept examples that are unlike training's

    def __post_init__(self) -> None:
        for name in _LISTS:
            setattr(self, name, _texts(name, getattr(self, name)))
        choice("task", self.task, (None, "classification", "regression"))
        choice("features", self.features, ("rich", "plain"))
        choice("decimal", self.decimal, (None, ".", ","))
        choice("quoting", self.quoting, (None, *QUOTINGS))
        if self.separator in SEPARATORS.values():
            self.separator = next(name for name, mark in SEPARATORS.items() if mark == self.separator)
        choice("separator", self.separator, (None, *SEPARATORS))
        if isinstance(self.dtype, np.dtype | type):
            self.dtype = np.dtype(self.dtype).name
        choice("dtype", self.dtype, ("float32", "float64"))
        self._check_names()
        for name in ("header", "totals", "as_is"):
            if getattr(self, name) is not None:
                setattr(self, name, flag(name, getattr(self, name)))
        if self.image_size is not None:
            self.image_size = integer("image_size", self.image_size, 1)
        if self.first_year is not None:
            self.first_year = integer("first_year", self.first_year, 1000, 9000)

    def _check_names(self) -> None:
        if not isinstance(self.weights, str | None):
            raise TypeError("weights must be a column's name or 'balanced'. Give an array of them to fd.fit.")
        if not isinstance(self.groups, str | int | None):
            raise TypeError(f"groups is a {type(self.groups).__name__}, but must be one column's name.")
        self.groups = None if self.groups is None else str(self.groups)
        if not isinstance(self.sheet, str | None):
            raise TypeError(f"sheet is {self.sheet!r}, but must be a sheet's name.")
        for form in self.date_format:
            if not is_date_format(form):
                raise DataError(
                    f"{setting('date_format', [form])} is no format of strptime. Give one such as '%d/%m/%y'."
                )
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError, ValueError):
            raise DataError(
                f"{setting('encoding', self.encoding)} is no encoding of text. Name one such as cp1252, "
                "latin-1 or utf-16."
            ) from None

    def state_dict(self) -> dict[str, Any]:
        """Return the options as plain values. Of the test data, it says only whether there is any."""
        options = {name: list(value) if name in _LISTS else value for name, value in vars(self).items()}
        return options | {"test": self.test is not None}

    def require_no_table_flags(self, name: str, *but: str) -> None:
        """Refuse the options that only a table takes, except those named in `but`."""
        for each in fields(self):
            value = getattr(self, each.name)
            is_given = value != each.default and (each.name, value) != ("header", True)
            if is_given and each.name in _FOR_TABLES and each.name not in but:
                given = setting(each.name, False if value is False else None)
                raise DataError(f"{given} is for a table, which {name} is not. Leave it out.")


def reading_for_model(as_is: bool, file_options: dict[str, Any]) -> ReadOptions:
    """Return the options for a trained model's examples. Only those about the file itself may be given."""
    for name in file_options:
        if name not in _FOR_FILES:
            raise TypeError(f"{name} is no option for a table's file. Those are {', '.join(_FOR_FILES)}.")
    return ReadOptions(as_is=as_is, **file_options)


def is_date_format(form: str) -> bool:
    """Return whether `strptime` reads what `strftime` writes in this format."""
    if "%" not in form or len(form) > 100:
        return False
    try:
        datetime.datetime.strptime(datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC).strftime(form), form)
    except (ValueError, re.error):
        return False
    return True


def _texts(name: str, value: Any) -> tuple[str, ...]:
    """Return an option as a tuple of texts. It may be given as one item, and an item as a number."""
    if value is None:
        return ()
    items = [value] if isinstance(value, str | int | float) else value
    items = list(items) if hasattr(items, "__iter__") else None
    if items is None or np.ndim(items) != 1:
        raise TypeError(f"{name} is {value!r}, but must be a text or a list of them.")
    if len(items) > len(set(items)) and name == "target":
        raise DataError(f"{setting(name)} names a column twice, or holds values. Name each column once.")
    return tuple(map(str, items))


@dataclass
class ReadingLog:
    """Lines that say how the data was read, and warnings of what may be a mistake."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def name_of(source: Any, argument: str) -> str:
    """Return what messages call a source: its path, or else the argument that holds it."""
    return os.fsdecode(source) if is_path(source) else argument
