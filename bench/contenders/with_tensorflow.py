"""TensorFlow's fused kernels, which oneDNN runs: eagerly or as a graph, whichever is quicker."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from bench.cases import EPSILON, Case, Inputs
from bench.timing import Call, Contender, quickest


def _image(array: Any, case: Case) -> Any:
    """The kernels take four axes."""
    outer, channels, inner = case.extents
    if array.ndim != 4:
        array = array.reshape((outer, 1, 1, channels) if inner == 1 else (outer, channels, 1, inner))
    return tf.constant(array)


def _settings(case: Case) -> dict[str, Any]:
    last = case.channels_last or (len(case.sizes) != 4 and case.extents[2] == 1)
    return {"epsilon": EPSILON, "data_format": "NHWC" if last else "NCHW", "is_training": True}


def _best(operation: Callable[..., Any], **tensors: Any) -> Call:
    graph = tf.function(lambda **given: operation(**given), autograph=False).get_concrete_function(**tensors)
    return quickest(partial(operation, **tensors), partial(graph, **tensors))


def _forward_parts(inputs: Inputs) -> tuple[Callable[..., Any], dict[str, Any]]:
    none = tf.constant([], tf.float32)
    operation = partial(tf.raw_ops.FusedBatchNormV3, mean=none, variance=none, **_settings(inputs.case))
    x = _image(inputs.x, inputs.case)
    return operation, {"x": x, "scale": tf.constant(inputs.gamma), "offset": tf.constant(inputs.beta)}


def forward(inputs: Inputs) -> Contender:
    operation, tensors = _forward_parts(inputs)
    return Contender(_best(operation, **tensors), lambda result: [result[0].numpy().reshape(inputs.x.shape)])


def backward(inputs: Inputs) -> Contender:
    operation, tensors = _forward_parts(inputs)
    saved = {f"reserve_space_{i}": tensor for i, tensor in enumerate(operation(**tensors)[3:], 1)}
    gradient = partial(tf.raw_ops.FusedBatchNormGradV3, **_settings(inputs.case))
    dy = _image(inputs.dy, inputs.case)
    call = _best(gradient, y_backprop=dy, x=tensors["x"], scale=tensors["scale"], **saved)
    return Contender(call, lambda g: [g[0].numpy().reshape(inputs.x.shape), g[1].numpy(), g[2].numpy()])
