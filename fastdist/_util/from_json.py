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
        hints = _hints(kind)
        needed = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
        given = dict.fromkeys(needed) | typed(dict, value, name)
        return kind(**{key: typed(hints[key], given[key], f"{name}.{key}") for key in hints if key in given})
    elif kind is float:
        if type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return value
    elif type(value) is kind:
        return value
    wanted = "finite number" if kind is float else "list" if origin else kind.__name__
    raise ValueError(f"{name} is {reprlib.repr(value)}, which is no {wanted}")


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
