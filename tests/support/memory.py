"""Running short of memory without filling the machine."""

import contextlib
import gc
import resource
import sys
from pathlib import Path

import pytest

needs_rlimits = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


@contextlib.contextmanager
def room_for(size):
    """Allow the block only `size` more bytes of address space. With None, nothing changes.

    Whatever malloc reserves or gives back changes the room, and glibc does both by up to 64 MiB. A test with
    a tighter margin needs a process of its own, with MALLOC_ARENA_MAX and MALLOC_MMAP_THRESHOLD_ set.
    """
    before = resource.getrlimit(resource.RLIMIT_AS)
    if size is not None:
        gc.collect()
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + int(size), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
