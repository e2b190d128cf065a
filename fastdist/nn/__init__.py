"""Layers, losses and optimizers with explicit backward passes. Images are channels-last."""

from fastdist._util import pickling as _pickling
from fastdist.nn._layer import Layer
from fastdist.nn._layers.batch_norm import BatchNorm
from fastdist.nn._layers.convolution import Conv1D, Conv2D
from fastdist.nn._layers.dense import Dense
from fastdist.nn._layers.dropout import Dropout
from fastdist.nn._layers.flatten import Flatten
from fastdist.nn._layers.global_average_pool import GlobalAveragePool
from fastdist.nn._layers.max_pool import MaxPool1D, MaxPool2D
from fastdist.nn._layers.relu import ReLU
from fastdist.nn._layers.residual import Residual
from fastdist.nn._layers.sequential import Sequential
from fastdist.nn._losses import mean_squared_error, reduce_losses, softmax_cross_entropy
from fastdist.nn._optimizer import _State
from fastdist.nn._sums import add_gradient
from fastdist.nn._update_rules import SGD, Adagrad, Adam, AdamW

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAveragePool",
    "Layer",
    "MaxPool1D",
    "MaxPool2D",
    "ReLU",
    "Residual",
    "Sequential",
    "add_gradient",
    "mean_squared_error",
    "reduce_losses",
    "softmax_cross_entropy",
]

_pickling.publish(globals(), _State)
