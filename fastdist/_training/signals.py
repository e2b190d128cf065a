"""Turning a signal on any rank into a stop at the same step on all."""

import signal
import threading
import time
from typing import Any, Self

import numpy as np

from fastdist._comm import Group

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
_POLL_SECONDS = 0.03  # Open MPI kills its ranks 0.25 s after SIGTERM


class StopSignals:
    """While entered, SIGUSR1 and SIGTERM are only noted. Only the main thread can listen for them.

    In a `command`, Ctrl-C also ends the process at once.
    """

    def __init__(self, *, listening: bool = True, command: bool = False) -> None:
        self._listening = listening and threading.current_thread() is threading.main_thread()
        self._command = command
        self._received = 0
        self._previous: dict[int, Any] = {}
        self._interval = self._steps_to_poll = 1
        self._polled_at = time.perf_counter()

    def __enter__(self) -> Self:
        if not self._listening:
            return self
        # A handler that Python did not install could not be put back.
        numbers = [
            number for number in _STOP_SIGNALS if self._command or signal.getsignal(number) is not None
        ]
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        if self._command and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            # Python's handler would wait for a kernel to return, and there is nothing to tidy up.
            self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_DFL)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def release(self) -> None:
        """For a command with nothing to save: the signals act as usual, one that has already come too."""
        for number in self._previous:
            signal.signal(number, signal.SIG_DFL)
        if self._received:
            signal.raise_signal(self._received)

    def agreed(self, group: Group) -> str | None:
        """Call after each step on all ranks: gives the signal's name on all, if any of them has had one.

        The ranks confer only every few steps. Each time they also share how long those took, so that
        all choose the same step for the next time.
        """
        self._steps_to_poll -= 1
        if self._steps_to_poll:
            return None
        now = time.perf_counter()
        number, seconds = group.all_reduce(np.array([self._received, now - self._polled_at]), "max")
        self._interval = 2 * self._interval if seconds < _POLL_SECONDS / 2 else self._interval
        self._interval = max(1, self._interval // 2) if seconds > _POLL_SECONDS else self._interval
        self._steps_to_poll, self._polled_at = self._interval, now
        return signal.Signals(int(number)).name if number else None

    def _note(self, number: int, frame: object) -> None:
        self._received = number
