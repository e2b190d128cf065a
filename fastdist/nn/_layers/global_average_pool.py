"""Global average pooling."""

import math
from typing import Any

import numpy as np

from fastdist import _core
from fastdist._backend import CPU, Array, backend_for
from fastdist._backend.arrays import c_ordered, compute_dtype
from fastdist._strategy.step import Step
from fastdist.nn._inputs import on_this_device, upstream
from fastdist.nn._layers.windows import as_images, require_channels_last
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward


class GlobalAveragePool(BuiltIn):
    """The mean of each channel of each channels-last image or signal.

    Examples
    --------
    >>> nn.GlobalAveragePool()(np.arange(4.0).reshape(1, 2, 2, 1))
    array([[1.5]])
    """

    _saves_only_a_shape = True

    def _run_forward(self, x: Any, step: Step) -> Array:
        x = on_this_device("x", x)
        require_channels_last(x.shape, [1] if x.ndim == 3 else [1, 1])
        self._save(step, x)
        if backend_for(x) is not CPU:
            return as_images(x).mean(axis=(1, 2), dtype=np.float64).astype(x.dtype)
        # NumPy's order of adding an example's values can depend on its place in the batch.
        pixels = math.prod(x.shape[1:-1])
        rows = c_ordered(x, compute_dtype(x.dtype)).reshape(len(x) * pixels, x.shape[-1])
        example_edges = np.arange(len(x) + 1) * pixels
        return (_core.sum_rows(rows, example_edges) / pixels).astype(x.dtype)

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        step, x = self._recall(backward)
        dx = step.empty(backend_for(x), x.shape, x.dtype)
        dy = upstream(dy, (len(x), x.shape[-1]), x)
        pixels = math.prod(x.shape[1:-1])
        as_images(dx)[...] = dy[:, None, None] / pixels
        return dx
