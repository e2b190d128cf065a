"""Choosing a GPU, and the errors on the way. Nothing falls back to the CPU."""

import sys

import numpy as np
import pytest

import fastdist as fd
from fastdist._backend import backend_named, cuda, move
from fastdist._backend.arrays import overlap


@pytest.fixture
def no_gpu_chosen_yet(monkeypatch, emulated):
    monkeypatch.setattr(cuda, "_backends", {})


@pytest.mark.usefixtures("no_gpu_chosen_yet")
@pytest.mark.parametrize("device", ["gpu", "gpu:0"])
class TestAnUnusableGpuIsAnError:
    def test_without_cupy(self, device):
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(RuntimeError, match="needs CuPy.*pip install"),
        ):
            patch.setitem(sys.modules, "cupy", None)
            fd.OneDeviceStrategy(device)

    def test_with_an_old_cupy(self, device, emulated, monkeypatch):
        monkeypatch.setattr(emulated, "__version__", "13.6.0")
        with pytest.raises(RuntimeError, match="CuPy 14 or later, but this is CuPy 13.6.0"):
            fd.OneDeviceStrategy(device)

    def test_without_a_driver_or_a_visible_device(self, device, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with pytest.raises(RuntimeError, match="cudaErrorNoDevice.*nvidia-smi"):
            fd.MirroredStrategy(["cpu", device])


def test_a_gpu_that_does_not_exist(cupy):
    with pytest.raises(ValueError, match="'gpu:99' does not exist: this process sees only 'gpu:0'"):
        fd.OneDeviceStrategy("gpu:99")


def test_ranks_take_the_hosts_gpus_in_turn(emulated):
    assert [backend_named("gpu", rank).name for rank in range(3)] == ["gpu:0", "gpu:1", "gpu:0"]


def test_host_and_device_arrays_do_not_mix(cupy):
    host, device = np.ones((4, 2)), cupy.ones((4, 2))
    with pytest.raises(ValueError, match="gamma is on cpu, but x is on gpu:0"):
        fd.batch_norm_forward(device, host[0])
    with pytest.raises(ValueError, match="residual is on gpu:0, but x is on cpu"):
        fd.batch_norm_forward(host, residual=device)
    with pytest.raises(ValueError, match="out is on cpu, but the input is on gpu:0"):
        fd.batch_norm_forward(device, out=host)
    with pytest.raises(ValueError, match="value is on cpu, but variable is on gpu:0"):
        fd.assign_moving_average(device, host, 0.5, zero_debias=False)


def test_functions_follow_their_arrays_to_a_gpu_that_is_not_current(emulated):
    with emulated.cuda.Device(1):
        x, one = emulated.asarray([[1, 0], [3, 0]])[:, :1], emulated.ones(1)
    y, saved = fd.batch_norm_forward(x, [2.0], one, epsilon=0)
    g = fd.batch_norm_backward(y, fd.batch_norm_forward(x, mean=one, variance=one, epsilon=0)[1])
    total = fd.world().all_reduce(y, "mean")
    results = [total, saved.mean, g.dmean, fd.assign_moving_average(one, [3.0], 0.5, zero_debias=False)]
    assert [array.get().ravel().tolist() for array in results] == [[-1, 3], [2], [-2], [2]]
    assert {array.device.id for array in results} == {1}
    with pytest.raises(ValueError, match="beta is on gpu:0, but x is on gpu:1"):
        fd.batch_norm_forward(x, None, emulated.ones(1))


def test_a_copy_between_gpus_waits_for_the_senders_kernels(emulated):
    source = emulated.zeros(3)
    emulated.cuda.get_current_stream().delay_kernel(lambda: source.fill(7))
    copy = move(source, backend_named("gpu:1"))
    assert (copy.device.id, emulated.asnumpy(copy).tolist()) == (1, [7, 7, 7])


def test_overlap_is_exact(cupy):
    a = cupy.zeros((4, 6))
    pairs = [(a, a.T), (a[1:], a[:2]), (a[:, ::2], a[:, 1::2]), (a[:2], a[2:]), (a[:0], a), (a, a + 1)]
    assert [overlap(*pair) for pair in pairs] == [True, True, False, False, False, False]
