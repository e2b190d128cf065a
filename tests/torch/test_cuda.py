"""CUDA tensors: on a real GPU, and as host tensors that pose as an emulated one's."""

import copy
import sys
import types
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import fastdist as fd
import fastdist.torch as fdt
from fastdist.torch._comm import groups
from fastdist.torch._comm.messages import C10d
from fastdist.torch._comm.process_group import TorchGroup
from tests.cuda import emulator, gpus
from tests.support.launch import checks_in
from tests.torch import fit_networks, gpu_checks
from tests.torch.launch import run_checks
from tests.torch.support import assert_same, cnn, normal, pair, randomized, step
from tests.torch.test_module import TOLERANCES


@pytest.fixture
def cuda():
    gpus.require_real()
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA device")


class FirstMessage(BaseException):
    pass


@pytest.fixture
def nccl_rank(monkeypatch):
    """Rank 0 of two in a group that has only NCCL, on a host with two GPUs, up to its first message."""
    events, group = [], mock.Mock(bound_device_id=None, rank=lambda: 0)

    def send(messages, *_):
        events.append(("sends from", torch.device(messages._device).index))
        raise FirstMessage

    monkeypatch.setattr(torch.distributed, "get_process_group_ranks", lambda _: [0, 1])
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: events.append(("current", index)))
    monkeypatch.setattr(C10d, "_exchange", send)
    group.size.return_value = 2
    with emulator.installed():
        yield types.SimpleNamespace(group=TorchGroup(group), events=events)


@pytest.fixture
def posing(monkeypatch):
    """Only fastdist asks these questions in Python, so torch goes on computing on the host."""
    with emulator.installed() as cupy:

        def data_ptr(tensor, own=torch.Tensor.data_ptr):
            """Let the emulated kernels touch the tensor's storage."""
            storage = tensor.untyped_storage()
            cupy.cuda.exposed()[own(tensor)] = (
                None,
                0,
                (storage.data_ptr(), storage.data_ptr() + storage.nbytes()),
            )
            return own(tensor)

        monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
        yield cupy


@pytest.mark.parametrize(
    "variable", ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"]
)
def test_a_rank_chooses_its_gpu_by_any_launchers_local_rank(monkeypatch, nccl_rank, variable):
    monkeypatch.setenv(variable, "1")
    assert groups.choose_gpu(nccl_rank.group, "gpu") == 1
    with pytest.raises(FirstMessage):
        nccl_rank.group.barrier()
    assert nccl_rank.events == [("current", 1), ("sends from", 1)]


def test_fit_chooses_it_before_its_first_message(monkeypatch, nccl_rank):
    monkeypatch.setenv("SLURM_LOCALID", "1")
    with pytest.raises(FirstMessage):
        fd.fit(nn.Linear(2, 2), (torch.ones(4, 2), torch.arange(4) % 2), device="gpu", comm=nccl_rank.group)
    assert nccl_rank.events == [("current", 1), ("sends from", 1)]


def assert_optimized_layers_are_torchs(device):
    theirs = nn.Sequential(
        *(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.ConvTranspose2d(32, 16, 2, 2)),
        *(nn.Flatten(2), nn.Linear(256, 64)),
    ).to(device, torch.float64)
    ours, x = fdt.optimize(fdt.convert(copy.deepcopy(theirs))), normal(4, 32, 8, 8).to(device)
    assert_same(step(ours, x), step(theirs, x))


def test_optimized_layers_leave_a_gpus_tensors_to_torch(posing, monkeypatch):
    monkeypatch.setattr(
        "fastdist.torch._layers.autograd.LayerCall.run", lambda *_: pytest.fail("a CPU kernel ran")
    )
    assert_optimized_layers_are_torchs("cpu")


@pytest.mark.gpu
def test_optimized_layers_match_torch_on_a_gpu(cuda):
    assert_optimized_layers_are_torchs("cuda")


def test_fit_trains_and_scores_a_module_on_its_device(posing, monkeypatch):
    """A loss may close over tensors there, so it must get the module's outputs and no copy on the host."""
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr("fastdist.torch._fit.adapter.move_to_device", lambda call: None)
    module, latest = fit_networks.mlp(), {}
    _, average, _ = fit_networks.plain_loop(module, fit_networks.rows())
    module.register_forward_hook(lambda _, x, outputs: latest.update(outputs=outputs))

    def loss(outputs, y):
        assert module.training or outputs is latest["outputs"]
        return torch.nn.functional.cross_entropy(outputs, y)

    options = {"optimizer": fit_networks.sgd(module), "epochs": 2, "batch_size": 16, "device": "gpu"}
    x, y = fit_networks.rows(7, 1)
    model = fit_networks.quietly(module, fit_networks.rows(), validation=(x, y), loss=loss, **options)
    torch.testing.assert_close(dict(model.network.named_parameters()), average, rtol=0, atol=1e-9)
    assert model.history[-1]["test_loss"] == pytest.approx(loss(module.eval()(x), y).item())


@pytest.mark.gpu
@pytest.mark.parametrize("name", checks_in(gpu_checks))
@pytest.mark.parametrize("ranks", [1, 2])
def test_fit_on_gpus(cuda, ranks, name):
    job, passed = run_checks("mpirun", ranks, gpu_checks.__name__)
    assert sum(name in names for names in passed) == ranks, job.stdout + job.stderr


def test_a_step_takes_three_launches_a_layer_and_never_waits(posing):
    ours, theirs = pair(cnn())
    for seed in range(2):  # one of the layers keeps a plain average
        posing.cuda.launches.clear()
        posing.cuda.waits.clear()
        assert_same(*(step(model, normal(4, 2, 8, 8, seed=seed)) for model in (ours, theirs)))
        assert posing.cuda.launches == ["forward", "track"] * 3 + ["backward"] * 3
        assert posing.cuda.waits == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_buffers_move(posing, dtype):
    ours, theirs = pair(randomized(nn.BatchNorm2d(5)).to(dtype))
    x = normal(3, 5, 4, 6, dtype=dtype).contiguous(memory_format=torch.channels_last)
    assert_same(step(ours, x), step(theirs.double(), x.double()), TOLERANCES[dtype], check_dtype=False)


def test_a_batch_that_overflows_the_buffers_warns_at_the_next(posing):
    layer = fdt.SyncBatchNorm(2, dtype=torch.float16)
    before = copy.deepcopy(layer.state_dict())
    layer(torch.tensor([[1.0, 6e4], [2.0, -6e4]], dtype=torch.float16))
    assert_same(layer.state_dict(), before, 0)
    with pytest.warns(RuntimeWarning, match="not finite"):
        layer(normal(2, 2, dtype=torch.float16))
    assert layer.num_batches_tracked == 1


def test_a_counter_of_another_dtype_is_refused(posing):
    with pytest.raises(TypeError, match="num_batches_tracked is torch.float32"):
        fdt.SyncBatchNorm(2).type(torch.float32)(torch.ones(3, 2))


def test_an_old_cupy_is_refused(posing, monkeypatch):
    monkeypatch.setattr("fastdist._backend.cuda._backends", {})
    monkeypatch.setattr(posing, "__version__", "13.6.0")
    with pytest.raises(RuntimeError, match="CuPy 14 or later"):
        fdt.SyncBatchNorm(2)(torch.ones(3, 2))


def test_cuda_without_cupy_says_what_to_install(monkeypatch):
    from torch._subclasses import FakeTensorMode

    from fastdist.torch._tensors import computing_on

    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("fastdist._backend.cuda._backends", {})
    with FakeTensorMode():
        x = torch.empty(2, 3, device="cuda")
    with pytest.raises(RuntimeError, match="pip install 'cupy"), computing_on(x):
        pass


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("side_stream", [False, True])
def test_cuda_tensors_match_torch(cuda, dtype, side_stream):
    ours, theirs = pair(randomized(nn.BatchNorm2d(5)))
    x = normal(3, 5, 4, 6, dtype=dtype)
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        ours, source = ours.cuda(), x.cuda()
        late = torch.zeros_like(source)
        step(copy.deepcopy(ours), source)  # or loading the kernels would outlast the delay
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would read the zeros
        found = step(ours, late.copy_(source))
    torch.cuda.synchronize()
    tolerance = max(TOLERANCES[dtype], 2e-5)
    assert_same(found, step(theirs.double(), x.double()), tolerance, check_dtype=False, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_network_matches_torch_without_waiting(cuda, compiled):
    ours, theirs = (model.cuda() for model in pair(cnn()))
    if compiled:
        ours.compile(backend="aot_eager", fullgraph=True)
    for seed in range(2):
        x = normal(4, 2, 8, 8, seed=seed).cuda()
        assert_same(step(ours, x), step(theirs, x))
    # The first use of a kernel loads it, which may wait for the GPU. So rehearse exactly these calls.
    for cycles in (1, 1, 1_000_000_000):
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        ours(x).sum().backward()
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_step(cuda):
    ours, theirs = (model.cuda() for model in pair(randomized(nn.BatchNorm2d(8).double())))
    batches = [normal(64, 8, 20, 20, seed=seed).cuda() for seed in range(3)]
    x, dy = (
        batches[0].clone().requires_grad_(),
        normal(64, 8, 20, 20, seed=7, dtype=torch.bfloat16).to(batches[0]),
    )
    with torch.cuda.stream(torch.cuda.Stream()):  # the first pass loads the kernels
        torch.cuda.synchronize()
        torch.autograd.grad(ours(x), x, dy)
    step(theirs, batches[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (dx,) = torch.autograd.grad(y := ours(x), x, dy)
    for batch in batches[1:]:
        x.detach().copy_(batch)
        graph.replay()
        wanted = step(theirs, batch)
        assert_same([y, dx, ours.state_dict()], [wanted["y"], wanted["dx"], wanted["state"]])
