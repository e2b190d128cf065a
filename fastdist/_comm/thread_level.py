"""Which threads may call MPI. The wrong one would corrupt it silently."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

LEVELS = ("single", "funneled", "serialized", "multiple")
_inside = threading.RLock()


def provided(mpi: Any) -> str:
    """Return the name of the thread level that MPI provides."""
    level = mpi.Query_thread()
    return next(name for name in LEVELS if getattr(mpi, f"THREAD_{name.upper()}") == level)


@contextlib.contextmanager
def respecting(level: str, mpi: Any, what: str) -> Iterator[None]:
    """Guard a block that calls MPI: raise if the thread level does not allow this thread to call it now."""
    if level == "multiple":
        yield
        return
    if level != "serialized" and not mpi.Is_thread_main():
        raise _refusal(f"A thread other than the one that started MPI called {what}", level)
    # Waiting instead could deadlock, as another rank's threads may come in the other order.
    if not _inside.acquire(blocking=False):
        raise _refusal(f"A thread called {what} while another was in a collective", level)
    try:
        yield
    finally:
        _inside.release()


def _refusal(event: str, level: str) -> RuntimeError:
    return RuntimeError(
        f"{event}, but MPI provides only the thread level {level!r}. Communicate from the main thread, or "
        "set MPI4PY_RC_THREAD_LEVEL=multiple, with an MPI that has it."
    )
