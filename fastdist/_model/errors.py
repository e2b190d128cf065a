"""What ends a run. Each is raised on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdist._checkpoint.errors import CheckpointError
from fastdist._util.files import reason
from fastdist._util.wording import EscapedError


class SettingError(EscapedError, ValueError):
    """An argument cannot be used."""


class RunError(EscapedError, RuntimeError):
    """The run cannot go on."""


class OtherRunError(SettingError, CheckpointError):
    """A call is not that of the run which it would resume."""


class Preempted(SystemExit):
    """A signal has stopped the run, which is saved. Uncaught, it ends the script with the status 0."""


@contextmanager
def explained(context: str, fix: str = "") -> Iterator[None]:
    """Turn whatever the user's code raises into a `SettingError`, which the ranks can share."""
    try:
        yield
    except (EscapedError, MemoryError):
        raise
    except Exception as error:
        raise SettingError(f"{context}: {type(error).__name__}: {error}{fix}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {reason(error)}") from error
