"""Each method of the layer kernels against a naive twin. It needs no PyTorch, so every build can run it."""

import itertools

import numpy as np
import pytest

from fastdist._backend.layers.geometry import Geometry
from fastdist._backend.layers.methods import build_method
from fastdist._backend.layers.passes import ConvolutionPasses
from fastdist._backend.layers.schedule import Leaves
from fastdist._util.threads import limited_to

THREE = {"size": (3, 3), "padding": (1, 1)}
LAYERS = {
    "linear": ("direct", Geometry(70, 83)),
    "strided": ("direct", Geometry(19, 40, 1, (9, 16), (5, 8), stride=(2, 2), **THREE)),
    "few channels": ("direct", Geometry(3, 20, 1, (5, 18), (5, 18), **THREE)),
    "few channels, by lines": ("direct", Geometry(3, 80, 1, (70, 18), (35, 9), stride=(2, 2), **THREE)),
    "one channel, dilated": ("direct", Geometry(1, 16, 1, (9, 8), (7, 8), dilation=(2, 1), **THREE)),
    "narrow": ("direct", Geometry(16, 32, 1, (6, 9), (3, 5), stride=(2, 2))),
    "narrow F(4×4)": ("winograd 4", Geometry(16, 32, 1, (14, 12), (14, 12), **THREE)),
    "grouped": ("direct", Geometry(9, 17, 2, (6, 7), (4, 5), dilation=(2, 2), **THREE)),
    "depthwise": ("depthwise", Geometry(1, 1, 117, (5, 9), (5, 9), **THREE)),
    "strided depthwise": ("depthwise", Geometry(1, 1, 24, (7, 15), (4, 8), stride=(2, 2), **THREE)),
    "long depthwise": ("depthwise", Geometry(1, 1, 5, (1, 300), (1, 300), **THREE)),
    "F(2×2)": ("winograd 2", Geometry(32, 80, 1, (9, 11), (9, 11), **THREE)),
    "F(4×4)": ("winograd 4", Geometry(48, 16, 1, (13, 14), (13, 14), **THREE)),
    "wide F(4×4)": ("winograd 4", Geometry(272, 96, 1, (3, 5), (3, 5), **THREE)),
}
LEAVES = Leaves(nodes=(1, 3, 5, 7), edges=(0, 1, 3, 4, 5))


def operands(geometry, dtype):
    rng, groups = np.random.default_rng(0), geometry.groups
    shapes = [
        (5, *geometry.picture, groups * geometry.inputs),
        (groups * geometry.outputs, geometry.taps, geometry.inputs),
        (groups * geometry.outputs,),
        (5, *geometry.output, groups * geometry.outputs),
    ]
    return [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def naive_passes(geometry, x, weights, bias, dy):
    """y, dx, dweights and dbias in float64, one output pixel and one tap at a time."""
    x_by_group, dy_by_group = (a.astype(float).reshape(*a.shape[:3], geometry.groups, -1) for a in (x, dy))
    by_group = weights.astype(float).reshape(geometry.groups, geometry.outputs, *geometry.size, -1)
    y, dx, dweights = (np.zeros_like(array) for array in (dy_by_group, x_by_group, by_group))
    for (i, j), (k, m) in itertools.product(np.ndindex(geometry.output), np.ndindex(geometry.size)):
        line, column = (
            np.multiply((i, j), geometry.stride) + np.multiply((k, m), geometry.dilation) - geometry.padding
        )
        if 0 <= line < geometry.picture[0] and 0 <= column < geometry.picture[1]:
            pixel, gradient, tap = x_by_group[:, line, column], dy_by_group[:, i, j], by_group[:, :, k, m]
            y[:, i, j] += np.einsum("ngi,goi->ngo", pixel, tap)
            dx[:, line, column] += np.einsum("ngo,goi->ngi", gradient, tap)
            dweights[:, :, k, m] += np.einsum("ngo,ngi->goi", gradient, pixel)
    dbias = dy.sum((0, 1, 2), float)
    return y.reshape(dy.shape) + bias, dx.reshape(x.shape), dweights.reshape(weights.shape), dbias


def kernel_passes(name, x, weights, bias, dy, channels_last):
    method = build_method(*LAYERS[name])
    passes = ConvolutionPasses(LAYERS[name][1], method, method)
    if not channels_last:
        x, weights, dy = (np.moveaxis(np.moveaxis(a, -1, 1).copy(), 1, -1) for a in (x, weights, dy))
    [(_, dweights)], [(_, dbias)] = passes.parameter_gradients(x, dy, LEAVES, not channels_last, 1)
    y = passes.forward(x, weights, bias, channels_last)
    return y, passes.input_gradient(dy, weights, None, channels_last), dweights, dbias


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_method_matches_its_naive_twin_in_both_layouts(isa, name, dtype, tolerance):
    geometry = LAYERS[name][1]
    arrays = operands(geometry, dtype)
    with limited_to(1):
        last, first = (kernel_passes(name, *arrays, channels_last) for channels_last in (True, False))
    for result, other, expected in zip(last, first, naive_passes(geometry, *arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())
        np.testing.assert_array_equal(other, result)
