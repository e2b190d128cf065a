"""Collectives that hand GPU arrays straight to a CUDA-aware MPI.

mpi4py never waits for a CUDA stream, so each collective synchronizes before it calls MPI.
"""

import ctypes
import importlib.util
import itertools
import math
import os
import sys

import numpy as np
from mpi4py import MPI

from fastdist._backend import CPU, Array, backend_for
from fastdist._backend.arrays import as_bytes, copy_of, in_pieces
from fastdist._comm import launcher
from fastdist._comm.transports import exchange
from fastdist._comm.transports.base import Transport


def mpi_is_cuda_aware() -> bool:
    """Ask the MPI library whether it takes GPU memory. mpi4py does not wrap that call."""
    if MPI.get_vendor()[0] != "Open MPI" and MPI.Get_version() < (4, 0):
        return False  # MPICH 3.4 has a wrong assertion there, which ends the process
    try:
        return bool(ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support())
    except (OSError, AttributeError):
        return False


def can_go_direct() -> bool:
    """Return whether this rank may hand GPU arrays straight to MPI."""
    setting = launcher.switch("FASTDIST_CUDA_AWARE_MPI")
    if setting is not None:
        return setting
    # A GPU job may make its communicator before it imports CuPy.
    may_use_gpu = sys.modules.get("cupy") is not None or (
        os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("cupy") is not None
    )
    return may_use_gpu and mpi_is_cuda_aware()


class CudaAwareCollectives:
    """Each collective starts with a vote, and gives None unless every rank's array is on a GPU.

    It then uses MPI's blocking calls, the only ones for which Open MPI takes device memory; the vote has
    shown that all have arrived and agree.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm

    def reduce(self, transport: Transport, source: Array, target: Array, op: str, what: str) -> bool | None:
        # The transport's minimum and maximum treat NaN alike on all ranks; MPI's do not.
        if op != "sum" or not _vote(transport, source, what):
            return None
        with backend_for(source).activate():
            target[...] = source  # MPI_IN_PLACE is for all ranks or none
            backend_for(target).synchronize()
            for piece in in_pieces(target, exchange.MAX_COUNT):
                self._comm.Allreduce(MPI.IN_PLACE, piece)
        return True

    def gather(self, transport: Transport, array: Array, what: str) -> Array:
        backend = backend_for(array)
        counts = _vote(transport, array, what, len(array))
        row_bytes = math.prod(array.shape[1:]) * array.itemsize
        sizes = [count * row_bytes for count in counts]
        if not 0 < sum(sizes) <= exchange.MAX_COUNT:
            return None
        joined = backend.empty((sum(counts), *array.shape[1:]), array.dtype)
        starts = list(itertools.accumulate(sizes[:-1], initial=0))
        backend.synchronize()
        with backend.activate():
            self._comm.Allgatherv(as_bytes(array), [as_bytes(joined), (sizes, starts), MPI.BYTE])
        return joined

    def broadcast(self, transport: Transport, array: Array, root: int, what: str) -> Array:
        if not _vote(transport, array, what):
            return None
        backend, result = backend_for(array), copy_of(array)
        backend.synchronize()
        with backend.activate():
            for piece in in_pieces(as_bytes(result), exchange.MAX_COUNT):
                self._comm.Bcast(piece, root)
        return result


def _vote(transport: Transport, array: Array, what: str, rows: int = 0) -> list[int]:
    """Return the ranks' numbers of rows if every rank's array is on a GPU, and otherwise an empty list."""
    own = np.array([[backend_for(array) is not CPU, rows]], np.int64)
    on_gpu, counts = transport.gather(own, what).T
    return counts.tolist() if on_gpu.all() else []
