"""How messages name a setting: as an argument, unless the reader is using a front end with other names."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

Spelling: TypeAlias = Callable[[str, Any], str]


def _as_argument(name: str, value: Any) -> str:
    return name if value is None else f"{name}={value!r}"


_spelling: ContextVar[Spelling] = ContextVar("spelling", default=_as_argument)


def setting(name: str, value: Any = None) -> str:
    """Return what the reader would type for this argument, with its value if one is given."""
    return _spelling.get()(name, value)


@contextlib.contextmanager
def spelled_by(spelling: Spelling) -> Iterator[None]:
    """Word the block's messages for another reader. Like a locale, it changes no behaviour."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)
