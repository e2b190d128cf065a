"""What only the CPU kernels have: threads, streamed stores, NumPy's odd arrays, and their use of memory."""

import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd
from fastdist._util.threads import limited_to
from tests.ops.test_batch_norm import TILINGS
from tests.support import oracle
from tests.support.launch import launch


def forward_and_backward(x, dy, **options):
    y, saved = fd.batch_norm_forward(x, np.ones(x.shape[1]), channel_axis=1, **options)
    g = fd.batch_norm_backward(dy, saved)
    return y, saved.mean, saved.variance, g.dx, g.dgamma, g.dbeta


@pytest.mark.parametrize("shape", [*TILINGS, (400_000, 2), (8, 64, 1024)], ids=str)
def test_results_are_the_same_bits_on_any_number_of_threads(isa, shape):
    x, dy = np.random.default_rng(0).standard_normal((2, *shape), np.float32) + 100
    results = []
    for threads in (1, 2, 3):
        with limited_to(threads):
            results.append(forward_and_backward(x, dy, activation="relu"))
    for one, *others in zip(*results, strict=True):
        assert all(one.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize("shape", TILINGS, ids=str)
def test_writing_over_an_input_gives_the_same_bits(isa, shape):
    x, dy = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    y, saved = fd.batch_norm_forward(x, channel_axis=1, activation="relu")
    dx = fd.batch_norm_backward(dy, saved).dx
    assert_array_equal(fd.batch_norm_backward(dy, saved, out=dy).dx, dx)
    assert_array_equal(
        fd.batch_norm_inference(x, saved.mean, saved.variance, channel_axis=1, activation="relu", out=x), y
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((33, 2051, 1), np.float64),
        ((1001, 67, 1), np.float16),
        ((5, 3, 4099), np.float32),
        ((9000, 3, 1), np.float32),
    ],
    ids=str,
)
def test_streamed_outputs_at_any_alignment(isa, shape, dtype):
    # Repeating a batch keeps its statistics, so the oracle of a small one serves for 17 MB.
    x, dy = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    expected, copies = oracle.batch_norm(x, dy, axis=1, residual=dy), 17_000_000 // x.nbytes + 1
    big_x, big_dy = np.tile(x, (copies, 1, 1)), np.tile(dy, (copies, 1, 1))
    room = np.full(big_x.size + 6, 7, dtype)
    y, saved = fd.batch_norm_forward(
        big_x, channel_axis=1, residual=big_dy, out=room[3:-3].reshape(big_x.shape)
    )
    g = fd.batch_norm_backward(big_dy, saved)
    assert_array_equal([room[:3], room[-3:]], 7)
    for found, wanted in [(y, expected.y), (g.dx, expected.dx), (g.dresidual, expected.dresidual)]:
        repeats = found.reshape(copies, *shape)
        assert_allclose(repeats[0], wanted, 1e-3, 1e-3 if dtype == np.float16 else 1e-5)
        bits = repeats.view(f"u{x.itemsize}")
        assert (bits == bits[0]).all()


def unaligned(x):
    room = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    room[...] = x
    return room


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.int16),
        lambda x: x.tolist(),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        unaligned,
    ],
)
def test_any_form_of_an_array_is_read_rightly(form):
    x = np.random.default_rng(0).integers(-9, 9, (11, 3)).astype(float)
    y, saved = fd.batch_norm_forward(form(x), form(x[:1])[0])
    expected = oracle.batch_norm(x, x[::-1], x[0])
    assert y.dtype == np.float64
    assert_allclose(y, expected.y, atol=1e-12)
    assert_allclose(fd.batch_norm_backward(form(x[::-1]), saved).dx, expected.dx, atol=1e-12)


def test_a_broadcast_input_is_read_rightly():
    x = np.broadcast_to(np.arange(4.0)[:, None, None], (4, 3, 5))
    assert_allclose(fd.batch_norm_forward(x, channel_axis=1)[0], oracle.batch_norm(x, axis=1).y)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_nothing_of_the_inputs_size_is_allocated_but_the_outputs(order):
    x = np.ones((16, 32, 32, 32), np.float32).transpose(order)
    y, dx = np.empty_like(x), np.empty_like(x)
    tracemalloc.start()
    _, saved = fd.batch_norm_forward(x, channel_axis=1, activation="relu", out=y)
    fd.batch_norm_backward(x, saved, out=dx)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 20


def test_an_instruction_set_that_the_cpu_lacks_is_an_error():
    job = launch(None, "-c", "import fastdist", env={"FASTDIST_ISA": "sve9"})
    assert job.returncode == 1
    assert "FASTDIST_ISA is 'sve9', but this CPU can run only baseline" in job.stderr


OWN_THREADS = """
import concurrent.futures, os, pathlib, resource, sys, numpy as np, fastdist as fd, threadpoolctl

def threads():
    return len(os.listdir("/proc/self/task"))

def check(_=None):
    np.testing.assert_allclose(fd.moments(x).mean, [199_999, 200_000])

def openmp():
    return [pool["filepath"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "openmp"]

x, environment = np.arange(4e5).reshape(-1, 2), dict(os.environ)
fd.set_num_threads(1)
check()
fd.set_num_threads(3)
before, limits = threads(), resource.getrlimit(resource.RLIMIT_AS)
"""
ALONE_AND_AT_ONCE = """
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**20, limits[1]))  # no room for a thread's stack
check()
assert threads() == before
resource.setrlimit(resource.RLIMIT_AS, limits)
check(), check()
assert (threads(), openmp(), dict(os.environ)) == (before + 2, [], environment)
with concurrent.futures.ThreadPoolExecutor(4) as callers:
    list(callers.map(check, range(200)))
"""
BEFORE_TORCH = """
fd.set_num_threads(2)
check()
import torch
assert [pathlib.Path(path).is_relative_to(sys.prefix) for path in openmp()] == [True], openmp()
torch.set_num_threads(3)
torch.ones(2**20).sum()
fd.set_num_threads(3)
before = threads()
check()
assert threads() == before
"""


@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
@pytest.mark.parametrize("then", [ALONE_AND_AT_ONCE, BEFORE_TORCH], ids=["alone", "before torch"])
def test_own_threads_leave_openmp_to_others(then):
    if then is BEFORE_TORCH:
        pytest.importorskip("torch")
    job = launch(None, "-c", OWN_THREADS + then)
    assert (job.returncode, job.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**29 + 2, 4, 1), (2, 4, 2**28 + 1)], ids=str)
def test_more_than_two_to_the_31_elements(shape):
    x = np.empty(shape, np.float16)
    offsets = np.float16([0, 10, 20, 30])[:, None]
    x[: len(x) // 2], x[len(x) // 2 :] = offsets + 1, offsets + 5
    y, saved = fd.batch_norm_forward(x, channel_axis=1)
    assert x.size > 2**31
    assert saved.count == x.size // 4
    assert_allclose([saved.mean, saved.variance], [[3, 13, 23, 33], [4] * 4], rtol=1e-9)
    for half, value in zip(np.split(y.view(np.uint16), 2), np.float16([-1, 1]).view(np.uint16), strict=True):
        assert half.min() == half.max() == value
