"""How members share small facts, and how one member's error becomes everyone's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastdist._comm.group import Group, OverPrimitives
from fastdist._util.files import reason


class OutOfMemoryError(MemoryError):
    """A MemoryError that every member of a group raises together."""


def gather_json(group: Group, value: Any) -> list[Any]:
    """Return every member's value, in rank order."""
    return OverPrimitives(group).gather_json(value, "a comparison of the members' settings")


@contextmanager
def failing_together(group: Group, *kinds: type[Exception]) -> Iterator[None]:
    """If the block raises one of `kinds` on any member, or runs out of memory, raise that on all.

    The block must not communicate.
    """
    kinds = (*kinds, OutOfMemoryError)
    own_error: Exception | None = None
    own_report = None
    try:
        try:
            yield
        except MemoryError as error:
            raise OutOfMemoryError(reason(error)) from error
    except kinds as error:
        own_error = error
        kind_index = next(index for index, kind in enumerate(kinds) if isinstance(error, kind))
        own_report = [kind_index, str(error)]

    reports = gather_json(group, own_report)
    if own_error is not None:
        raise own_error
    for rank, report in enumerate(reports):
        if report is not None:
            kind_index, message = report
            raise kinds[kind_index](f"on rank {rank}: {message}" if rank else message)
