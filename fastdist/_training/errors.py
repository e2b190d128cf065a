"""What ends a run with a message and no traceback. It is raised on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdist._files import reason


class CommandError(Exception):
    """The command cannot go on."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {reason(error)}") from error
