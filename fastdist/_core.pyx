# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The kernels that are the same on every CPU. The vectorised ones are in _kernels/vector.pyx."""

from cython cimport floating

include "_kernels/arrays.pxi"
include "_kernels/exp_log.pxi"
include "_kernels/core/features.pxi"
include "_kernels/core/allocate.pxi"
include "_kernels/core/partition.pxi"
include "_kernels/core/statistics.pxi"
include "_kernels/core/add.pxi"
include "_kernels/core/tree.pxi"
include "_kernels/core/elementary.pxi"
include "_kernels/core/expand.pxi"
include "_kernels/core/gate.pxi"
include "_kernels/core/reduce.pxi"
