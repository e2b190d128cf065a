"""Jobs that meet now and then, on more threads than there are cores.

Each core has a lane of jobs, and one that stops wakes the next in its lane. So no thread wakes only to wait,
as a strategy's replicas would. The caller's thread has the first job, and alone communicates.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from fastdist._comm.errors import disagreement

_END = "the end of the pass"


class _Cancelled(BaseException):
    """Unwinds a job after another has failed. `except Exception` does not stop it."""


class _Report(NamedTuple):
    what: str
    value: Any
    error: BaseException | None = None


class _Place(threading.local):
    index = 0


class Lockstep:
    """Its threads last until `close`, since torch keeps caches for each."""

    def __init__(self) -> None:
        self.place = _Place()
        self._threads: list[threading.Thread] = []
        self._inboxes: list[queue.SimpleQueue[None]] = [queue.SimpleQueue()]
        self._message: Any = None  # the job, and then each meeting's result
        self._is_closing = False

    def run(self, job: Callable[[int], Any], count: int, cores: int) -> list[Any]:
        """Return `job(index)` for each index. A job's exception is raised as it is."""
        for index in range(len(self._inboxes), count):
            self._inboxes.append(queue.SimpleQueue())
            self._threads.append(threading.Thread(target=self._serve, args=(index,), daemon=True))
            self._threads[-1].start()
        self._reports, self._lanes = [_Report(_END, None)] * count, min(cores, count)
        context = contextvars.copy_context()  # with np.errstate
        try:
            self._wake(lambda index: context.copy().run(job, index))
            return self._collect(_Report(_END, job(0)))
        except _Cancelled as cancelled:
            (error,) = cancelled.args
            self.close()
        except BaseException:
            self.close()
            raise
        finally:
            self._reports, self._message = [], None
        raise error

    def meet(self, what: str, value: Any, action: Callable[[list[Any]], Any]) -> Any:
        """From a job: wait for the others, and return `action` of all their values."""
        if (index := self.place.index) == 0:
            self._wake(action(self._collect(_Report(what, value))))
        else:
            self._hand_on(index, _Report(what, value))
            if not self._wait(index):
                raise _Cancelled
        return self._message

    def close(self) -> None:
        self._is_closing = True
        for inbox in self._inboxes[1:]:
            inbox.put(None)
        for thread in self._threads:
            thread.join()
        self._threads, self._inboxes, self._is_closing = [], [queue.SimpleQueue()], False

    def _serve(self, index: int) -> None:
        self.place.index = index
        while self._wait(index):
            try:
                self._hand_on(index, _Report(_END, self._message(index)))
            except BaseException as error:
                self._hand_on(index, _Report(_END, None, error))

    def _wait(self, index: int) -> bool:
        """Return whether to go on."""
        if not self._is_closing:
            self._inboxes[index].get()
        return not self._is_closing

    def _wake(self, message: Any) -> None:
        self._message = message
        for inbox in self._inboxes[1 : self._lanes]:
            inbox.put(None)

    def _hand_on(self, index: int, report: _Report) -> None:
        self._reports[index], following = report, index + self._lanes
        self._inboxes[following if following < len(self._reports) else 0].put(None)

    def _collect(self, own: _Report) -> list[Any]:
        self._hand_on(0, own)
        for _ in range(self._lanes):
            self._inboxes[0].get()
        whats, values, errors = zip(*self._reports, strict=True)
        if error := next(filter(None, errors), None):
            raise _Cancelled(error)
        if len(set(whats)) > 1:
            raise _Cancelled(disagreement("replica", enumerate(whats)))
        return list(values)
