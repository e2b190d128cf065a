"""Convolutions and linear layers on our kernels, for `fit` and for `optimize`."""

from fastdist.torch._layers.attention import attention_body
from fastdist.torch._layers.autograd import LOOKUPS, LayerCall
from fastdist.torch._layers.kernels import Kernel, LinearKernel, Root
from fastdist.torch._layers.lookup import convolution_for, linear_for, transposed_convolution_for

__all__ = [
    "LOOKUPS",
    "Kernel",
    "LayerCall",
    "LinearKernel",
    "Root",
    "attention_body",
    "convolution_for",
    "linear_for",
    "transposed_convolution_for",
]
