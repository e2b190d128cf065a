"""Inputs on which a careless variance loses its digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from tests.support import oracle


def both_layouts(x):
    return [x, np.asfortranarray(x)]


def test_a_large_mean_on_a_long_axis(device):
    rng = np.random.default_rng(0)
    x = rng.normal(1e4, 0.1, (400_000, 2)).astype(np.float32)
    dy = rng.normal(size=x.shape).astype(np.float32)
    expected = oracle.batch_norm(x, dy)
    for array in both_layouts(x):
        y, saved = fd.batch_norm_forward(device.put(array))
        assert_allclose(device.get(saved.variance), expected.variance, rtol=1e-5)
        assert_allclose(device.get(y), expected.y, 0, 1e-4)
        assert_allclose(device.get(fd.batch_norm_backward(device.put(dy), saved).dx), expected.dx, 0, 1e-4)


def test_an_outlier_first(device):
    x = np.random.default_rng(0).normal(1e4, 0.1, (400_000, 2)).astype(np.float32)
    x[0] = 1e8
    for array in both_layouts(x):
        assert_allclose(device.get(fd.moments(device.put(array)).variance), x.var(0, dtype=float), rtol=1e-5)


def test_an_outlier_anywhere(device):
    # Channel c has it in row c, so some channels have it among the values that the kernel samples.
    x = np.random.default_rng(0).normal(1e4, 0.1, (700, 700)).astype(np.float32)
    np.fill_diagonal(x, 1e8)
    for array in both_layouts(x):
        m = fd.moments(device.put(array))
        assert_allclose(device.get(m.variance), x.var(0, dtype=float), rtol=2e-6)
        assert_allclose(device.get(m.mean), x.mean(0, dtype=float), rtol=1e-5)


@pytest.mark.parametrize(
    ("values", "variance"),
    [
        (np.float32([9999, 10001]), 1),
        (np.float32([2**24 - 2, 2**24 - 1]), 0.25),
        (1e15 + np.array([1, 3]), 1),
    ],
)
def test_neighbouring_values_at_a_large_offset(device, values, variance):
    assert_allclose(device.get(fd.moments(device.put(values[:, None])).variance), variance, rtol=1e-12)
