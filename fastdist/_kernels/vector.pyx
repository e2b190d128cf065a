# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The vector kernels. CMake builds this file once for each instruction set and dtype."""

# What every kernel may use. Beyond these, only pooling depends on another: on batch norm's coefficients.
include "arrays.pxi"
include "exp_log.pxi"
include "vector/simd.pxi"
include "vector/parallel.pxi"
include "vector/workspace.pxi"

include "vector/average.pxi"
include "vector/batch_norm/entry.pxi"
include "vector/optimizers.pxi"
include "vector/pooling.pxi"
include "vector/softmax.pxi"
