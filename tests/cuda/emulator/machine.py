"""Compiles CUDA source for the host, and launches its kernels on machine.cpp."""

import ctypes
import fcntl
import functools
import hashlib
import platform
import re
import subprocess
import threading
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = (HERE.parents[2] / "build" / "emulator").resolve()
COMPILER = "g++"
# CuPy's compiler fuses multiply-adds wherever it can. GCC looks for them only among its expensive passes.
FUSING = ("-ffp-contract=fast", "-fexpensive-optimizations", *["-mfma"] * (platform.machine() == "x86_64"))

_lock = threading.Lock()  # the machine has one set of fibers


class KernelFault(RuntimeError):
    """A kernel did what is undefined on a GPU."""


def _build(source, flags, *libraries):
    """Ranks and later runs share the result."""
    name = hashlib.sha256(repr((source, flags, libraries)).encode()).hexdigest()[:24]
    library, compiled = CACHE / f"{name}.so", CACHE / f"{name}.o"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile("-std=c++17", "-fPIC", *flags, "-c", "-x", "c++", "-", "-o", compiled, source=source)
            _compile("-shared", "-Wl,-Bsymbolic", compiled, *libraries, "-o", library.with_suffix(".new"))
            library.with_suffix(".new").rename(library)
            compiled.unlink()
    return library


def _compile(*arguments, source=None):
    done = subprocess.run([COMPILER, *arguments], input=source, capture_output=True, text=True, timeout=300)
    if done.returncode != 0:
        raise RuntimeError(f"The emulator's compiler failed:\n{done.stderr}")


@functools.cache
def _machine():
    path = _build((HERE / "machine.cpp").read_text(), ("-O2", "-fvisibility=protected"))
    launch = ctypes.CDLL(path).launch
    launch.restype = ctypes.c_char_p
    return path, launch


def kernel_names(source):
    return re.findall(r"^KERNEL (\w+)\(", source, re.MULTILINE)


class Module:
    def __init__(self, source):
        exports = "".join(f"EXPORT({name})\n" for name in kernel_names(source))
        text = "\n".join([(HERE / "cuda.h").read_text(), source, exports])
        flags = ("-O1", "-fsanitize=thread,alignment", "-fno-strict-aliasing", "-fno-exceptions", *FUSING)
        self._library = library = ctypes.CDLL(_build(text, flags, _machine()[0]))
        library.shared_memory_start.restype = library.shared_memory_stop.restype = ctypes.c_size_t
        self._shared = (library.shared_memory_start(), library.shared_memory_stop())

    def launch(self, name, blocks, threads, argument, ranges):
        """`ranges` are the (start, stop) addresses that the kernel may touch."""
        size = getattr(self._library, f"size_of_{name}")()
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0):
            raise KernelFault(f"{name}: {blocks} blocks of {threads} threads")
        if not size == len(argument) <= 4096:
            raise KernelFault(f"{name}: an argument of {len(argument)} bytes for a struct of {size}")
        bounds = [address for pair in (self._shared, *ranges) for address in pair]
        table = (ctypes.c_size_t * len(bounds))(*bounds)
        with _lock:
            function = getattr(self._library, f"call_{name}")
            fault = _machine()[1](function, argument, size, blocks, threads, table, len(bounds) // 2)
        if fault is not None:
            raise KernelFault(f"{name}: {fault.decode()}")


module = functools.cache(Module)
