"""What the dense layer and the convolutions share: a weight and an optional bias."""

import math
from typing import Any

import numpy as np

from fastdist._backend import Array, Shape
from fastdist._strategy.cluster import created_once
from fastdist._strategy.step import Step
from fastdist._strategy.storage import storage_of
from fastdist._strategy.variable import Variable
from fastdist._util import randomness
from fastdist._util.arguments import flag, integer
from fastdist.nn._inputs import layer_dtype
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward


class WeightedLayer(BuiltIn):
    """The base class of the layers that multiply by a weight, whose last two axes are inputs and outputs."""

    weight: Variable
    bias: Variable | None
    _parameters = ("weight", "bias")
    _is_slow = True

    def _create_variables(self, shape: tuple[int, ...], bias: bool, dtype: Any, seed: int | None) -> None:
        bias, dtype = flag("bias", bias), layer_dtype(dtype)
        self.weight = _random_weight(shape, dtype, seed)
        self.bias = Variable(np.zeros(shape[-1], dtype), name="bias") if bias else None

    def _weight_arguments(self, inputs_name: str, outputs_name: str) -> dict[str, Any]:
        """Return the constructor's arguments that the weight and the bias imply."""
        inputs, outputs = self.weight.shape[-2:]
        return {
            inputs_name: inputs,
            outputs_name: outputs,
            "bias": self.bias is not None,
            "dtype": self.weight.dtype.name,
        }

    def _add_bias_gradient(self, step: Step, backward: Backward, dy: Array) -> None:
        bias = storage_of(self.bias)
        if not bias.frozen:
            sums = step.sums or step.find_sums(len(dy))
            backward.add_rows(sums, bias.gradient(step.index), dy.reshape(-1, dy.shape[-1]))


def _random_weight(shape: Shape, dtype: np.dtype[Any], seed: int | None) -> Variable:
    """Draw weights uniformly within 1/√fan_in, as PyTorch does. The last axis is the output's."""
    bound = 1 / math.sqrt(math.prod(shape[:-1]))
    if seed is None:
        key: Any = created_once("a layer", lambda: randomness.next_key(randomness.WEIGHTS))
    else:
        key = integer("seed", seed, 0, 2**128)
    # Generator.uniform gives these values too, but may fuse the multiplication and the addition.
    uniform = randomness.unit_interval(np.random.PCG64(key).random_raw(shape))
    return Variable((uniform * (2 * bound) - bound).astype(dtype), name="weight")
