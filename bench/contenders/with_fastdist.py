"""fastdist's public calls, on ordinary NumPy arrays."""

from functools import partial
from typing import Any

import fastdist as fd
from bench.cases import EPSILON, Inputs
from bench.timing import Call, Contender


def _forward_call(inputs: Inputs, **keywords: Any) -> Call:
    if inputs.residual is not None:
        keywords.update(residual=inputs.residual, activation="relu")
    keywords.update(channel_axis=inputs.case.channel_axis, epsilon=EPSILON)
    return partial(fd.batch_norm_forward, inputs.x, inputs.gamma, inputs.beta, **keywords)


def _gradients(g: Any) -> list[Any]:
    return [g.dx, g.dgamma, g.dbeta] + ([] if g.dresidual is None else [g.dresidual])


def forward(inputs: Inputs, **keywords: Any) -> Contender:
    return Contender(_forward_call(inputs, **keywords), lambda result: result[:1])


def backward(inputs: Inputs, **keywords: Any) -> Contender:
    _, saved = _forward_call(inputs)()
    return Contender(partial(fd.batch_norm_backward, inputs.dy, saved, **keywords), _gradients)


def both(inputs: Inputs, **keywords: Any) -> Contender:
    first = _forward_call(inputs, **keywords)

    def call() -> Any:
        y, saved = first()
        return y, fd.batch_norm_backward(inputs.dy, saved)

    return Contender(call, lambda result: [result[0], *_gradients(result[1])])
