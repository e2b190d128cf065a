"""What signals do to the command while no run is listening for them."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)


class HeldSignals:
    """Holds back SIGUSR1 and SIGTERM while MPI starts, so that an early one still saves a run."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._received: int | None = None

    def __enter__(self) -> Self:
        if _in_main_thread():
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) is not None:  # None is a handler that could not be put back
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pass_on(self) -> None:
        """Send a signal that was held back again, to the handler that has taken over."""
        if self._received is not None:
            signal.raise_signal(self._received)

    def release(self) -> None:
        """Let the signals end the process, even one that has already come."""
        for number in self._previous:
            signal.signal(number, signal.SIG_DFL)
        self.pass_on()

    def _note(self, number: int, frame: object) -> None:
        self._received = number


@contextlib.contextmanager
def ending_at_interrupt() -> Iterator[None]:
    """Let Ctrl-C end the process at once. Python's handler would wait for a kernel to return."""
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
