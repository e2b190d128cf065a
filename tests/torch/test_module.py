import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastdist.torch as fdt
from fastdist._backend.cpu import Cpu
from fastdist._util.threads import get_num_threads
from tests.torch.support import (
    NormAct,
    WrittenOut,
    assert_same,
    cnn,
    gradient_penalties,
    gradients_of,
    normal,
    pair,
    randomized,
    step,
)

CLASSES = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
LAYOUTS = [
    ((9, 5), torch.contiguous_format),
    ((4, 5, 7), torch.contiguous_format),
    ((3, 5, 4, 6), torch.contiguous_format),
    ((3, 5, 4, 6), torch.channels_last),
    ((3, 5, 1, 6), torch.channels_last),
    ((2, 5, 3, 4, 2), torch.contiguous_format),
    ((2, 5, 3, 4, 2), torch.channels_last_3d),
]


@pytest.fixture
def kernel_calls(monkeypatch):
    """The address of x, and the number of threads, at each call of a kernel."""
    calls = []
    for name in ("forward", "backward"):

        def spy(self, operands, *rest, kernel=getattr(Cpu, name)):  # noqa: B008
            calls.append((operands.x.ctypes.data, get_num_threads()))
            return kernel(self, operands, *rest)

        monkeypatch.setattr(Cpu, name, spy)
    return calls


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("shape", "memory_format"), LAYOUTS, ids=str)
def test_matches_torch_on_the_inputs_own_memory(shape, memory_format, dtype, training, kernel_calls):
    ours = fdt.convert(randomized(CLASSES[len(shape)](5)).to(dtype).train(training))
    theirs = CLASSES[len(shape)](5).double().train(training)
    theirs.load_state_dict(ours.state_dict())
    x = (normal(*shape) * 2 + 1).to(dtype, memory_format=memory_format)
    found = step(ours, x)
    assert_same(found, step(theirs, x.double()), TOLERANCES[dtype], check_dtype=False)
    assert (found["y"].dtype, found["y"].stride()) == (dtype, x.stride())
    assert [address for address, _ in kernel_calls] == [x.data_ptr()] * 2


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 0].transpose(0, 2),
        lambda x: x[:, :, ::2],
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, ::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
    ids=["transposed", "sliced", "sliced channels-last", "expanded"],
)
def test_other_layouts_give_torchs_values_and_strides(view):
    x = view(normal(3, 5, 4, 6))
    ours, theirs = pair(randomized(CLASSES[x.dim()](5).double()))
    found, expected = step(ours, x), step(theirs, x)
    assert_same(found, expected)
    assert found["y"].stride() == expected["y"].stride()


@pytest.mark.parametrize(
    "options",
    [{"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"momentum": 1, "eps": 2.5}],
    ids=str,
)
def test_options_keep_their_meaning(options):
    theirs = randomized(nn.BatchNorm2d(3, **options).double())
    ours = fdt.SyncBatchNorm(3, **options, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    for seed, training in enumerate([True, True, False, True, False]):
        x = normal(4, 3, 2, 2, seed=seed)
        assert_same(step(ours.train(training), x), step(theirs.train(training), x))


def test_a_layer_may_have_a_weight_and_no_bias():
    assert [name for name, _ in fdt.SyncBatchNorm(3, bias=False).named_parameters()] == ["weight"]
    layer = randomized(nn.BatchNorm1d(3).double())
    layer.bias = None
    assert_same(*(step(model, normal(4, 3)) for model in pair(layer)))


def test_frozen_parameters_and_statistics_stay_frozen():
    model = cnn()
    model[1].weight.requires_grad_(False)
    model[5].track_running_stats = False
    model[9].requires_grad_(False).eval()
    assert_same(*(step(each, normal(4, 2, 8, 8)) for each in pair(model)))


def test_an_input_without_gradient_still_trains_the_parameters():
    ours, theirs = pair(randomized(nn.BatchNorm1d(3).double()))
    for model in (ours, theirs):
        model(normal(6, 3)).pow(3).sum().backward()
    assert_same([ours.weight.grad, ours.bias.grad], [theirs.weight.grad, theirs.bias.grad])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cpu_autocast(dtype):
    models = pair(randomized(nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.ReLU(True))))
    with torch.autocast("cpu", dtype):
        found, expected = (step(model, normal(16, 4, dtype=torch.float32)) for model in models)
    assert found["y"].dtype == dtype
    assert_same(found, expected, 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, training):
    ours, theirs = pair(cnn().train(training))
    with mode():
        assert_same(ours(normal(4, 2, 8, 8)), theirs(normal(4, 2, 8, 8)))
    assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_gradcheck(training):
    layer = randomized(fdt.SyncBatchNorm(3).double()).train(training)

    def call(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    inputs = [tensor.requires_grad_() for tensor in (normal(4, 3, 2), normal(3, seed=1), normal(3, seed=2))]
    assert torch.autograd.gradcheck(call, inputs)


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty_has_torchs_gradients(training):
    ours, theirs = pair(cnn().train(training))
    for model in (ours, theirs):
        gradient_penalties(model, normal(5, 2, 8, 8)).mean().backward()
    assert_same(gradients_of(ours), gradients_of(theirs))


def test_forward_mode_works_in_eval_and_is_refused_in_training():
    ours, theirs = pair(randomized(nn.BatchNorm1d(3).double()).eval())
    with forward_ad.dual_level():
        x = forward_ad.make_dual(normal(4, 3), normal(4, 3, seed=1))
        assert_same(*(tuple(forward_ad.unpack_dual(model(x))) for model in (ours, theirs)))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            ours.train()(x)
    assert ours.num_batches_tracked == 0


def test_changing_the_input_before_backward_is_torchs_usual_error():
    x = normal(4, 3).requires_grad_() * 1
    y = fdt.SyncBatchNorm(3)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, NormAct, WrittenOut])
def test_activation_checkpointing_counts_a_batch_once(kind, reentrant):
    ours, theirs = pair(nn.Sequential(kind(1), nn.Tanh()).double())
    x, same = (torch.tensor([[8.0], [9.0], [13.0]]).double().requires_grad_() for _ in range(2))
    checkpoint(ours, x, use_reentrant=reentrant).square().sum().backward()
    theirs(same).square().sum().backward()
    assert [ours[0].running_mean.item(), ours[0].num_batches_tracked.item()] == pytest.approx([1, 1])
    assert_same([x.grad, gradients_of(ours)], [same.grad, gradients_of(theirs)])


def test_kernels_follow_torchs_thread_setting(kernel_calls):
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            step(fdt.SyncBatchNorm(3), normal(4, 3))
    finally:
        torch.set_num_threads(before)
    assert [threads for _, threads in kernel_calls] == [1, 1, 3, 3]


def test_a_batch_of_one_gives_the_bias():
    layer = randomized(fdt.SyncBatchNorm(1))
    before = layer.running_var.clone()
    assert_same(layer(torch.tensor([[5.0]]))[0], layer.bias, 1e-7)
    assert_same(layer.running_var, 0.9 * before, 1e-7)


@pytest.mark.parametrize("values", [[9999, 10001], [9999, 10001] * 200_000], ids=["short", "long"])
def test_a_large_offset_keeps_the_variance(values):
    layer = fdt.SyncBatchNorm(1, momentum=1.0)
    layer(torch.tensor(values, dtype=torch.float32)[:, None])
    assert layer.running_var.item() == pytest.approx(len(values) / (len(values) - 1), rel=1e-6)


def test_momentum_weighs_the_new_value_and_the_variance_is_unbiased():
    layer = fdt.SyncBatchNorm(1)
    layer(torch.tensor([[1.0], [2.0], [3.0], [4.0]]))
    assert [layer.running_mean.item(), layer.running_var.item()] == pytest.approx([0.25, 1.0666667])


def test_a_variance_beyond_the_buffers_dtype_is_not_stored():
    layer = fdt.SyncBatchNorm(1).half()
    with pytest.warns(RuntimeWarning, match="stay as they were"):
        layer(torch.tensor([[-6e4], [6e4]]).half())
    assert layer.running_var.item() == 1


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(3), ValueError, "at least 2-D"),
        (torch.ones(2, 4, 3), ValueError, r"has shape \(3,\), but input has 4 channels"),
        (torch.ones(2, 3, dtype=torch.int64), TypeError, "dtype torch.int64"),
    ],
)
def test_bad_input_changes_nothing(x, error, message):
    layer = fdt.SyncBatchNorm(3)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        layer(x)
    assert_same(layer.state_dict(), before, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"eps": -1},
        {"momentum": 1.5},
        {"affine": "no"},
        {"comm": "gloo"},
        {"activation": "gelu"},
        {"process_group": 1, "comm": None},
    ],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} is"):
        fdt.SyncBatchNorm(3, **options)


def test_a_weight_can_be_freed_as_fsdp_does_and_is_then_refused():
    layer = fdt.SyncBatchNorm(3)
    step(layer, normal(4, 3))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="does not hold its values|not allocated"):
        layer(normal(4, 3))
    assert layer.num_batches_tracked == 1


def test_a_gradient_that_autograd_keeps_as_a_lazy_zero():
    x = normal(4, 3).requires_grad_()
    torch.sgn(fdt.SyncBatchNorm(3).double()(x)).sum().backward()
    assert_same(x.grad, torch.zeros_like(x))
