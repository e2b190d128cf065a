"""Devices and their streams. Each device has one stream."""

import collections
import os
import threading
import types
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

# What made the host wait, and what was queued for a GPU (kernels, fills and copies), in order. Tests read
# and clear these.
waits, launches = [], []
contexts = set()  # the GPUs that this process has selected or used
pinned = collections.deque(maxlen=100)  # the sizes of the latest pinned buffers
mapped = {}  # the pinned buffers, which any kernel may touch

_thread = threading.local()


class CUDARuntimeError(RuntimeError):
    pass


def _count():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return len(_streams)


def current():
    """A new thread starts on device 0, without a context."""
    return getattr(_thread, "device", 0)


def select(device):
    """Since CUDA 12, this creates a context."""
    if not 0 <= device < _count():
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    _thread.device = device
    contexts.add(device)


class Device:
    def __init__(self, device=None):
        self.id = current() if device is None else int(device)

    def use(self):
        select(self.id)

    def __enter__(self):
        before = current()
        select(self.id)
        vars(_thread).setdefault("before", []).append(before)
        return self

    def __exit__(self, *error):
        select(_thread.before.pop())

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def synchronize(self):
        with self:
            _streams[self.id].synchronize()


class Stream:
    """Work runs at once, except what is delayed, which runs as late as a GPU could run it."""

    ptr = 0

    def __init__(self):
        self._before_more_work, self._before_a_wait_ends = collections.deque(), collections.deque()
        self._lock = threading.RLock()
        self.busy = False

    def delay_kernel(self, work):
        self._before_more_work.append(work)
        self.busy = True

    def delay_copy_to_host(self, work):
        self._before_a_wait_ends.append(work)

    def catch_up(self):
        """Call it before any new work."""
        select(current())
        with self._lock:
            self.busy = True
            while self._before_more_work:
                self._before_more_work.popleft()()

    def synchronize(self, reason="synchronize"):
        waits.append(reason)
        with self._lock:
            self.catch_up()
            while self._before_a_wait_ends:
                self._before_a_wait_ends.popleft()()
            self.busy = False


_streams = [Stream(), Stream()]


def get_current_stream(device_id=-1):
    return _streams[current() if device_id == -1 else device_id]


def exposed():
    """By address, the memory whose address this thread has asked for: what its kernels may touch."""
    return vars(_thread).setdefault("exposed", {})


def expose(values, device, table=None):
    owner, table = values, exposed() if table is None else table
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    address = values.ctypes.data
    forget = weakref.ref(owner, lambda dead: table.get(address, [0])[0] is dead and table.pop(address))
    table[address] = (forget, device, byte_bounds(values))
    return address


class MemoryPointer:
    def __init__(self, memory, offset):
        self.bytes, self.device_id, self._memory = memory.bytes[offset:], memory.device_id, memory

    ptr = property(lambda self: expose(self.bytes, self.device_id))


def alloc(size):
    select(current())
    return MemoryPointer(types.SimpleNamespace(bytes=np.full(size, 0xFF, np.uint8), device_id=current()), 0)


def alloc_pinned_memory(size):
    select(current())
    pinned.append(size)
    memory = np.full(size, 0xFF, np.uint8)
    expose(memory, None, mapped)
    return memoryview(memory)


driver = types.SimpleNamespace(ctxGetCurrent=lambda: int(hasattr(_thread, "device")))
runtime = types.SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDevice=current,
    getDeviceCount=_count,
    getDeviceProperties=lambda index: {"name": b"an emulated GPU", "multiProcessorCount": 3},
)
