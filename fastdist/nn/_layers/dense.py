"""The dense layer."""

from typing import Any

import numpy as np

from fastdist._backend import CPU, Array, backend_for
from fastdist._strategy.step import Step
from fastdist._strategy.storage import storage_of
from fastdist._util.arguments import integer
from fastdist.nn._inputs import like, upstream
from fastdist.nn._layers.weighted import WeightedLayer
from fastdist.nn._sums import Backward


class Dense(WeightedLayer):
    """A fully connected layer, which computes ``x @ weight + bias`` over the last axis.

    Parameters
    ----------
    in_features, out_features : int
        The shape of ``weight``.
    bias : bool
    dtype : {"float32", "float64"}
        Inputs are converted to it.
    seed : int, optional
        For the weights, which start uniform within ``1 / sqrt(in_features)``.

    Examples
    --------
    >>> nn.Dense(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        shape = (integer("in_features", in_features, 1), integer("out_features", out_features, 1))
        self._create_variables(shape, bias, dtype, seed)

    def _arguments(self) -> dict[str, Any]:
        return self._weight_arguments("in_features", "out_features")

    def _run_forward(self, x: Any, step: Step) -> Array:
        weight = storage_of(self.weight).current()
        x = like("x", x, weight)
        if x.shape[-1:] != weight.shape[:1]:
            raise ValueError(
                f"x has shape {x.shape}, but its last axis must be in_features, {len(weight)}. "
                "For images, put nn.Flatten() first."
            )
        self._save(step, x)
        y = _product(step, x, weight)
        if self.bias is not None:
            y += storage_of(self.bias).current()
        return y

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        step, x = self._recall(backward)
        storage = storage_of(self.weight)
        weight = storage.current()
        dy = upstream(dy, (*x.shape[:-1], weight.shape[1]), weight)
        if not storage.frozen:
            sums = step.sums or step.find_sums(len(x))
            backward.add_product(sums, storage.gradient(step.index), x, dy)
        if self.bias is not None:
            self._add_bias_gradient(step, backward, dy)
        return _product(step, dy, weight.T) if need_dx else None


def _product(step: Step, a: Array, b: Array) -> Array:
    """Return a @ b, over the last axis of `a`."""
    backend = CPU if type(a) is np.ndarray else backend_for(a)
    out = step.empty(backend, (*a.shape[:-1], b.shape[1]), a.dtype)
    backend.product(a.reshape(-1, len(b)), b, out.reshape(-1, b.shape[1]))
    return out
