"""NVIDIA's run-time compiler, from its wheel. It needs no driver; CuPy's own way of calling it does."""

import ctypes
import functools
import importlib.util
from pathlib import Path

import pytest


@functools.cache
def _library():
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    paths = sorted(path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*"))
    if not paths:
        pytest.skip("NVIDIA's NVRTC wheel (nvidia-cuda-nvrtc-cu12) is not installed")
    for builtins in paths[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)  # NVRTC opens it by name, and would not find it here
    return ctypes.CDLL(paths[0])


def _output(program, kind):
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def compile_for(architecture, source, options):
    """The cubin, the PTX and the log."""
    nvrtc, program = _library(), ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    try:
        words = [word.encode() for word in (f"-arch={architecture}", *options)]
        status = nvrtc.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))
        log = _output(program, "ProgramLog").rstrip(b"\0").decode()
        assert status == 0, log
        return _output(program, "CUBIN"), _output(program, "PTX").decode(), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
