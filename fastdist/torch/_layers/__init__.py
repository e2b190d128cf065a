"""Convolutions and linear layers on our kernels, for `fit` and for `optimize`."""

from fastdist.torch._layers.kernels import Convolution, Linear, Root
from fastdist.torch._layers.lookup import convolution_for, linear_for

__all__ = ["Convolution", "Linear", "Root", "convolution_for", "linear_for"]
