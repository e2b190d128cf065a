"""The ranks of a process group that share a host."""

import os
from collections.abc import Callable
from pathlib import Path

from fastdist._comm.errors import naming
from fastdist._comm.memory import SharedFile


class RankLeftError(Exception):
    """Some ranks of this host have left. The error's text names them."""


def host_name() -> str | None:
    """Return a name shared by the processes that can open each other's files in /proc. None off Linux."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    except OSError:
        return None


class Presence:
    """Detects the ranks of a host that have left.

    Each rank locks one byte of a shared file. The system releases that lock however the process ends.
    """

    def __init__(self, ranks: list[int], me: int, poll: Callable[[], None]) -> None:
        self._ranks = ranks
        self._place = ranks.index(me)
        self._poll = poll
        self._file: SharedFile | None = None
        self._gone: list[int] = []

    def enter(self, file: SharedFile) -> None:
        """Take this rank's lock in the shared file."""
        self._file = file
        self._lock(self._place, os.F_TLOCK)

    def poll(self) -> None:
        """Raise `RankLeftError` if the previous call found a rank gone."""
        # One call late: a rank may have come to the meeting and then left, since the caller last looked.
        if self._gone:
            raise RankLeftError(naming("rank", self._gone))
        self._gone = [rank for place, rank in enumerate(self._ranks) if self._has_left(place)]
        self._poll()

    def leave(self) -> None:
        """Let the others see this rank as gone."""
        self._file = None  # closing it releases the lock

    def _has_left(self, place: int) -> bool:
        try:
            self._lock(place, os.F_TEST)
        except OSError:
            return False
        return place != self._place

    def _lock(self, place: int, command: int) -> None:
        assert self._file is not None
        os.lseek(self._file.descriptor, place, os.SEEK_SET)
        os.lockf(self._file.descriptor, command, 1)
