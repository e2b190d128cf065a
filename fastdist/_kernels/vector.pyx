# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The vector kernels. CMake builds this file once for each instruction set and dtype."""

# What every kernel may use. Beyond these, none depends on another.
include "arrays.pxi"
include "exp_log.pxi"
include "vector/simd.pxi"
include "vector/parallel.pxi"
include "vector/tiles.pxi"
include "vector/workspace.pxi"

include "vector/average.pxi"
include "vector/batch_norm/entry.pxi"
include "vector/optimizers.pxi"
include "vector/pooling.pxi"
include "vector/product.pxi"
include "vector/softmax.pxi"
include "vector/winograd.pxi"
