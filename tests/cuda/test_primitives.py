"""The GPU's other primitives against the CPU's compiled kernels, which tests/nn holds to PyTorch."""

import numpy as np
import pytest

from fastdist._backend import CPU, OptimizerStep, Window, backend_named
from fastdist._backend.cuda import tables, windows

GENERATOR = np.random.default_rng(0)
ADAM = {"first_rate": 0.1, "second_rate": 0.01, "second_correction": 2.0, "epsilon": 1e-3}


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
    sizes = [15, 0, tables.BLOCK_ELEMENTS + 3] + [1] * tables.CAPACITY
    arrays, results = [GENERATOR.random((2 + slots, size)) for size in sizes], []
    for backend in (backend_named("gpu:0"), CPU):
        rows = [backend.put(array.copy()) for array in arrays]  # an odd size leaves some rows unaligned
        backend.optimize(step, [a[0] for a in rows], [a[1] for a in rows], [list(a[2:]) for a in rows])
        results.append(np.hstack([backend.to_host(array) for array in rows]))
    np.testing.assert_allclose(*results, 1e-13, 1e-14, equal_nan=False)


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
        y, dx = backend.empty(dy.shape, dy.dtype), backend.empty(x.shape, x.dtype)
        backend.convolve(window, x, weight, y)
        backend.input_gradient(window, dy, weight, dx)
        total = backend.put(arrays[0].copy())
        backend.input_gradient(window, dy, weight, total, True)
        results.append(map(backend.to_host, (y, backend.weight_gradient(window, x, dy), dx, total)))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-13, equal_nan=False, strict=True)


def test_pooling_with_ties_nan_and_spare_pixels(cupy):
    images, dy = GENERATOR.integers(0, 3, (2, 5, 7, 3)).astype(float), GENERATOR.random((2, 2, 2, 3))
    images[0, 1, 1] = np.nan
    window, results = Window((2, 3), (2, 3), (0, 0), (2, 2)), []
    for backend in (backend_named("gpu:0"), CPU):
        pooled, winners, dx = (backend.empty(like.shape, like.dtype) for like in (dy, dy, images))
        backend.max_pool(window, backend.put(images), pooled, winners)
        backend.max_unpool(window, backend.put(dy), winners, dx)
        results.append((backend.to_host(pooled), backend.to_host(dx)))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("shape", [(0, 3), (5, 1), (19, 10), (5, 77)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_cross_entropy_with_extreme_logits(cupy, shape, dtype, tolerance):
    logits, labels = GENERATOR.normal(size=shape).astype(dtype), GENERATOR.integers(0, shape[1], shape[0])
    logits[:4, -1] = [1e30, -np.inf, np.inf, np.nan][: len(logits)]
    gpu = backend_named("gpu:0")
    found = gpu.cross_entropy(gpu.put(logits), gpu.put(labels))
    for ours, wanted in zip(found, CPU.cross_entropy(logits, labels), strict=True):
        np.testing.assert_allclose(ours.get(), wanted, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("between", [True, False])
def test_merging_parts_of_which_some_are_empty(cupy, between):
    parts = [GENERATOR.normal(size=(rows, 600)) for rows in (0, 2, 2, 0, 3)]
    for part in parts:
        part[:, 0] = 0.1
    packed = [[p.mean(0), p.var(0), [len(p)] * 600] if len(p) else np.zeros((3, 600)) for p in parts]
    packed = np.array(packed)
    packed[[1, 2, 4], :2, 0] = 0.1, 0
    whole = np.concatenate(parts)
    variance = whole.var(0) if between else np.average(packed[:, 1], 0, packed[:, 2, 0])
    for backend in (backend_named("gpu:0"), CPU):
        found = backend.to_host(backend.merge(backend.put(packed), between).packed)
        np.testing.assert_allclose(found, [whole.mean(0), variance, [7] * 600], 1e-13, 1e-15)
        assert found[:2, 0].tolist() == [0.1, 0]
