"""What ends a run. Each is raised on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastdist._files import reason


class SettingError(ValueError):
    """An argument cannot be used."""


class RunError(RuntimeError):
    """The run cannot go on."""


@dataclass(frozen=True)
class Words:
    """A setting's name in a message: a flag for the command's user, and otherwise an argument."""

    flags: bool

    def __call__(self, name: str) -> str:
        if self.flags:
            return f"--{name.replace('_', '-')}"
        return "resume=True" if name == "resume" else name.replace("-", "_")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {reason(error)}") from error
