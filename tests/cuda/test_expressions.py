"""The GPU's array expressions against the CPU's compiled kernels, which tests/nn holds to PyTorch."""

import numpy as np
import pytest

from fastdist._backend import CPU, OptimizerStep, Window, backend_named
from fastdist._backend.cuda import windows

GENERATOR = np.random.default_rng(0)
ADAM = {"first_rate": 0.1, "second_rate": 0.01, "second_correction": 2.0, "epsilon": 1e-3}


def assert_same_effect(primitive, description, *arrays):
    """Both back ends get copies of the arrays, and must leave them alike."""
    gpu = backend_named("gpu:0")
    ours = [[gpu.put(a) for a in item] if isinstance(item, list) else gpu.put(item) for item in arrays]
    getattr(gpu, primitive)(description, *ours)
    getattr(CPU, primitive)(description, *arrays)
    for found, wanted in zip(ours, arrays, strict=True):
        host = [a.get() for a in found] if isinstance(found, list) else found.get()
        np.testing.assert_allclose(host, wanted, 1e-13, 1e-14, equal_nan=False)


@pytest.mark.parametrize(
    ("step", "slots"),
    [
        (OptimizerStep("sgd", 0.1), 0),
        (OptimizerStep("sgd", 0.1, 0.5, 0.01, momentum=0.9), 1),
        (OptimizerStep("sgd", 0.1, momentum=0.9, nesterov=True), 1),
        (OptimizerStep("adam", 0.1, weight_decay=0.01, **ADAM), 2),
        (OptimizerStep("adam", 0.1, shrink=0.9, **ADAM), 2),
        (OptimizerStep("adagrad", 0.1, epsilon=1e-3), 1),
    ],
)
def test_optimizer_steps(cupy, step, slots):
    parameter, gradient, *state = GENERATOR.random((2 + slots, 3, 5))
    assert_same_effect("optimize", step, parameter, gradient, state)


@pytest.mark.parametrize(
    ("size", "window"),
    [
        ((5, 6), Window((3, 3), (1, 1), (1, 1), (5, 6))),
        ((5, 6), Window((2, 3), (2, 2), (0, 0), (3, 3))),
        ((7, 8), Window((2, 2), (3, 4), (0, 0), (2, 2))),
        ((1, 2), Window((5, 7), (1, 2), (2, 2), (1, 1))),
    ],
)
def test_convolutions(cupy, monkeypatch, size, window):
    monkeypatch.setattr(windows, "PATCH_BYTES", 2000)  # several pieces
    shapes = (5, *size, 3), (*window.size, 3, 4), (5, *window.output, 4)
    arrays, results = list(map(GENERATOR.random, shapes)), []
    for backend in (backend_named("gpu:0"), CPU):
        x, weight, dy = map(backend.put, arrays)
        y, dweight = backend.convolve(window, x, weight), backend.weight_gradient(window, x, dy)
        results.append(
            map(backend.to_host, (y, dweight, backend.input_gradient(window, dy, weight, x.shape)))
        )
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-13, equal_nan=False, strict=True)


def test_pooling_with_ties_nan_and_spare_pixels(cupy):
    images, dy = GENERATOR.integers(0, 3, (2, 5, 7, 3)).astype(float), GENERATOR.random((2, 2, 2, 3))
    images[0, 1, 1] = np.nan
    window, results = Window((2, 3), (2, 3), (0, 0), (2, 2)), []
    for backend in (backend_named("gpu:0"), CPU):
        pooled, winners = backend.max_pool(window, backend.put(images))
        dx = backend.empty(images.shape, images.dtype)
        backend.max_unpool(window, backend.put(dy), winners, dx)
        results.append((backend.to_host(pooled), backend.to_host(dx)))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(found, wanted)
