import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fastdist as fd
from fastdist import nn

X = np.random.default_rng(0).normal(3, 2, (6, 4, 4, 1))


def network():
    trunk = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm(2, activation="relu"), nn.MaxPool2D(2))
    return nn.Sequential(nn.BatchNorm(1), trunk, nn.Flatten(), nn.Dense(8, 3))


def changed_by_a_step(model, optimizer):
    before = model.state_dict()
    model.backward(nn.softmax_cross_entropy(model(X), np.arange(6) % 3)[1], input_gradient=False)
    optimizer.step()
    return {name.split(".")[1] for name, value in model.state_dict().items() if (value != before[name]).any()}


def test_a_frozen_layer_keeps_its_weights_and_statistics_until_it_is_unfrozen():
    model = network()
    optimizer = nn.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    assert changed_by_a_step(model, optimizer) == {"0", "1", "3"}
    model.layers[1].trainable = False
    assert changed_by_a_step(model, optimizer) == {"0", "3"}
    assert_equal(model.layers[1](X), model.layers[1](X, training=False))
    model.trainable = False
    model.layers[3].trainable = True
    assert changed_by_a_step(*pickle.loads(pickle.dumps((model, optimizer)))) == {"3"}
    model.trainable = True
    assert changed_by_a_step(model, optimizer) == {"0", "1", "3"}


class Shift(nn.Layer):
    def __init__(self):
        self.trainable = False  # before its members exist
        self.amount, self.norm = fd.Variable(1.0), nn.BatchNorm(1)

    def forward(self, x, training):
        return self.norm(x, training) + self.amount.value

    def backward(self, dy):
        self.amount.grad += 1e6
        return self.norm.backward(dy)


def test_a_users_frozen_layer_stays_and_has_no_part_in_clipping():
    model = nn.Sequential(nn.BatchNorm(1), Shift(), nn.Flatten(), nn.Dense(16, 3, dtype="float64"))
    before = [parameter.numpy() for parameter in model.parameters()]
    assert changed_by_a_step(model, nn.SGD(model.parameters(), 1.0, max_grad_norm=1e-2)) == {"0", "3"}
    moved = [((p.numpy() - old) ** 2).sum() for p, old in zip(model.parameters(), before, strict=True)]
    assert_allclose(np.sqrt(sum(moved)), 1e-2, 1e-4)


def test_trainable_must_be_a_bool():
    with pytest.raises(TypeError, match="trainable is 'no'"):
        nn.Dense(1, 1).trainable = "no"
