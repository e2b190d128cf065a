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
    """Notes SIGUSR1 and SIGTERM while it is entered. Only the main thread can listen for them.

    A block inside another shares what the outer one notes, so that a signal stops both runs.
    """

    def __init__(self, *, listening: bool = True) -> None:
        self._listening = listening and threading.current_thread() is threading.main_thread()
        self._received = [0]  # the signal's number, in a list so that nested blocks can share it
        self._previous: dict[int, Any] = {}
        self._interval = self._steps_to_poll = 1
        self._polled_at = time.perf_counter()

    def __enter__(self) -> Self:
        if not self._listening:
            return self
        for number in _STOP_SIGNALS:
            handler = signal.getsignal(number)
            if isinstance(handler, StopSignals):
                self._received = handler._received
            elif handler is not None:  # one that Python did not install could not be put back
                self._previous[number] = signal.signal(number, self)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def __call__(self, number: int, frame: object) -> None:
        self._received[0] = number

    def agreed(self, group: Group, *, now: bool = False) -> str | None:
        """Return the name of a signal that any rank has had, or None. All ranks call this after each step.

        The ranks confer only every few steps. Each time they also share how long those took, so that
        all choose the same step for the next time. With `now`, they confer at once.
        """
        self._steps_to_poll -= 1
        if self._steps_to_poll and not now:
            return None
        moment = time.perf_counter()
        number, seconds = group.all_reduce(np.array([self._received[0], moment - self._polled_at]), "max")
        if seconds < _POLL_SECONDS / 2:
            self._interval *= 2
        elif seconds > _POLL_SECONDS:
            self._interval = max(1, self._interval // 2)
        self._steps_to_poll, self._polled_at = self._interval, moment
        return signal.Signals(int(number)).name if number else None
