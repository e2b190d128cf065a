"""What every transport must do. Each rank can compute every rank's input, and so the right result."""

import concurrent.futures
import functools
import hashlib
import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
COMPLEX = [np.complex64, np.complex128]
ORACLES = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


def raw_world():
    fd.world()
    from mpi4py import MPI

    return MPI.COMM_WORLD


def inputs(shape, dtype=np.float64, comm=None):
    """A row for each rank. Integers span their whole range; sums of the floats are exact in float32."""
    shape = ((comm or fd.world()).size, *np.atleast_1d(shape).astype(int))
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = random.integers(-200, 200, shape)
    return (values > 0 if dtype.kind == "b" else values * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype)


def expected(rows, op):
    if rows.dtype.kind in "iub":
        return np.sum(rows, 0, rows.dtype) if op == "sum" else ORACLES[op](rows, 0)
    return ORACLES[op](rows.astype(complex if rows.dtype.kind == "c" else float), 0).astype(rows.dtype)


def assert_same(actual, desired, note=""):
    assert (actual.dtype, actual.shape) == (desired.dtype, desired.shape), note
    if actual.dtype == ml_dtypes.bfloat16:
        actual, desired = actual.astype(float), desired.astype(float)
    assert_array_equal(actual, desired, err_msg=str(note))


def assert_same_bits_everywhere(array):
    assert len(set(raw_world().allgather(hashlib.sha256(array.tobytes()).digest()))) == 1


def thresholds():
    """The byte counts at which a transport changes its method."""
    from fastdist import _core
    from fastdist._comm.transports import exchange, shared

    return [_core.DIRECT_BYTES, exchange.INLINE_BYTES, shared.SLOT_BYTES, 2 * shared.SLOT_BYTES]


def past_every_small_path(dtype):
    return max(thresholds()[:2]) // np.dtype(dtype).itemsize + 3


def check_the_transport_is_the_one_meant():
    assert fd.world()._transport.name == os.environ["EXPECTED_TRANSPORT"]


def check_every_dtype_and_operation():
    comm = fd.world()
    cases = [(dtype, op) for dtype in FLOATS for op in ORACLES]
    cases += [(dtype, op) for dtype in INTEGERS for op in ("sum", "min", "max")]
    cases += [(dtype, op) for dtype in COMPLEX for op in ("sum", "mean")] + [(bool, "min"), (bool, "max")]
    for dtype, op in cases:
        for size in (131, past_every_small_path(dtype)):
            rows = inputs(size, dtype)
            result = comm.all_reduce(rows[comm.rank], op)
            if op == "mean" and dtype in COMPLEX:
                assert_allclose(result, expected(rows, op), rtol=1e-6, strict=True)
            else:
                assert_same(result, expected(rows, op), (dtype, op, size))


def check_gather_and_broadcast_keep_every_dtype():
    comm = fd.world()
    for dtype in [*FLOATS, *INTEGERS, *COMPLEX, bool, np.longdouble]:
        rows = inputs((2, 3), dtype)
        assert_same(comm.all_gather(rows[comm.rank]), np.concatenate(rows), dtype)
        assert_same(comm.broadcast(rows[comm.rank], comm.size - 1), rows[-1], dtype)


def check_nan_and_infinity_spread_from_any_rank():
    comm = fd.world()
    for dtype in FLOATS:
        for size in (4 * comm.size, past_every_small_path(dtype)):
            rows = inputs(size, dtype)
            for rank in range(comm.size):
                rows[rank, 4 * rank : 4 * rank + 4] = np.nan, -np.nan, np.inf, -np.inf
            for op in ORACLES:
                result = comm.all_reduce(rows[comm.rank], op)
                assert_same(result, expected(rows, op), (dtype, op))
                assert_same_bits_everywhere(result)


def check_half_types_are_reduced_in_float32():
    comm = fd.world()
    assert comm.all_reduce(np.float16(60000), "mean") == 60000
    for dtype, large in [(np.float16, 2048), (ml_dtypes.bfloat16, 256)]:  # where adding 1 changes nothing
        mine = np.array([large, 1, 1, 0][min(comm.rank, 3)], dtype)
        assert float(comm.all_reduce(mine)) == large + 2


def check_sizes_around_every_threshold():
    comm = fd.world()
    for size in [1, 15, 17, *(edge // 4 + step for edge in thresholds() for step in (-1, 0, 1))]:
        rows = inputs(size, np.float32)
        for op in ("sum", "max"):
            assert_same(comm.all_reduce(rows[comm.rank], op), expected(rows, op), size)
        assert_same(comm.all_gather(rows[comm.rank]), rows.ravel(), size)
        assert_same(comm.broadcast(rows[comm.rank], size % comm.size), rows[size % comm.size], size)


def check_rounded_sums_have_the_same_bits_on_all_ranks():
    comm = fd.world()
    for size in (3, 200, 5000, 200_001):
        rows = np.random.default_rng(size).normal(size=(comm.size, size)).astype(np.float32)
        result = comm.all_reduce(rows[comm.rank])
        assert_allclose(result, rows.sum(0, float), atol=2e-6, rtol=1e-6)
        assert_same_bits_everywhere(result)
    for op in ("min", "max"):
        assert_same_bits_everywhere(comm.all_reduce(np.array([0.0, -0.0]) * (-1) ** comm.rank, op))


def check_empty_arrays_and_scalars():
    comm = fd.world()
    for shape in [(0,), (0, 3), (2, 0)]:
        empty = np.zeros(shape, np.float32)
        for op in ORACLES:
            assert_same(comm.all_reduce(empty, op), empty)
        assert_same(comm.broadcast(empty), empty)
        assert_same(comm.all_gather(empty), np.concatenate([empty] * comm.size))
    assert_same(comm.all_reduce(comm.rank), np.array(sum(range(comm.size))))
    assert_same(comm.all_reduce(float(comm.rank), "min"), np.array(0.0))
    assert_same(comm.broadcast(comm.rank, 1), np.array(1))
    assert_same(comm.all_gather(comm.rank), np.arange(comm.size))


def check_gather_of_uneven_lengths():
    comm = fd.world()
    for lengths in ([0, 1, 2], [3, 0, 0], [1, max(thresholds()) // 24 + 5, 0]):
        parts = [inputs((lengths[rank % 3], 3))[rank] for rank in range(comm.size)]
        assert_same(comm.all_gather(parts[comm.rank]), np.concatenate(parts))


def check_lists():
    comm = fd.world()
    rows = [inputs((2, 3), np.float32), inputs(4, np.int64), inputs(0, np.float32), inputs(5, np.float16)]
    rows += [inputs(past_every_small_path(np.float32), np.float32)]
    mine = [row[comm.rank].copy() for row in rows]
    results = comm.all_reduce(mine)
    assert all(a is b for a, b in zip(comm.all_reduce(mine, out=mine), mine, strict=True))
    for result, in_place, row in zip(results, mine, rows, strict=True):
        assert_same(result, expected(row, "sum"))
        assert_same(in_place, result)
    assert comm.all_reduce([]) == []


def check_out_may_be_anything_and_may_differ_between_ranks():
    comm = fd.world()
    for dtype, op in [(np.float64, "sum"), (np.float32, "mean"), (np.float32, "min"), (np.float16, "sum")]:
        for size in (7, past_every_small_path(dtype)):
            rows = inputs(size, dtype)
            for turn in range(5):
                memory = np.zeros(3 * size, dtype)
                mine = memory[:size]
                mine[...] = rows[comm.rank]
                outs = [mine, memory[size : 2 * size], memory[1 : size + 1], memory[size::2], mine[::-1]]
                out = outs[(turn + comm.rank) % 5]
                assert comm.all_reduce(mine, op, out=out) is out
                assert_same(out, expected(rows, op), (dtype, op, size, turn))


def check_memory_order_may_differ_and_inputs_stay_unchanged():
    comm = fd.world()
    for shape in [(3, 5), (past_every_small_path(float) // 4, 5)]:
        rows = inputs(shape)
        mine = rows[comm.rank]
        unaligned = np.frombuffer(b" " + mine.tobytes(), offset=1).reshape(shape)
        read_only = np.frombuffer(mine.tobytes()).reshape(shape)
        forms = [np.asfortranarray(mine), mine.astype(">f8"), mine[::-1].copy()[::-1], unaligned, read_only]
        for turn in range(len(forms)):
            form = forms[(turn + comm.rank) % len(forms)]
            for op in ("sum", "max"):
                assert_same(comm.all_reduce(form, op), expected(rows, op))
            assert_same(comm.all_gather(form), np.concatenate(rows))
            assert_same(comm.broadcast(form, 1), rows[1])
            assert_array_equal(form, mine)


def check_results_outlast_later_collectives():
    comm = fd.world()
    calls = (comm.all_reduce, comm.all_gather, comm.broadcast)
    results = [[call(np.array([step])).tolist for call in calls] for step in range(100)]
    for step, reads in enumerate(results):
        assert [read() for read in reads] == [[step * comm.size], [step] * comm.size, [step]]


def check_long_messages_go_in_pieces():
    from fastdist._comm.transports import mpi

    comm = fd.world()
    for limit, size in [(7, 7), (7, 8), (7, 30), (40_000, 100_001)]:
        rows = inputs(size)
        parts = [rows[rank, : size * (rank != 1)] for rank in range(comm.size)]
        with mock.patch.object(mpi, "MAX_COUNT", limit):
            for op in ("sum", "min"):
                assert_same(comm.all_reduce(rows[comm.rank], op), expected(rows, op))
            assert_same(comm.all_gather(parts[comm.rank]), np.concatenate(parts))
            assert_same(comm.broadcast(rows[comm.rank], 2), rows[2])


def check_bad_arguments_leave_the_communicator_usable():
    comm, x = fd.world(), np.ones(3)
    for call, message in [
        (lambda: comm.all_reduce(x, "product"), "op is 'product'"),
        (lambda: comm.all_reduce(np.ones(3, int), "mean"), "dtype int64"),
        (lambda: comm.all_reduce(x, out=np.ones(4)), r"out has shape \(4,\)"),
        (lambda: comm.all_reduce([x, x], out=[x]), "list of 2"),
        (lambda: comm.all_gather(np.array(["a"])), "array of numbers"),
        (lambda: comm.broadcast(x, comm.size), f"root is {comm.size}"),
        (lambda: comm.split(0.5), "color is 0.5"),
    ]:
        if comm.rank == 1:
            with pytest.raises((TypeError, ValueError), match=message):
                call()
    assert_same(comm.all_reduce(x), x * comm.size)


def check_split():
    comm = fd.world()
    for color_of in (lambda rank: -(rank % 2), lambda rank: 2**40 * (rank > 0)):
        members = [rank for rank in range(comm.size) if color_of(rank) == color_of(comm.rank)]
        part = comm.split(color_of(comm.rank))
        assert (part.rank, part.size) == (members.index(comm.rank), len(members))
        assert part.all_gather(comm.rank).tolist() == members
        rows = inputs(past_every_small_path(float))
        assert_same(part.all_reduce(rows[comm.rank]), rows[members].sum(0))


def check_mpi4py_communicators():
    world = raw_world()
    backwards = world.Split(0, -world.rank)
    comm = fd.Communicator(backwards)
    rows = inputs((4, 2))
    for _ in range(2):
        assert_allclose(fd.moments(rows[world.rank], comm=backwards).variance, rows.var((0, 1)))
    backwards.Free()
    assert comm.all_gather(world.rank).tolist() == list(range(world.size))[::-1]
    with pytest.raises(TypeError, match="comm is"):
        fd.moments(rows[0], comm=backwards)


def check_a_programs_own_messages_move_during_a_collective():
    world, sent = raw_world(), np.arange(2e6)
    if world.rank == 0:
        request = world.Isend(sent, world.size - 1)
        fd.world().barrier()
        request.Wait()
        return
    if world.rank == world.size - 1:
        received = np.empty_like(sent)
        world.Recv(received, 0)
        assert_same(received, sent)
    fd.world().barrier()


def check_several_threads():
    world = fd.world()

    def count_up(comm, start):
        return [int(comm.all_reduce(start + step)) for step in range(30)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = pool.map(count_up, [world.split(0), world.split(0), world], [0, 100, 200])
        assert list(results) == [[world.size * (s + i) for i in range(30)] for s in (0, 100, 200)]
        # Threads that share a communicator take turns, in any order.
        assert list(pool.map(world.all_reduce, [1] * 30)) == [world.size] * 30


def check_disagreement_is_an_error_on_every_rank():
    world = fd.world()
    x, large = np.ones(4, np.float32), np.ones(past_every_small_path(np.float32), np.float32)
    many = [x] * 30  # more than a header can spell out

    def reduce(*args):
        return lambda comm: comm.all_reduce(*args)

    for usual, odd, sides in [
        (reduce(x), lambda comm: comm.barrier(), ["all_reduce(sum)", "rank 1: barrier"]),
        (reduce(x), reduce(x.reshape(2, 2)), ["(4,)", "(2, 2)"]),
        (reduce(large), reduce(x), [str(large.shape), "(4,)"]),
        (reduce(x), reduce(x.astype(np.int32)), ["float32", "int32"]),
        (reduce(x), reduce(x, "mean"), ["all_reduce(sum)", "all_reduce(mean)"]),
        (reduce([*many, x]), reduce([*many, x[:3]]), ["rank 1: all_reduce(sum) of [float32 (4,)"]),
        (lambda comm: comm.broadcast(x), lambda comm: comm.broadcast(x, 1), ["root=0", "root=1"]),
        (lambda comm: comm.all_gather(x[None]), lambda comm: comm.all_gather(x[:, None]), ["(4,)", "(1,)"]),
    ]:
        comm = world.split(0)
        with pytest.raises(fd.CollectiveError, match="disagree") as caught:
            (odd if comm.rank == 1 else usual)(comm)
        assert all(side in str(caught.value) for side in sides), caught.value
        with pytest.raises(fd.CollectiveError, match="earlier error"):
            comm.barrier()


def check_a_layer_skipped_on_one_rank_names_both_collectives():
    comm = fd.world().split(0)
    forward = functools.partial(fd.batch_norm_forward, np.ones((2, 3)), comm=comm)
    _, saved = forward()
    with pytest.raises(fd.CollectiveError) as caught:
        fd.batch_norm_backward(np.ones((2, 3)), saved) if comm.rank == 1 else forward()
    first, second = (line.split(": ", 1)[1] for line in str(caught.value).splitlines()[1:3])
    assert "backward" in second and "backward" not in first, caught.value
