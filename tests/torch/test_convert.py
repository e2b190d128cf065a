import copy
import warnings

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import fastdist as fd
import fastdist.torch as fdt
from fastdist.torch._comm import groups
from tests.torch.support import NormAct, WrittenOut, assert_same, cnn, normal, pair, saved_and_loaded, step

SYNC_1D, SYNC_2D = (type(fdt.convert(kind(1))) for kind in (nn.BatchNorm1d, nn.BatchNorm2d))


class AlwaysEval(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class BatchNormalization(nn.Module):
    """As in another framework's layers."""


def test_a_converted_model_trains_as_before():
    ours, theirs = pair(cnn())
    assert all(isinstance(ours[i], fdt.SyncBatchNorm) for i in (1, 5, 9))
    for seed, training in enumerate([True, True, False]):
        x = normal(4, 2, 8, 8, seed=seed)
        assert_same(step(ours.train(training), x), step(theirs.train(training), x))


def test_tensors_hooks_modes_and_sharing_survive():
    shared, calls = nn.BatchNorm1d(3).eval(), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.Sequential(shared), nn.SyncBatchNorm(3), nn.InstanceNorm1d(3))
    before = model.state_dict(keep_vars=True)
    assert fdt.convert(model) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert model[0] is model[1][0]
    assert not model[0].training
    assert [type(model[i]) for i in (0, 2, 3)] == [SYNC_1D, fdt.SyncBatchNorm, nn.InstanceNorm1d]
    model(torch.ones(2, 3, 4))
    assert calls == [1, 1]


def test_a_bare_layer_gives_a_new_module_over_the_same_tensors():
    layer = nn.BatchNorm2d(3)
    converted = fdt.convert(layer)
    assert (type(layer), type(converted)) == (nn.BatchNorm2d, SYNC_2D)
    assert converted.weight is layer.weight


def test_state_dicts_load_both_ways():
    for source, target in (pair(cnn()), pair(cnn())[::-1]):
        step(source, normal(4, 2, 8, 8))
        target.load_state_dict(source.state_dict())
        assert_same(target.eval()(normal(3, 2, 8, 8)), source.eval()(normal(3, 2, 8, 8)))


@pytest.mark.parametrize("comm", ["auto", None, fd.Communicator(None)], ids=str)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_work(duplicate, comm):
    ours, theirs = pair(cnn(), comm)
    twin = duplicate(ours)
    assert type(twin[1]) is SYNC_2D
    assert_same(step(twin, normal(4, 2, 8, 8)), step(theirs, normal(4, 2, 8, 8)))
    assert ours[1].num_batches_tracked == 0


def test_a_group_of_another_process_must_be_given_again(monkeypatch):
    ours, theirs = pair(cnn(), fd.Communicator(None))
    monkeypatch.setattr(groups, "_named", {"alone": groups.ALONE})
    x = normal(4, 2, 8, 8)
    assert_same(ours.eval()(x), theirs.eval()(x))
    with pytest.raises(RuntimeError, match=r"convert\(model, comm\)"):
        ours.train()(x)
    assert_same(fdt.convert(ours)(x), theirs.train()(x))


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_a_subclass_without_a_forward_keeps_its_methods(duplicate):
    layer = duplicate(fdt.convert(nn.Sequential(AlwaysEval(3))))[0]
    assert isinstance(layer, AlwaysEval)
    assert type(layer).forward is fdt.SyncBatchNorm.forward
    assert not layer.train().training
    with pytest.raises(ValueError, match="expected 2D or 3D"):
        layer(torch.ones(2, 3, 4, 5))


def patched():
    layer = nn.BatchNorm1d(3)
    layer.forward = torch.relu
    return layer


def parametrized():
    return nn.utils.parametrize.register_parametrization(nn.BatchNorm1d(3), "weight", nn.Softplus())


def traced_into():
    return torch.fx.symbolic_trace(nn.Sequential(WrittenOut(3)))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.BatchNorm1d(3))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (BatchNormalization, "does not derive"),
        (traced_into, "convert first, then trace"),
        (patched, "own forward"),
        (nn.LazyBatchNorm1d, "lazy"),
        (parametrized, "parametrized"),
        (scripted, "TorchScript"),
    ],
)
def test_what_could_change_behaviour_is_left_with_a_warning(make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": nn.BatchNorm1d(3)})
    kind = type(model["odd"])
    with pytest.raises(ValueError, match=f"strict is True.*odd.*{reason}"):
        fdt.convert(model, strict=True)
    assert type(model["plain"]) is nn.BatchNorm1d
    with pytest.warns(UserWarning, match=f"Not synchronized: odd.*{reason}"):
        fdt.convert(model, fuse=True)
    assert (type(model["odd"]), type(model["plain"])) == (kind, SYNC_1D)


def test_finding_no_batch_norm_is_a_warning():
    with pytest.warns(UserWarning, match="found no batch norm in this Linear"):
        fdt.convert(nn.Linear(2, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("duplicate", [lambda model: model, saved_and_loaded])
def test_revert_gives_back_what_can_be_scripted_and_folded(duplicate):
    theirs = nn.Sequential(cnn(), NormAct(3), AlwaysEval(3), nn.SyncBatchNorm(3)).double()
    ours = duplicate(fdt.convert(copy.deepcopy(theirs), fuse=True))
    x = normal(4, 2, 8, 8)
    assert_same(step(ours, x), step(theirs, x))
    assert fdt.revert(ours.eval()) is ours
    described = [
        [(type(m), m.training, set(vars(m))) for m in each.modules()] for each in (ours, theirs.eval())
    ]
    assert described[0] == described[1]
    assert_same(torch.jit.script(ours[0])(x), theirs[0](x))
    assert_same(torch.ao.quantization.fuse_modules(ours, ["0.0", "0.1", "0.2"])(x), theirs(x))


def test_revert_says_what_it_cannot_undo():
    model = fdt.convert(nn.Sequential(fdt.SyncBatchNorm(3), nn.BatchNorm1d(3), nn.ReLU()), fuse=True)
    with pytest.raises(ValueError, match="whole model"):
        fdt.revert(model[1])
    with pytest.warns(UserWarning, match="Not reverted: 0. It was made by hand"):
        fdt.revert(model)
    assert [type(layer) for layer in model] == [fdt.SyncBatchNorm, nn.BatchNorm1d, nn.ReLU]


def test_bad_arguments_change_nothing():
    model = cnn()
    with pytest.raises(TypeError, match="comm is 'nccl'"):
        fdt.convert(model, "nccl")
    with pytest.raises(TypeError, match="model is a OrderedDict"):
        fdt.convert(model.state_dict())
    assert type(model[1]) is nn.BatchNorm2d


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d])
def test_code_that_looks_for_torchs_classes_still_finds_a_layer(kind):
    model = saved_and_loaded(fdt.convert(nn.Sequential(kind(3))))
    assert isinstance(model[0], kind) and isinstance(model[0], fdt.SyncBatchNorm)
