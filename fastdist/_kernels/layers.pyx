# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Convolutions and linear layers, on weights as PyTorch keeps them. Built for float32 and float64."""

include "arrays.pxi"
include "vector/simd.pxi"
include "vector/parallel.pxi"
include "vector/tiles.pxi"
include "vector/workspace.pxi"

# Each of these uses only those above it.
include "layers/rooms.pxi"
include "layers/pictures.pxi"
include "layers/transpose.pxi"
include "layers/tile.pxi"
include "layers/weights.pxi"
include "layers/schedule.pxi"
include "layers/direct.pxi"
include "layers/direct_gradient.pxi"
include "layers/depthwise.pxi"
include "layers/bias.pxi"
include "layers/transforms.pxi"
include "layers/squares.pxi"
include "layers/winograd.pxi"
include "layers/winograd_gradient.pxi"
