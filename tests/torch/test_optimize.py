"""`optimize` changes a model's speed and nothing else."""

import copy
import io
import random
import warnings

import pytest

pytest.importorskip("torch")

import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastdist as fd
import fastdist.torch as fdt
from fastdist._backend.layers import choices
from tests.torch.test_layer_kernels import choose, laid_out, one_torch_thread  # noqa: F401

IS_WORTH_A_CALL = choices.is_worth_a_call


@pytest.fixture(autouse=True)
def small_layers_too(choose):  # noqa: F811
    choose("is_worth_a_call", lambda *_: True)
    choose("has_large_groups", lambda geometry: geometry.inputs >= 16)
    torch.manual_seed(0)


def count_kernels(tensor):
    """The layers that ran on our kernels on the way to `tensor`."""
    seen, nodes = set(), [tensor.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return sum(type(node).__name__ == "_LayerFunctionBackward" for node in seen)


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16 * 36, 5),
    )


def pair(model):
    return fdt.optimize(copy.deepcopy(model)), model


def gradients(model, x, run=lambda model, x: model(x)):
    x = x.detach().requires_grad_()
    y = run(model, x)
    dy = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    return [y, *torch.autograd.grad(y, [x, *(p for p in model.parameters() if p.requires_grad)], dy)]


def assert_alike(ours, theirs, tolerance=1e-5):
    largest = max(tensor.abs().max() for tensor in theirs)
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.dtype == expected.dtype
        torch.testing.assert_close(mine, expected, rtol=0, atol=tolerance * largest.item())


LAYERS = {
    "linear": (lambda: nn.Linear(20, 33), (3, 5, 20)),
    "3×3": (lambda: nn.Conv2d(16, 32, 3, padding=1), (2, 16, 9, 8)),
    "1×1": (lambda: nn.Conv2d(16, 24, 1, bias=False), (2, 16, 5, 4)),
    "one picture of one pixel": (lambda: nn.Conv2d(16, 24, 3, padding=2), (1, 16, 1, 1)),
    "one channel": (lambda: nn.Conv2d(1, 8, 5, 2, 2), (2, 1, 9, 9)),
    "same, of an even size": (lambda: nn.Conv2d(8, 8, 4, padding="same"), (2, 8, 6, 6)),
    "reflected": (lambda: nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect"), (2, 16, 6, 6)),
    "depthwise": (lambda: nn.Conv2d(24, 24, 5, 2, 2, groups=24), (2, 24, 7, 7)),
    "grouped and dilated": (lambda: nn.Conv2d(32, 32, 3, 1, 2, 2, groups=2), (2, 32, 7, 7)),
    "one axis": (lambda: nn.Conv1d(12, 20, 5, 2, 1), (3, 12, 17)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), (2, 16, 5, 5)),
    "transposed, of one axis": (lambda: nn.ConvTranspose1d(16, 8, 4, 2), (2, 16, 5)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_torchs_values_and_layout(name, dtype):
    make, shape = LAYERS[name]
    rng = random.Random(name)
    for _ in range(8):
        layer, x = make().to(dtype), laid_out(torch.randn(shape, dtype=dtype), rng)
        if len(shape) == 4 and rng.random() < 0.4:
            layer.to(memory_format=torch.channels_last)
        ours, theirs = (gradients(model, x) for model in pair(layer))
        assert count_kernels(ours[0]) == 1
        assert_alike(ours, theirs, 1e-5 if dtype is torch.float32 else 1e-13)
        assert ours[0].is_contiguous() or not theirs[0].is_contiguous(), x.stride()
        if len(shape) == 4 and dtype is torch.float32:
            assert ours[0].stride() == theirs[0].stride() or shape[0] == 1, x.stride()


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformer_runs_its_attentions_products_too(batch_first):
    layer = nn.TransformerDecoderLayer(32, 4, 48, dropout=0, batch_first=batch_first)
    x, memory = torch.randn(2, 5, 5, 32)
    ours, theirs = (gradients(model, x, lambda model, x: model(x, memory)) for model in pair(layer))
    assert count_kernels(ours[0]) == 7
    assert_alike(ours, theirs)


def test_attention_keeps_torchs_fused_inference():
    x = torch.randn(3, 5, 32)
    with torch.no_grad():
        ours, theirs = (
            model(x, x, x)[0] for model in pair(nn.MultiheadAttention(32, 4, batch_first=True).eval())
        )
    assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Linear(8, 4), torch.ones(8)),
        (nn.Conv2d(8, 4, 3), torch.ones(8, 5, 5)),
        (nn.Conv2d(8, 16, 3, groups=8), torch.ones(2, 8, 5, 5)),
        (nn.Conv2d(8, 4, 3).bfloat16(), torch.ones(2, 8, 5, 5).bfloat16()),
        (nn.Linear(8, 4, dtype=torch.complex64), torch.ones(2, 8, dtype=torch.complex64)),
        (nn.Linear(8, 4, device="meta"), torch.ones(2, 8, device="meta")),
    ],
)
def test_what_has_no_kernel_runs_on_torch(layer, x):
    ours, theirs = (model(x) for model in pair(layer))
    assert count_kernels(ours) == 0 and ours.shape == theirs.shape
    assert ours.is_meta or torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Linear(8, 4), torch.ones(2, 7)),
        (nn.Linear(8, 4), torch.ones(2, 8).double()),
        (nn.Conv2d(8, 4, 3), torch.ones(2, 7, 5, 5)),
        (nn.Conv2d(8, 4, 3), torch.ones(2, 8, 2, 5)),
        (nn.Conv2d(8, 4, 3, padding=2), torch.ones(2, 8, 0, 5)),
        (nn.ConvTranspose2d(8, 4, 3), torch.ones(2, 4, 5, 5)),
        (nn.ConvTranspose2d(8, 4, 3, output_padding=1), torch.ones(2, 8, 5, 5)),
    ],
)
def test_bad_input_gets_torchs_error(layer, x):
    messages = []
    for model in pair(layer):
        with pytest.raises(RuntimeError) as error:
            model(x)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_only_layers_with_enough_work_leave_torch(monkeypatch):
    monkeypatch.setattr(choices, "is_worth_a_call", IS_WORTH_A_CALL)
    layer = fdt.optimize(nn.Linear(256, 256))
    assert [count_kernels(layer(torch.ones(rows, 256))) for rows in (1, 512)] == [0, 1]


def test_the_model_looks_as_it_did_and_keeps_its_hooks():
    model, calls = small_network(), []
    parameters, text, keys = list(model.parameters()), str(model), list(model.state_dict())
    model[0].register_forward_hook(lambda *_: calls.append("forward"))
    model[3].register_full_backward_hook(lambda *_: calls.append("backward"))
    model[6].weight.register_hook(lambda _: calls.append("weight"))
    assert fdt.optimize(fdt.optimize(model)) is model
    y = model(torch.randn(4, 3, 6, 6))
    y.sum().backward()
    assert count_kernels(y) == 3 and calls == ["forward", "weight", "backward"]
    assert isinstance(model[0], nn.Conv2d) and str(model) == text and list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("steps", [(fdt.optimize, fdt.convert), (fdt.convert, fdt.optimize)])
def test_it_goes_with_convert_and_revert_undoes_both(steps):
    plain, x = small_network(), torch.randn(4, 3, 6, 6)
    model = steps[1](steps[0](copy.deepcopy(plain)))
    assert_alike(gradients(model, x), gradients(plain, x))
    fdt.revert(model)
    for ours, theirs in zip(model, plain, strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()


def test_copies_and_pickles_stay_optimized_under_public_names():
    model, file = fdt.optimize(small_network()), io.BytesIO()
    torch.save(model, file)
    assert b"fastdist.torch\n_Conv2d" in file.getvalue() and b"_optimize" not in file.getvalue()
    file.seek(0)
    x = torch.randn(4, 3, 6, 6)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert count_kernels(twin(x)) == 3 and torch.equal(twin(x), model(x))


def test_a_change_of_the_weights_through_data_is_seen_at_once():
    ours, theirs = pair(small_network())
    x = torch.randn(4, 3, 6, 6)
    ours(x)
    for model in (ours, theirs):
        model[3].weight.data.mul_(-2)
        model[6].weight.data = model[6].weight.data.T.contiguous().T * 3
    assert_alike(gradients(ours, x), gradients(theirs, x))


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    ours, theirs = pair(nn.Sequential(Doubled(8, 8), nn.Linear(8, 8)))
    x = torch.randn(4, 8)
    assert type(ours[0]) is Doubled
    assert_alike(gradients(ours, x), gradients(theirs, x))


@pytest.mark.parametrize("optimize_first", [False, True])
def test_a_parametrized_weight_keeps_its_meaning(optimize_first):
    """Spectral norm takes a step at each reading of the weight."""
    theirs = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 1))
    ours = fdt.optimize(copy.deepcopy(theirs)) if optimize_first else copy.deepcopy(theirs)
    for model in (ours, theirs):
        torch.manual_seed(1)
        parametrizations.spectral_norm(model[0])
    x = torch.randn(2, 16, 6, 6)
    assert_alike(gradients(fdt.optimize(ours), x), gradients(theirs, x))
    if optimize_first:
        with pytest.warns(UserWarning, match="Still optimized: 0"):
            fdt.revert(ours)
    parametrize.remove_parametrizations(ours[0], "weight")
    assert type(fdt.revert(ours)[0]) is nn.Conv2d


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_frozen_parameters(frozen):
    model = small_network()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith(frozen))
    x = torch.randn(4, 3, 6, 6)
    assert_alike(*(gradients(each, x) for each in pair(model)))


def test_a_changed_input_is_refused_as_by_torch():
    layer, x = fdt.optimize(nn.Linear(8, 8)), torch.randn(4, 8)
    y = layer(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def penalty(model, x):
    [slope] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return slope.square()


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    "run",
    [
        penalty,
        tangent,
        under_autocast,
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: torch.vmap(model)(x[:, None]),
        lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
        lambda model, x: model(x) * torch.autograd.functional.jacobian(model, x, vectorize=True).mean(),
        lambda model, x: model(x).sum(),
    ],
)
def test_the_rest_of_autograd(run):
    shared = nn.Conv2d(16, 16, 3, padding=1)
    model = nn.Sequential(shared, nn.Tanh(), shared, nn.Flatten(), nn.Linear(256, 3), nn.Tanh())
    x = torch.randn(2, 16, 4, 4)
    assert_alike(*(gradients(each, x, run) for each in pair(model)))


def test_inference_mode_and_an_empty_batch():
    ours, theirs = pair(small_network().eval())
    x = torch.randn(4, 3, 6, 6)
    with torch.inference_mode():
        assert_alike([ours(x.clone())], [theirs(x)])
    ours(x[:0]).sum().backward()
    assert not ours[0].weight.grad.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: fx.symbolic_trace(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    ],
)
def test_a_captured_model_computes_on_new_input(capture):
    ours, theirs = pair(small_network().eval())
    first, second = torch.randn(2, 4, 3, 6, 6)
    assert_alike([capture(ours, first)(second)], [theirs(second)])


def test_fit_gives_an_optimized_model_the_same_bits():
    data = torch.randn(16, 3, 6, 6), torch.arange(16) % 5
    models = pair(small_network())
    for model in models:
        fd.fit(model, data, epochs=1, batch_size=8)
    assert all(map(torch.equal, *(model.state_dict().values() for model in models)))


@pytest.mark.slow
def test_an_onnx_export_computes_on_new_input(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    ours, theirs = pair(small_network().eval())
    first, second = torch.randn(2, 4, 3, 6, 6)
    torch.onnx.export(ours, (first,), tmp_path / "model.onnx", input_names=["x"], dynamo=True)
    [y] = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": second.numpy()})
    assert_alike([torch.from_numpy(y)], [theirs(second).detach()])


def test_second_derivatives_of_a_weight_that_is_used_twice():
    shared, x, results = nn.Linear(8, 8), torch.randn(4, 8), []
    for layer in pair(shared):
        [slope] = torch.autograd.grad(layer(layer(x).tanh()).square().sum(), layer.weight, create_graph=True)
        results.append([slope, *torch.autograd.grad(slope.square().sum(), list(layer.parameters()))])
    assert_alike(*results)


def test_modes_see_torchs_own_operators():
    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, flops, x = [], [], torch.randn(4, 3, 6, 6)
    for model in pair(small_network()):
        with Watcher():
            assert count_kernels(model(x)) == 0
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        flops.append(counter.get_total_flops())
    assert seen.count(torch.conv2d) == 4 and flops[0] == flops[1] > 0


def test_a_model_with_nothing_to_optimize_gets_a_warning():
    with pytest.warns(UserWarning, match="no layer to speed up in this LazyLinear"):
        fdt.optimize(nn.LazyLinear(4))
    with warnings.catch_warnings(action="error"):
        fdt.optimize(nn.Linear(4, 4))
    with pytest.raises(TypeError, match="model"):
        fdt.optimize([nn.Linear(4, 4)])
