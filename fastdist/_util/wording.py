"""How messages name a setting, and how they show text that came from users."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

Spelling: TypeAlias = Callable[[str, Any], str]

# Control characters other than the tab, characters that break a line or reverse its direction, and the
# surrogates that stand for a path's undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_LISTED = 20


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


def escaped(line: str) -> str:
    """Return the line with an escape for each character that a terminal would obey."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], line)


class EscapedError(Exception):
    """An error whose message is safe to print, whatever paths and names it quotes."""

    def __str__(self) -> str:
        return "\n".join(map(escaped, super().__str__().split("\n")))


def warn(message: str, stacklevel: int = 1) -> None:
    """Give a warning that may quote users' text."""
    warnings.warn(escaped(message), stacklevel=stacklevel + 1)


def counted(number: int, noun: str) -> str:
    """Return words such as "1 row" or "2,000 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(items: Iterable[str], most: int = _MOST_LISTED) -> str:
    """Join the first items, and count the others."""
    items = list(items)
    text = ", ".join(items[:most])
    if len(items) > most:
        text += f" and {len(items) - most:,} more"
    return text
