"""What the dense layer and the convolutions share: a weight and an optional bias."""

from typing import Any

import numpy as np

from fastdist._backend import Array
from fastdist._strategy.step import Step
from fastdist._strategy.storage import storage_of
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import flag
from fastdist.nn._layer import layer_dtype, random_weight
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward


class WeightedLayer(BuiltIn):
    weight: Variable
    bias: Variable | None
    _parameters, _is_slow = ("weight", "bias"), True

    def _create(self, shape: tuple[int, ...], bias: bool, dtype: Any, seed: int | None) -> None:
        bias, dtype = flag("bias", bias), layer_dtype(dtype)
        self.weight = random_weight(shape, dtype, seed)
        self.bias = Variable(np.zeros(shape[-1], dtype), name="bias") if bias else None

    def _sizes(self, *names: str) -> dict[str, Any]:
        sizes = dict(zip(names, self.weight.shape[-2:], strict=True))
        return sizes | {"bias": self.bias is not None, "dtype": self.weight.dtype.name}

    def _add_bias_gradient(self, step: Step, backward: Backward, dy: Array) -> None:
        if not (bias := storage_of(self.bias)).frozen:
            backward.add_rows(
                step.sums or step.find_sums(len(dy)), bias.gradient(step.index), dy.reshape(-1, dy.shape[-1])
            )
