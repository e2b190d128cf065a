"""Dropout's masks, which torch takes ten times as long to draw."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastdist.torch._passes import generators

_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


def rate_of(function: Any, args: Any, kwargs: dict[str, Any]) -> float | None:
    """Return the rate of a call of `F.dropout` that drops values, if `noise` can serve it."""
    if function is not functional.dropout or len(args) != 1 or not kwargs.get("training", True):
        return None
    x, rate = args[0], kwargs.get("p", 0.5)
    is_usual = type(x) is Tensor and x.is_cpu and x.dtype in _DTYPES and x.layout is torch.strided
    return rate if is_usual and not x.is_nested and isinstance(rate, float) and 0 < rate < 1 else None


def noise(like: Tensor, rate: float, token: int, grains: range, sizes: list[int]) -> Tensor:
    """Return what dropout multiplies a tensor by. Its first axis has so many rows for each of the grains."""
    values = np.empty(like.shape, _DTYPES[like.dtype])
    threshold = np.uint32(rate * 2**32)
    scale = values.dtype.type(1 / (1 - rate))
    start = 0
    for grain, size in zip(grains, sizes, strict=True):
        own = values[start : start + size].reshape(-1)
        words = np.random.SFC64(generators.grain_seed(token, grain)).random_raw(math.ceil(own.size / 2))
        np.multiply(words.view(np.uint32)[: own.size] >= threshold, scale, out=own)
        start += size
    return torch.from_numpy(values)
