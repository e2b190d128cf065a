"""How a program that runs on several ranks reports an error: in one line, from one rank."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from fastdist._checkpoint import CheckpointError
from fastdist._comm import Group, agreement, failure, resolve_group
from fastdist._data.errors import DataError
from fastdist._model.errors import RunError, SettingError
from fastdist._util.files import MissingPackageError, reason
from fastdist._util.threads import get_num_threads
from fastdist._util.wording import escaped, setting, spelled_by

# fastdist's collectives raise these on all ranks at once, so one rank can speak for all.
_SHARED_ERRORS = (SettingError, RunError, CheckpointError, DataError, MissingPackageError)


def run_program(
    main: Callable[[], int | None], *, name: str, spelling: Callable[[str, Any], str] | None = None
) -> int:
    """Call `main` on every rank, report its warnings and errors in one line each, and return an exit status.

    A collective. An error about the settings, the data, a file or the memory is printed once, without a
    traceback, and gives the status 1. Any other exception is left alone. Raise your own `SettingError` or
    `RunError` on all ranks, or else within `failing_together`.

    Parameters
    ----------
    main : function
        Takes no arguments, and returns the exit status, or None for 0.
    name : str
        The program's name, which starts each line.
    spelling : function, optional
        ``spelling(argument, value)`` returns what your users would type for one of fastdist's arguments,
        such as "--batch-size 64". `value` is None if a message names only the argument.

    Examples
    --------
    >>> def main():
    ...     fd.load_data("absent.csv", "kind")
    >>> fd.run_program(main, name="sorter")  # sorter: error: cannot read absent.csv: No such file ...
    1
    """
    with contextlib.ExitStack() as stack:
        if spelling is not None:
            stack.enter_context(spelled_by(spelling))
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = functools.partial(_show_warning, name)
        try:
            group = resolve_group("auto")
            get_num_threads()
        except (RuntimeError, TypeError, ValueError) as error:
            # A bad launch or environment: the ranks cannot confer, so each speaks for itself.
            _print_line(f"{name}: error: {error}")
            return 1
        return _status_of(main, name, group)


@contextlib.contextmanager
def failing_together(*kinds: type[Exception], comm: Any = "auto") -> Iterator[None]:
    """Raise on every rank an error that a block raises on any rank. A collective.

    The block must not communicate. It shares the errors that `run_program` reports, and any other `kinds`,
    each of which must be made from one message.

    Examples
    --------
    >>> try:
    ...     with fd.failing_together(OSError):
    ...         if fd.world().rank == 0:
    ...             open("absent/notes.txt", "w")
    ... except OSError:
    ...     print("every rank is here")
    every rank is here
    """
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(f"kinds has {kind!r}, but must be classes of exceptions.")
    with agreement.failing_together(resolve_group(comm), *_SHARED_ERRORS, *kinds):
        yield


def _status_of(main: Callable[[], int | None], name: str, group: Group) -> int:
    try:
        return main() or 0
    except _SHARED_ERRORS as error:
        line = f"{name}: error: {error}"
    except MemoryError as error:
        line = (
            f"{name}: error: {reason(error)}. Start fewer ranks on each host or, in training, lower "
            f"{setting('batch_size')} or {setting('image_size')}."
        )
        others_are_waiting = group.size > 1 and not isinstance(error, agreement.OutOfMemoryError)
        if others_are_waiting:
            _print_line(line)
            failure.abort("ran out of memory")
    if group.rank == 0:
        _print_line(line)
    group.barrier()  # a launcher may kill rank 0 as soon as another has failed
    return 1


def _show_warning(name: str, message: Warning | str, *details: Any, **more: Any) -> None:
    _print_line(f"{name}: warning: {message}")


def _print_line(line: str) -> None:
    print(escaped(line), file=sys.stderr, flush=True)
