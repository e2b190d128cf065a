"""What ends a run. Each is raised on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdist._checkpoint.errors import CheckpointError
from fastdist._util.files import reason
from fastdist._util.wording import EscapedError


class SettingError(EscapedError, ValueError):
    """An argument cannot be used, or does not fit the others. It is a ValueError, and safe to print.

    Examples
    --------
    >>> try:
    ...     fd.fit(nn.Dense(1, 2), ([[0.0], [1.0]], [0, 1]), resume=True)
    ... except fd.SettingError as error:
    ...     print(error)
    resume needs out, the folder of the run.
    """


class RunError(EscapedError, RuntimeError):
    """A run cannot go on, as when it diverges or the disk is full. It is a RuntimeError, and safe to print.

    Examples
    --------
    >>> network, x = nn.Dense(1, 1, seed=0), np.ones((2, 1))
    >>> diverging = nn.SGD(network.parameters(), 1e30)
    >>> try:
    ...     fd.fit(network, (x, x), loss=nn.mean_squared_error, optimizer=diverging)
    ... except fd.RunError as error:
    ...     print(error)  # doctest: +ELLIPSIS
    Model: ...
    training turned non-finite at step ...
    """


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
