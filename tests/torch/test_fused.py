import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastdist.torch as fdt
from tests.torch.support import (
    NormAct,
    WrittenOut,
    assert_same,
    normal,
    randomized,
    saved_and_loaded,
    step,
    unfused,
)


def layers(relu, training):
    theirs = randomized(nn.BatchNorm1d(3).double()).train(training)
    ours = fdt.SyncBatchNorm(3, activation="relu" if relu else None).double().train(training)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", ["relu", "residual", "mask", "relu residual", "relu residual mask"])
def test_matches_torchs_separate_operations(options, training, traced):
    ours, theirs = layers("relu" in options, training)
    mask = normal(4, 2, 5, seed=1) > -0.5 if "mask" in options else None
    x = normal(4, 3, 2, 5).contiguous(memory_format=torch.channels_last)
    if mask is not None:
        x.movedim(1, -1)[~mask] = torch.nan
    residual = normal(4, 3, 2, 5, seed=2).requires_grad_() if "residual" in options else None
    results = []
    for layer in (ours, theirs):
        leaves = [x.requires_grad_(), *layer.parameters(), *[residual] * (residual is not None)]
        with BaseTorchDispatchMode() if traced else torch.enable_grad():
            y = (
                ours(x, residual, mask)
                if layer is ours
                else unfused(layer, x, residual, mask, "relu" in options)
            )
            results.append([y, torch.autograd.grad(y, leaves, normal(*y.shape, seed=3)), layer.state_dict()])
    assert_same(*results)


def test_only_the_residual_may_need_a_gradient():
    ours, theirs = layers(True, True)
    x, residual = normal(6, 3), normal(6, 3, seed=1).requires_grad_()
    both = ours.requires_grad_(False)(x, residual), unfused(theirs, x, residual, None, True)
    assert_same(*(torch.autograd.grad(y.sum(), residual) for y in both))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_gradgradcheck(fused, training):
    layer, mask = layers(fused, training)[0], normal(3, 2, seed=5) > -0.5 if fused else None

    def call(x, residual, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x, residual, mask))

    shapes = (3, 3, 2), (3, 3, 2), (3,), (3,)
    inputs = [normal(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    y, dy = call(*inputs), normal(3, 3, 2, seed=9)
    assert_same(*(torch.autograd.grad(y, inputs, dy, True, again) for again in (True, False)))
    assert torch.autograd.gradgradcheck(call, inputs)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"residual": torch.ones(2, 3)}, ValueError, r"residual has shape \(2, 3\).*\(2, 3, 4\)"),
        ({"residual": 1.0}, TypeError, "residual is a float"),
        ({"mask": torch.ones(2, 4)}, TypeError, "mask has dtype torch.float32"),
        ({"mask": torch.ones(2, 1, 4).bool()}, ValueError, r"without axis 1, \(2, 4\)"),
        ({"mask": torch.ones(2, 4, device="meta").bool()}, ValueError, "mask is on meta"),
    ],
)
def test_bad_input_changes_nothing(options, error, message):
    layer = fdt.SyncBatchNorm(3)
    with pytest.raises(error, match=message):
        layer(torch.ones(2, 3, 4), **options)
    assert layer.num_batches_tracked == 0


class Tapped(NormAct):
    def forward(self, x):
        y = nn.BatchNorm1d.forward(self, x)
        return self.activation(y.clone()) + y


class OnlyInTraining(NormAct):
    def forward(self, x):
        y = nn.BatchNorm1d.forward(self, x)
        return self.activation(y) if self.training else y


class Skipping(nn.Sequential):
    def forward(self, x):
        return self[0](x) + super().forward(x)


def norm():
    return nn.BatchNorm1d(3)


def doubled(module):
    module.register_forward_hook(lambda module, args, y: y * 2 - 1)
    return module


def twice(module, *between):
    return [module, *between, module]


@pytest.mark.parametrize(
    ("make", "relus_left"),
    [
        (lambda: [norm(), nn.ReLU(inplace=True)], 0),
        (lambda: [norm(), nn.Identity(), nn.ReLU()], 0),
        (lambda: [nn.Sequential(nn.Linear(3, 3), norm()), nn.ReLU()], 0),
        (lambda: [NormAct(3)], 0),
        (lambda: [norm(), *twice(nn.ReLU(), nn.Linear(3, 3))], 1),
        (lambda: twice(norm(), nn.ReLU()), 1),
        (lambda: twice(nn.Sequential(norm()), nn.ReLU()), 1),
        (lambda: [doubled(norm()), nn.ReLU()], 1),
        (lambda: [norm(), doubled(nn.ReLU())], 1),
        (lambda: [doubled(nn.Sequential(norm())), nn.ReLU()], 1),
        (lambda: [norm(), nn.ReLU6(), nn.ReLU()], 1),
        (lambda: [WrittenOut(3), nn.ReLU()], 1),
        (lambda: [Tapped(3)], 1),
        (lambda: [OnlyInTraining(3)], 1),
        (lambda: [Skipping(norm(), nn.ReLU())], 1),
    ],
)
def test_fusing_takes_only_what_cannot_change_the_result(make, relus_left):
    theirs = randomized(nn.Sequential(*make()).double())
    ours = fdt.convert(fdt.convert(copy.deepcopy(theirs), fuse=True), fuse=True)
    assert sum(type(module) is nn.ReLU for module in ours.modules()) == relus_left
    for training in (True, False):
        assert_same(*(step(model.train(training), normal(6, 3)) for model in (ours, theirs)))
    assert repr(fdt.revert(ours)) == repr(theirs)


def replace_by_torchs(model):
    nn.SyncBatchNorm.convert_sync_batchnorm(model)


def fold_into_the_layer_before(model):
    block = model[0].eval()
    block[0], block[1] = nn.utils.fuse_linear_bn_eval(*block), nn.Identity()


def delete(model):
    del model[0][1]


def freeze_around_its_activation(model):
    """As timm does."""
    frozen = NormAct(3).double()
    frozen.activation = model[3].activation
    model[3] = frozen


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize(
    "change", [replace_by_torchs, fold_into_the_layer_before, delete, freeze_around_its_activation]
)
def test_the_relu_outlives_its_batch_norm(change, duplicate):
    theirs = nn.Sequential(nn.Sequential(nn.Linear(3, 3), norm()), nn.ReLU(), nn.Linear(3, 3))
    theirs.append(norm() if change is replace_by_torchs else NormAct(3))
    ours = duplicate(fdt.convert(copy.deepcopy(randomized(theirs.double())), fuse=True))
    change(ours)
    change(theirs)
    for training in (True, False):
        assert_same(*(step(model.train(training), normal(6, 3)) for model in (ours, theirs)))
    assert repr(fdt.revert(ours)) == repr(theirs)


def test_a_fused_relu_is_applied_once_and_vouches_for_no_other():
    layers = NormAct(3), norm(), nn.ReLU(), nn.Threshold(0.5, -1, inplace=True), norm(), nn.ReLU()
    model, untouched = fdt.convert(nn.Sequential(*layers).double(), fuse=True), []
    for stand_in in (model[0].activation, model[2], model[5]):
        stand_in.register_forward_hook(lambda module, args, y: untouched.append(y is args[0]))
    del model[4]
    assert model(normal(6, 3)).min() == 0
    assert untouched == [True, True, False]


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_start_at_a_fused_relu_from_a_copy(reentrant, replaced):
    theirs = randomized(nn.Sequential(norm(), nn.ReLU(), nn.Linear(3, 3)).double())
    ours = fdt.convert(copy.deepcopy(theirs), fuse=True)
    if replaced:
        ours[0] = copy.deepcopy(theirs[0])
    ours.forward = lambda x: checkpoint(ours[1:], ours[0](x), use_reentrant=reentrant)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        assert_same(step(ours, normal(6, 3)), step(theirs, normal(6, 3)))
