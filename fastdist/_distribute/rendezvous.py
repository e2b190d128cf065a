"""Several replicas on one rank: a thread each, with the caller as their coordinator.

Each replica reports that it is done, has failed, or has reached a meeting. Once all have reported, the
coordinator holds the meeting or ends the run. So it sees a replica that went another way, where a barrier
would wait for ever.
"""

import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastdist._comm.errors import Deadline, default_timeout, disagreement, naming


class _Cancelled(BaseException):
    """Unwinds a replica whose run has failed elsewhere. `except Exception` does not stop it."""


@dataclass(frozen=True, slots=True)
class Meeting:
    what: str
    subject: object  # the same object on every replica
    action: Callable[[list[Any]], Any]  # replica 0's is called, once, with every replica's payload
    payload: Any


@dataclass(frozen=True, slots=True)
class _Outcome:
    result: Any = None
    error: BaseException | None = None


class _Line(threading.local):
    """A replica thread's connection to its coordinator."""

    index: int
    inbox: queue.SimpleQueue[Any]
    reports: queue.SimpleQueue[Any]


_line = _Line()


def meet(meeting: Meeting) -> Any:
    """From a replica's thread: wait for the others, and return the action's result."""
    _line.reports.put((_line.index, meeting))
    reply = _line.inbox.get()
    if reply is None:
        _line.inbox.put(None)  # the crew is dismissed: every later wait must see that too
    if reply is None or reply.error is not None:
        raise _Cancelled
    return reply.result


def _serve(index: int, inbox: queue.SimpleQueue[Any], reports: queue.SimpleQueue[Any]) -> None:
    _line.index, _line.inbox, _line.reports = index, inbox, reports
    while (job := inbox.get()) is not None:
        reports.put((index, _attempt(job, index)))
        del job  # it refers to the strategy, whose collection ends this thread


def _attempt(function: Callable[..., Any], *args: Any) -> _Outcome:
    try:
        return _Outcome(function(*args))
    except BaseException as error:
        return _Outcome(error=error)


def _dismiss(inboxes: Sequence[queue.SimpleQueue[Any]]) -> None:
    for inbox in inboxes:
        inbox.put(None)


class Crew:
    """Persistent threads for the replicas whose ids are `ranks`."""

    def __init__(self, ranks: range) -> None:
        self._ranks, self._pid = ranks, os.getpid()
        self._timeout = default_timeout()
        self._reports: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in ranks]
        self._dismiss = weakref.finalize(self, _dismiss, self._inboxes)
        for index, inbox in enumerate(self._inboxes):
            arguments = (index, inbox, self._reports)
            threading.Thread(
                target=_serve, args=arguments, name=f"replica-{ranks[index]}", daemon=True
            ).start()

    @property
    def usable(self) -> bool:
        return self._dismiss.alive and self._pid == os.getpid()

    def run(self, job: Callable[[int], Any]) -> list[Any]:
        """Call `job(index)` on every thread. The first replica's exception is raised as it is."""
        try:
            outcome = self._coordinate(job)
        except BaseException:
            # Interrupted, or past the deadline: some thread is still busy, so these cannot be used again.
            self._dismiss()
            raise
        if outcome.error is not None:
            raise outcome.error
        return outcome.result

    def _coordinate(self, job: Callable[[int], Any]) -> _Outcome:
        for inbox in self._inboxes:
            # A new thread would not see the caller's context variables, np.errstate among them.
            context = contextvars.copy_context()
            inbox.put(lambda index, context=context: context.run(job, index))
        while True:
            reports = self._collect([None] * len(self._ranks))
            error = self._fault(reports)
            if error is None and isinstance(reports[0], _Outcome):
                return _Outcome([report.result for report in reports])
            reply = (
                _Outcome(error=error) if error else _attempt(reports[0].action, [r.payload for r in reports])
            )
            if reply.error is not None:
                self._cancel(reports, reply)
                return reply
            for inbox in self._inboxes:
                inbox.put(reply)

    def _collect(self, reports: list[Any]) -> list[Any]:
        """Wait for the replicas whose report is None."""
        deadline = None
        while None in reports:
            try:
                index, reports[index] = self._reports.get(timeout=0.1)
            except queue.Empty:
                deadline = deadline or self._deadline(reports)
                if deadline is not None:
                    deadline.check()
        return reports

    def _deadline(self, reports: list[Any]) -> Deadline | None:
        """Replicas may compute for as long as they like, while nobody waits for them."""

        def late() -> str:
            return naming(
                "replica", [rank for rank, r in zip(self._ranks, reports, strict=True) if r is None]
            )

        for rank, report in zip(self._ranks, reports, strict=True):
            if isinstance(report, Meeting) or (report is not None and report.error is not None):
                what = report.what if isinstance(report, Meeting) else f"raising {report.error!r}"
                return Deadline(what, self._timeout, f"replica {rank}", late)
        return None

    def _fault(self, reports: list[Any]) -> BaseException | None:
        doings = []
        for report in reports:
            if isinstance(report, _Outcome):
                if report.error is not None:
                    return report.error
                doings.append("the end of the function")
            elif isinstance(reports[0], Meeting) and report.subject is not reports[0].subject:
                doings.append(f"{report.what} (on another object)")
            else:
                doings.append(report.what)
        return (
            disagreement("replica", zip(self._ranks, doings, strict=True)) if len(set(doings)) > 1 else None
        )

    def _cancel(self, reports: list[Any], reply: _Outcome) -> None:
        while waiting := [index for index, report in enumerate(reports) if isinstance(report, Meeting)]:
            for index in waiting:
                reports[index] = None
                self._inboxes[index].put(reply)
            self._collect(reports)
