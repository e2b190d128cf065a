"""The project's own exp, log, cos and power, against libm's."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastdist import _core, nn
from fastdist._backend import CPU

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(("dtype", "least"), [("f8", -700), ("f4", -80)])
def test_exp_and_log_in_the_cross_entropy(dtype, least):
    logits = np.column_stack([np.zeros(9999), RANDOM.uniform(least, 0, 9999) * RANDOM.random(9999) ** 4])
    logits, tolerance = logits.astype(dtype), 4 * np.finfo(dtype).eps
    losses, gradient = CPU.cross_entropy(logits, np.zeros(9999, int))
    odds = np.exp(logits[:, 1].astype(float))
    assert_allclose(gradient[:, 1], odds / (1 + odds), tolerance)
    assert_allclose(losses, np.log1p(odds), 0, tolerance)


def test_logits_that_are_not_finite():
    logits = np.array([[0, -np.inf], [0, -1e4], [np.nan, 1], [1, np.nan], [np.inf, 0]])
    losses, gradient = CPU.cross_entropy(logits, np.zeros(5, int))
    assert_array_equal(losses, [0, 0, np.nan, np.nan, np.nan])
    assert_array_equal(gradient, np.column_stack([losses, losses]))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("classes", [3, 16, 37])
def test_the_largest_logit_or_a_nan_may_be_in_any_lane(dtype, classes):
    peaks, labels = np.eye(classes, dtype=bool), np.zeros(classes, int)
    losses, gradient = CPU.cross_entropy(np.where(peaks, -1000, -3000).astype(dtype), labels)
    assert_array_equal(losses, 2000 * ~peaks[0])
    assert_array_equal(gradient, 1.0 * peaks - peaks[0])
    assert all(np.isnan(a).all() for a in CPU.cross_entropy(np.where(peaks, np.nan, 0).astype(dtype), labels))


def test_cosine_and_power():
    for x in [*RANDOM.uniform(-2, 2, 999), *np.arange(-8, 9) / 4]:
        assert _core.cos_pi(x) == pytest.approx(math.cos(math.pi * x), abs=1e-15)
    for exponent in (0, 1, 2, 77, 10_000):
        assert _core.power(0.999, exponent) == pytest.approx(0.999**exponent, rel=1e-12)


def test_normal_values():
    u, v = RANDOM.random((2, 9999))
    u[:2] = 0, 1 - 2**-53
    wanted = np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * np.pi * v)
    assert_allclose(_core.box_muller(u, v), wanted, 0, 1e-14)


def test_a_seed_gives_the_weights_of_numpys_generator():
    wanted = np.random.default_rng(3).uniform(-1 / math.sqrt(7), 1 / math.sqrt(7), (7, 5))
    assert_allclose(nn.Dense(7, 5, seed=3, dtype="float64").weight.numpy(), wanted, 0, 1e-16)
