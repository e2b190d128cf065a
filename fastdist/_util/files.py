"""What readers and writers share: replacing a file atomically, and saying why a file cannot be used."""

import importlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastdist._util.wording import EscapedError

_STAGING_PREFIX = ".fastdist-partial-"
_NO_MEMORY = "out of memory"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. If the block succeeds, that file replaces `path` atomically."""
    path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    # A folder, so that a writer's own temporary files are swept up with it.
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=path.parent) as folder:
        staged = Path(folder, path.name)
        staged.touch()
        mode = (path if path.exists() else staged).stat().st_mode
        yield staged
        _flush(staged)
        with suppress(OSError):  # some file systems have no permissions
            staged.chmod(mode)
        staged.replace(path)
    with suppress(OSError):  # and some cannot flush a folder
        _flush(path.parent)


def remove_leftovers(folder: Path) -> None:
    """Delete what killed writers left. Only for a folder in which nobody else is writing."""
    for leftover in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def reason(error: BaseException) -> str:
    """Return an error's cause in words, without the number and file name that an OSError adds."""
    if isinstance(error, MemoryError) and not str(error).startswith(_NO_MEMORY):
        return f"{_NO_MEMORY} ({error})" if str(error) else _NO_MEMORY
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class MissingPackageError(EscapedError, ImportError):
    """An extra is not installed."""


def needed(module: str, package: str, purpose: str) -> Any:
    """Import an optional module, or raise an error that says which package to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(f"{purpose} needs the package {package}: pip install {package}") from error
