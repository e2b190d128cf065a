"""Checks for `load_state_dict`, made before anything is changed."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastdist._backend import Array
from fastdist._backend.arrays import as_array, is_float


def check_keys(name: str, state: Any, expected: Iterable[str], *, more_allowed: bool = False) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f"{name} is a {type(state).__name__}, but must be a dict from state_dict().")
    keys = list(expected)
    missing = [key for key in keys if key not in state]
    unknown = [] if more_allowed else [key for key in state if key not in keys]
    problems = []
    if missing:
        problems.append(f"lacks {missing}")
    if unknown:
        problems.append(f"has unknown entries {unknown}")
    if problems:
        raise ValueError(f"{name} {' and '.join(problems)}. It must come from an object built the same way.")


def matching_array(name: str, value: Any, like: Array) -> Array:
    """Return the value as an array with the shape and dtype of `like`. Any real dtype will do for floats."""
    try:
        array = as_array(name, value)
    except TypeError as error:
        raise ValueError(str(error)) from None
    dtype_fits = array.dtype == like.dtype or (is_float(like.dtype) and array.dtype.kind != "c")
    if array.shape != like.shape or not dtype_fits:
        raise ValueError(f"{name} is {array.dtype} {array.shape}, but must be {like.dtype} {like.shape}.")
    return array
