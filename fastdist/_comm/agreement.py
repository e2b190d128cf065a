"""How members share small facts, and how one member's error becomes everyone's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastdist._comm.group import Group, OverPrimitives
from fastdist._util.files import reason


class OutOfMemoryError(MemoryError):
    """One that every member of a group raises."""


def gather_json(group: Group, value: Any) -> list[Any]:
    """Return every member's value, in rank order."""
    return OverPrimitives(group).gather_json(value, "a comparison of the members' settings")


@contextmanager
def failing_together(group: Group, *kinds: type[Exception]) -> Iterator[None]:
    """If the block raises one of `kinds` on any member, or runs out of memory, raise that on all.

    The block must not communicate.
    """
    own: Exception | None = None
    report, kinds = None, (*kinds, OutOfMemoryError)
    try:
        try:
            yield
        except MemoryError as error:
            raise OutOfMemoryError(reason(error)) from error
    except kinds as error:
        own, report = error, [[isinstance(error, kind) for kind in kinds].index(True), str(error)]
    for rank, failure in enumerate(gather_json(group, report)):
        if failure is not None:
            kind, message = failure
            raise own or kinds[kind](f"on rank {rank}: {message}" if rank else message)
