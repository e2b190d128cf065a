"""Batch norm in plain float64 NumPy, and the recorded values of other libraries."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def reference_cases(name):
    """Each file names its source and its formulas."""
    return json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text())["cases"]


def batch_norm(
    x, dy=None, gamma=None, beta=None, *, axis=-1, epsilon=1e-5, relu=False, residual=None, mask=None
):
    def rows(array):
        moved = np.moveaxis(np.asarray(array).astype(np.float64), axis, -1)
        return moved[np.ones(moved.shape[:-1], bool) if mask is None else mask]

    def spread(values):
        full = np.zeros(np.moveaxis(x, axis, -1).shape)
        full[np.ones(full.shape[:-1], bool) if mask is None else mask] = values
        return np.moveaxis(full, -1, axis)

    values = rows(x)
    count = max(len(values), 1)
    mean = values.sum(0) / count
    variance = ((values - mean) ** 2).sum(0) / count
    inverse = 1 / np.sqrt(variance + epsilon)
    normalized = (values - mean) * inverse
    scale = 1 if gamma is None else np.asarray(gamma, np.float64)
    z = normalized * scale + (0 if beta is None else np.asarray(beta, np.float64))
    z += 0 if residual is None else rows(residual)
    result = SimpleNamespace(
        mean=mean,
        variance=variance,
        count=len(values),
        z=spread(z),
        y=spread(np.maximum(z, 0) if relu else z),
    )
    if dy is not None:
        g = np.where(z > 0, rows(dy), 0) if relu else rows(dy)
        result.dbeta, result.dgamma = g.sum(0), (g * normalized).sum(0)
        result.dx = spread(scale * inverse * (g - (result.dbeta + normalized * result.dgamma) / count))
        result.dresidual = spread(g)
    return result


def numerical_gradient(function, array, step=1e-6):
    """Central differences of a scalar function, by each element of a float64 array."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        up, down = array.copy(), array.copy()
        up[index] += step
        down[index] -= step
        gradient[index] = (function(up) - function(down)) / (2 * step)
    return gradient
