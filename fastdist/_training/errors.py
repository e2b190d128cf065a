"""What ends a run. Each is raised on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdist._files import reason
from fastdist._wording import EscapedError


class SettingError(EscapedError, ValueError):
    """An argument cannot be used."""


class RunError(EscapedError, RuntimeError):
    """The run cannot go on."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {reason(error)}") from error
