"""The layer that turns each example into a vector."""

import math
from typing import Any

from fastdist._backend import Array
from fastdist._strategy.step import Step
from fastdist.nn._inputs import on_this_device, upstream
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward


class Flatten(BuiltIn):
    """A layer that joins all axes but the first.

    Examples
    --------
    >>> nn.Flatten()(np.ones((5, 2, 3))).shape
    (5, 6)
    """

    _owns_dx = None  # dx is a view of dy
    _saves_only_a_shape = True

    def _run_forward(self, x: Any, step: Step) -> Array:
        x = on_this_device("x", x)
        if x.ndim == 0:
            raise ValueError("x is a scalar, but needs a batch axis.")
        self._save(step, x)
        return x.reshape(len(x), math.prod(x.shape[1:]))

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        _, x = self._recall(backward)
        return upstream(dy, (len(x), math.prod(x.shape[1:])), x).reshape(x.shape)
