"""Several replicas on one rank: a thread each, with the caller as their coordinator.

Each replica reports that it is done, has failed, or has reached a meeting. Once all have reported, the
coordinator holds the meeting or ends the run. So it sees a replica that went another way, where a barrier
would wait for ever.
"""

import contextlib
import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastdist._comm.errors import CollectiveError, Deadline, default_timeout, disagreement, naming
from fastdist._util.threads import blas_capped, get_num_threads, limited_to

_POLL_SECONDS = 0.1


class _Cancelled(BaseException):
    """Unwinds a replica whose run has failed elsewhere. `except Exception` does not stop it."""


@dataclass(frozen=True, slots=True)
class Meeting:
    """A replica's report that it waits for the others, so that one action can be run for them all."""

    what: str
    subject: object  # the same object on every replica
    action: Callable[[list[Any]], Any]  # replica 0's is called, once, with every replica's payload
    payload: Any


@dataclass(frozen=True, slots=True)
class _ResultOrError:
    result: Any = None
    error: BaseException | None = None


class _Mailboxes(threading.local):
    """The queues between a replica's thread and its coordinator."""

    pid: int
    index: int
    inbox: queue.SimpleQueue[Any]
    reports: queue.SimpleQueue[Any]


_mailboxes = _Mailboxes()


def meet(meeting: Meeting) -> Any:
    """Wait for the other replicas, and return the action's result. Call it from a replica's thread."""
    if _mailboxes.pid != os.getpid():
        raise CollectiveError(
            f"A forked child of a replica called {meeting.what}, which only the replica can."
        )
    _mailboxes.reports.put((_mailboxes.index, meeting))
    reply = _mailboxes.inbox.get()
    if reply is None:
        _mailboxes.inbox.put(None)  # the threads are shut down: every later wait must see that too
    if reply is None or reply.error is not None:
        raise _Cancelled
    return reply.result


def _serve(index: int, inbox: queue.SimpleQueue[Any], reports: queue.SimpleQueue[Any]) -> None:
    """Run a replica's jobs on this thread, until None arrives."""
    _mailboxes.pid, _mailboxes.index = os.getpid(), index
    _mailboxes.inbox, _mailboxes.reports = inbox, reports
    while True:
        job = inbox.get()
        if job is None:
            return
        reports.put((index, _attempt(job, index)))
        del job  # it refers to the strategy, whose collection ends this thread


def _attempt(function: Callable[..., Any], *args: Any) -> _ResultOrError:
    try:
        return _ResultOrError(function(*args))
    except BaseException as error:
        return _ResultOrError(error=error)


def _shut_down(inboxes: Sequence[queue.SimpleQueue[Any]]) -> None:
    for inbox in inboxes:
        inbox.put(None)


class ReplicaThreads:
    """Persistent threads for the replicas whose ids are `ranks`. They start at the first run."""

    _inboxes: list[queue.SimpleQueue[Any]]  # empty while there are no threads

    def __init__(self, ranks: range) -> None:
        self._ranks = ranks
        self._reset()

    def run(self, job: Callable[[int], Any]) -> list[Any]:
        """Call `job(index)` on every thread. The first replica's exception is raised as it is."""
        if self._pid != os.getpid():
            self._reset()  # a forked child has no threads, and may have been handed a held lock
        threads = max(1, get_num_threads() // len(self._ranks))

        def job_with_share(index: int) -> Any:
            with limited_to(threads):
                return job(index)

        with self._turn(), blas_capped(threads):
            if not self._inboxes:
                self._start()
            try:
                outcome = self._coordinate(job_with_share)
            except BaseException:
                # Interrupted, or past the deadline: some thread is still busy, so these cannot be used again.
                self._shut_down()
                self._inboxes = []
                raise
        if outcome.error is not None:
            raise outcome.error
        return outcome.result

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._inboxes = []

    def _start(self) -> None:
        self._reports: queue.SimpleQueue[Any] = queue.SimpleQueue()
        inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in self._ranks]
        self._shut_down = weakref.finalize(self, _shut_down, inboxes)
        for index, rank in enumerate(self._ranks):
            arguments = (index, inboxes[index], self._reports)
            threading.Thread(target=_serve, args=arguments, name=f"replica-{rank}", daemon=True).start()
        self._inboxes = inboxes

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait for another thread's run to end, with a deadline: that run may be waiting for this thread."""
        deadline = Deadline("strategy.run", default_timeout(), "a thread", lambda: "another thread's run")
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            deadline.check()
        try:
            yield
        finally:
            self._lock.release()

    def _coordinate(self, job: Callable[[int], Any]) -> _ResultOrError:
        """Start the job on every thread, and hold the meetings until all are done or one has failed."""
        for inbox in self._inboxes:
            # A new thread would not see the caller's context variables, np.errstate among them.
            context = contextvars.copy_context()
            inbox.put(lambda index, context=context: context.run(job, index))
        while True:
            reports = self._collect([None] * len(self._ranks))
            error = self._first_error(reports)
            if error is None:
                error = self._disagreement(reports)
            if error is not None:
                reply = _ResultOrError(error=error)
            elif isinstance(reports[0], Meeting):
                reply = _attempt(reports[0].action, [report.payload for report in reports])
            else:
                return _ResultOrError([report.result for report in reports])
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
                index, report = self._reports.get(timeout=_POLL_SECONDS)
                reports[index] = report
            except queue.Empty:
                deadline = deadline or self._deadline(reports)
                try:
                    if deadline is not None:
                        deadline.check()
                except CollectiveError as late:
                    raise self._first_error(reports) or late from None
        return reports

    def _deadline(self, reports: list[Any]) -> Deadline | None:
        """Return a deadline if a replica is waiting or has failed. Until then, all may compute at leisure."""

        def late() -> str:
            busy = [rank for rank, report in zip(self._ranks, reports, strict=True) if report is None]
            return naming("replica", busy)

        for rank, report in zip(self._ranks, reports, strict=True):
            if isinstance(report, Meeting):
                return Deadline(report.what, default_timeout(), f"replica {rank}", late)
            if report is not None and report.error is not None:
                return Deadline(f"raising {report.error!r}", default_timeout(), f"replica {rank}", late)
        return None

    def _first_error(self, reports: list[Any]) -> BaseException | None:
        for rank, report in zip(self._ranks, reports, strict=True):
            error = report.error if isinstance(report, _ResultOrError) else None
            if error is not None and not isinstance(error, _Cancelled):
                error.add_note(f"It was raised in replica {rank}.")
                return error
        return None

    def _disagreement(self, reports: list[Any]) -> CollectiveError | None:
        """Return an error unless the replicas are all done, or all at the same meeting."""
        first = reports[0]

        def doing(report: Meeting | _ResultOrError) -> str:
            if isinstance(report, _ResultOrError):
                return "the end of the function"
            if (
                isinstance(first, Meeting)
                and report.what == first.what
                and report.subject is not first.subject
            ):
                return f"{report.what} (on another object)"
            return report.what

        doings = list(map(doing, reports))
        if len(set(doings)) == 1:
            return None
        return disagreement("replica", zip(self._ranks, doings, strict=True))

    def _cancel(self, reports: list[Any], reply: _ResultOrError) -> None:
        """Unwind the replicas that wait in a meeting, and in any that they reach as they unwind."""
        while True:
            waiting = [index for index, report in enumerate(reports) if isinstance(report, Meeting)]
            if not waiting:
                return
            for index in waiting:
                reports[index] = None
                self._inboxes[index].put(reply)
            self._collect(reports)
