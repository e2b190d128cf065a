"""NumPy, with einsum for the sums and no temporary that can be avoided. It has one thread."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.cases import EPSILON, Inputs
from bench.timing import Contender

Array = NDArray[Any]


def _normalize(x: Array, gamma: Array, beta: Array) -> tuple[Array, Array, Array]:
    count = x.size // gamma.size
    mean = np.einsum("oci->c", x) / count
    y = x - mean[:, None]
    inverse = 1 / np.sqrt(np.einsum("oci,oci->c", y, y) / count + EPSILON)
    y *= (gamma * inverse)[:, None]
    y += beta[:, None]
    return y, mean, inverse


def forward(inputs: Inputs) -> Contender:
    x = inputs.x.reshape(inputs.case.extents)
    return Contender(
        lambda: _normalize(x, inputs.gamma, inputs.beta)[0], lambda y: [y.reshape(inputs.x.shape)]
    )


def backward(inputs: Inputs) -> Contender:
    x, dy = (array.reshape(inputs.case.extents) for array in (inputs.x, inputs.dy))
    _, mean, inverse = _normalize(x, inputs.gamma, inputs.beta)
    count = x.size // mean.size

    def call() -> list[Array]:
        dx = x - mean[:, None]
        dgamma, dbeta = np.einsum("oci,oci->c", dy, dx) * inverse, np.einsum("oci->c", dy)
        dx *= (-inverse * dgamma / count)[:, None]
        dx += dy
        dx -= (dbeta / count)[:, None]
        dx *= (inputs.gamma * inverse)[:, None]
        return [dx.reshape(inputs.x.shape), dgamma, dbeta]

    return Contender(call, list)
