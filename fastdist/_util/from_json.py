"""From JSON that anyone may have written to values of the types that the code expects."""

import dataclasses
import functools
import reprlib
import sys
import types
import typing
from typing import Any

_hints = functools.cache(typing.get_type_hints)


def typed(kind: Any, value: Any, name: str) -> Any:
    """Return the value as a `kind`, or raise a ValueError that gives its path from `name`.

    A kind is a scalar type or dict; `list[T]`, `tuple[T, ...]` or `T | None`; or a dataclass of such fields.
    """
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else typed(inner[0], value, name)
    if origin is not None:
        if isinstance(value, list | tuple):
            return origin(typed(inner[0], item, f"{name}[{place}]") for place, item in enumerate(value))
    elif dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return _typed_dataclass(kind, value, name)
    elif kind is float:
        if type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return value
    elif type(value) is kind:
        return value
    if kind is float:
        wanted = "finite number"
    elif origin is not None:
        wanted = "list"
    else:
        wanted = kind.__name__
    raise ValueError(f"{name} is {reprlib.repr(value)}, which is no {wanted}")


def _typed_dataclass(kind: Any, value: Any, name: str) -> Any:
    """Build a dataclass from a dict. A missing field gets its default, or else is checked as None."""
    required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    given = dict.fromkeys(required) | typed(dict, value, name)
    fields = {
        key: typed(hint, given[key], f"{name}.{key}") for key, hint in _hints(kind).items() if key in given
    }
    return kind(**fields)


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
