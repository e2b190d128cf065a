"""A plan's shortcuts reach through containers, and leave users' layers alone."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastdist import nn
from fastdist._backend import CPU, Rectified
from fastdist._comm import ALONE
from fastdist._comm.sums import Sums
from fastdist._comm.tree import grains_of
from fastdist._strategy.step import Step
from fastdist.nn._layer import layers_in
from fastdist.nn._plan import differentiate, forget, fusion_of, plan_of, run_forward
from fastdist.nn._sums import Backward

X = np.random.default_rng(0).normal(size=(3, 4, 4, 2))


def convolution():
    return nn.Conv2D(2, 2, 3, seed=0, dtype="float64")


def test_a_norm_and_its_pool_meet_across_containers():
    norm, pool = nn.BatchNorm(2, dtype="float64"), nn.MaxPool2D(2)
    model = nn.Sequential(nn.Sequential(convolution(), norm), nn.Sequential(pool))
    y = model(X)
    assert fusion_of(norm, pool, Backward())
    dx = model.backward(y)
    first, second = model.layers
    assert_allclose(second(first(X)), y, atol=1e-12)
    assert_allclose(first.backward(second.backward(y)), dx, atol=1e-12)


def test_no_branch_of_a_first_residual_computes_its_input_gradient():
    block = nn.Residual(nn.Sequential(nn.ReLU(), convolution(), convolution()), convolution())
    model = nn.Sequential(nn.ReLU(), nn.Sequential(block))
    y = model(X)
    model.backward(y)
    once = [parameter.grad.copy() for parameter in model.parameters()]
    with mock.patch.object(CPU, "input_gradient", wraps=CPU.input_gradient) as computed:
        assert model.backward(y, input_gradient=False) is None
    assert computed.call_count == 1
    for parameter, gradient in zip(model.parameters(), once, strict=True):
        assert_allclose(parameter.grad, 2 * gradient)


class Keeping(nn.Dense):
    """Its backward has no flag, and returns an array that it keeps."""

    def backward(self, dy):
        self.dx = super().backward(dy)
        self.copy = self.dx.copy()
        return self.dx


def test_a_users_backward_gets_no_flag_and_keeps_its_result():
    first, last = Keeping(2, 2), Keeping(32, 2)
    model = nn.Sequential(first, nn.BatchNorm(2), nn.Flatten(), last)
    model.backward(model(X), input_gradient=False)
    assert first.dx.shape == X.shape
    assert_array_equal(last.dx, last.copy)


@pytest.mark.parametrize("last", [nn.Flatten, lambda: nn.Residual(nn.BatchNorm(2))])
def test_the_callers_dy_is_never_overwritten(last):
    model = nn.Sequential(nn.BatchNorm(2), last())
    dy = model(X) ** 2
    before = dy.copy()
    model.backward(dy)
    assert_array_equal(dy, before)


def test_activations_are_freed_inside_a_residual():
    inner = nn.ReLU()
    model = nn.Sequential(nn.Residual(nn.Sequential(inner)))
    model(X)
    forget(layers_in(model))
    with pytest.raises(RuntimeError, match="before its forward"):
        inner.backward(X)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("renorm", [False, True])
@pytest.mark.parametrize("has_shortcut", [False, True])
def test_a_residual_and_its_relu_run_as_one(training, renorm, has_shortcut):
    def model():
        body = nn.Sequential(convolution(), nn.BatchNorm(2, renorm=renorm, dtype="float64"))
        return nn.Sequential(nn.Residual(body, convolution() if has_shortcut else None), nn.ReLU())

    fused, unfused_backward, plain, dy = model(), model(), model(), np.cos(X)
    block, relu = plain.layers
    y, dx = relu(block(X, training)), block.backward(relu.backward(dy))
    for each in (fused, unfused_backward):
        assert_allclose(each(X, training), y, atol=1e-12)
        assert fusion_of(each.layers[0].body.layers[-1], each.layers[1], Backward())
    block, relu = unfused_backward.layers
    for each, found in ((fused, fused.backward(dy)), (unfused_backward, block.backward(relu.backward(dy)))):
        assert_allclose(found, dx, atol=1e-12)
        for ours, theirs in zip(each.parameters(), plain.parameters(), strict=True):
            assert_allclose(ours.grad, theirs.grad, atol=1e-12)
    assert_array_equal(dy, np.cos(X))


def wide(inputs=16, size=3, **options):
    return nn.Conv2D(inputs, 16, size, seed=size, dtype="float64", **options)


def norm(activation="relu"):
    layer = nn.BatchNorm(16, activation=activation, dtype="float64")
    layer.gamma.assign(np.linspace(0.5, 2, 16)), layer.beta.assign(np.linspace(-1, 1, 16))
    return layer


def block(shortcut=None, **options):
    return nn.Residual(nn.Sequential(wide(**options), norm(), wide(), norm(None)), shortcut), nn.ReLU()


class Alone(nn.Layer):
    """Hides a layer from its neighbours, as every layer of a user's does."""

    def __init__(self, inner):
        self.inner = inner

    def forward(self, x, training):
        return self.inner(x, training)

    def backward(self, dy):
        return self.inner.backward(dy)


def unfused(layer):
    if isinstance(layer, nn.Sequential):
        return nn.Sequential(*map(unfused, layer.layers))
    if isinstance(layer, nn.Residual):
        return nn.Residual(unfused(layer.body), layer.shortcut and unfused(layer.shortcut))
    return Alone(layer)


FUSIONS = {
    "a norm on load": lambda: (wide(), norm(), wide()),
    "a pooled norm on load": lambda: (wide(), norm(), nn.MaxPool2D(2), wide()),
    "a gradient added on store": block,
    "a strided shortcut": lambda: block(nn.Sequential(wide(size=1, stride=2), norm(None)), stride=2),
}
IMAGES = np.random.default_rng(0).normal(size=(5, 13, 10, 16))


@pytest.mark.parametrize("as_under_fit", [False, True])
@pytest.mark.parametrize("name", FUSIONS)
def test_a_fusion_gives_what_its_layers_give_one_by_one(isa, name, as_under_fit):
    fused, plain, x = nn.Sequential(*FUSIONS[name]()), unfused(nn.Sequential(*FUSIONS[name]())), IMAGES.copy()
    step = Step(True, Sums(ALONE, grains_of(5, 0, 1)) if as_under_fit else None)
    with mock.patch.object(CPU, "convolve", wraps=CPU.convolve) as convolve:
        y = run_forward(plan_of(fused), x, step)
    assert any(isinstance(call.args[1], Rectified) for call in convolve.call_args_list)
    assert_allclose(y, plain(x), atol=1e-12)

    dy = np.cos(y)
    dx = differentiate(plan_of(fused), dy, True, last_use=as_under_fit)
    assert_allclose(dx, plain.backward(dy), atol=1e-11)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert_allclose(ours.grad, theirs.grad, atol=1e-10)
    assert_array_equal(x, IMAGES)
    assert_array_equal(dy, np.cos(y))


@pytest.mark.parametrize("name", ["a norm on load", "a pooled norm on load"])
def test_fused_layers_can_still_be_differentiated_one_by_one(name):
    model = nn.Sequential(*FUSIONS[name]())
    dy = np.cos(model(IMAGES))
    dx = model.backward(dy)
    for layer in reversed(model.layers):
        dy = layer.backward(dy)
    assert_allclose(dy, dx, atol=1e-12)
