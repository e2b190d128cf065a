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
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def map(self, size: int, offset: int = 0) -> NDArray[np.uint8]:
        """Return some of its bytes, which outlast this object. They are zero until written."""
        return np.frombuffer(mmap.mmap(self.descriptor, size, offset=offset), np.uint8)


def open_shared(size: int, me: int, leader: int, gather: GatherJson) -> SharedFile | None:
    """Open the file that the member `leader` makes, or return None if this member cannot. A collective."""
    file = offer = None
    name = f"fastdist-{uuid.uuid4().hex}"
    if me == leader and (descriptor := _memfd_create(name.encode(), _MFD_CLOEXEC)) >= 0:
        with contextlib.suppress(OSError):
            os.ftruncate((made := SharedFile(descriptor)).descriptor, size)
            file, offer = made, (f"/proc/{os.getpid()}/fd/{descriptor}", name)
    offer = gather(offer)[leader]
    with contextlib.suppress(OSError):
        # In another container, that process number may be a stranger's.
        if offer and me != leader and offer[1] in os.readlink(offer[0]):
            file = SharedFile(os.open(offer[0], os.O_RDWR))
    return file


def shared_zeros(
    size: int, me: int, leader: int, gather: GatherJson, keep: Callable[[SharedFile], object] = id
) -> NDArray[np.uint8] | None:
    """Return bytes that the members with one `leader` share; None on all if any has none. A collective.

    `keep` is given the file, and may raise OSError to refuse it.
    """
    memory = None
    if file := open_shared(size, me, leader, gather):
        with contextlib.suppress(OSError):
            keep(file)
            memory = file.map(size)
    return memory if all(gather(memory is not None)) else None
