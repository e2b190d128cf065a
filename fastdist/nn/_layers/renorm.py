"""Batch renormalisation (Ioffe, 2017): corrections that pull a batch's statistics to the moving ones."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastdist._backend import Array, Statistics, backend_for
from fastdist._util.arguments import choice, real


def check_clipping(clipping: Any) -> tuple[float, float, float]:
    """Check `renorm_clipping`, and return rmin, rmax and dmax. A missing key sets no bound."""
    if clipping is not None and not isinstance(clipping, Mapping):
        raise TypeError(
            f"renorm_clipping is {clipping!r}, but must be a dict such as {{'rmax': 3, 'dmax': 5}}."
        )
    bounds = {"rmin": 0.0, "rmax": math.inf, "dmax": math.inf}
    for key, value in (clipping or {}).items():
        choice("a key of renorm_clipping", key, bounds)
        bounds[key] = value if value == math.inf else real(f"renorm_clipping[{key!r}]", value)
    if bounds["rmin"] > bounds["rmax"]:
        raise ValueError(f"renorm_clipping is {clipping!r}, but rmin must not be more than rmax.")
    return bounds["rmin"], bounds["rmax"], bounds["dmax"]


def renorm_corrections(
    statistics: Statistics, mean: Array, deviation: Array, epsilon: float, bounds: tuple[float, float, float]
) -> tuple[Array, Array]:
    """Return r and d, with which the normalised x becomes x̂·r + d. Backward holds them constant."""
    xp = backend_for(mean).xp
    rmin, rmax, dmax = bounds
    with np.errstate(all="ignore"):
        moving_deviation = xp.maximum(deviation.astype(np.float64), math.sqrt(epsilon))
        moving_deviation = xp.where(moving_deviation == 0, 1, moving_deviation)
        r = xp.clip(xp.sqrt(statistics.variance + epsilon) / moving_deviation, rmin, rmax)
        d = xp.clip((statistics.mean - mean) / moving_deviation, -dmax, dmax)
    return r, d
