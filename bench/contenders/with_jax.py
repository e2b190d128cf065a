"""JAX under jit, with Flax's quick one-pass variance and a backward pass written out in full."""

from typing import Any

import jax
import jax.numpy as jnp

from bench.cases import EPSILON, Inputs
from bench.timing import Contender

AXES = (0, 2)  # of (outer, channels, inner)


@jax.jit
def _forward(x: Any, gamma: Any, beta: Any) -> Any:
    mean = x.mean(AXES, keepdims=True)
    inverse = jax.lax.rsqrt(jnp.square(x).mean(AXES, keepdims=True) - jnp.square(mean) + EPSILON)
    return (x - mean) * (inverse * gamma) + beta, mean, inverse


@jax.jit
def _backward(dy: Any, x: Any, gamma: Any, mean: Any, inverse: Any) -> Any:
    count = x.size // gamma.size
    dbeta = dy.sum(AXES, keepdims=True)
    dgamma = (dy * (x - mean)).sum(AXES, keepdims=True) * inverse
    dx = (dy - dbeta / count - (x - mean) * (inverse * dgamma / count)) * (gamma * inverse)
    return dx, dgamma.ravel(), dbeta.ravel()


def _operands(inputs: Inputs) -> list[Any]:
    x, dy = (array.reshape(inputs.case.extents) for array in (inputs.x, inputs.dy))
    return [jnp.array(array) for array in (x, dy, inputs.gamma[:, None], inputs.beta[:, None])]


def forward(inputs: Inputs) -> Contender:
    x, _, gamma, beta = _operands(inputs)
    return Contender(
        lambda: _forward(x, gamma, beta)[0].block_until_ready(), lambda y: [y.reshape(inputs.x.shape)]
    )


def backward(inputs: Inputs) -> Contender:
    x, dy, gamma, beta = _operands(inputs)
    _, mean, inverse = _forward(x, gamma, beta)
    return Contender(
        lambda: [part.block_until_ready() for part in _backward(dy, x, gamma, mean, inverse)],
        lambda g: [g[0].reshape(inputs.x.shape), *g[1:]],
    )
