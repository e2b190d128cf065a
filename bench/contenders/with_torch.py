"""PyTorch's own kernels, called directly."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bench.cases import EPSILON, Case, Inputs
from bench.timing import Contender

BACKWARD = torch.ops.aten.native_batch_norm_backward.default


def to_tensor(array: NDArray[Any], case: Case) -> torch.Tensor:
    """Return a copy in torch's own memory, with the channels on axis 1 and the array's memory order."""
    tensor = torch.tensor(np.asarray(array, np.float32), dtype=getattr(torch, array.dtype.name))
    return tensor.movedim(case.channel_axis, 1)


def to_arrays(tensors: Sequence[torch.Tensor], case: Case) -> list[NDArray[np.float32]]:
    return [
        (t.movedim(1, case.channel_axis) if t.ndim > 1 else t).detach().float().cpu().numpy() for t in tensors
    ]


def operands(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    """x, dy, gamma and beta."""
    x, dy = (to_tensor(array, inputs.case) for array in (inputs.x, inputs.dy))
    return x, dy, torch.tensor(inputs.gamma), torch.tensor(inputs.beta)


def _normalize(x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.native_batch_norm(x, gamma, beta, None, None, True, 0.0, EPSILON)


def forward(inputs: Inputs) -> Contender:
    x, _, gamma, beta = operands(inputs)
    return Contender(partial(_normalize, x, gamma, beta), lambda result: to_arrays(result[:1], inputs.case))


def functional(inputs: Inputs) -> Contender:
    """Forward as a user calls it."""
    x, _, gamma, beta = operands(inputs)
    call = partial(torch.nn.functional.batch_norm, x, None, None, gamma, beta, True, 0.0, EPSILON)
    return Contender(call, lambda y: to_arrays([y], inputs.case))


def backward(inputs: Inputs) -> Contender:
    x, dy, gamma, beta = operands(inputs)
    _, mean, inverse = _normalize(x, gamma, beta)
    call = partial(BACKWARD, dy, x, gamma, None, None, mean, inverse, True, EPSILON, [True] * 3)
    return Contender(call, partial(to_arrays, case=inputs.case))


def _block(
    x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    y, mean, inverse = _normalize(x, gamma, beta)
    return y if residual is None else y.add_(residual).relu_(), mean, inverse


def _block_backward(dy: torch.Tensor, saved: Sequence[torch.Tensor], fused: bool) -> list[torch.Tensor]:
    x, gamma, y, mean, inverse = saved
    if fused:
        dy = torch.ops.aten.threshold_backward.default(dy, y, 0)
    return [*BACKWARD(dy, x, gamma, None, None, mean, inverse, True, EPSILON, [True] * 3)] + [dy] * fused


def both(inputs: Inputs, *, compiled: bool = False) -> Contender:
    x, dy, gamma, beta = operands(inputs)
    residual = None if inputs.residual is None else to_tensor(inputs.residual, inputs.case)
    first: Any = _block
    second: Any = _block_backward
    if compiled:
        # Two graphs, as in training, where the rest of the network runs between them.
        torch.compiler.reset()
        first, second = (torch.compile(half, fullgraph=True, dynamic=False) for half in (first, second))

    def call() -> list[torch.Tensor]:
        y, mean, inverse = first(x, gamma, beta, residual)
        return [y, *second(dy, (x, gamma, y, mean, inverse), residual is not None)]

    return Contender(call, partial(to_arrays, case=inputs.case))


def synchronized(inputs: Inputs) -> Contender:
    """Forward and backward on a matrix over torch's default group, with one collective each way."""
    x, dy, gamma, beta = operands(inputs)
    gathered = torch.empty(torch.distributed.get_world_size() * 3, x.shape[1])
    rows = torch.full_like(gamma, len(x))

    def call() -> list[torch.Tensor]:
        local = torch.stack([rows, *torch.batch_norm_update_stats(x, None, None, 0.0)])
        torch.distributed.all_gather_into_tensor(gathered, local)
        counts, means, variances = gathered.view(-1, *local.shape).unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        y = torch.native_batch_norm(x, gamma, beta, mean, variance, False, 0.0, EPSILON)[0]

        dx, dgamma, dbeta = BACKWARD(dy, x, gamma, mean, variance, None, None, False, EPSILON, [True] * 3)
        sums = torch.stack([dgamma, dbeta])
        torch.distributed.all_reduce(sums)
        inverse = (variance + EPSILON).rsqrt()
        slope, offset = sums * (gamma * inverse / count)
        slope = slope * inverse
        return [y, dx.addcmul_(x, slope, value=-1).add_(slope * mean - offset), dgamma, dbeta]

    return Contender(call, partial(to_arrays, case=inputs.case))
