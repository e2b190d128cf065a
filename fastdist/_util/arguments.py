"""Checks of scalar arguments, with errors that name the argument, the value and what is allowed."""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")
_NOT_REAL = (str, bytes, bool, np.bool_, np.complexfloating)  # though float() takes them


def settable(name: str, check: Callable[[str, Any], Any], doc: str, stored: str = "") -> Any:
    """Return a property for an argument that may be set again later. It is kept as `_name`, or `stored`."""
    stored = stored or f"_{name}"

    def set_checked(instance: Any, value: Any) -> None:
        vars(instance)[stored] = check(name, value)

    return property(operator.attrgetter(stored), set_checked, doc=doc)


def integer(name: str, value: Any, minimum: int | None = 0, maximum: int = 2**63 - 1) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} is {number}, but must be at least {minimum}.")
    if number > maximum:
        raise ValueError(f"{name} is {number}, but must be at most {maximum}.")
    return number


def real(name: str, value: Any, maximum: float = math.inf, *, positive: bool = False) -> float:
    """Return the value as a float, which must be finite and from 0 to `maximum`."""
    try:
        if type(value) is not float and (isinstance(value, _NOT_REAL) or np.ndim(value) > 0):
            raise TypeError
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}, but must be a real number.") from None
    if not 0 <= number <= maximum or number == math.inf or (positive and number == 0):
        least = "more than 0" if positive else "at least 0"
        most = "finite" if maximum == math.inf else f"at most {maximum:g}"
        raise ValueError(f"{name} is {number!r}, but must be {least} and {most}.")
    return number


def fraction(name: str, value: Any) -> float:
    return real(name, value, 1)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_) and not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)


def choice(name: str, value: _T, allowed: Collection[Any]) -> _T:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, allowed))}.")
    return value
