"""Collectives of device arrays. test_collectives.py runs these on every rank."""

import functools
from unittest import mock

import ml_dtypes
import numpy as np

import fastdist as fd
from fastdist._backend import CPU, backend_for, backend_named


def gpu():
    return backend_named("gpu", fd.world().rank)


def is_emulated():
    return "emulated" in gpu().xp.__version__


@functools.cache
def communicators():
    """One that stages and, if MPI can, one that does not. Any MPI can read an emulated GPU's memory."""
    from mpi4py import MPI

    from fastdist._comm.transports import device_buffers

    made = {}
    for aware in sorted({False, is_emulated() or device_buffers.mpi_is_cuda_aware()}):
        with mock.patch.object(device_buffers, "mpi_is_cuda_aware", return_value=aware):
            made["direct" if aware else "staged"] = fd.Communicator(MPI.COMM_WORLD)
    return made


def filled_late(values):
    """A device array that a slow kernel has yet to fill."""
    cupy = gpu().xp
    with gpu().activate():
        array, source = cupy.zeros(values.shape, values.dtype), cupy.asarray(values)
        if is_emulated():
            cupy.cuda.get_current_stream().delay_kernel(lambda: cupy.copyto(array, source))
        else:
            spin = "for (long long start = clock64(); clock64() - start < 200000000;) {}"
            cupy.RawKernel(f'extern "C" __global__ void spin() {{ {spin} }}', "spin")((1,), (1,), ())
            array[...] = source
    return array


def assert_holds(array, backend, wanted):
    assert backend_for(array) is backend
    found = backend.to_host(array)
    assert (found.shape, found.dtype, found.tobytes()) == (wanted.shape, wanted.dtype, wanted.tobytes())


def run_collectives(comm, put, backend, dtype=np.float32):
    parts = [(np.arange(15).reshape(5, 3) + 2 * rank).astype(dtype) for rank in range(comm.size)]
    mine = parts[comm.rank]
    assert_holds(comm.all_reduce(put(mine)), backend, sum(parts[1:], parts[0]))
    assert_holds(comm.all_reduce(put(mine), "max"), backend, parts[-1])
    array = put(mine)
    assert_holds(comm.all_reduce(array, out=array), backend, sum(parts[1:], parts[0]))
    joined = np.concatenate([part[: 2 * rank] for rank, part in enumerate(parts)])
    assert_holds(comm.all_gather(put(mine[: 2 * comm.rank])), backend, joined)
    assert_holds(comm.broadcast(put(mine), root=1), backend, parts[1])
    assert_holds(comm.broadcast(put(mine[0, 0, ...])), backend, parts[0][0, 0, ...])
    for collective in (comm.all_reduce, comm.all_gather, comm.broadcast):
        assert_holds(collective(put(mine[:0])), backend, mine[:0])


def check_a_buffer_is_read_only_after_its_kernel_has_filled_it():
    for comm in communicators().values():
        run_collectives(comm, filled_late, gpu())


def check_every_dtype():
    for comm in communicators().values():
        for dtype in (np.float64, np.float16, ml_dtypes.bfloat16, np.int32):
            run_collectives(comm, gpu().put, gpu(), dtype)


def check_ranks_may_mix_devices():
    for comm in communicators().values():
        for backend in (gpu() if comm.rank == 0 else CPU, CPU if comm.rank == 0 else gpu(), CPU):
            run_collectives(comm, lambda a, backend=backend: backend.put(a.copy()), backend)


def check_long_messages_go_in_pieces():
    with mock.patch("fastdist._comm.transports.exchange.MAX_COUNT", 7):
        for comm in communicators().values():
            run_collectives(comm, gpu().put, gpu())


def check_buffers_are_staged_in_pinned_memory_only_if_mpi_needs_it():
    for way, comm in communicators().items():
        for collective in (comm.all_reduce, comm.all_gather, comm.broadcast):
            with mock.patch.object(gpu(), "empty_pinned", wraps=gpu().empty_pinned) as pinned:
                collective(gpu().put(np.ones(3)))
            assert pinned.called == (way == "staged")


def check_ranks_that_disagree_get_an_error():
    """It is last because it leaves the communicators unusable."""
    for comm in communicators().values():
        with np.testing.assert_raises_regex(fd.CollectiveError, "disagree"):
            comm.all_reduce(gpu().put(np.ones(comm.rank + 1)))
