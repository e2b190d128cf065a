import copy
import io
import warnings

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import fastdist as fd
import fastdist.torch as fdt
from fastdist.torch import _groups
from tests.torch.support import assert_same, cnn, normal, pair, step


class AlwaysEval(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_a_converted_model_trains_as_before():
    ours, theirs = pair(cnn())
    assert [type(ours[i]) for i in (1, 5, 9)] == [fdt.SyncBatchNorm] * 3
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
    assert [type(model[i]) for i in (0, 2, 3)] == [fdt.SyncBatchNorm, fdt.SyncBatchNorm, nn.InstanceNorm1d]
    model(torch.ones(2, 3, 4))
    assert calls == [1, 1]


def test_a_bare_layer_gives_a_new_module_over_the_same_tensors():
    layer = nn.BatchNorm2d(3)
    converted = fdt.convert(layer)
    assert (type(layer), type(converted)) == (nn.BatchNorm2d, fdt.SyncBatchNorm)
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
    assert type(twin[1]) is fdt.SyncBatchNorm
    assert_same(step(twin, normal(4, 2, 8, 8)), step(theirs, normal(4, 2, 8, 8)))
    assert ours[1].num_batches_tracked == 0


def test_a_group_of_another_process_must_be_given_again(monkeypatch):
    ours, theirs = pair(cnn(), fd.Communicator(None))
    monkeypatch.setattr(_groups, "_named", {"alone": _groups.ALONE})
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


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.BatchNorm1d(3))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: WithActivation(3), "own forward"),
        (patched, "own forward"),
        (nn.LazyBatchNorm1d, "lazy"),
        (parametrized, "parametrized"),
        (scripted, "TorchScript"),
    ],
)
def test_what_could_change_behaviour_is_left_with_a_warning(make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": nn.BatchNorm1d(3)})
    kind = type(model["odd"])
    with pytest.warns(UserWarning, match=f"Not synchronized: odd.*{reason}"):
        fdt.convert(model)
    assert (type(model["odd"]), type(model["plain"])) == (kind, fdt.SyncBatchNorm)


def test_bad_arguments_change_nothing():
    model = cnn()
    with pytest.raises(TypeError, match="comm is 'nccl'"):
        fdt.convert(model, "nccl")
    with pytest.raises(TypeError, match="model is a OrderedDict"):
        fdt.convert(model.state_dict())
    assert type(model[1]) is nn.BatchNorm2d


def test_torchrun_without_a_process_group_warns(monkeypatch):
    monkeypatch.setattr(_groups, "_UNDER_TORCHRUN", True)
    with pytest.warns(UserWarning, match="init_process_group"):
        fdt.SyncBatchNorm(3)(normal(4, 3))
