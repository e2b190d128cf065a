"""`fit` tries the promise of the same bits on users' code. The checks run on every rank."""

import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_equal

import fastdist as fd
from fastdist import nn
from tests.cuda import gpus
from tests.support.launch import assert_check_passes, checks_in, launch

X = np.random.default_rng(0).normal(size=(40, 64)).astype("f")
MATRIX = np.random.default_rng(1).normal(size=(64, 64)).astype("f")


class Own(nn.Layer):
    def __init__(self, forward=lambda self, x: x, backward=lambda self, dy: dy):
        self.rules, self.generator = (forward, backward), np.random.default_rng(0)
        self.scale, self.calls = fd.Variable(np.ones(64, "f")), 0

    def forward(self, x, training):
        self.calls += 1
        return self.rules[0](self, x)

    def backward(self, dy):
        return self.rules[1](self, dy)


class Sound(nn.Layer):
    def __init__(self, inner):
        self.inner, self.norm, self.drop = inner, nn.BatchNorm(64, defer_updates=True), nn.Dropout(0.5)

    def forward(self, x, training):
        if training:
            x = x - fd.moments(x, comm=fd.get_replica_context()).mean.astype("f")
        return self.drop(self.norm(self.inner(x)))

    def backward(self, dy):
        return self.inner.backward(self.norm.backward(self.drop.backward(dy)))


def by_itself(self, dy):
    self.scale.grad += dy.sum(axis=0)
    return dy


def by_terms(self, dy):
    nn.add_gradient(self.scale, dy)
    return dy


def warnings_of(layer=None, **options):
    network = nn.Sequential(nn.Dense(64, 64, seed=0), Sound(layer or Own()), nn.Dense(64, 2, seed=1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fd.fit(network, (X, X[:, 0] > 0), epochs=1, **options)
    return [str(warning.message) for warning in caught]


FORWARD, BACKWARD = "Own.forward (layers.1.inner)", "Own.backward (layers.1.inner)"
FAULTS = {
    "BLAS": (lambda: Own(lambda _, x: x @ MATRIX), FORWARD),
    "BLAS in backward": (lambda: Own(backward=lambda _, dy: dy @ MATRIX), BACKWARD),
    "the batch's mean": (lambda: Own(lambda _, x: x - x.mean(axis=0)), FORWARD),
    "its own generator": (lambda: Own(lambda self, x: x * self.generator.random(x.shape, "f")), FORWARD),
    "NumPy's generator": (lambda: Own(lambda _, x: x * np.random.rand(*x.shape).astype("f")), FORWARD),  # noqa: NPY002
    "its own sum": (lambda: Own(backward=by_itself), "grad of layers.1.inner.scale"),
}


@pytest.mark.parametrize(("make", "name"), FAULTS.values(), ids=FAULTS)
def test_the_innermost_layer_that_depends_on_the_split_is_named(make, name):
    (warning,) = warnings_of(make())
    assert name in warning and "nn." in warning
    assert warnings_of(make(), reproducible=False) == []


@pytest.mark.parametrize("transform", [lambda x, _: x[::-1], lambda x, _: x / np.abs(x).max()])
def test_a_transform_that_takes_its_rows_for_the_batch_is_named(transform):
    (warning,) = warnings_of(transform=transform)
    assert "transform gives" in warning


def test_sound_code_gets_no_warning():
    assert warnings_of(Own(backward=by_terms), transform=lambda x, random: x + random.normal(64)) == []


def test_a_sound_layer_is_not_blamed_for_its_input():
    (warning,) = warnings_of(nn.Sequential(nn.BatchNorm(64, synchronized=False), Own()))
    assert "Sound.forward (layers.1)" in warning


def test_it_changes_no_state():
    def state_after(reproducible):
        np.random.seed(0)  # noqa: NPY002
        fd.set_seed(0)
        layer = Own(lambda self, x: x * self.generator.random() * np.random.rand())  # noqa: NPY002
        named = np.random.default_rng(0)
        warnings_of(layer, reproducible=reproducible)
        warnings_of(transform=lambda x, _: x * named.random(), reproducible=reproducible)
        draws = named.random(), layer.generator.random(), np.random.rand()  # noqa: NPY002
        return layer.calls, draws, nn.Dense(1, 1).weight.numpy()

    assert_equal(state_after(True), state_after(False))


def noisy(x):
    return x + np.random.standard_normal(x.shape).astype("f")  # noqa: NPY002


MIXING = {
    "the batch's mean": {"layer": Own(lambda _, x: x - x.mean(axis=0))},
    "its length": {"layer": Own(lambda _, x: x / len(x))},
    "in backward": {"layer": Own(backward=lambda _, dy: dy - dy.mean(axis=0))},
    "with noise": {"layer": Own(lambda _, x: noisy(x - x.mean(axis=0)))},
    "behind noise": {"layer": nn.Sequential(Own(lambda _, x: noisy(x)), Own(lambda _, x: x - x.max(axis=0)))},
    "a transform": {"transform": lambda x, _: x - x.mean(axis=0)},
    "mixup": {"transform": lambda x, random: x + random.uniform(1).astype("f") * x[::-1]},
}
HARMLESS = {
    "one draw for the batch": {"layer": Own(lambda _, x: x * np.float32(np.random.rand()))},  # noqa: NPY002
    "fresh noise": {"layer": Own(lambda _, x: x + np.random.default_rng().random(x.shape, "f"))},
    "fixed noise": {"layer": Own(lambda _, x: x + np.random.default_rng(0).random(x.shape, "f"))},
    "unsynchronized": {"layer": nn.BatchNorm(64, synchronized=False)},
    "a noisy transform": {"transform": lambda x, _: noisy(x)},
}


def check_code_that_mixes_examples_is_refused():
    for name, options in MIXING.items():
        with pytest.raises(ValueError, match="part of the batch.*(Own|transform).*reproducible=False"):
            warnings_of(**options)
            pytest.fail(name)
        assert warnings_of(**options, reproducible=False) == []


def check_code_that_only_costs_the_same_bits_gets_one_warning():
    others = {name: {"layer": make()} for name, (make, _) in FAULTS.items() if name not in MIXING}
    for name, options in (others | HARMLESS).items():
        assert len(warnings_of(**options)) == (fd.world().rank == 0), name
    assert warnings_of() == []


MIXING_ON_GPUS = """
import pytest
from tests.fit.test_rehearsal import MIXING, Own, warnings_of

for name in "the batch's mean", "its length", "in backward", "a transform":
    with pytest.raises(ValueError, match="part of the batch.*(Own|transform)"):
        warnings_of(**MIXING[name], device="gpu")
assert warnings_of(**MIXING["its length"], device="gpu", reproducible=False) == []
assert warnings_of(Own(lambda _, x: x * x), device="gpu") == []
"""


@pytest.mark.parametrize("kind", gpus.KINDS)
def test_code_that_mixes_examples_is_refused_on_gpus_too(kind):
    job = launch(2, "-c", MIXING_ON_GPUS, env=gpus.environment_for(kind))
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_several_ranks(name):
    assert_check_passes(sys.modules[__name__], name, 2)
