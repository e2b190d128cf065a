"""What ends a command with a message and no traceback. Each is raised on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdist._io.errors import reason


class CommandError(Exception):
    """The command cannot go on."""


class UsageError(CommandError):
    """The command line is wrong."""


class HelpRequested(Exception):
    """Carries the text of --help."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {reason(error)}") from error
