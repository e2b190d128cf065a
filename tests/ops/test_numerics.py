"""Inputs on which a careless variance loses its digits."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from tests.support import oracle
from tests.support.devices import Host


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


def gradients_at(device, scale, dy_scale, dtype, epsilon):
    """Those that the kernels give, and the oracle's for the same values brought near 1."""
    rng = np.random.default_rng(0)
    x, dy = ((rng.normal(size=(40, 3)) * size).astype(dtype) for size in (scale, dy_scale))
    expected = oracle.batch_norm(x.astype(float) / scale, dy.astype(float) / dy_scale, epsilon=0)
    for array in both_layouts(x):
        y, saved = fd.batch_norm_forward(device.put(array), device.put(np.ones(3, dtype)), epsilon=epsilon)
        g = fd.batch_norm_backward(device.put(dy), saved)
        yield device.get(y), expected.y
        yield device.get(g.dx).astype(float) * scale / dy_scale, expected.dx
        yield device.get(g.dgamma).astype(float) / dy_scale, expected.dgamma


@pytest.mark.parametrize(("scale", "dy_scale", "dtype"), [(1e15, 1e-15, "f4"), (1e130, 1e-130, "f8")])
def test_a_tiny_gradient_of_a_huge_input(device, scale, dy_scale, dtype):
    for found, expected in gradients_at(device, scale, dy_scale, dtype, 1e-5):
        assert_allclose(found, expected, 0, 1e-5)


@pytest.mark.parametrize(("scale", "dy_scale"), [(1e-25, 1), (1e-21, 1e-25), (1e-12, 1e-33)])
def test_float32_products_that_underflow(isa, scale, dy_scale):
    for found, expected in gradients_at(Host(), scale, dy_scale, "f4", 0):
        assert_allclose(found, expected, 0, 1e-5)


@pytest.mark.parametrize(("dtype", "powers"), [("f4", range(-36, 37, 6)), ("f8", range(-300, 301, 50))])
def test_any_magnitude_gives_the_right_number_or_none(isa, dtype, powers):
    for power, dy_power in itertools.product(powers, powers):
        if abs(dy_power - power) <= powers[-1]:  # or dx is past the dtype's range
            for found, expected in gradients_at(Host(), 10.0**power, 10.0**dy_power, dtype, 0):
                assert not (np.isfinite(found) & (abs(found - expected) > 1e-4)).any(), (power, dy_power)


@pytest.mark.parametrize("scale", [3e19, 1e25, 1e30])
def test_float32_values_whose_squares_overflow_get_the_right_numbers(isa, scale):
    random = np.random.default_rng(0)
    x, dy = (random.normal(1, 1, (300, 3)) * scale).astype("f4"), random.normal(size=(300, 3)).astype("f4")
    y, saved = fd.batch_norm_forward(x)
    wide = x.astype(float)
    unit = (wide - wide.mean(0)) / wide.std(0)
    assert_allclose([saved.variance, fd.moments(x).variance], [wide.var(0)] * 2, 1e-6)
    assert_allclose(y, unit, 0, 1e-5)
    dx = (dy - dy.mean(0) - unit * (dy * unit).mean(0)) / wide.std(0)
    assert_allclose(fd.batch_norm_backward(dy, saved).dx * scale, dx * scale, 0, 1e-5)


def test_a_variance_that_overflows_is_not_a_number(device):
    values = np.array([-1e160, 1e160])
    x = np.random.default_rng(0).permutation(np.tile(np.stack([values, np.sign(values)], 1), (2000, 1)))
    y, saved = fd.batch_norm_forward(device.put(x), epsilon=0)
    assert_allclose(device.get(y), x * [np.nan, 1], 1e-6)
    assert_allclose(device.get(saved.variance), [np.nan, 1], 1e-6)


def test_nor_is_one_that_overflows_between_replicas():
    def variance(x):
        return fd.moments([[x]], comm=fd.get_replica_context()).variance

    strategy = fd.MirroredStrategy(["cpu", "cpu"])
    assert np.isnan(strategy.local_results(strategy.run(variance, (fd.PerReplica([-1e160, 1e160]),)))).all()
