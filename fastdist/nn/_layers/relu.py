"""The rectified linear unit."""

from typing import Any

from fastdist._backend import Array, backend_for
from fastdist._strategy.step import Step
from fastdist.nn._inputs import on_this_device, upstream
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward


class ReLU(BuiltIn):
    """The activation ``max(x, 0)``. After a batch norm, ``activation="relu"`` does the same for free.

    Examples
    --------
    >>> nn.ReLU()([-1.0, 2.0])
    array([0., 2.])
    """

    def _run_forward(self, x: Any, step: Step) -> Array:
        x = on_this_device("x", x)
        self._save(step, x)
        return backend_for(x).xp.maximum(x, x.dtype.type(0))

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        _, x = self._recall(backward)
        dx = backend_for(x).xp.where(x <= 0, x.dtype.type(0), upstream(dy, x.shape, x))
        return dx.astype(x.dtype, copy=False)
