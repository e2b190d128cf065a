# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The vector kernels. CMake builds this file once for each instruction set and dtype."""

include "arrays.pxi"
include "simd.pxi"
include "parallel.pxi"

include "passes.pxi"
include "batch_norm.pxi"

include "average.pxi"
include "optimizers.pxi"
include "product.pxi"
include "pooling.pxi"

threaded = bool(THREADED)
