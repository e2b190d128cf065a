import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdist.torch as fdt
from tests.torch.support import (
    NormAct,
    WrittenOut,
    assert_same,
    cnn,
    normal,
    pair,
    randomized,
    saved_and_loaded,
    step,
)

OPERATORS = torch.ops.fastdist


@pytest.mark.parametrize(
    "x",
    [
        normal(4, 3, 2, 5, dtype=torch.float32).contiguous(memory_format=torch.channels_last),
        pytest.param(normal(4, 3), marks=pytest.mark.slow),
        pytest.param(normal(0, 3, 2), marks=pytest.mark.slow),
        pytest.param(normal(4, 5, 3, dtype=torch.bfloat16).transpose(1, 2), marks=pytest.mark.slow),
    ],
    ids=["channels-last", "2-D", "empty", "transposed bfloat16"],
)
def test_opcheck(x):
    weight, bias = normal(3, dtype=torch.float32), normal(3, seed=1, dtype=torch.float32)
    settings = (1e-5, "auto", "layer")
    y, statistics = OPERATORS.batch_norm_forward(x, weight, bias, *settings)
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    running = (torch.zeros(3), torch.ones(3), torch.tensor(0))
    for operator, arguments in [
        (OPERATORS.batch_norm_forward, (*inputs, *settings)),
        (OPERATORS.batch_norm_backward, (y.contiguous(), x, weight, statistics, *settings, True)),
        (OPERATORS.track_statistics, (statistics, *running, None, "layer")),
        (OPERATORS.sum_over_ranks, (normal(3), "auto")),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_gradcheck_of_the_operator():
    inputs = [tensor.requires_grad_() for tensor in (normal(4, 3, 2), normal(3, seed=1), normal(3, seed=2))]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *a: OPERATORS.batch_norm_forward(*a, 1e-5, "auto", "")[0], inputs, fast_mode=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_is_one_graph_with_torchs_results(backend):
    torch.compiler.reset()
    ours, theirs = pair(cnn())
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for rows, training in [(4, True), (4, True), *[(6, True)] * (backend == "inductor"), (4, False)]:
        x = normal(rows, 2, 8, 8).contiguous(memory_format=torch.channels_last)
        found = step(compiled.train(training), x)
        expected = step(theirs.train(training), x)
        assert_same([found["y"], found["dx"]], [expected["y"], expected["dx"]])
        assert_same(list(found["gradients"].values()), list(expected["gradients"].values()))
        assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch has no such tag")
class TestCudaGraphsLeaveOutTheOperators:
    NAMES = ("batch_norm_backward", "batch_norm_forward", "sum_over_ranks", "track_statistics")

    def test_by_their_tag(self):
        assert tuple(sorted(OPERATORS)) == self.NAMES
        assert all(torch.Tag.cudagraph_unsafe in getattr(OPERATORS, name).default.tags for name in self.NAMES)

    @pytest.mark.slow
    @pytest.mark.ci
    def test_in_inductors_judgement(self):
        """The one that it would pass on a GPU, which does not depend on the device for these."""
        from torch._inductor import config, utils

        left_out = set()

        def judge(nodes):
            for node in nodes:
                name = getattr(getattr(node.node, "op_overload", None), "__name__", "")
                named = "custom partition op" in node.scheduler.should_partition(node)
                if named or utils.is_cudagraph_unsafe_op(node.node):
                    left_out.add(name.removesuffix(".default"))
            return nodes

        model = fdt.convert(nn.BatchNorm1d(3).double())
        with config.patch(_post_fusion_custom_pass=judge, fx_graph_cache=False):
            torch.compile(lambda x: fdt.global_mean(model(x)), fullgraph=True)(normal(4, 3)).backward()
        assert left_out == set(self.NAMES)


def test_global_mean_compiles():
    losses = normal(4).requires_grad_()
    mean = torch.compile(lambda v: fdt.global_mean(v * v), backend="aot_eager", fullgraph=True)(losses)
    mean.backward()
    assert_same([mean, losses.grad], [losses.square().mean(), losses / 2])


def test_weights_and_all_gather_compile():
    losses, weights = normal(4).requires_grad_(), torch.arange(4)
    torch.compile(lambda v: fdt.global_mean(fdt.all_gather(v), weights=weights), backend="eager")(
        losses
    ).backward()
    assert_same(losses.grad, weights.double() / 6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.jit.trace(model, x, check_trace=False),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["jit", "fx", "export"],
)
def test_tracers_record_the_operation_and_not_its_result(trace, training):
    ours, theirs = pair(randomized(nn.Sequential(nn.BatchNorm1d(3)).double()).train(training))
    with torch.no_grad():
        traced = trace(ours, normal(4, 3))
        assert_same(traced(normal(4, 3, seed=1)), theirs(normal(4, 3, seed=1)))


@pytest.mark.parametrize("duplicate", [lambda model: model, saved_and_loaded])
def test_fx_calls_the_layer_so_its_mode_can_change(duplicate):
    ours, theirs = pair(randomized(nn.Sequential(nn.BatchNorm1d(3), NormAct(3)).double()))
    traced = torch.fx.symbolic_trace(duplicate(ours))
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "call_module", "output"]
    for training in (False, True, False):
        assert_same(*(step(model.train(training), normal(4, 3)) for model in (traced, theirs)))
    with pytest.raises(TypeError, match="Trace a module that holds the layer"):
        torch.fx.symbolic_trace(ours[0])


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.ci])]
)
def test_a_compiled_checkpoint_counts_a_batch_once(backend):
    ours, theirs = pair(randomized(nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3)).double()))
    ours.forward = torch.compile(
        lambda x: checkpoint(nn.Sequential.forward, ours, x, use_reentrant=False),
        backend=backend,
        fullgraph=True,
    )
    assert_same(step(ours, normal(4, 3)), step(theirs, normal(4, 3)))


def test_subclasses_and_fused_layers_compile_as_one_graph():
    theirs = randomized(nn.Sequential(WrittenOut(3), NormAct(3), nn.BatchNorm1d(3), nn.ReLU()).double())
    ours = fdt.convert(copy.deepcopy(theirs), fuse=True)
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same(step(ours, normal(6, 3)), step(theirs, normal(6, 3)))


def test_a_compiled_relu_outlives_its_batch_norm():
    theirs = randomized(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()).double())
    ours = fdt.convert(copy.deepcopy(theirs), fuse=True)
    for replaced in (False, True):
        if replaced:
            ours[0] = copy.deepcopy(theirs[0])
        for traced in (
            torch.compile(ours.eval(), backend="eager", fullgraph=True),
            torch.fx.symbolic_trace(ours),
        ):
            assert_same(traced(normal(6, 3)), theirs.eval()(normal(6, 3)))


def test_function_transforms_work_in_eval_and_are_refused_in_training():
    ours, theirs = pair(randomized(nn.BatchNorm1d(3).double()).eval())
    assert_same(torch.func.jacrev(ours)(normal(2, 3)), torch.func.jacrev(theirs)(normal(2, 3)))
    with pytest.raises(NotImplementedError, match=r"model.eval\(\)"):
        torch.func.jacrev(ours.train())(normal(2, 3))


def test_meta_tensors_give_shapes():
    assert fdt.SyncBatchNorm(3, device="meta")(torch.empty(2, 3, 4, device="meta")).shape == (2, 3, 4)
