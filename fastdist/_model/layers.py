"""The `ModelAdapter` of `nn`'s layers."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import nn
from fastdist._backend import CPU, move
from fastdist._comm import Group
from fastdist._data.dataset import Inputs, Split
from fastdist._data.examples import Examples
from fastdist._data.targets import Targets
from fastdist._data.using import encode_given
from fastdist._model import scores
from fastdist._model.losses import Loss
from fastdist._model.protocols import Weights
from fastdist._model.scores import Infer
from fastdist._strategy.cluster import entered
from fastdist.nn import _plan
from fastdist.nn._layer import layers_in, predict_by_default


def weights_of(network: nn.Layer) -> Weights:
    with entered(None):
        return network.state_dict()


def copy_for_model(network: nn.Layer, weights: Weights) -> tuple[nn.Layer, None]:
    copied = copy.deepcopy(network)
    load_for_model(copied, weights)
    return copied, None


def load_for_model(network: nn.Layer, weights: Weights) -> None:
    network.load_state_dict(weights)
    predict_by_default(network)


def inference(network: nn.Layer, inputs: Inputs) -> Infer:
    layers = layers_in(network)

    def infer(x: NDArray[Any]) -> NDArray[Any]:
        with entered(None), np.errstate(all="ignore"):
            outputs = move(network(x, training=False), CPU)
        _plan.forget(layers)
        return outputs

    return infer


def encode_targets(y: Any, examples: Examples, inputs: Inputs, targets: Targets) -> NDArray[Any]:
    return encode_given(y, examples, inputs, targets)


def evaluate(
    network: nn.Layer, inputs: Inputs, targets: Targets, loss: Loss, split: Split, group: Group
) -> scores.Evaluation:
    return scores.evaluate(inference(network, inputs), inputs, targets, loss, split, group)


def onnx_model(network: nn.Layer, inputs: Inputs) -> None:
    """`export` writes the layers' nodes itself."""
