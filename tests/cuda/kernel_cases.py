"""Batch norm against float64 NumPy, on shapes chosen for the kernels' geometry."""

import ml_dtypes
import numpy as np

import fastdist as fd

DTYPES = [np.dtype(kind) for kind in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
TOLERANCES = {"float32": 4e-6, "float64": 1e-13, "float16": 1e-3, "bfloat16": 8e-3}

# (outer, channels, inner). Each ends in a partial tile, a partial chunk or both. test_kernels.py checks that
# the float32 ones are cut as their names say.
SHAPES = {
    "rows, packed, one launch": (71, 132, 1),
    "rows, packed, chunks": (4201, 12, 1),
    "rows, single, chunks": (2831, 3, 1),
    "rows, several in a pack": (1032, 3, 1),
    "planes, packed, chunks": (921, 2, 36),
    "planes, single, chunks": (171, 3, 49),
    "planes, side by side": (43, 12, 49),
    "planes, side by side, a narrow last tile": (301, 18, 2),
    "planes, longer than a block's step": (2, 2, 2052),
}


def expected(x, dy, gamma, beta, residual, mask, relu):
    # NumPy adds along these axes in sequence, which in float64 would be less exact than the kernels.
    x, dy, gamma, beta = (
        np.asarray(a, np.float64).astype(np.longdouble) for a in (x, dy, gamma[:, None], beta[:, None])
    )
    counts = np.broadcast_to(True if mask is None else mask[:, None], x.shape)
    over = {"axis": (0, 2), "where": counts, "keepdims": True}
    inverse = 1 / np.sqrt(x.var(**over) + 1e-5)
    normal = (x - x.mean(**over)) * inverse
    y = normal * gamma + beta + (0 if residual is None else np.asarray(residual, np.float64))
    passes = counts & (y > 0 if relu else True)
    g = np.where(passes, dy, 0)
    dx = gamma * inverse * (g - g.mean(**over) - normal * (g * normal).mean(**over))
    results = {"y": np.where(passes, y, 0), "dx": np.where(counts, dx, 0), "dresidual": g}
    sums = {"mean": x.mean(**over), "variance": x.var(**over), "dgamma": (g * normal).sum(**over)}
    return results | {name: a.ravel() for name, a in (sums | {"dbeta": g.sum(**over)}).items()}


def check(cupy, shape, dtype=DTYPES[0], *, fused=False, masked=False, put=None):
    generator, put = np.random.default_rng(shape), put or cupy.asarray
    x, dy, residual = (generator.normal(mean, 1, shape).astype(dtype) for mean in (3, 0.5, 0))
    gamma, beta = generator.uniform(0.5, 1.5, (2, shape[1])).astype(dtype)
    mask = generator.random(shape[::2]) < 0.7 if masked else None
    wanted = expected(x, dy, gamma, beta, residual if fused else None, mask, fused)
    options = {"residual": put(residual), "activation": "relu"} if fused else {}
    if masked:
        for array in (x, dy):
            array.transpose(0, 2, 1)[~mask] = np.nan
        options["mask"] = put(mask)

    y, saved = fd.batch_norm_forward(put(x), put(gamma), put(beta), channel_axis=1, **options)
    g = fd.batch_norm_backward(put(dy), saved)
    found = {"y": y, "dx": g.dx, "mean": saved.mean, "variance": saved.variance}
    found |= {"dgamma": g.dgamma, "dbeta": g.dbeta} | ({"dresidual": g.dresidual} if fused else {})
    assert saved.count == (mask.sum() if masked else shape[0] * shape[2])
    for name, array in found.items():
        bound = TOLERANCES[dtype.name if array.ndim == 3 or dtype == np.float64 else "float32"]
        bound *= np.abs(wanted[name]).max()
        np.testing.assert_allclose(array.get().astype(np.float64), wanted[name], 0, bound, err_msg=name)
    return found


def check_averages(cupy, sizes, dtype=DTYPES[0], skip=0):
    """`skip` starts the values off a pack's boundary."""
    generator, ema = np.random.default_rng(0), fd.ExponentialMovingAverage(0.75)
    steps = [[generator.normal(size=size + skip).astype(dtype) for size in sizes] for _ in range(2)]
    for values in steps:
        ema.apply({str(i): cupy.asarray(value)[skip:] for i, value in enumerate(values)})
    for i, (old, new) in enumerate(zip(*steps, strict=True)):
        wanted = 0.75 * old[skip:].astype(np.float64) + 0.25 * new[skip:].astype(np.float64)
        bound = 1e-15 if dtype == np.float64 else 5e-7
        np.testing.assert_allclose(ema.average(str(i)).numpy(), wanted, 0, bound)
