"""The errors of this package, and how one member's error becomes everyone's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastdist._comm import Group


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, or is missing, damaged, too new or made for other objects.

    Examples
    --------
    >>> import fastdist as fd
    >>> try:
    ...     fd.load_checkpoint("absent.safetensors")
    ... except fd.CheckpointError as error:
    ...     print(error)
    cannot read absent.safetensors: No such file or directory
    """

    __module__ = "fastdist"


class DataError(ValueError):
    """A data file cannot be used as it is."""


def reason(error: BaseException) -> str:
    """The cause in words, without the number and file name that an OSError adds."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def gather_json(group: Group, value: Any) -> list[Any]:
    """Every member's value, in rank order."""
    line = np.frombuffer(f"{json.dumps(value)}\n".encode(), np.uint8)
    return [json.loads(text) for text in group.all_gather(line).tobytes().splitlines()]


@contextmanager
def failing_together(group: Group, *kinds: type[Exception]) -> Iterator[None]:
    """If the block raises one of `kinds` on any member, raise it on all. The block must not communicate."""
    own, report = None, None
    try:
        yield
    except kinds as error:
        own, report = error, [[isinstance(error, kind) for kind in kinds].index(True), str(error)]
    for rank, failure in enumerate(gather_json(group, report)):
        if failure is not None:
            kind, message = failure
            raise own or kinds[kind](f"on rank {rank}: {message}" if rank else message)
