"""Memory that the processes of a host share, for transports, optimizers and data alike.

It is a file with no name, so nothing is ever left behind and the size of /dev/shm does not limit it. The
system takes it back when the last array over it has gone.
"""

import contextlib
import ctypes
import mmap
import os
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

GatherJson: TypeAlias = Callable[[Any], list[Any]]  # a collective: every member's value, in order

_MFD_CLOEXEC = 1
# Only Linux has it, and conda's builds of Python lack os.memfd_create even there.
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", lambda *_: -1)


class SharedFile:
    """An open file of shared memory. Its descriptor is closed when this object is collected."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def map(self, size: int, offset: int = 0) -> NDArray[np.uint8]:
        """Return some of its bytes, which outlast this object. They are zero until written."""
        return np.frombuffer(mmap.mmap(self.descriptor, size, offset=offset), np.uint8)


def open_shared(size: int, me: int, leader: int, gather: GatherJson) -> SharedFile | None:
    """Open the file that the member `leader` makes, or return None if this member cannot. A collective."""
    file = address = None
    if me == leader:
        name = f"fastdist-{uuid.uuid4().hex}"
        file = _create(name, size)
        if file is not None:
            address = (f"/proc/{os.getpid()}/fd/{file.descriptor}", name)
    address = gather(address)[leader]
    if me == leader or address is None:
        return file
    path, name = address
    with contextlib.suppress(OSError):
        # In another container, that process number may be a stranger's.
        if name in os.readlink(path):
            return SharedFile(os.open(path, os.O_RDWR))
    return None


def _create(name: str, size: int) -> SharedFile | None:
    descriptor = _memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        return None
    file = SharedFile(descriptor)
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        return None
    return file


def shared_zeros(
    size: int, me: int, leader: int, gather: GatherJson, keep: Callable[[SharedFile], object] = id
) -> NDArray[np.uint8] | None:
    """Return zeroed bytes that the members with the same `leader` share. A collective.

    If any member cannot map them, every member gets None. `keep` is called with the file, and may raise
    OSError to refuse it.
    """
    memory = None
    file = open_shared(size, me, leader, gather)
    if file is not None:
        with contextlib.suppress(OSError):
            keep(file)
            memory = file.map(size)
    return memory if all(gather(memory is not None)) else None
