"""Devices and their streams. Each device has one stream."""

import collections
import os
import threading
import types

import numpy as np

# What made the host wait, and which kernels were launched, in order. Tests read and clear these.
waits, launches = [], []
pinned = collections.deque(maxlen=100)  # the sizes of the latest pinned buffers

_thread = threading.local()


class CUDARuntimeError(RuntimeError):
    pass


def _count():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return len(_streams)


def current():
    """A new thread starts on device 0."""
    return vars(_thread).setdefault("devices", [0])[-1]


class Device:
    def __init__(self, device=None):
        self.id = current() if device is None else int(device)

    def __enter__(self):
        if not 0 <= self.id < _count():
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        current()
        _thread.devices.append(self.id)
        return self

    def __exit__(self, *error):
        _thread.devices.pop()

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def synchronize(self):
        _streams[self.id].synchronize()


class Stream:
    """Work runs at once, except what is delayed, which runs as late as a GPU could run it."""

    ptr = 0

    def __init__(self):
        self._before_more_work, self._before_a_wait_ends = collections.deque(), collections.deque()
        self._lock = threading.RLock()
        self.waits, self.busy = 0, False

    def delay_kernel(self, work):
        self._before_more_work.append(work)
        self.busy = True

    def delay_copy_to_host(self, work):
        self._before_a_wait_ends.append(work)

    def catch_up(self):
        """Call it before any new work."""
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
            self.waits, self.busy = self.waits + 1, False

    def record(self):
        return Event(self)


class Event:
    def __init__(self, stream):
        self._stream, self._waits = stream, stream.waits

    @property
    def done(self):
        return self._stream.waits > self._waits

    def synchronize(self):
        self._stream.synchronize("event")


_streams = [Stream(), Stream()]


def get_current_stream(device_id=-1):
    return _streams[current() if device_id == -1 else device_id]


def alloc(size):
    return types.SimpleNamespace(bytes=np.full(size, 0xFF, np.uint8), device_id=current())


def alloc_pinned_memory(size):
    pinned.append(size)
    return memoryview(np.full(size, 0xFF, np.uint8))


runtime = types.SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDevice=current,
    getDeviceCount=_count,
    getDeviceProperties=lambda index: {"name": b"an emulated GPU"},
)
